"""How far the centres may move before each row might change cluster."""

from typing import NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import NO_FLOAT32
from dkm.kernels.base.jit import inline
from dkm.kernels.base.simd import TILE, item, store
from dkm.kernels.nearest.groups import Groups, per_group
from dkm.kernels.nearest.quantizer import BEYOND_ALL
from dkm.kernels.nearest.screen import Ranks, TileBuffers, at_least, lower_bounds, of_own_centers


class Margins(NamedTuple):
    """Each centre strays in proportion to its spread.

    A row's margin is the least, over the centres b other than its own a, of

        (shrink_b * distance_b - stretch_a * distance_a) / (spread_a + spread_b)

    in steps. Hartigan's rule needs the two factors. For a centre that travels a line of length
    2 * sag, distance_b is sqrt(distance ** 2 - sag ** 2): a margin that holds at both ends of the
    line then holds all along it.
    """

    out: np.ndarray = NO_FLOAT32
    spreads: np.ndarray = NO_FLOAT32
    stretches: np.ndarray = NO_FLOAT32
    group_spreads: np.ndarray = NO_FLOAT32
    group_shrinks: np.ndarray = NO_FLOAT32
    group_sags: np.ndarray = NO_FLOAT32  # squared


def new_margins(
    n: int,
    groups: Groups,
    spreads: np.ndarray,
    stretches: np.ndarray | float,
    shrinks: np.ndarray | float,
    sag_steps: np.ndarray | float,
) -> Margins:
    # The factors are bent by more than float32 rounds, so that margins err on the short side.
    more, less = np.full(len(spreads), 1 + 1e-6), np.full(len(spreads), 1 - 1e-6)
    factors = (
        spreads * more,
        stretches * more,
        per_group(groups, spreads * more, np.maximum),
        per_group(groups, shrinks * less, np.minimum),
        per_group(groups, np.minimum(sag_steps * more, BEYOND_ALL) ** 2, np.maximum),
    )
    return Margins(np.empty(n, np.float32), *(each.astype(np.float32) for each in factors))


@inline
def write_margins(
    margins: Margins, tile: int, buffers: TileBuffers, chosen: int, ranks: Ranks
) -> None:
    spreads = of_own_centers(margins.spreads, buffers)
    uppers = of_own_centers(margins.stretches, buffers) * ranks.uppers
    # sqrt(distance ** 2 - sag ** 2) is at least distance - sag ** 2 / the least distance.
    nearest_other = at_least(ranks.second, ranks)
    closeness = 1.0 / simd.maximum(nearest_other, 1e-3)
    least = simd.tile_floats(np.inf)
    for i in range(chosen):
        lowers = lower_bounds(buffers, i, ranks) - closeness * item(margins.group_sags, i)
        margin = lowers * item(margins.group_shrinks, i) - uppers
        least = simd.minimum(least, margin / (spreads + item(margins.group_spreads, i)))
    store(margins.out, tile * TILE, least)
