"""Rows rounded to an int16 lattice, where distances are exact integers.

A CPU multiplies int16 twice as fast as float32, and the rows take half the memory. Rounding moves
a row by at most sqrt(d) / 2 steps. The lattice covers a ball that holds nearly all rows. A row
outside it is "wild", and is always decided by direct distances.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from dkm.kernels import simd
from dkm.kernels.arrays import NO_INT32, aligned_empty, aligned_zeros
from dkm.kernels.decoding import DTYPES, FLOAT64, fits_float32
from dkm.kernels.distance import squared_distance
from dkm.kernels.instructions import NORM_CAP, WORDS, round_rows, turn_sideways
from dkm.kernels.jit import inline, kernel, routine
from dkm.kernels.rows import Batch, Rows, choose, is_as_stored, load_listed, load_picks, new_batch
from dkm.kernels.simd import LANES, TILE, load, store

RADIUS = 31_500.0  # in steps; with rounding on top, scores fit in int32 up to MAX_FEATURES
MAX_FEATURES = 1_000_000
WILD = -1  # stands for the half norm of a wild row
_PROBES = 256
_SPREAD = np.arange(_PROBES) * 0.6180339887498949 % 1  # even, yet in step with no period
# Features packed at a time. Their prefetches are then few enough to overlap with the arithmetic.
_STRETCH = 32
_WORDS_IN_HAND = 1024
_IN_ORDER = np.arange(2 * TILE)


class Lattice(NamedTuple):
    origin: np.ndarray  # (1, width)
    origin_bytes: np.ndarray  # the same, in the type that rows are rounded in
    itemsize: int  # of that type
    density: float  # steps per unit
    error: float  # the most that rounding moves a row, in steps


class Tiles(NamedTuple):
    """Lattice rows, TILE at a time, with a pair of features of each row side by side."""

    words: np.ndarray  # per tile: (pairs, TILE) int32.
    half_norms: np.ndarray  # per row
    order: np.ndarray  # the row at each place; empty for the rows' own order
    packed: bool  # all at once; if not, a few at a time as they are screened


@inline
def tile_words(rows: Rows) -> int:
    return (rows.d + 1) // 2 * TILE


@kernel
def _probe(
    rows: Rows, batch: Batch, probes: np.ndarray, origin: np.ndarray, out: np.ndarray
) -> None:
    """Put the mean of the probed rows in `origin`, and their squared distances to it in `out`."""
    for first in range(0, len(probes), batch.size):
        for i in range(load_listed(rows, batch, probes, first)):
            for f in range(0, rows.width, LANES):
                share = load(batch.values, i * rows.width + f) * (1.0 / len(probes))
                store(origin, f, load(origin, f) + share)
    for first in range(0, len(probes), batch.size):
        for i in range(load_listed(rows, batch, probes, first)):
            out[first + i] = squared_distance(batch.values, i, origin, 0)


def _usual_ball(rows: Rows) -> tuple[np.ndarray, float]:
    """The centre and radius of a ball that holds nearly all rows, judging by a few."""
    batch, count = new_batch(rows), min(rows.n, _PROBES)
    probes = (np.arange(count) if count == rows.n else _SPREAD * rows.n).astype(np.int32)
    while True:
        origin, squares = aligned_zeros(1, rows.width), np.empty(len(probes))
        _probe(rows, batch, probes, origin, squares)
        largest = squares.max(initial=0.0)
        # A few stray rows must not coarsen the lattice for all the others.
        usual = squares <= largest / 256
        if not 0.98 * count <= np.count_nonzero(usual) < len(probes):
            return origin, (1.01 if count == rows.n else 1.3) * math.sqrt(largest)
        probes = probes[usual]


def fit_lattice(rows: Rows) -> Lattice:
    """A poor lattice costs time, never accuracy."""
    origin, radius = _usual_ball(rows)
    single = fits_float32(DTYPES[rows.kind]) and is_as_stored.py_func(rows)
    dtype, least_radius = (np.float32, 1e-30) if single else (np.float64, 1e-140)
    rounded = aligned_zeros(rows.width + LANES, dtype=dtype)
    rounded[: rows.width] = origin[0]
    radius += float(np.linalg.norm(rounded[: rows.width] - origin[0]))
    origin[0] = rounded[: rows.width]
    # Below the least radius, squares lose bits to underflow, or the density overflows.
    density = float(dtype(RADIUS / max(radius, least_radius)))
    # Without a fused multiply-add, float32 may round a coordinate by 0.002 steps first.
    error = 0.502 * math.sqrt(rows.d) + 0.01
    return Lattice(origin, rounded.view(np.uint8), rounded.itemsize, density, error)


@inline
def _turn(words: np.ndarray, start: int, stop: int, norms: Any) -> Any:
    """Finish some features of a tile, and add them to its rows' squared norms."""
    for f in range(start, stop, LANES):
        norms = simd.minimum(norms + turn_sideways(words, (f >> 1) * TILE), NORM_CAP)
    return norms


@inline
def _pack_stored(rows: Rows, batch: Batch, count: int, lattice: Lattice, words: np.ndarray) -> Any:
    norms = simd.tile_integers(0)
    for f in range(0, rows.d, _STRETCH):
        data, columns = rows.data[f * rows.itemsize :], min(_STRETCH, rows.d - f)
        origin, out = lattice.origin_bytes[f * lattice.itemsize :], words[(f >> 1) * TILE :]
        round_rows(
            data, rows.kind, rows.d, columns, batch.picks, count, origin, lattice.density, out
        )
        norms = _turn(words, f, f + columns, norms)
    return norms


@routine
def _round_decoded(batch: Batch, count: int, lattice: Lattice, words: np.ndarray) -> None:
    values, width = batch.values, batch.values.shape[1]
    round_rows(
        values, FLOAT64, width, width, _IN_ORDER, count, lattice.origin, lattice.density, words
    )


@inline
def _pack_tile(
    rows: Rows, batch: Batch, lattice: Lattice, tiles: Tiles, tile: int, slot: int
) -> None:
    """Round the rows of one tile into slot `slot` of `tiles`."""
    start, stop = tile * TILE, min((tile + 1) * TILE, rows.n)
    words = tiles.words[slot * tile_words(rows) :]
    if is_as_stored(rows):
        choose(batch, tiles.order, start, stop - start)
        norms = _pack_stored(rows, batch, stop - start, lattice, words)
    else:
        for first in range(start, stop, batch.size):
            count = min(batch.size, stop - first)
            choose(batch, tiles.order, first, count)
            load_picks(rows, batch, count)
            _round_decoded(batch, count, lattice, words[(first - start) * WORDS :])
        norms = _turn(words, 0, rows.width, simd.tile_integers(0))
    inside = norms <= int((RADIUS - lattice.error) ** 2)
    store(tiles.half_norms, slot * TILE, simd.where(inside, norms >> 1, WILD))


@kernel
def pack_tiles(rows: Rows, batch: Batch, lattice: Lattice, tiles: Tiles, first: int) -> None:
    """Fill the slots with the tiles from `first` on."""
    for slot in range(min(len(tiles.half_norms) // TILE, -(-rows.n // TILE) - first)):
        _pack_tile(rows, batch, lattice, tiles, first + slot, slot)


def new_tiles(rows: Rows, packed: bool) -> Tiles:
    pairs = (rows.d + 1) // 2
    slots = -(-rows.n // TILE) if packed else max(1, _WORDS_IN_HAND // (pairs * TILE))
    # A row's zero padding spills into the next tile, which is packed later, or into this margin.
    words = aligned_empty((slots * pairs + LANES) * TILE, dtype=np.int32)
    return Tiles(words, aligned_empty(slots * TILE, dtype=np.int32), NO_INT32, packed)
