"""`init="auto"`: a global search on a small stand-in for the data, then Lloyd on growing shares.

The stand-in is all rows if they are few, and otherwise the means of many small cells: of a sample
or, where that has only a few rows for each cluster, of all rows. A draw by cost brings in far
groups that a sample misses. The effort follows the job's size, never the clock.
"""

import numpy as np

from dkm.algorithms.stopping import Limits
from dkm.passes.base import Run
from dkm.passes.draws import Draw, chances, reproducible
from dkm.passes.picks import Picks
from dkm.seeding.breathing import breathe, cycles_per_sweep, settle
from dkm.seeding.cells import cells_of_copies, cells_of_data, cells_of_sample
from dkm.seeding.forgy import distinct_rows
from dkm.seeding.request import ROWS_PER_CLUSTER, Request, sample_size

REFINING = Limits(max_iter=100, tol=1e-5)
LARGEST_SHARE = 1 / 16
_LEAST_GROWTH = {1 / 256: 16, LARGEST_SHARE: 1.5}  # of each share over the sample
_MOST_SWEEPS, _FEWEST_SWEEPS = 200, 40
_SMALL_JOB_CYCLES, _ANY_JOB_CYCLES = 3.5e6, 25e6
_SETUP_CYCLES_PER_VALUE = 25
_THIN = 48  # sampled rows for each cluster
_CELLS_PER_CLUSTER = 4  # of all rows, where the sample is thin
_FEWEST_CELLS, _ROWS_PER_CELL = 12, 6  # of a sample; the first is for each cluster
_CYCLES_WORTH_CELLS = 8e6
_GROWTH_WORTH_SETTLING = 2  # all rows over the sample


def _allowed_cycles(request: Request) -> float:
    """A fraction of what k-means++ would take."""
    data = request.data
    return _ANY_JOB_CYCLES + data.n_rows * request.k * (8 + data.values_per_row / 10)


def _budget(request: Request, n: int, allowed: float) -> float:
    sweep = cycles_per_sweep(n, request.k, request.data.source.n_features)
    return min(max(allowed, sweep * _FEWEST_SWEEPS / 2), _SMALL_JOB_CYCLES + _MOST_SWEEPS * sweep)


def _affordable_rows(request: Request) -> int:
    source, k = request.data.source, request.k
    sweeps = _FEWEST_SWEEPS * cycles_per_sweep(1, k, source.n_features)
    per_row = max(sweeps, _SETUP_CYCLES_PER_VALUE * source.n_features)
    affordable = max(int(_allowed_cycles(request) / per_row), ROWS_PER_CLUSTER * k)
    return min(affordable, sample_size(source, k, "auto"))


def search(request: Request) -> Run[np.ndarray]:
    data, allowed = request.data, _allowed_cycles(request)
    size = _affordable_rows(request)
    sample = data.sample.take(slice(size))
    spares = (yield from distinct_rows(request)).as_centers(data.space)
    budget = _budget(request, len(sample), allowed)
    if data.is_all(sample, size):
        centers = _search_rows(request, sample, spares, budget)
    elif len(sample) < _THIN * request.k:
        count = _CELLS_PER_CLUSTER * request.k
        cells, weights = yield from cells_of_data(request, sample, spares, count)
        centers = breathe(request, cells, weights, _budget(request, cells.n, allowed / 4), spares)
    else:
        centers = yield from _search_sample(request, sample, spares, budget)
    # In order of position, so that cluster numbers owe nothing to the path of the search.
    return centers.take(np.lexsort(centers.T[:16][::-1]), axis=0)


def _search_rows(
    request: Request, rows: Picks, start: np.ndarray, budget: float, *, resume: bool = False
) -> np.ndarray:
    """A long search goes through the rows' cells instead, which gets further in less time."""
    data, count = request.data, min(96 + 24 * request.k, len(rows) // _ROWS_PER_CELL)
    if count < _FEWEST_CELLS * request.k or budget < _CYCLES_WORTH_CELLS:
        return breathe(request, *cells_of_copies(rows, data.space), budget, start, resume=resume)
    cells = cells_of_sample(request, rows, start, count)
    centers = breathe(request, *cells, budget / 4, start, resume=resume)
    if data.n_rows < _GROWTH_WORTH_SETTLING * len(rows):
        return centers
    # Cells blur the boundaries. Mending that here spares iterations, and reads, on all rows.
    return settle(request, rows.rows(data.space), rows.weights, budget, centers)


def _search_sample(
    request: Request, sample: Picks, spares: np.ndarray, budget: float
) -> Run[np.ndarray]:
    journal, centers = request.journal, request.journal.get("searched")
    if centers is None:
        centers = _search_rows(request, sample, spares, budget)
        journal.save(searched=centers)
        journal.announce()
    far = yield Draw(max(request.k, len(sample) // 8), request.stream("far"), centers)
    centers = _take_in(request, centers, sample, far, budget / 2)
    journal.drop("searched")
    return centers


def _take_in(
    request: Request, centers: np.ndarray, sample: Picks, far: Picks, budget: float
) -> np.ndarray:
    """Search again with the rows drawn by cost, if they show what the sample did not."""
    fresh = far.take(np.flatnonzero(~np.isin(far.index, sample.index, assume_unique=True)))
    if not len(fresh):
        return centers
    costs = np.concatenate([each.costs(centers, request.data.space) for each in (sample, fresh)])
    weights = np.concatenate([sample.weights, fresh.weights])
    # Each row stands for the inverse of its chance of being in one draw or the other.
    uniform_chance = len(sample) / request.data.n_rows
    weights /= uniform_chance + (1 - uniform_chance) * chances(far, weights * costs)
    errors = weights * costs
    unseen = errors[costs > costs[: len(sample)].max()].sum()
    heavy = errors[weights > 100 * np.median(weights)].sum() * request.data.source.weighted
    if max(unseen, heavy) < 0.25 * errors.sum() / request.k:
        return centers
    both = sample.followed_by(fresh, reproducible(weights))
    return _search_rows(request, both, centers, budget, resume=True)


def refining_shares(request: Request) -> list[float]:
    """A share is worth its passes only if it is well above the one before."""
    if request.data.n_rows * LARGEST_SHARE < _THIN * 4 * request.k:
        return []  # Lloyd on so few rows for each cluster would undo what the search found
    growth = request.data.n_rows / _affordable_rows(request)
    return [share for share, least in _LEAST_GROWTH.items() if growth * share >= least]
