"""A fast, rough Hartigan descent on a sample, which costs only as much as its clusters change.

Each row remembers its runner-up cluster. After an epoch, only the clusters that changed are
measured again, and a row is only ever offered to its runner-up. This is not exact, and need not be,
as it only finds a start. It does give the same bits on every CPU.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_empty, aligned_zeros, padded
from dkm.kernels.base.jit import inline, kernel, routine
from dkm.kernels.base.polling import poll
from dkm.kernels.base.rows import Batch, Rows, load_run, new_batch
from dkm.kernels.base.simd import LANES, TILE, floats, item, load, load_tile, put, store

_FARTHEST = 1e14  # in usual sizes of a row; its square still fits in float32
_COLUMNS = 4  # clusters measured at a time
_LEAST_SAVING = 1e-9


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
    origin = np.sort(probes, axis=0)[len(probes) // 2]
    sizes = np.sort(np.abs(probes - origin).max(axis=1))
    # A power of two changes no digit, so the units of the data cannot matter.
    scale = 2.0 ** -max(math.frexp(sizes[len(sizes) // 2] or sizes[-1])[1], -400)
    sideways = aligned_empty(-(-rows.n // TILE), rows.d, TILE, dtype=np.float32)
    sideways[-1] = 0.0
    points = Points(
        aligned_empty(rows.n, rows.width, dtype=np.float32), sideways, weights / weights.mean()
    )
    _fill_points(rows, new_batch(rows), padded(origin), scale, points)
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


class Solution(NamedTuple):
    """Views of one buffer, so that a copy is quick. There are more slots than clusters."""

    buffer: np.ndarray
    sums: np.ndarray  # (slots, width)
    centers: np.ndarray  # (slots, width)
    masses: np.ndarray
    counts: np.ndarray  # 0 for a free slot
    objective: np.ndarray  # (1,)
    labels: np.ndarray
    runners_up: np.ndarray
    staying: np.ndarray  # what each row would save by leaving its cluster
    joining: np.ndarray  # what it would cost in its runner_up


class SearchBuffers(NamedTuple):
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
    sums, centers, labels, runners_up, staying, joining, masses, counts, objective = parts
    return Solution(
        buffer,
        sums.reshape(slots, width),
        centers.reshape(slots, width),
        masses,
        counts.view(np.int64),
        objective,
        labels.view(np.int32),
        runners_up.view(np.int32),
        staying.view(np.float32),
        joining.view(np.float32),
    )


def new_search_buffers(points: Points, slots: int, budget: float) -> SearchBuffers:
    return SearchBuffers(
        np.zeros(slots, np.bool_),
        np.empty(slots + _COLUMNS, np.int32),
        np.empty((slots, points.rows.shape[1]), np.float32),
        np.empty((slots, 2), np.float32),
        np.zeros(1),
        float(budget),
    )


@inline
def add_point(points: Points, now: Solution, row: int, j: int, sign: int) -> None:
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
def move(
    points: Points, now: Solution, buffers: SearchBuffers, row: int, new: int, forced: bool
) -> None:
    """Move a row, if it is forced to or if that lowers the objective."""
    old, weight = item(now.labels, row), item(points.weights, row)
    old_mass, new_mass = item(now.masses, old), item(now.masses, new)
    saving = 0.0
    if item(now.counts, old) > 1 and old_mass > weight:
        saving = old_mass / (old_mass - weight) * square_to(points, row, now.centers, old)
    cost = new_mass / (new_mass + weight) * square_to(points, row, now.centers, new)
    buffers.work[0] += 20 + points.rows.shape[1] / 2
    if forced or cost < saving * (1 - _LEAST_SAVING):
        add_point(points, now, row, old, -1)
        add_point(points, now, row, new, 1)
        now.objective[0] += weight * (cost - saving)
        put(now.labels, row, new)
        put(now.runners_up, row, old)
        buffers.changed[old] = buffers.changed[new] = True
        buffers.work[0] += 30 + points.rows.shape[1]


@inline
def _list_changed(now: Solution, buffers: SearchBuffers) -> int:
    count, width = 0, buffers.rounded.shape[1]
    for j in range(len(buffers.changed)):
        if buffers.changed[j]:
            buffers.changed[j], buffers.listed[count] = False, j
            count += 1
            size = now.counts[j]  # as if all rows weighed the same
            buffers.factors[j, 0] = size / (size - 1) if size > 1 else 0.0
            buffers.factors[j, 1] = size / (size + 1) if size else np.nan  # NaN never wins
            for at in range(j * width, (j + 1) * width, LANES):
                store(buffers.rounded, at, simd.narrow(load(now.centers, at)))
    for filler in range(_COLUMNS if count else 0):
        buffers.listed[count + filler] = buffers.listed[0]
    return count


@inline
def _add_square(total: Any, values: Any, buffers: SearchBuffers, at: int) -> Any:
    difference = values - item(buffers.rounded, at)
    return simd.fused_multiply_add(difference, difference, total)


@routine
def measure(points: Points, now: Solution, buffers: SearchBuffers) -> None:
    """Bring each row's costs up to date with the clusters that have changed."""
    (tiles, d, _), width = points.sideways.shape, points.rows.shape[1]
    count, listed = _list_changed(now, buffers), buffers.listed
    buffers.work[0] += len(points.rows) * (-(-count // _COLUMNS) * _COLUMNS * (d + 8) / 32 + 0.5)
    for tile in range(tiles if count else 0):
        poll(0)
        labels, runners_up = (
            load_tile(now.labels, tile * TILE),
            load_tile(now.runners_up, tile * TILE),
        )
        staying, joining = load_tile(now.staying, tile * TILE), load_tile(now.joining, tile * TILE)
        for i in range(count):
            joining = simd.where(runners_up == item(listed, i), np.inf, joining)
        for first in range(0, count, _COLUMNS):
            a = b = c = e = simd.tile_floats(0.0)
            for f in range(d):
                values = load_tile(points.sideways, (tile * d + f) * TILE)
                a = _add_square(a, values, buffers, item(listed, first) * width + f)
                b = _add_square(b, values, buffers, item(listed, first + 1) * width + f)
                c = _add_square(c, values, buffers, item(listed, first + 2) * width + f)
                e = _add_square(e, values, buffers, item(listed, first + 3) * width + f)
            squares = a, b, c, e
            for i in range(_COLUMNS):
                j = item(listed, first + i)
                staying = simd.where(
                    labels == j, squares[i] * item(buffers.factors, 2 * j), staying
                )
                cost = squares[i] * item(buffers.factors, 2 * j + 1)
                better = (labels != j) & (cost < joining)
                joining, runners_up = (
                    simd.where(better, cost, joining),
                    simd.where(better, j, runners_up),
                )
        store(now.runners_up, tile * TILE, runners_up)
        store(now.staying, tile * TILE, staying)
        store(now.joining, tile * TILE, joining)


@routine
def descend(
    points: Points, now: Solution, buffers: SearchBuffers, least_gain: float, target: float
) -> None:
    """Move rows until an epoch gains next to nothing, or too little to have a hope of `target`."""
    n, gain, last_gain = len(points.rows), np.inf, np.inf
    measure(points, now, buffers)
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
                move(points, now, buffers, row, item(now.runners_up, row), False)
                eager &= eager - 1
        gain, last_gain = before - now.objective[0], gain
        if gain <= 0.0:
            return
        measure(points, now, buffers)
        if buffers.work[0] > 1.5 * buffers.budget:
            return
