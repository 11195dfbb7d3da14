"""The global search, on rows that the client holds."""

import numpy as np

from dkm.kernels.breathing import Dice, search
from dkm.kernels.doubts import Moves
from dkm.kernels.local_search import new_desk, new_points, new_solution
from dkm.kernels.rows import Rows, new_batch
from dkm.kernels.simd import LANES
from dkm.kernels.totals import new_tally, transfer, update_centers
from dkm.kernels.tracker import nearest
from dkm.seeding.request import Request


def cycles_per_sweep(n: int, k: int, d: int) -> float:
    return n * (k * (d + 8) / 32 + 5)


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
    k, space = request.k, request.data.space
    points = new_points(rows, start[:: 1 + k // 32], weights)
    slots = k + max(2, k // (8 if resume else 2))
    best, trial = new_solution(points, slots), new_solution(points, slots)
    if resume:
        best.labels[: rows.n] = nearest(rows, start)
    dice = Dice(
        request.stream("breathe", resume), np.zeros(1, int), np.empty(rows.n), np.empty(slots)
    )
    search(points, best, trial, new_desk(points, slots, budget), dice, k)

    # The search saw rounded rows, so the centres are taken afresh from the true ones.
    used = np.flatnonzero(best.counts)
    numbers = np.zeros(slots, np.int32)
    numbers[used] = np.arange(len(used)).clip(max=k - 1)
    weighted = rows._replace(weights=points.weights)
    tally = new_tally(plain_grid(rows.width), k)
    transfer(
        weighted,
        new_batch(rows),
        Moves(new=numbers[best.labels[: rows.n]]),
        rows.n,
        np.empty((0, 0)),
        tally,
    )
    centers = start.copy()
    update_centers(tally, space.spherical, centers, np.empty(k))
    return centers


def plain_grid(width: int) -> np.ndarray:
    """With rounders of zero nothing is cut off: plain sums, which is enough in a fixed order."""
    return np.zeros((1, width + LANES))
