"""The rows of a search, centred, scaled and rounded to float32."""

import math
from typing import NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_empty
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.rows import Batch, Rows, load_run, new_batch
from dkm.kernels.base.simd import LANES, TILE, floats, item, load, put, store

_FARTHEST = 1e14  # in usual sizes of a row; its square still fits in float32


class Points(NamedTuple):
    rows: np.ndarray  # (n, width) float32
    sideways: np.ndarray  # (tiles, d, TILE) the same rows
    weights: np.ndarray  # of mean 1


@kernel
def _fill_points(
    rows: Rows, batch: Batch, origin: np.ndarray, scale: float, points: Points
) -> None:
    for first in range(0, rows.n, batch.size):
        for i in range(load_run(rows, batch, first)):
            row = first + i
            for f in range(0, rows.width, LANES):
                value = (load(batch.values, i * rows.width + f) - load(origin, f)) * scale
                value = simd.minimum(simd.maximum(value, -_FARTHEST), _FARTHEST)
                store(points.rows, row * rows.width + f, simd.narrow(value))
            for f in range(rows.d):
                at = (row // TILE * rows.d + f) * TILE + row % TILE
                put(points.sideways, at, item(points.rows, row * rows.width + f))


def new_points(rows: Rows, probes: np.ndarray, weights: np.ndarray) -> Points:
    """Centre and scale rows so that float32 suits most of them, judging by a few distinct ones."""
    origin = np.sort(probes, axis=0)[len(probes) // 2].copy()
    sizes = np.sort(np.abs(probes - origin).max(axis=1))
    # A power of two changes no digit, so the units of the data cannot matter.
    scale = 2.0 ** -max(math.frexp(sizes[len(sizes) // 2] or sizes[-1])[1], -400)
    sideways = aligned_empty(-(-rows.n // TILE), rows.d, TILE, dtype=np.float32)
    sideways[-1] = 0.0
    points = Points(
        aligned_empty(rows.n, rows.width, dtype=np.float32), sideways, weights / weights.mean()
    )
    _fill_points(rows, new_batch(rows), origin, scale, points)
    return points


@inline
def square_to(points: Points, row: int, centers: np.ndarray, j: int) -> float:
    width = points.rows.shape[1]
    total = floats(0.0)
    for f in range(0, width, LANES):
        value = simd.to_float64(load(points.rows, row * width + f))
        difference = value - load(centers, j * width + f)
        total += difference * difference
    return simd.sum_lanes(total)
