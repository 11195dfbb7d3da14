"""Breathing k-means (Fritzke, 2020) with chance in it: add centres where the error is large, take
away the least useful ones, and keep the outcome if it is better."""

from typing import NamedTuple

import numpy as np

from dkm.kernels.base.distances import squared_distance
from dkm.kernels.base.jit import inline, kernel, routine
from dkm.kernels.base.polling import poll
from dkm.kernels.base.random import Rates, draw_row, new_rates, set_rate, total_rate, uniform_at
from dkm.kernels.base.rows import Rows
from dkm.kernels.base.simd import LANES, item, load, put, store
from dkm.kernels.starts.local_search import (
    Points,
    SearchBuffers,
    Solution,
    add_point,
    descend,
    measure,
    move,
    new_search_buffers,
    new_solution,
    square_to,
)
from dkm.kernels.sums.accumulator import group_means

# A descent ends once an epoch gains less than this part of the objective, or of one cluster's.
_ROUGH, _FINE = 0.05, 0.001


class RandomState(NamedTuple):
    stream: int
    drawn: np.ndarray  # (1,)
    rates: Rates
    uses: np.ndarray  # (slots,) what closing each cluster would cost


@inline
def _next_uniform(random: RandomState) -> float:
    random.drawn[0] += 1
    return uniform_at(random.stream, random.drawn[0])


@routine
def _copy(source: Solution, target: Solution) -> None:
    for at in range(0, len(source.buffer) - LANES, LANES):
        store(target.buffer, at, load(source.buffer, at))


@routine
def _restate(points: Points, now: Solution, buffers: SearchBuffers) -> None:
    """Work everything out afresh from the labels, which clears rounding and stale runners_up."""
    for j in range(len(now.counts)):
        now.counts[j], now.masses[j], buffers.changed[j] = 0, 0.0, True
        for f in range(now.sums.shape[1]):
            now.sums[j, f] = 0.0
    for row in range(len(points.rows)):
        add_point(points, now, row, item(now.labels, row), 1)
    total = 0.0
    for row in range(len(points.rows)):
        square = square_to(points, row, now.centers, item(now.labels, row))
        total += item(points.weights, row) * square
    now.objective[0] = total
    buffers.work[0] += len(points.rows) * (15 + points.rows.shape[1])
    measure(points, now, buffers)


@routine
def _breathe_in(
    points: Points, now: Solution, buffers: SearchBuffers, random: RandomState, wanted: int
) -> int:
    """Open clusters at rows drawn in proportion to their cost. Returns how many were opened."""
    n = len(points.rows)
    for row in range(n):
        set_rate(random.rates, row, item(points.weights, row) * item(now.staying, row))
    total = total_rate(random.rates)
    buffers.work[0] += 2 * n
    slot = opened = 0
    for _ in range(4 * wanted if total > 0.0 else 0):
        row = draw_row(random.rates, _next_uniform(random) * total)
        # One for each cluster at a time, or a lone far group would draw them all.
        if opened < wanted and not buffers.changed[now.labels[row]]:
            while now.counts[slot] or buffers.changed[slot]:
                slot += 1
            move(points, now, buffers, row, slot, True)
            opened += 1
    return opened


@routine
def _breathe_out(
    points: Points,
    now: Solution,
    buffers: SearchBuffers,
    random: RandomState,
    wanted: int,
    noise: float,
) -> int:
    """Close the clusters whose rows would lose least, but no two neighbours. Returns how many."""
    uses, closed = random.uses, 0
    for j in range(len(uses)):
        uses[j] = 0.0 if now.counts[j] else np.inf
    for row in range(len(points.rows)):
        j, loss = item(now.labels, row), item(now.joining, row) - item(now.staying, row)
        put(uses, j, item(uses, j) + item(points.weights, row) * max(loss, 0.0))
    for j in range(len(uses)):
        uses[j] *= 1.0 + noise * _next_uniform(random) ** 2
    buffers.work[0] += 3 * len(points.rows)
    while closed < wanted:
        poll(0)
        weakest = 0
        for j in range(len(uses)):
            weakest = j if uses[j] < uses[weakest] else weakest
        if uses[weakest] == np.inf:
            break
        neighbour = _nearest_other(now, weakest)
        for row in range(len(points.rows)):
            if item(now.labels, row) == weakest:
                runner_up = item(now.runners_up, row)
                target = runner_up if now.counts[runner_up] and runner_up != weakest else neighbour
                move(points, now, buffers, row, target, True)
        uses[weakest] = uses[neighbour] = np.inf
        closed += 1
        buffers.work[0] += len(points.rows) + now.sums.size / 4
    return closed


@inline
def _nearest_other(now: Solution, own: int) -> int:
    nearest, least = own, np.inf
    for j in range(len(now.counts)):
        square = squared_distance(now.centers, own, now.centers, j)
        if j != own and now.counts[j] and square < least:
            nearest, least = j, square
    return nearest


@inline
def _size(now: Solution) -> int:
    size = 0
    for count in now.counts:
        size += count > 0
    return size


@routine
def _resize(
    points: Points, now: Solution, buffers: SearchBuffers, random: RandomState, k: int, noise: float
) -> None:
    """Open or close clusters until there are k, or no more can be. Measuring is left for later."""
    while _size(now) != k:
        lack = k - _size(now)
        if lack > 0:
            done = _breathe_in(points, now, buffers, random, lack)
        else:
            done = _breathe_out(points, now, buffers, random, -lack, noise)
        if done == 0 or done == abs(lack):
            return
        descend(points, now, buffers, _ROUGH, np.inf)


@routine
def _breathe(
    points: Points, now: Solution, buffers: SearchBuffers, random: RandomState, k: int, depth: int
) -> None:
    """Deep breaths mend many places at once. Single ones take more chances."""
    if depth > 1 or k < 3 or _next_uniform(random) < 0.5:
        _resize(points, now, buffers, random, k + depth, 0.0)
        descend(points, now, buffers, 100 * _FINE / k, np.inf)
        _resize(points, now, buffers, random, k, 1.0 if depth == 1 else 0.0)
    else:
        _resize(points, now, buffers, random, k - 1, 10.0)
        measure(points, now, buffers)
        _resize(points, now, buffers, random, k, 0.0)


@kernel
def _search(
    points: Points,
    best: Solution,
    now: Solution,
    buffers: SearchBuffers,
    random: RandomState,
    k: int,
    patience: int,
) -> None:
    """Turn `best.labels` into k good clusters, until the work or the patience runs out."""
    spare, fine = len(best.counts) - k, _FINE / k
    _restate(points, best, buffers)
    for size in (k + spare, k):
        _resize(points, best, buffers, random, size, 0.0)
        descend(points, best, buffers, _ROUGH, np.inf)
    _restate(points, best, buffers)
    descend(points, best, buffers, fine, np.inf)
    depth, failures = max(1, spare // 2), 0
    while buffers.work[0] < buffers.budget and failures < patience and best.objective[0] > 0.0:
        _copy(best, now)
        buffers.work[0] += len(now.buffer) / 4
        _breathe(points, now, buffers, random, k, depth)
        descend(points, now, buffers, fine, best.objective[0])
        failures += 1
        if now.objective[0] < best.objective[0] * (1 - 1e-7) and _size(now) == k:
            if now.objective[0] < best.objective[0] * (1 - 10 * fine):
                failures = 0
                _restate(points, now, buffers)
                descend(points, now, buffers, fine, np.inf)
            _copy(now, best)
        else:
            depth = max(1, depth * 2 // 3)
    if buffers.work[0] < 1.2 * buffers.budget:
        _restate(points, best, buffers)
        descend(points, best, buffers, fine / 100, np.inf)


def search(
    points: Points,
    labels: np.ndarray,
    k: int,
    slots: int,
    budget: float,
    patience: int,
    stream: int,
) -> Solution:
    """From `labels`, or else one cluster. Up to `slots` clusters may be open on the way."""
    best, trial = new_solution(points, slots), new_solution(points, slots)
    best.labels[: len(labels)] = labels
    random = RandomState(stream, np.zeros(1, int), new_rates(len(points.rows)), np.empty(slots))
    _search(points, best, trial, new_search_buffers(points, slots, budget), random, k, patience)
    return best


def centers_of(
    solution: Solution, rows: Rows, points: Points, spares: np.ndarray, spherical: bool = False
) -> np.ndarray:
    """The search saw rounded rows, so the centres are taken afresh from the true ones."""
    used = np.flatnonzero(solution.counts)
    numbers = np.zeros(len(solution.counts), np.int32)
    numbers[used] = np.minimum(np.arange(len(used)), len(spares) - 1)
    labels, weighted = numbers[solution.labels[: rows.n]], rows._replace(weights=points.weights)
    return group_means(weighted, labels, spares, spherical)[0]
