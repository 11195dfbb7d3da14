"""Coresets: a few weighted points that stand for many rows. Each is the mean of a small cluster.

The clusters form around the given centres, rows at random, and rows drawn by cost, so that a small
far group has one of its own.
"""

import numpy as np

from dkm.algorithms.assignment import assign_once, first_anchors
from dkm.kernels.base.rows import Rows, as_rows
from dkm.kernels.hashes import hash_rows
from dkm.kernels.nearest.finder import nearest
from dkm.kernels.sums.accumulator import group_means
from dkm.model import Space
from dkm.passes.base import Run
from dkm.passes.samples import Draw, DrawnRows, first_distinct, keys_by_cost, smallest
from dkm.seeding.base import Seeding

Coreset = tuple[Rows, np.ndarray]  # the points and their weights


def coreset_of_data(
    seeding: Seeding, sample: DrawnRows, centers: np.ndarray, count: int
) -> Run[Coreset]:
    """Of all rows, in two reads."""
    data, k = seeding.data, seeding.k
    far = yield Draw(1 + k // 2, seeding.stream("far"), centers, distinct=True)
    usual = sample.take(slice(k, count - len(far)))
    seeds = np.vstack([centers, usual.as_centers(data.space), far.as_centers(data.space)])
    sums = yield assign_once(data, seeds, first_anchors(data, seeds))
    means, weights = sums.means(seeds, data.space.spherical), sums.weights(data.source.weighted)
    del sums, seeds, usual, far  # each is as large as the centres, or several times that
    yield None
    return _not_empty(means, weights)


def coreset_of_sample(
    seeding: Seeding, sample: DrawnRows, centers: np.ndarray, count: int
) -> Coreset:
    space, weights = seeding.data.space, sample.weights / sample.weights.max()
    random = seeding.random("cells").random(len(sample))
    keys = keys_by_cost(random, weights, sample.costs(centers, space))
    chosen = sample.take(np.union1d(np.arange(count // 2), smallest(keys, count // 2)))
    seeds = np.vstack([centers, chosen.as_centers(space)])
    seeds = seeds[first_distinct(as_rows(seeds))]
    rows = sample.rows(space)._replace(weights=weights)
    return _not_empty(*group_means(rows, nearest(rows, seeds), seeds))


def without_copies(sample: DrawnRows, space: Space) -> Coreset:
    """Equal rows as one. Moving them one at a time seldom pays, even where moving all would."""
    rows = sample.rows(space)
    _, firsts, copies = np.unique(hash_rows(rows), return_index=True, return_inverse=True)
    if len(firsts) == rows.n:
        return rows, sample.weights
    weights = np.bincount(firsts[copies], sample.weights)
    return sample.take(np.flatnonzero(weights)).rows(space), weights[weights > 0]


def _not_empty(means: np.ndarray, weights: np.ndarray) -> Coreset:
    return as_rows(means[weights > 0]), weights[weights > 0]
