"""Greedy k-means++, and k-means||: both draw rows in proportion to their cost.

k-means++ adds the best of a few rows at a time. Two passes for each centre would be slow, so a pass
draws a pool of rows by cost instead, each weighted to stand for the rows like it, and centres are
added from the pool until the objective has fallen so far that other rows may matter. Small data is
its own pool. k-means|| draws many rows at a time, and then clusters those into k.
"""

import math

import numpy as np

from dkm.kernels.base.arrays import NO_INDEX
from dkm.kernels.base.random import Numbers, uniform
from dkm.kernels.base.rows import as_rows
from dkm.kernels.starts.plusplus import add_centers
from dkm.passes.base import Run
from dkm.passes.samples import CandidateWeights, Draw, DrawnRows, chances, reproducible
from dkm.seeding.base import Seeding, sample_size
from dkm.seeding.breathing import breathe, cycles_per_epoch
from dkm.seeding.forgy import forgy

_FALL_PER_POOL = 1 / 4
ROUNDS, OVERSAMPLING = 5, 2
_EPOCHS = 60


def plusplus(seeding: Seeding) -> Run[np.ndarray]:
    data, saved, k = seeding.data, seeding.saved, seeding.k
    centers = seeding.saved_centers("chosen")
    if centers is None:
        centers = (yield from _first_row(seeding)).as_centers(data.space)
    while len(centers) < k:
        centers = np.vstack([centers, (yield from _more_centers(seeding, centers))])
        saved.save(chosen=centers)
        saved.report()
    saved.drop("chosen")
    return centers


def _first_row(seeding: Seeding) -> Run[DrawnRows]:
    if seeding.data.source.weighted:
        return (yield Draw(1, seeding.stream("first")))  # type: ignore[no-any-return]
    sample = seeding.sample()
    return sample.take(seeding.random("first").integers(len(sample), size=1))


def _more_centers(seeding: Seeding, centers: np.ndarray) -> Run[np.ndarray]:
    data, k = seeding.data, seeding.k
    size, pool = sample_size(data.source, k, "k-means++"), seeding.sample("k-means++")
    small = data.is_all(pool, size)
    if not small:
        pool = yield Draw(size, seeding.stream("pool", len(centers)), centers)
    costs = pool.costs(centers, data.space)
    if not (pool.weights * costs).any():
        # Distinct rows so close that their distance underflows have no cost to be drawn by.
        return centers[:1]
    whole, weights = small or len(pool) < size, pool.weights
    if not whole:
        weights = reproducible(weights / chances(pool, weights * costs))
    shape = k - len(centers), 2 + int(np.log(k))
    marks = uniform(seeding.stream("next", len(centers)), Numbers(math.prod(shape), 0, NO_INDEX))
    rows, manhattan = as_rows(pool.values, weights, data.space), data.space.metric == "manhattan"
    chosen = add_centers(
        rows, costs, manhattan, marks.reshape(shape), 0.0 if whole else _FALL_PER_POOL
    )
    return pool.take(chosen).as_centers(data.space)


def rounds_of(k: int, draws: float | None, most: int | None) -> tuple[int, int]:
    """Those of k-means||, and the rows that each draws. Fewer than 2k would give a poor start."""
    return min(ROUNDS, ROUNDS if most is None else most), max(OVERSAMPLING * k, int(draws or 0))


def parallel(
    seeding: Seeding, draws: float | None = None, most_rounds: int | None = None
) -> Run[np.ndarray]:
    data, saved, k = seeding.data, seeding.saved, seeding.k
    rounds, count = rounds_of(k, draws, most_rounds)
    spares = yield from forgy(seeding)
    candidates = seeding.saved_centers("drawn")
    candidates = spares[:1] if candidates is None else candidates
    for round_ in range(saved.get("rounds", 0), rounds):
        stream = seeding.stream("round", round_)
        drawn = yield Draw(count, stream, candidates, distinct=True)
        candidates = np.vstack([candidates, drawn.as_centers(data.space)])
        saved.save(drawn=candidates, rounds=round_ + 1)
        saved.report()
    weights = (yield CandidateWeights(candidates, data.summands.weight_rounders())).sum(axis=0)
    saved.drop("drawn", "rounds")
    rows = as_rows(candidates[weights > 0])
    budget = _EPOCHS * cycles_per_epoch(rows.n, k, rows.d)
    return breathe(seeding, rows, weights[weights > 0], budget, spares)
