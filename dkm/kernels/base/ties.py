"""Near-ties, which go as they would in a naive NumPy program."""

from typing import Any

import numpy as np

from dkm.kernels.base.jit import inline, routine

# Two orders of adding up a distance differ by less than this fraction of it.
NEAR_TIE = 1e-11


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


@routine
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
