"""The order that puts like rows into one tile, so that bounds on whole tiles bite."""

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.jit import inline
from dkm.kernels.base.simd import TILE, item, load_tile, put, store
from dkm.kernels.nearest.groups import Groups
from dkm.kernels.nearest.screen import Bench, Ranks, margins

_PLACE_BITS = 22  # the low bits of a key
MAX_ROWS = 1 << _PLACE_BITS


@inline
def write_sort_keys(
    keys: np.ndarray, tile: int, groups: Groups, bench: Bench, chosen: int, ranks: Ranks
) -> None:
    """Order rows by cluster, then by the runner-up's group, then by margin. Wild ones go last."""
    runners = simd.tile_integers(0)
    for i in range(chosen):
        is_runner = load_tile(bench.minima, i * TILE) == ranks.second
        runners = simd.where(is_runner, item(bench.chosen, i) & 0xFFFF, runners)
    steps = simd.to_int32(simd.sqrt(simd.maximum(margins(ranks), 0.0)))
    store(bench.minima, 0, simd.where(ranks.uppers == np.inf, (1 << 31) - 1, runners << 8 | steps))
    for lane in range(TILE):
        minor = np.int64(item(bench.minima, lane))
        cluster = 0xFFFF if minor >> 24 else item(groups.places, item(bench.labels, lane)) & 0xFFFF
        put(keys, tile * TILE + lane, (cluster << 24 | minor) << _PLACE_BITS | (tile * TILE + lane))


def sorted_places(keys: np.ndarray) -> np.ndarray:
    """`np.argsort(keys)`, but several times faster, as each key ends with its own place."""
    keys.sort()
    places = keys.astype(np.int32)
    places &= MAX_ROWS - 1
    return places
