"""Greedy k-means++: add, one at a time, the best of a few rows drawn by their cost.

Two passes for each centre would be slow. A pass draws a pool of rows by cost instead, each weighted
to stand for the rows like it, and centres are added from the pool until the objective has fallen so
far that other rows may matter. Small data is its own pool.
"""

import numpy as np

from dkm.kernels.base.rows import as_rows
from dkm.kernels.starts.plusplus import add_centers
from dkm.passes.base import Run
from dkm.passes.draws import Draw, chances, reproducible
from dkm.passes.picks import Picks
from dkm.seeding.request import Request, sample_size

_FALL_PER_POOL = 1 / 4


def plusplus(request: Request) -> Run[np.ndarray]:
    data, journal, k = request.data, request.journal, request.k
    centers = journal.get("chosen")
    if centers is None:
        centers = (yield from _first_row(request)).as_centers(data.space)
    while len(centers) < k:
        centers = np.vstack([centers, (yield from _more_centers(request, centers))])
        journal.save(chosen=centers)
        journal.announce()
    journal.drop("chosen")
    return centers  # type: ignore[no-any-return]


def _first_row(request: Request) -> Run[Picks]:
    if request.data.source.weighted:
        return (yield Draw(1, request.stream("first")))  # type: ignore[no-any-return]
    sample = request.sample()
    return sample.take(request.random("first").integers(len(sample), size=1))


def _more_centers(request: Request, centers: np.ndarray) -> Run[np.ndarray]:
    data, k = request.data, request.k
    size, pool = sample_size(data.source, k, "k-means++"), request.sample("k-means++")
    small = data.is_all(pool, size)
    if not small:
        pool = yield Draw(size, request.stream("pool", len(centers)), centers)
    costs = pool.costs(centers, data.space)
    if not (pool.weights * costs).any():
        # Distinct rows so close that their distance underflows have no cost to be drawn by.
        return centers[:1]
    whole, weights = small or len(pool) < size, pool.weights
    if not whole:
        weights = reproducible(weights / chances(pool, weights * costs))
    chosen = add_centers(
        as_rows(pool.values, weights, data.space),
        costs,
        data.space.metric == "manhattan",
        wanted=k - len(centers),
        n_trials=2 + int(np.log(k)),
        stream=request.stream("next", len(centers)),
        fall=0.0 if whole else _FALL_PER_POOL,
    )
    return pool.take(chosen).as_centers(data.space)
