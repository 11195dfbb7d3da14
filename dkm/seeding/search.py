"""`init="auto"`: a global search on a sample, a look for far groups that it missed, then Lloyd on
growing shares of the rows. The effort follows the size of the job, and never the clock."""

import numpy as np

from dkm.algorithms.stopping import Limits
from dkm.kernels.measures import costs_of
from dkm.kernels.rows import as_rows
from dkm.kernels.tracker import nearest
from dkm.passes.base import Run
from dkm.passes.draws import Draw
from dkm.passes.picks import Picks, stack
from dkm.seeding.breathing import breathe, cycles_per_sweep
from dkm.seeding.forgy import distinct_rows
from dkm.seeding.request import ROWS_PER_CLUSTER, Request

REFINING = Limits(max_iter=100, tol=3e-5)
LARGEST_SHARE = 1 / 16
_MOST_SWEEPS, _FEWEST_SWEEPS = 300, 40
_SMALL_JOB_CYCLES, _ANY_JOB_CYCLES = 7e6, 25e6


def _effort(request: Request) -> tuple[Picks, float]:
    """The rows to search, and the cycles to spend: a fraction of what k-means++ would take."""
    k, d = request.k, request.data.source.n_features
    budget = _ANY_JOB_CYCLES + request.data.n_rows * k * (8 + d / 10)
    affordable = int(budget / (_FEWEST_SWEEPS * cycles_per_sweep(1, k, d)))
    sample = request.sample.take(slice(max(affordable, ROWS_PER_CLUSTER * k)))
    return sample, min(
        budget, _SMALL_JOB_CYCLES + _MOST_SWEEPS * cycles_per_sweep(len(sample), k, d)
    )


def search(request: Request) -> Run[np.ndarray]:
    data, journal = request.data, request.journal
    sample, budget = _effort(request)
    centers = journal.get("searched")
    if centers is None:
        spares = (yield from distinct_rows(request)).as_centers(data.space)
        centers = breathe(
            request, sample.rows(data.space), sample.weights, budget, spares, from_scratch=True
        )
        journal.save(searched=centers)
        journal.announce()
    if len(sample) < len(data.sample) or not data.sample_is_all:
        far = yield Draw(max(request.k, len(sample) // 8), request.stream("far"), centers)
        centers = _take_in(request, centers, sample, far, budget / 2)
    journal.drop("searched")
    # In order of position, so that cluster numbers owe nothing to the path of the search.
    return centers[np.lexsort(centers.T[:16][::-1])]  # type: ignore[no-any-return]


def _take_in(
    request: Request, centers: np.ndarray, sample: Picks, far: Picks, budget: float
) -> np.ndarray:
    """Search again with the rows drawn by cost, if they show what the sample did not."""
    fresh = far.take(np.flatnonzero(~np.isin(far.index, sample.index)))
    if not len(fresh):
        return centers
    costs = np.concatenate([_costs(each, centers, request) for each in (sample, fresh)])
    weights = np.concatenate([sample.weights, fresh.weights])
    # Each row stands for the inverse of its chance of being in one draw or the other.
    uniform_chance = len(sample) / request.data.n_rows
    far_chance = -np.expm1(-far.keys[-1] * weights * costs) if len(far) == far.count else costs > 0
    weights /= uniform_chance + (1 - uniform_chance) * far_chance
    errors = weights * costs
    unseen = errors[costs > costs[: len(sample)].max()].sum()
    heavy = (
        errors[weights > 100 * np.median(weights)].sum() if request.data.source.weighted else 0.0
    )
    if max(unseen, heavy) < 0.25 * errors.sum() / request.k:
        return centers
    # Rounding keeps the last bits of `expm1`, which differ between CPUs, out of the result.
    weights = (weights / weights.max()).astype(np.float32).astype(float).clip(1e-30)
    rows = as_rows(stack([sample.values, fresh.values]), None, request.data.space)
    return breathe(request, rows, weights, budget, centers, from_scratch=False)


def _costs(picks: Picks, centers: np.ndarray, request: Request) -> np.ndarray:
    rows = picks.rows(request.data.space)
    return costs_of(rows, nearest(rows, centers), centers, request.data.space.metric == "manhattan")


def refining_shares(request: Request) -> list[float]:
    """A share is worth its passes only if it is well above the one before."""
    rows = request.data.n_rows / len(_effort(request)[0])
    return [share for share, least in ((1 / 256, 16), (LARGEST_SHARE, 3)) if rows * share >= least]
