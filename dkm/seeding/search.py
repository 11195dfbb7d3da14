"""`init="auto"`: a global search on a few points, then Lloyd on growing shares of the rows.

The points are all rows if they are few, and otherwise a coreset: of a sample or, where that has
only a few rows for each cluster, of all rows. A draw by cost brings in far groups that a sample
misses. The effort follows the job's size, never the clock.
"""

import numpy as np

from dkm.algorithms.state import Stopping
from dkm.passes.base import Run
from dkm.passes.samples import Draw, DrawnRows, chances, reproducible
from dkm.seeding.base import ROWS_PER_CLUSTER, Seeding, sample_size, starts_in_levels
from dkm.seeding.breathing import breathe, cycles_per_epoch, settle
from dkm.seeding.coresets import coreset_of_data, coreset_of_sample, without_copies
from dkm.seeding.forgy import distinct_rows
from dkm.seeding.levels import in_levels

REFINING = Stopping(max_iter=100, tol=1e-5)
LARGEST_SHARE = 1 / 16
_LEAST_GROWTH = {1 / 256: 16, LARGEST_SHARE: 1.5}  # of each share over the sample
_MOST_EPOCHS, _FEWEST_EPOCHS = 200, 40
_SMALL_JOB_CYCLES, _ANY_JOB_CYCLES = 3.5e6, 25e6
_SETUP_CYCLES_PER_VALUE = 25
_THIN = 48  # sampled rows for each cluster
_POINTS_PER_CLUSTER = 4  # of all rows, where the sample is thin
_FEWEST_POINTS, _ROWS_PER_POINT = 12, 6  # of a sample; the first is for each cluster
_CYCLES_WORTH_A_CORESET = 8e6
_GROWTH_WORTH_SETTLING = 2  # all rows over the sample


def _allowed_cycles(seeding: Seeding) -> float:
    """A fraction of what k-means++ would take."""
    data = seeding.data
    return _ANY_JOB_CYCLES + data.n_rows * seeding.k * (8 + data.values_per_row / 10)


def _budget(seeding: Seeding, n: int, allowed: float) -> float:
    epoch = cycles_per_epoch(n, seeding.k, seeding.data.source.n_features)
    return min(max(allowed, epoch * _FEWEST_EPOCHS / 2), _SMALL_JOB_CYCLES + _MOST_EPOCHS * epoch)


def _affordable_rows(seeding: Seeding) -> int:
    source, k = seeding.data.source, seeding.k
    epochs = _FEWEST_EPOCHS * cycles_per_epoch(1, k, source.n_features)
    per_row = max(epochs, _SETUP_CYCLES_PER_VALUE * source.n_features)
    affordable = max(int(_allowed_cycles(seeding) / per_row), ROWS_PER_CLUSTER * k)
    return min(affordable, sample_size(source, k, "auto"))


def search(seeding: Seeding) -> Run[np.ndarray]:
    if starts_in_levels(seeding.data.source, seeding.k):
        return (yield from in_levels(seeding))
    data, allowed = seeding.data, _allowed_cycles(seeding)
    size = _affordable_rows(seeding)
    sample = data.sample.take(slice(size))
    spares = (yield from distinct_rows(seeding)).as_centers(data.space)
    budget = _budget(seeding, len(sample), allowed)
    if data.is_all(sample, size):
        centers = _search_rows(seeding, sample, spares, budget)
    elif len(sample) < _THIN * seeding.k:
        count = _POINTS_PER_CLUSTER * seeding.k
        coreset, weights = yield from coreset_of_data(seeding, sample, spares, count)
        centers = breathe(
            seeding, coreset, weights, _budget(seeding, coreset.n, allowed / 4), spares
        )
    else:
        centers = yield from _search_sample(seeding, sample, spares, budget)
    # In order of position, so that cluster numbers owe nothing to the path of the search.
    return centers.take(np.lexsort(centers.T[:16][::-1]), axis=0)


def _search_rows(
    seeding: Seeding, rows: DrawnRows, start: np.ndarray, budget: float, *, resume: bool = False
) -> np.ndarray:
    """A long search goes through a coreset of the rows instead, which gets further in less time."""
    data, count = seeding.data, min(96 + 24 * seeding.k, len(rows) // _ROWS_PER_POINT)
    if count < _FEWEST_POINTS * seeding.k or budget < _CYCLES_WORTH_A_CORESET:
        return breathe(seeding, *without_copies(rows, data.space), budget, start, resume=resume)
    coreset = coreset_of_sample(seeding, rows, start, count)
    centers = breathe(seeding, *coreset, budget / 4, start, resume=resume)
    if data.n_rows < _GROWTH_WORTH_SETTLING * len(rows):
        return centers
    # A coreset blurs the boundaries. Mending that here spares iterations, and reads, on all rows.
    return settle(seeding, rows.rows(data.space), rows.weights, budget, centers)


def _search_sample(
    seeding: Seeding, sample: DrawnRows, spares: np.ndarray, budget: float
) -> Run[np.ndarray]:
    saved, centers = seeding.saved, seeding.saved_centers("searched")
    if centers is None:
        centers = _search_rows(seeding, sample, spares, budget)
        saved.save(searched=centers)
        saved.report()
    far = yield Draw(max(seeding.k, len(sample) // 8), seeding.stream("far"), centers)
    centers = _with_far_rows(seeding, centers, sample, far, budget / 2)
    saved.drop("searched")
    return centers


def _with_far_rows(
    seeding: Seeding, centers: np.ndarray, sample: DrawnRows, far: DrawnRows, budget: float
) -> np.ndarray:
    """Search again with the rows drawn by cost, if they show what the sample did not."""
    fresh = far.take(np.flatnonzero(~np.isin(far.index, sample.index, assume_unique=True)))
    if not len(fresh):
        return centers
    costs = np.concatenate([each.costs(centers, seeding.data.space) for each in (sample, fresh)])
    weights = np.concatenate([sample.weights, fresh.weights])
    # Each row stands for the inverse of its chance of being in one draw or the other.
    uniform_chance = len(sample) / seeding.data.n_rows
    weights /= uniform_chance + (1 - uniform_chance) * chances(far, weights * costs)
    errors = weights * costs
    unseen = errors[costs > costs[: len(sample)].max()].sum()
    heavy = errors[weights > 100 * np.median(weights)].sum() * seeding.data.source.weighted
    if max(unseen, heavy) < 0.25 * errors.sum() / seeding.k:
        return centers
    both = sample.followed_by(fresh, reproducible(weights))
    return _search_rows(seeding, both, centers, budget, resume=True)


def refining_shares(seeding: Seeding) -> list[float]:
    """A share is worth its passes only if it is well above the one before."""
    if starts_in_levels(seeding.data.source, seeding.k):
        return []
    if seeding.data.n_rows * LARGEST_SHARE < _THIN * 4 * seeding.k:
        return []  # Lloyd on so few rows for each cluster would undo what the search found
    growth = seeding.data.n_rows / _affordable_rows(seeding)
    return [share for share, least in _LEAST_GROWTH.items() if growth * share >= least]
