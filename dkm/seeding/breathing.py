"""The global search, on rows that the client holds."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dkm.kernels.base.arrays import NO_INT32
from dkm.kernels.base.rows import Rows
from dkm.kernels.nearest.labels import nearest
from dkm.kernels.starts.breathing import Dice, search
from dkm.kernels.starts.local_search import Solution, new_desk, new_solution
from dkm.kernels.starts.points import Points, new_points
from dkm.seeding.cells import group_means
from dkm.seeding.request import Request

_MOST_VALUES_SEARCHED_TWICE = 2_000_000
_FREE_CYCLES = 3e5  # breaths that take no longer than this in all are always worth trying


def cycles_per_sweep(n: int, k: int, d: int) -> float:
    return n * (k * (d + 8) / 32 + 5)


def _patience(k: int, sweep: float) -> int:
    """Breaths in a row that may fail. Few clusters allow few different ones."""
    return int(min(25 + 5 * k, max(6 + k * k / 2, _FREE_CYCLES / sweep)))


def breathe(
    request: Request,
    rows: Rows,
    weights: np.ndarray,
    budget: float,
    start: np.ndarray,
    *,
    resume: bool = False,
) -> np.ndarray:
    """k centres for weighted rows. `start` fills any gaps, and is where to `resume` from."""
    k = request.k
    points = new_points(rows, start[:: 1 + k // 32], weights)
    labels = nearest(rows, start) if resume else NO_INT32
    slots = k + max(2, k // (8 if resume else 2))
    patience = _patience(k, cycles_per_sweep(rows.n, k, rows.d))

    def attempt(number: int) -> Solution:
        stream = request.stream("breathe", resume, number)
        return _search(points, labels, k, slots, budget, patience, stream)

    if rows.n * rows.d > _MOST_VALUES_SEARCHED_TWICE:
        return _centers(request, rows, points, attempt(0), start)
    # Two searches seldom both end in a poor optimum, and a second core makes one of them free.
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(attempt, 1)
        best = min(attempt(0), second.result(), key=lambda solution: solution.objective[0])
    return _centers(request, rows, points, best, start)


def settle(
    request: Request, rows: Rows, weights: np.ndarray, budget: float, start: np.ndarray
) -> np.ndarray:
    """The local optimum that `start` leads to: a search that takes no breaths."""
    k = request.k
    points = new_points(rows, start[:: 1 + k // 32], weights)
    solution = _search(points, nearest(rows, start), k, k, budget, 0, request.stream("settle"))
    return _centers(request, rows, points, solution, start)


def _search(
    points: Points,
    labels: np.ndarray,
    k: int,
    slots: int,
    budget: float,
    patience: int,
    stream: int,
) -> Solution:
    best, trial = new_solution(points, slots), new_solution(points, slots)
    best.labels[: len(labels)] = labels
    dice = Dice(stream, np.zeros(1, int), np.empty(len(points.rows)), np.empty(slots))
    search(points, best, trial, new_desk(points, slots, budget), dice, k, patience)
    return best


def _centers(
    request: Request, rows: Rows, points: Points, solution: Solution, spares: np.ndarray
) -> np.ndarray:
    """The search saw rounded rows, so the centres are taken afresh from the true ones."""
    used = np.flatnonzero(solution.counts)
    numbers = np.zeros(len(solution.counts), np.int32)
    numbers[used] = np.minimum(np.arange(len(used)), len(spares) - 1)
    labels, weighted = numbers[solution.labels[: rows.n]], rows._replace(weights=points.weights)
    return group_means(weighted, labels, spares, request.data.space.spherical)[0]
