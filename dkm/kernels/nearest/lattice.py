"""Rows rounded to an int16 lattice, where distances are exact integers.

A CPU multiplies int16 twice as fast as float32, and the rows take half the memory. Rounding moves
a row by at most sqrt(d) / 2 steps. The lattice covers a ball that holds nearly all rows. A row
outside it is "wild", and is always decided by direct distances.
"""

import math
from typing import NamedTuple

import numpy as np

from dkm.kernels.base.arrays import aligned_zeros
from dkm.kernels.base.decoding import DTYPES, FLOAT64, working_type
from dkm.kernels.base.distance import squared_distance
from dkm.kernels.base.jit import kernel
from dkm.kernels.base.rows import Batch, Rows, is_as_stored, load_listed, new_batch
from dkm.kernels.base.simd import LANES, load, store

RADIUS = 31_500.0  # in steps; with rounding on top, scores fit in int32 up to MAX_FEATURES
BEYOND_ALL = 1e12  # steps: longer than any distance that matters, yet its square fits in float32
MAX_FEATURES = 1_000_000
_PROBES = 256
_SPREAD = np.arange(_PROBES) * 0.6180339887498949 % 1  # even, yet in step with no period


class Lattice(NamedTuple):
    origin: np.ndarray  # (1, width)
    origin_bytes: np.ndarray  # the same, in the type that rows are rounded in
    itemsize: int  # of that type
    density: float  # steps per unit
    error: float  # the most that rounding moves a row, in steps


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


@kernel
def _measure(origin: np.ndarray, centers: np.ndarray, out: np.ndarray) -> None:
    for j in range(len(centers)):
        out[j] = np.sqrt(squared_distance(centers, j, origin, 0))


def _widened(origin: np.ndarray, radius: float, centers: np.ndarray) -> float:
    """A radius that takes in every centre that could win a row.

    A block of sorted rows may lie far from all of them.
    """
    lengths = np.empty(len(centers))
    _measure(origin, centers, lengths)
    return max(radius, min(1.1 * lengths.max(), 1.3 * (lengths.min() + 2 * radius)))


def fit_lattice(rows: Rows, centers: np.ndarray | None = None) -> Lattice:
    """A poor lattice costs time, never accuracy."""
    origin, radius = _usual_ball(rows)
    if centers is not None:
        radius = _widened(origin, radius, centers)
    dtype = working_type(DTYPES[rows.kind if is_as_stored.py_func(rows) else FLOAT64])
    least, most = (1e-30, 1e40) if dtype == np.float32 else (1e-140, np.inf)
    rounded = aligned_zeros(rows.width + LANES, dtype=dtype)
    rounded[: rows.width] = origin[0]
    radius += float(np.linalg.norm(rounded[: rows.width] - origin[0]))
    origin[0] = rounded[: rows.width]
    # Outside these radii squares lose bits to underflow, or the density does not fit its type.
    density = float(dtype.type(RADIUS / min(max(radius, least), most)))
    # Without a fused multiply-add, float32 may round a coordinate by 0.002 steps first.
    error = 0.502 * math.sqrt(rows.d) + 0.01
    return Lattice(origin, rounded.view(np.uint8), rounded.itemsize, density, error)
