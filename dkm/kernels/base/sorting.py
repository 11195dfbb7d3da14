"""Orders that put like things side by side. They affect time alone."""

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.simd import LANES, floats, item, load, put, store

_JUDGED = 64  # points show along which axis a node is widest


@kernel
def _place_by(labels: np.ndarray, starts: np.ndarray, order: np.ndarray) -> None:
    for label in labels:
        put(starts, label + 1, item(starts, label + 1) + 1)
    for label in range(1, len(starts)):
        put(starts, label, item(starts, label) + item(starts, label - 1))
    for row in range(len(labels)):
        place = item(starts, item(labels, row))
        put(order, place, row)
        put(starts, item(labels, row), place + 1)


def order_by(labels: np.ndarray, k: int) -> np.ndarray:
    """A stable `np.argsort` of int32 labels below k, by counting."""
    order = np.empty(len(labels), np.int32)
    _place_by(labels, np.zeros(k + 1, np.int32), order)
    return order


@inline
def _widest_axis(points: np.ndarray, start: int, stop: int) -> int:
    width, axis, most, step = points.shape[1], 0, 0.0, 1 + (stop - start) // _JUDGED
    for f in range(0, width, LANES):
        total = squares = floats(0.0)
        for i in range(start, stop, step):
            offset = load(points, i * width + f) - load(points, start * width + f)
            total, squares = total + offset, squares + offset * offset
        spreads = squares - total * (total * (1 / len(range(start, stop, step))))
        widest = simd.max_lane(spreads)
        if widest > most:
            axis, most = f + simd.lowest_bit(simd.lane_bits(spreads == widest)), widest
    return axis


@inline
def _select(
    points: np.ndarray, order: np.ndarray, axis: int, low: int, nth: int, high: int
) -> None:
    """Hoare's selection: of the points from `low` to `high`, those before `nth` are the least."""
    width = points.shape[1]
    while low < high:
        pivot, i, j = item(points, nth * width + axis), low, high
        while i <= j:
            while item(points, i * width + axis) < pivot:
                i += 1
            while item(points, j * width + axis) > pivot:
                j -= 1
            if i <= j:
                order[i], order[j] = order[j], order[i]
                for f in range(0, width, LANES):
                    held = load(points, i * width + f)
                    store(points, i * width + f, load(points, j * width + f))
                    store(points, j * width + f, held)
                i, j = i + 1, j - 1
        low, high = i if j < nth else low, j if nth < i else high


@kernel
def _split(points: np.ndarray, order: np.ndarray, span: int, size: int) -> None:
    while span > size:
        for start in range(0, len(order) - span // 2, span):
            stop = min(start + span, len(order))
            axis = _widest_axis(points, start, stop)
            _select(points, order, axis, start, start + span // 2, stop - 1)
        span //= 2


def tree_order(points: np.ndarray, size: int) -> np.ndarray:
    """Sort padded points in place as a k-d tree has them, and return where they came from.

    Each aligned run of `size` times a power of two is a node.
    """
    order = np.arange(len(points), dtype=np.int32)
    _split(points, order, size << (len(points) // size).bit_length(), size)
    return order
