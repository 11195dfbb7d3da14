"""Steps that turn a decoded row into a direction."""

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import LANE_NUMBERS
from dkm.kernels.base.jit import inline
from dkm.kernels.base.simd import LANES, floats, load, store


@inline
def subtract_mean(row: np.ndarray, d: int) -> None:
    # Measuring from the first value makes a constant row exactly zero.
    first, total = row[0], floats(0.0)
    for f in range(0, len(row), LANES):
        total += simd.where(load(LANE_NUMBERS, 0) < d - f, load(row, f) - first, 0.0)
    mean = simd.sum_lanes(total) / d
    for f in range(0, len(row), LANES):
        centred = (load(row, f) - first) - mean
        store(row, f, simd.where(load(LANE_NUMBERS, 0) < d - f, centred, 0.0))


@inline
def _length_of(row: np.ndarray) -> float:
    total = floats(0.0)
    for f in range(0, len(row), LANES):
        total += load(row, f) * load(row, f)
    return np.sqrt(simd.sum_lanes(total))


@inline
def normalize(row: np.ndarray) -> float:
    """Scale a row to length 1, unless it is all zeros. Returns the length that it had."""
    length = _length_of(row)
    if length > 0.0:
        for f in range(0, len(row), LANES):
            store(row, f, load(row, f) / length)
    return length
