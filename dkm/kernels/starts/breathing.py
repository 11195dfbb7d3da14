"""Breathing k-means (Fritzke, 2020) with chance in it: add centres where the error is large, take
away the least useful ones, and keep the outcome if it is better."""

from typing import NamedTuple

import numpy as np

from dkm.kernels.base.chance import uniform_at
from dkm.kernels.base.distance import squared_distance
from dkm.kernels.base.jit import inline, kernel, routine
from dkm.kernels.base.simd import LANES, item, load, put, store
from dkm.kernels.starts.local_search import Desk, Solution, book, descend, measure, move
from dkm.kernels.starts.points import Points, square_to

# A descent ends once a sweep gains less than this part of the objective, or of one cluster's.
_ROUGH, _FINE = 0.05, 0.001


class Dice(NamedTuple):
    stream: int
    throws: np.ndarray  # (1,)
    running: np.ndarray  # (n,) scratch
    uses: np.ndarray  # (slots,) scratch


@inline
def _throw(dice: Dice) -> float:
    dice.throws[0] += 1
    return uniform_at(dice.stream, dice.throws[0])


@routine
def _copy(source: Solution, target: Solution) -> None:
    for at in range(0, len(source.buffer) - LANES, LANES):
        store(target.buffer, at, load(source.buffer, at))


@routine
def _restate(points: Points, now: Solution, desk: Desk) -> None:
    """Work everything out afresh from the labels, which clears rounding and stale rivals."""
    for j in range(len(now.counts)):
        now.counts[j], now.masses[j], desk.changed[j] = 0, 0.0, True
        for f in range(now.sums.shape[1]):
            now.sums[j, f] = 0.0
    for row in range(len(points.rows)):
        book(points, now, row, item(now.labels, row), 1)
    total = 0.0
    for row in range(len(points.rows)):
        square = square_to(points, row, now.centers, item(now.labels, row))
        total += item(points.weights, row) * square
    now.objective[0] = total
    desk.work[0] += len(points.rows) * (15 + points.rows.shape[1])
    measure(points, now, desk)


@routine
def _breathe_in(points: Points, now: Solution, desk: Desk, dice: Dice, wanted: int) -> int:
    """Open clusters at rows drawn in proportion to their cost. Returns how many were opened."""
    n, total = len(points.rows), 0.0
    for row in range(n):
        total += item(points.weights, row) * item(now.staying, row)
        put(dice.running, row, total)
    desk.work[0] += 2 * n
    slot = opened = 0
    for _ in range(4 * wanted if total > 0.0 else 0):
        mark, row, stop = _throw(dice) * total, 0, n - 1
        while row < stop:
            middle = (row + stop) // 2
            row, stop = (middle + 1, stop) if dice.running[middle] < mark else (row, middle)
        # One for each cluster at a time, or a lone far group would draw them all.
        if opened < wanted and not desk.changed[now.labels[row]]:
            while now.counts[slot] or desk.changed[slot]:
                slot += 1
            move(points, now, desk, row, slot, True)
            opened += 1
    return opened


@routine
def _breathe_out(
    points: Points, now: Solution, desk: Desk, dice: Dice, wanted: int, whim: float
) -> int:
    """Close the clusters whose rows would lose least, but no two neighbours. Returns how many."""
    uses, closed = dice.uses, 0
    for j in range(len(uses)):
        uses[j] = 0.0 if now.counts[j] else np.inf
    for row in range(len(points.rows)):
        j, loss = item(now.labels, row), item(now.joining, row) - item(now.staying, row)
        put(uses, j, item(uses, j) + item(points.weights, row) * max(loss, 0.0))
    for j in range(len(uses)):
        uses[j] *= 1.0 + whim * _throw(dice) ** 2
    desk.work[0] += 3 * len(points.rows)
    while closed < wanted:
        doomed = 0
        for j in range(len(uses)):
            doomed = j if uses[j] < uses[doomed] else doomed
        if uses[doomed] == np.inf:
            break
        heir = _nearest_other(now, doomed)
        for row in range(len(points.rows)):
            if item(now.labels, row) == doomed:
                rival = item(now.rivals, row)
                home = rival if now.counts[rival] and rival != doomed else heir
                move(points, now, desk, row, home, True)
        uses[doomed] = uses[heir] = np.inf
        closed += 1
        desk.work[0] += len(points.rows) + now.sums.size / 4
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
def _resize(points: Points, now: Solution, desk: Desk, dice: Dice, k: int, whim: float) -> None:
    """Open or close clusters until there are k, or no more can be. Measuring is left for later."""
    while _size(now) != k:
        lack = k - _size(now)
        if lack > 0:
            done = _breathe_in(points, now, desk, dice, lack)
        else:
            done = _breathe_out(points, now, desk, dice, -lack, whim)
        if done == 0 or done == abs(lack):
            return
        descend(points, now, desk, _ROUGH, np.inf)


@routine
def _breathe(points: Points, now: Solution, desk: Desk, dice: Dice, k: int, depth: int) -> None:
    """Deep breaths mend many places at once. Single ones take more chances."""
    if depth > 1 or k < 3 or _throw(dice) < 0.5:
        _resize(points, now, desk, dice, k + depth, 0.0)
        descend(points, now, desk, 100 * _FINE / k, np.inf)
        _resize(points, now, desk, dice, k, 1.0 if depth == 1 else 0.0)
    else:
        _resize(points, now, desk, dice, k - 1, 10.0)
        measure(points, now, desk)
        _resize(points, now, desk, dice, k, 0.0)


@kernel
def search(
    points: Points, best: Solution, now: Solution, desk: Desk, dice: Dice, k: int, patience: int
) -> None:
    """Turn `best.labels` into k good clusters, until the work or the patience runs out."""
    spare, fine = len(best.counts) - k, _FINE / k
    _restate(points, best, desk)
    for size in (k + spare, k):
        _resize(points, best, desk, dice, size, 0.0)
        descend(points, best, desk, _ROUGH, np.inf)
    _restate(points, best, desk)
    descend(points, best, desk, fine, np.inf)
    depth, failures = max(1, spare // 2), 0
    while desk.work[0] < desk.budget and failures < patience and best.objective[0] > 0.0:
        _copy(best, now)
        desk.work[0] += len(now.buffer) / 4
        _breathe(points, now, desk, dice, k, depth)
        descend(points, now, desk, fine, best.objective[0])
        failures += 1
        if now.objective[0] < best.objective[0] * (1 - 1e-7) and _size(now) == k:
            if now.objective[0] < best.objective[0] * (1 - 10 * fine):
                failures = 0
                _restate(points, now, desk)
                descend(points, now, desk, fine, np.inf)
            _copy(now, best)
        else:
            depth = max(1, depth * 2 // 3)
    if desk.work[0] < 1.2 * desk.budget:
        _restate(points, best, desk)
        descend(points, best, desk, fine / 100, np.inf)
