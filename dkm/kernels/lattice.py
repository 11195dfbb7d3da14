"""Rows and centres rounded to an int16 lattice, where distances are exact integers.

A CPU multiplies int16 twice as fast as float32, and the rows take half the memory. Rounding moves
a point by at most sqrt(d) / 2 steps, so a lattice distance is within sqrt(d) of the true one.
The lattice covers a ball that holds nearly all rows. A row outside it is "wild" and is never
screened. A centre outside it is pulled onto its surface, which keeps lower bounds valid.
"""

from typing import Any, NamedTuple

import numpy as np

from dkm.kernels import simd
from dkm.kernels.arrays import NO_FLOAT32, NO_INT32, aligned_empty, aligned_zeros
from dkm.kernels.distance import squared_distance
from dkm.kernels.instructions import NORM_CAP, WORDS, store_shorts, turn_sideways
from dkm.kernels.jit import inline, kernel, routine
from dkm.kernels.rows import Batch, Rows, load_listed, load_span, new_batch
from dkm.kernels.simd import LANES, TILE, floats, load, store

RADIUS = 31_500.0  # in steps; with rounding on top, scores fit in int32 up to MAX_FEATURES
MAX_FEATURES = 1_000_000
WILD = -1  # stands for the half norm of a wild row
FAR = 1_600_000_000  # a score above that of any real centre
_ROUNDER = 1.5 * 2.0**52  # adding it leaves the nearest integer in the low bits
_PROBES = 256


class Lattice(NamedTuple):
    origin: np.ndarray  # (1, width)
    density: float  # steps per unit
    error: float  # of a distance, in steps


class Tiles(NamedTuple):
    """Lattice rows, TILE at a time, with a pair of features of each row side by side."""

    words: np.ndarray  # per tile: (pairs, TILE) int32. One tile only, if packed on the fly
    half_norms: np.ndarray  # per row
    order: np.ndarray  # the row at each place; empty for the rows' own order
    packed: bool


class Targets(NamedTuple):
    """Centres on a lattice. Centre k is a filler that never wins."""

    words: np.ndarray  # (k + 1, width / 2) int32, negated
    half_norms: np.ndarray
    pulls: np.ndarray  # float32: the steps by which each was pulled in. Empty if none was


@inline
def tile_words(rows: Rows) -> int:
    return (rows.d + 1) // 2 * TILE


@kernel
def _probe(
    rows: Rows, batch: Batch, probes: np.ndarray, origin: np.ndarray, out: np.ndarray
) -> None:
    """Put the mean of the probed rows in `origin`, and their squared distances to it in `out`."""
    for first in range(0, len(probes), batch.size):
        for i in range(load_listed(rows, batch, probes, first, len(probes))):
            for f in range(0, rows.width, LANES):
                share = load(batch.values, i * rows.width + f) * (1.0 / len(probes))
                store(origin, f, load(origin, f) + share)
    for first in range(0, len(probes), batch.size):
        for i in range(load_listed(rows, batch, probes, first, len(probes))):
            out[first + i] = squared_distance(batch.values, i, origin, 0)


def fit_lattice(rows: Rows) -> Lattice:
    """A lattice for these rows, from a few of them. A poor one costs time, never accuracy."""
    batch = new_batch(rows)
    count = min(rows.n, _PROBES)
    probes = (np.arange(count) * 0.6180339887498949 % 1 * rows.n).astype(np.int32)
    if count == rows.n:
        probes = np.arange(count, dtype=np.int32)
    while True:
        origin, squares = aligned_zeros(1, rows.width), np.empty(len(probes))
        _probe(rows, batch, probes, origin, squares)
        largest = squares.max(initial=0.0)
        # A few stray rows must not coarsen the lattice for all the others.
        usual = squares <= largest / 256
        if not 0.98 * count <= np.count_nonzero(usual) < len(probes):
            break
        probes = probes[usual]
    # Below the floor, squares lose bits to underflow, and only direct distances agree with NumPy.
    radius = max((1.01 if count == rows.n else 1.3) * np.sqrt(largest), 1e-140)
    return Lattice(origin, RADIUS / radius, np.sqrt(rows.d) + 0.05)


@inline
def _rounded(point: Any, origin: Any, density: float) -> Any:
    """The nearest lattice point plus _ROUNDER. One beyond int16's range ends up on its edge."""
    shifted = simd.multiply_add(point - origin, density, _ROUNDER)
    return simd.minimum(simd.maximum(shifted, _ROUNDER - 32767), _ROUNDER + 32767)


@routine
def pack_tile(
    rows: Rows, batch: Batch, lattice: Lattice, tiles: Tiles, tile: int, slot: int
) -> None:
    """Round the rows of one tile into slot `slot` of `tiles`."""
    start, stop = tile * TILE, min((tile + 1) * TILE, rows.n)
    at, width = slot * tile_words(rows), rows.width
    for first in range(start, stop, batch.size):
        if tiles.order.size:
            count = load_listed(rows, batch, tiles.order, first, stop)
        else:
            count = load_span(rows, batch, first, stop)
        for f in range(0, width, LANES):
            origin, place = load(lattice.origin, f), at + (f >> 1) * TILE + (first - start) * WORDS
            for i in range(count):
                point = _rounded(load(batch.values, i * width + f), origin, lattice.density)
                store_shorts(tiles.words, place + i * WORDS, simd.bits_of(point))
    norms = simd.tile_integers(0)
    for f in range(0, width, LANES):
        norms = simd.minimum(norms + turn_sideways(tiles.words, at + (f >> 1) * TILE), NORM_CAP)
    inside = norms <= int((RADIUS - lattice.error) ** 2)
    store(tiles.half_norms, slot * TILE, simd.where(inside, norms >> 1, WILD))


def new_tiles(rows: Rows, packed: bool) -> Tiles:
    count = -(-rows.n // TILE) if packed else 1
    # A row's zero padding spills into the next tile, which is packed later, or into this margin.
    words = aligned_empty((count * ((rows.d + 1) // 2) + LANES) * TILE, dtype=np.int32)
    return Tiles(words, aligned_empty(count * TILE, dtype=np.int32), NO_INT32, packed)


@kernel
def pack_tiles(rows: Rows, batch: Batch, lattice: Lattice, tiles: Tiles) -> None:
    for tile in range(-(-rows.n // TILE)):
        pack_tile(rows, batch, lattice, tiles, tile, tile)


@kernel
def _aim(centers: np.ndarray, lattice: Lattice, targets: Targets) -> bool:
    (k, width), any_pulled = centers.shape, False
    for j in range(k):
        steps = np.sqrt(squared_distance(centers, j, lattice.origin, 0)) * lattice.density
        targets.pulls[j] = min((steps - RADIUS) * 1.001 + 0.01, 1e15) if steps > RADIUS else 0.0
        any_pulled |= steps > RADIUS
        density = -lattice.density * min(RADIUS / steps, 1.0)
        norm = floats(0.0)
        for f in range(0, width, LANES):
            point = _rounded(load(centers, j * width + f), load(lattice.origin, f), density)
            store_shorts(targets.words, (j * width + f) >> 1, simd.bits_of(point))
            norm += (point - _ROUNDER) * (point - _ROUNDER)
        targets.half_norms[j] = int(simd.sum_lanes(norm)) >> 1
    for pair in range(width // 2):
        targets.words[k, pair] = 0
    targets.half_norms[k] = FAR
    return any_pulled


def aim(centers: np.ndarray, lattice: Lattice) -> Targets:
    k, width = centers.shape
    words = np.empty((k + 1, width // 2), np.int32)
    targets = Targets(words, np.empty(k + 1, np.int32), np.empty(k, np.float32))
    return targets if _aim(centers, lattice, targets) else Targets(*targets[:2], NO_FLOAT32)
