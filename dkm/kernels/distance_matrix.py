"""The distance from every row to every centre, for `transform`."""

import math
from typing import NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_empty, as_centers
from dkm.kernels.base.distances import squared_distance
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.rows import AS_STORED, Batch, Rows, load_run, new_batch
from dkm.kernels.base.simd import LANES, floats, item, load, put, store
from dkm.kernels.direct import Panels, fill_by_strips, fill_distances, in_strips, new_panels

# With fewer features or centres, float64 costs little beside writing the table.
_LEAST_FEATURES, _LEAST_CENTERS = 48, 17
# Rounding a row to float32 spoils a distance that is much shorter than the row.
_LEAST_SQUARE_RATIO = 1 / 64
_FLOAT32_RANGE = 1e30


class Float32Centers(NamedTuple):
    """Centres, and room for a batch of rows, as float32 `(point - origin) / unit`."""

    origin: np.ndarray
    unit: float
    sideways: np.ndarray
    rows: np.ndarray
    limits: np.ndarray  # the least squared distance that can be trusted, for each row
    squares: np.ndarray


@kernel
def _tabulate(rows: Rows, batch: Batch, panels: Panels, out: np.ndarray) -> None:
    k, spherical = out.shape[1], rows.norm != AS_STORED
    for first in range(0, rows.n, batch.size):
        count = load_run(rows, batch, first)
        fill_distances(panels, batch.values, 0, count)
        for i in range(count):
            found, line = panels.distances[i], out[first + i]
            for j in range(0, 0 if panels.manhattan else k, LANES):
                squares = load(found, j)
                store(found, j, squares * 0.5 if spherical else simd.sqrt(squares))
            for j in range(k):
                put(line, j, item(found, j))


@inline
def _round_row(values: np.ndarray, i: int, rounded: Float32Centers) -> None:
    width, square = values.shape[1], floats(0.0)
    for f in range(0, width, LANES):
        point = (load(values, i * width + f) - load(rounded.origin, f)) * (1 / rounded.unit)
        store(rounded.rows, i * width + f, simd.narrow(point))
        square += point * point
    length = simd.sum_lanes(square)
    limit = length * _LEAST_SQUARE_RATIO + 1 / _FLOAT32_RANGE
    rounded.limits[i] = limit if length < _FLOAT32_RANGE else np.inf


@inline
def _repair(
    values: np.ndarray,
    i: int,
    centers: np.ndarray,
    rounded: Float32Centers,
    spherical: bool,
    line: np.ndarray,
) -> None:
    """Measure again, in float64, the distances of row i that rounding has spoilt."""
    for start in range(0, len(line), LANES):
        spoilt = simd.lane_bits(load(rounded.squares[i], start) <= rounded.limits[i])
        spoilt &= (1 << min(LANES, len(line) - start)) - 1
        while spoilt:
            j = start + simd.lowest_bit(spoilt)
            square = squared_distance(values, i, centers, j)
            line[j] = square * 0.5 if spherical else np.sqrt(square)
            spoilt &= spoilt - 1


@kernel
def _tabulate_float32(
    rows: Rows, batch: Batch, centers: np.ndarray, rounded: Float32Centers, out: np.ndarray
) -> None:
    k, spherical = out.shape[1], rows.norm != AS_STORED
    factor = np.float32(0.5 * rounded.unit**2 if spherical else rounded.unit)
    for first in range(0, rows.n, batch.size):
        count = load_run(rows, batch, first)
        for i in range(count):
            _round_row(batch.values, i, rounded)
        fill_by_strips(rounded.sideways, rounded.rows, 0, count, False, rounded.squares)
        for i in range(count):
            squares, line = rounded.squares[i], out[first + i]
            for j in range(k):
                square = item(squares, j)
                put(line, j, (square if spherical else np.sqrt(square)) * factor)
            _repair(batch.values, i, centers, rounded, spherical, line)


def _rounded(rows: Rows, batch: Batch, centers: np.ndarray) -> Float32Centers | None:
    """None for centres whose spread is too large or too small for float32."""
    origin = centers.mean(axis=0)
    offsets = centers[:, : rows.d] - origin[: rows.d]
    unit = float(np.abs(offsets).max())
    if not 1 / _FLOAT32_RANGE < unit < _FLOAT32_RANGE:
        return None
    unit = 2.0 ** math.frexp(unit)[1]
    sideways = in_strips(offsets / unit, np.float32)
    shapes = batch.values.shape, (batch.size,), (batch.size, sideways[:, 0].size)
    room = (aligned_empty(*shape, dtype=np.float32) for shape in shapes)
    return Float32Centers(origin, unit, sideways, *room)


def fill_distance_matrix(rows: Rows, centers: np.ndarray, manhattan: bool, out: np.ndarray) -> None:
    """Fill `out` (n, k) with distances: Euclidean, Manhattan, or 1 - similarity for unit rows."""
    batch, centers = new_batch(rows, wide=True), as_centers(centers)
    large = rows.d >= _LEAST_FEATURES and len(centers) >= _LEAST_CENTERS
    quick = large and out.dtype == np.float32 and not manhattan
    if quick and (rounded := _rounded(rows, batch, centers)):
        _tabulate_float32(rows, batch, centers, rounded, out)
    else:
        _tabulate(rows, batch, new_panels(rows, batch, centers, manhattan), out)
