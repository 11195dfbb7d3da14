"""Rows packed into tiles of int16, which is how the screen reads them."""

from typing import Any, NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import NO_INT32, aligned_empty
from dkm.kernels.base.decoding import FLOAT64
from dkm.kernels.base.jit import inline, kernel, routine
from dkm.kernels.base.rows import (
    Batch,
    Rows,
    choose_listed,
    choose_run,
    is_as_stored,
    load_picks,
    new_batch,
)
from dkm.kernels.base.simd import LANES, TILE, store
from dkm.kernels.nearest.int16 import NORM_CAP, WORDS, round_rows, turn_sideways
from dkm.kernels.nearest.quantizer import RADIUS, Quantizer

OUT_OF_RANGE = -1  # stands for the half norm of such a row
# Features packed at a time. Their prefetches are then few enough to overlap with the arithmetic.
_STRETCH = 32
_WORDS_AT_ONCE = 4096  # packed by one call, where rows are packed as they are screened
_IN_ORDER = np.arange(2 * TILE)


class Tiles(NamedTuple):
    """Quantised rows, TILE at a time, with a pair of features of each row side by side."""

    words: np.ndarray  # per tile: (pairs, TILE) int32
    half_norms: np.ndarray  # per row
    order: np.ndarray  # the row at each place; empty for the rows' own order
    packed: bool  # all at once; if not, a few at a time as they are screened


@inline
def tile_words(rows: Rows) -> int:
    return (rows.d + 1) // 2 * TILE


@inline
def _turn(words: np.ndarray, start: int, stop: int, norms: Any) -> Any:
    """Finish some features of a tile, and add them to its rows' squared norms."""
    for f in range(start, stop, LANES):
        norms = simd.minimum(norms + turn_sideways(words, (f >> 1) * TILE), NORM_CAP)
    return norms


@inline
def _pack_stored(
    rows: Rows, batch: Batch, count: int, quantizer: Quantizer, words: np.ndarray
) -> Any:
    norms = simd.tile_integers(0)
    for f in range(0, rows.d, _STRETCH):
        data, columns = rows.data[f * rows.itemsize :], min(_STRETCH, rows.d - f)
        origin, out = quantizer.origin_bytes[f * quantizer.itemsize :], words[(f >> 1) * TILE :]
        round_rows(
            data, rows.kind, rows.d, columns, batch.picks, count, origin, quantizer.density, out
        )
        norms = _turn(words, f, f + columns, norms)
    return norms


@routine
def _round_decoded(batch: Batch, count: int, quantizer: Quantizer, words: np.ndarray) -> None:
    values, width = batch.values, batch.values.shape[1]
    round_rows(
        values, FLOAT64, width, width, _IN_ORDER, count, quantizer.origin, quantizer.density, words
    )


@inline
def _choose(batch: Batch, order: np.ndarray, first: int, count: int) -> None:
    if order.size:
        choose_listed(batch, order, first, count)
    else:
        choose_run(batch, first, count)


@inline
def _pack_tile(
    rows: Rows, batch: Batch, quantizer: Quantizer, tiles: Tiles, tile: int, slot: int
) -> None:
    """Round the rows of one tile into slot `slot` of `tiles`."""
    start, stop = tile * TILE, min((tile + 1) * TILE, rows.n)
    words = tiles.words[slot * tile_words(rows) :]
    if is_as_stored(rows):
        _choose(batch, tiles.order, start, stop - start)
        norms = _pack_stored(rows, batch, stop - start, quantizer, words)
    else:
        for first in range(start, stop, batch.size):
            count = min(batch.size, stop - first)
            _choose(batch, tiles.order, first, count)
            load_picks(rows, batch, count)
            _round_decoded(batch, count, quantizer, words[(first - start) * WORDS :])
        norms = _turn(words, 0, rows.width, simd.tile_integers(0))
    inside = norms <= int((RADIUS - quantizer.error) ** 2)
    store(tiles.half_norms, slot * TILE, simd.where(inside, norms >> 1, OUT_OF_RANGE))


@kernel
def pack_from(rows: Rows, batch: Batch, quantizer: Quantizer, tiles: Tiles, first: int) -> None:
    """Fill the slots with the tiles from `first` on."""
    for slot in range(min(len(tiles.half_norms) // TILE, -(-rows.n // TILE) - first)):
        _pack_tile(rows, batch, quantizer, tiles, first + slot, slot)


def pack_tiles(rows: Rows, quantizer: Quantizer, tiles: Tiles) -> None:
    pack_from(rows, new_batch(rows), quantizer, tiles, 0)


def new_tiles(rows: Rows, packed: bool) -> Tiles:
    pairs = (rows.d + 1) // 2
    slots = -(-rows.n // TILE) if packed else max(1, _WORDS_AT_ONCE // (pairs * TILE))
    # A row's zero padding spills into the next tile, which is packed later, or into this margin.
    words = aligned_empty((slots * pairs + LANES) * TILE, dtype=np.int32)
    return Tiles(words, aligned_empty(slots * TILE, dtype=np.int32), NO_INT32, packed)
