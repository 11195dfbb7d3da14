"""The global search, on rows that the client holds."""

import numpy as np

from dkm.kernels.base.arrays import NO_INT32
from dkm.kernels.base.rows import Rows
from dkm.kernels.nearest.finder import nearest
from dkm.kernels.starts.breathing import centers_of, search
from dkm.kernels.starts.local_search import (
    Solution,
    new_points,
)
from dkm.polling import Pool
from dkm.seeding.base import Seeding

_MOST_VALUES_SEARCHED_TWICE = 2_000_000
_FREE_CYCLES = 3e5  # breaths that take no longer than this in all are always worth trying


def cycles_per_epoch(n: int, k: int, d: int) -> float:
    return n * (k * (d + 8) / 32 + 5)


def _patience(k: int, epoch: float) -> int:
    """Breaths in a row that may fail. Few clusters allow few different ones."""
    return int(min(25 + 5 * k, max(6 + k * k / 2, _FREE_CYCLES / epoch)))


def breathe(
    seeding: Seeding,
    rows: Rows,
    weights: np.ndarray,
    budget: float,
    start: np.ndarray,
    *,
    resume: bool = False,
) -> np.ndarray:
    """k centres for weighted rows. `start` fills any gaps, and is where to `resume` from."""
    k, spherical = seeding.k, seeding.data.space.spherical
    points = new_points(rows, start[:: 1 + k // 32], weights)
    labels = nearest(rows, start) if resume else NO_INT32
    slots = k + max(2, k // (8 if resume else 2))
    patience = _patience(k, cycles_per_epoch(rows.n, k, rows.d))

    def attempt(number: int) -> Solution:
        stream = seeding.stream("breathe", resume, number)
        return search(points, labels, k, slots, budget, patience, stream)

    if rows.n * rows.d > _MOST_VALUES_SEARCHED_TWICE:
        return centers_of(attempt(0), rows, points, start, spherical)
    # Two searches seldom both end in a poor optimum, and a second core makes one of them free.
    with Pool(1) as pool:
        second = pool.submit(attempt, 1)
        best = min(attempt(0), second.result(), key=lambda solution: solution.objective[0])
    return centers_of(best, rows, points, start, spherical)


def settle(
    seeding: Seeding, rows: Rows, weights: np.ndarray, budget: float, start: np.ndarray
) -> np.ndarray:
    """The local optimum that `start` leads to: a search that takes no breaths."""
    k = seeding.k
    points = new_points(rows, start[:: 1 + k // 32], weights)
    solution = search(points, nearest(rows, start), k, k, budget, 0, seeding.stream("settle"))
    return centers_of(solution, rows, points, start, seeding.data.space.spherical)
