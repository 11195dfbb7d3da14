"""Float64 distances between one decoded row and one centre, by direct differences."""

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.jit import inline
from dkm.kernels.base.simd import LANES, floats, load


@inline
def squared_distance(left: np.ndarray, i: int, right: np.ndarray, j: int) -> float:
    """Between `left[i]` and `right[j]`, both padded to whole vectors."""
    width = left.shape[1]
    difference = load(left, i * width) - load(right, j * width)
    if width == LANES:
        return simd.sum_lanes(difference * difference)
    # Two sums take turns, so that one add need not wait for the last.
    total, other = floats(0.0), difference * difference
    for f in range(LANES, width, LANES):
        difference = load(left, i * width + f) - load(right, j * width + f)
        total, other = other + difference * difference, total
    return simd.sum_lanes(total + other)


@inline
def manhattan_distance(left: np.ndarray, i: int, right: np.ndarray, j: int) -> float:
    width = left.shape[1]
    total = floats(0.0)
    for f in range(0, width, LANES):
        total += simd.absolute(load(left, i * width + f) - load(right, j * width + f))
    return simd.sum_lanes(total)


@inline
def distance(values: np.ndarray, i: int, centers: np.ndarray, j: int, manhattan: bool) -> float:
    if manhattan:
        return manhattan_distance(values, i, centers, j)
    return squared_distance(values, i, centers, j)
