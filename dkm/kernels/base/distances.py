"""Float64 distances by direct differences. Near-ties go as in a naive NumPy program."""

from typing import Any

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import as_centers
from dkm.kernels.base.jit import inline, kernel, routine
from dkm.kernels.base.simd import LANES, floats, load

# Two orders of adding up a distance differ by less than this fraction of it.
NEAR_TIE = 1e-11
_TINY = 1e-150  # the square of a shorter move may underflow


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


@inline
def _term(row: np.ndarray, center: np.ndarray, f: int, manhattan: bool) -> float:
    difference = row[f] - center[f]
    return abs(difference) if manhattan else difference * difference


@inline
def _strided_sum(
    row: np.ndarray, center: np.ndarray, start: int, stop: int, manhattan: bool
) -> float:
    total = 0.0
    for f in range(start, stop, 8):
        total += _term(row, center, f, manhattan)
    return total


@routine
def _leaf_sum(
    row: np.ndarray, center: np.ndarray, start: int, count: int, manhattan: bool
) -> float:
    whole = start + (count & -8)
    total = 0.0
    for half in (start, start + 4):
        four = 0.0
        for pair in (half, half + 2):
            even = _strided_sum(row, center, pair, whole, manhattan)
            four += even + _strided_sum(row, center, pair + 1, whole, manhattan)
        total += four
    for f in range(whole, start + count):
        total += _term(row, center, f, manhattan)
    return total


@kernel
def _pairwise_sum(
    row: np.ndarray, center: np.ndarray, d: int, manhattan: bool, stack: np.ndarray
) -> float:
    """The distance added up in NumPy's order: halve down to 128 terms, then 8 running sums."""
    path = 1  # after the leading 1, a bit for each level: 0 for the left half, 1 for the right
    depth = 0
    while True:
        start, count = 0, d
        for level in range(depth - 1, -1, -1):
            left = (count // 2) & -8
            start, count = (start + left, count - left) if path >> level & 1 else (start, left)
        if count > 128:
            path, depth = 2 * path, depth + 1
            continue
        total = _leaf_sum(row, center, start, count, manhattan)
        while depth and path & 1:
            total += stack[depth]
            path, depth = path >> 1, depth - 1
        if not depth:
            return total
        stack[depth] = total
        path += 1


def new_stack() -> np.ndarray:
    return np.empty(32)


@inline
def wins(
    row: np.ndarray,
    centers: np.ndarray,
    d: int,
    manhattan: bool,
    stack: np.ndarray,
    challenger: tuple[Any, float],
    holder: tuple[Any, float],
) -> bool:
    """Whether one (centre, distance) beats another."""
    if abs(challenger[1] - holder[1]) > NEAR_TIE * challenger[1]:
        return challenger[1] < holder[1]
    if challenger[0] == holder[0]:
        return False
    new = _pairwise_sum(row, centers[challenger[0]], d, manhattan, stack)
    old = _pairwise_sum(row, centers[holder[0]], d, manhattan, stack)
    return new < old or (new == old and challenger[0] < holder[0])


@kernel
def _measure_shifts(old: np.ndarray, new: np.ndarray, out: np.ndarray) -> None:
    for j in range(len(out)):
        shift = np.sqrt(squared_distance(old, j, new, j)) * (1 + 1e-6)
        if shift < _TINY:
            differing = 0
            for at in range(j * old.shape[1], (j + 1) * old.shape[1], LANES):
                differing |= simd.lane_bits(load(old, at) != load(new, at))
            shift = _TINY if differing else 0.0
        out[j] = shift


def shifts_between(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """For each centre: never less than the truth, and zero only if it has not moved."""
    shifts = np.empty(len(old))
    _measure_shifts(as_centers(old), as_centers(new), shifts)
    return shifts
