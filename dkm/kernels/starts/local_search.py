"""A fast, rough Hartigan descent on a sample, which costs only as much as its clusters change.

Each row remembers one rival cluster. After a sweep, only the clusters that changed are measured
again, and a row is only ever offered to its rival. This is not exact, and need not be, as it only
finds a start. It does give the same bits on every CPU.
"""

from typing import Any, NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_zeros
from dkm.kernels.base.jit import inline, routine
from dkm.kernels.base.simd import LANES, TILE, item, load, load_tile, put, store
from dkm.kernels.starts.points import Points, square_to

_COLUMNS = 4  # clusters measured at a time
_LEAST_SAVING = 1e-9


class Solution(NamedTuple):
    """Views of one buffer, so that a copy is quick. There are more slots than clusters."""

    buffer: np.ndarray
    sums: np.ndarray  # (slots, width)
    centers: np.ndarray  # (slots, width)
    masses: np.ndarray
    counts: np.ndarray  # 0 for a free slot
    objective: np.ndarray  # (1,)
    labels: np.ndarray
    rivals: np.ndarray
    staying: np.ndarray  # what each row would save by leaving its cluster
    joining: np.ndarray  # what it would cost in its rival


class Desk(NamedTuple):
    changed: np.ndarray  # (slots,) bool
    listed: np.ndarray  # (slots + _COLUMNS,)
    rounded: np.ndarray  # (slots, width) float32 centres
    factors: np.ndarray  # (slots, 2) float32: Hartigan's, for leaving and for joining
    work: np.ndarray  # (1,) cycles spent, roughly
    budget: float


def new_solution(points: Points, slots: int) -> Solution:
    width, places = points.rows.shape[1], len(points.sideways) * TILE
    sizes = [slots * width] * 2 + [places // 2] * 4 + [slots, slots, 1]
    buffer = aligned_zeros(sum(sizes) + LANES)
    ends = np.cumsum(sizes).tolist()
    parts = (buffer[end - size : end] for size, end in zip(sizes, ends, strict=True))
    sums, centers, labels, rivals, staying, joining, masses, counts, objective = parts
    return Solution(
        buffer,
        sums.reshape(slots, width),
        centers.reshape(slots, width),
        masses,
        counts.view(np.int64),
        objective,
        labels.view(np.int32),
        rivals.view(np.int32),
        staying.view(np.float32),
        joining.view(np.float32),
    )


def new_desk(points: Points, slots: int, budget: float) -> Desk:
    return Desk(
        np.zeros(slots, np.bool_),
        np.empty(slots + _COLUMNS, np.int32),
        np.empty((slots, points.rows.shape[1]), np.float32),
        np.empty((slots, 2), np.float32),
        np.zeros(1),
        float(budget),
    )


@inline
def book(points: Points, now: Solution, row: int, j: int, sign: int) -> None:
    width, weight = points.rows.shape[1], sign * item(points.weights, row)
    count = item(now.counts, j) + sign
    mass = max(item(now.masses, j) + weight, 1e-300) if count else 0.0
    put(now.counts, j, count)
    put(now.masses, j, mass)
    keep, inverse = (1.0, 1.0 / mass) if count else (0.0, 0.0)
    for f in range(0, width, LANES):
        value = simd.to_float64(load(points.rows, row * width + f))
        total = (load(now.sums, j * width + f) + value * weight) * keep
        store(now.sums, j * width + f, total)
        store(now.centers, j * width + f, total * inverse)


@inline
def move(points: Points, now: Solution, desk: Desk, row: int, new: int, forced: bool) -> None:
    """Move a row, if it is forced to or if that lowers the objective."""
    old, weight = item(now.labels, row), item(points.weights, row)
    old_mass, new_mass = item(now.masses, old), item(now.masses, new)
    saving = 0.0
    if item(now.counts, old) > 1 and old_mass > weight:
        saving = old_mass / (old_mass - weight) * square_to(points, row, now.centers, old)
    cost = new_mass / (new_mass + weight) * square_to(points, row, now.centers, new)
    desk.work[0] += 20 + points.rows.shape[1] / 2
    if forced or cost < saving * (1 - _LEAST_SAVING):
        book(points, now, row, old, -1)
        book(points, now, row, new, 1)
        now.objective[0] += weight * (cost - saving)
        put(now.labels, row, new)
        put(now.rivals, row, old)
        desk.changed[old] = desk.changed[new] = True
        desk.work[0] += 30 + points.rows.shape[1]


@inline
def _list_changed(now: Solution, desk: Desk) -> int:
    count, width = 0, desk.rounded.shape[1]
    for j in range(len(desk.changed)):
        if desk.changed[j]:
            desk.changed[j], desk.listed[count] = False, j
            count += 1
            size = now.counts[j]  # as if all rows weighed the same
            desk.factors[j, 0] = size / (size - 1) if size > 1 else 0.0
            desk.factors[j, 1] = size / (size + 1) if size else np.nan  # NaN never wins
            for at in range(j * width, (j + 1) * width, LANES):
                store(desk.rounded, at, simd.narrow(load(now.centers, at)))
    for filler in range(_COLUMNS if count else 0):
        desk.listed[count + filler] = desk.listed[0]
    return count


@inline
def _add_square(total: Any, values: Any, desk: Desk, at: int) -> Any:
    difference = values - item(desk.rounded, at)
    return simd.fused_multiply_add(difference, difference, total)


@routine
def measure(points: Points, now: Solution, desk: Desk) -> None:
    """Bring each row's costs up to date with the clusters that have changed."""
    (tiles, d, _), width = points.sideways.shape, points.rows.shape[1]
    count, listed = _list_changed(now, desk), desk.listed
    desk.work[0] += len(points.rows) * (-(-count // _COLUMNS) * _COLUMNS * (d + 8) / 32 + 0.5)
    for tile in range(tiles if count else 0):
        labels, rivals = load_tile(now.labels, tile * TILE), load_tile(now.rivals, tile * TILE)
        staying, joining = load_tile(now.staying, tile * TILE), load_tile(now.joining, tile * TILE)
        for i in range(count):
            joining = simd.where(rivals == item(listed, i), np.inf, joining)
        for first in range(0, count, _COLUMNS):
            a = b = c = e = simd.tile_floats(0.0)
            for f in range(d):
                values = load_tile(points.sideways, (tile * d + f) * TILE)
                a = _add_square(a, values, desk, item(listed, first) * width + f)
                b = _add_square(b, values, desk, item(listed, first + 1) * width + f)
                c = _add_square(c, values, desk, item(listed, first + 2) * width + f)
                e = _add_square(e, values, desk, item(listed, first + 3) * width + f)
            squares = a, b, c, e
            for i in range(_COLUMNS):
                j = item(listed, first + i)
                staying = simd.where(labels == j, squares[i] * item(desk.factors, 2 * j), staying)
                cost = squares[i] * item(desk.factors, 2 * j + 1)
                better = (labels != j) & (cost < joining)
                joining, rivals = simd.where(better, cost, joining), simd.where(better, j, rivals)
        store(now.rivals, tile * TILE, rivals)
        store(now.staying, tile * TILE, staying)
        store(now.joining, tile * TILE, joining)


@routine
def descend(points: Points, now: Solution, desk: Desk, least_gain: float, target: float) -> None:
    """Sweep until a sweep gains next to nothing, or too little to have a hope of `target`."""
    n, gain, last_gain = len(points.rows), np.inf, np.inf
    measure(points, now, desk)
    while (
        gain > least_gain * now.objective[0]
        and now.objective[0] - 6 * max(gain, last_gain / 4) < target
    ):
        before = now.objective[0]
        for first in range(0, n, TILE):
            eager = simd.lane_bits(load_tile(now.joining, first) < load_tile(now.staying, first))
            eager &= (1 << min(TILE, n - first)) - 1
            while eager:
                row = first + simd.lowest_bit(eager)
                move(points, now, desk, row, item(now.rivals, row), False)
                eager &= eager - 1
        gain, last_gain = before - now.objective[0], gain
        if gain <= 0.0:
            return
        measure(points, now, desk)
        if desk.work[0] > 1.5 * desk.budget:
            return
