"""The Manhattan screen for short rows, which go side by side in place of the centres."""

from typing import NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import whole_tiles
from dkm.kernels.base.jit import kernel
from dkm.kernels.base.rows import Batch, Rows, new_batch
from dkm.kernels.base.simd import TILE, load_tile, put, store, tile_integers
from dkm.kernels.nearest.bounds import present_in
from dkm.kernels.nearest.int16 import PANEL, manhattan_scores
from dkm.kernels.nearest.packed import TiledRows, tiled
from dkm.kernels.nearest.quantizer import FAR
from dkm.kernels.nearest.tiles import OUT_OF_RANGE, pack_from, tile_words

_MOST_STEPS = 32767


class Centers(NamedTuple):
    """In the rows' steps, and in whole panels."""

    words: np.ndarray
    sums: np.ndarray
    listed: np.ndarray


@kernel
def _screen(
    some: TiledRows, batch: Batch, centers: Centers, labels: np.ndarray, unsure: np.ndarray
) -> int:
    """Returns how many rows it has listed as `unsure`."""
    (rows, quantizer, tiles, _), (words, sums, listed) = some, centers
    slots, size, count = len(tiles.half_norms) // TILE, tile_words(rows), 0
    lead = 2 * rows.d + 1 + rows.d // 64  # each term of two distances is off by about a step
    for tile in range(len(labels) // TILE):
        slot = tile % slots
        if slot == 0:
            pack_from(rows, batch, quantizer, tiles, tile)
        best = second = tile_integers(FAR)
        nearest, own = tile_integers(0), tiles.words[slot * size :]
        for first in range(0, len(listed), PANEL):
            scores = manhattan_scores(
                own, size // TILE, 0, words, words.shape[1], sums, listed, first
            )
            for p in range(PANEL):
                nearest = simd.where(scores[p] < best, first + p, nearest)
                second = simd.minimum(second, simd.maximum(best, scores[p]))
                best = simd.minimum(best, scores[p])
        store(labels, tile * TILE, nearest)
        is_outside = load_tile(tiles.half_norms, slot * TILE) == OUT_OF_RANGE
        lanes = simd.lane_bits((second <= best + lead) | is_outside) & present_in(tile, rows.n)
        while lanes:
            put(unsure, count, tile * TILE + simd.lowest_bit(lanes))
            count, lanes = count + 1, lanes & (lanes - 1)
    return count


def screen_short_rows(rows: Rows, centers: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Labels, and the rows whose labels may be wrong. None if a centre is out of range."""
    some, k = tiled(rows, centers, packed=False), len(centers)
    steps = np.rint((centers - some.quantizer.origin) * some.quantizer.density)
    if not np.abs(steps).max() <= _MOST_STEPS:
        return None
    rounded = np.zeros((k + -k % PANEL, rows.width), np.int16)
    rounded[:k] = steps
    sums = rounded.sum(axis=1, dtype=np.int32)
    sums[k:] = FAR
    quantized = Centers(rounded.view(np.int32), sums, np.arange(len(sums), dtype=np.int32))
    labels, unsure = np.empty(whole_tiles(rows.n), np.int32), np.empty(rows.n, np.int32)
    count = _screen(some, new_batch(rows), quantized, labels, unsure)
    return labels[: rows.n], unsure[:count]
