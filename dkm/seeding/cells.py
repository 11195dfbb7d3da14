"""Stand-ins for many rows: the means of small cells, each with the weight of its rows.

Cells form around the given centres, rows at random, and rows drawn by cost, so that a small far
group has one of its own.
"""

import numpy as np

from dkm.algorithms.forecast import standing
from dkm.algorithms.means import first_anchors, means_of, weights_of
from dkm.kernels.base.moves import Moves
from dkm.kernels.base.rows import Rows, as_rows
from dkm.kernels.base.simd import LANES
from dkm.kernels.hashes import hash_rows
from dkm.kernels.nearest.labels import nearest
from dkm.kernels.sums.centers import update_centers
from dkm.kernels.sums.totals import new_tally, transfer
from dkm.model import Space
from dkm.passes.assign import Assign
from dkm.passes.base import Run
from dkm.passes.draws import Draw
from dkm.passes.picks import Picks, first_distinct, smallest
from dkm.seeding.request import Request

Cells = tuple[Rows, np.ndarray]  # their means and weights


def cells_of_data(request: Request, sample: Picks, centers: np.ndarray, count: int) -> Run[Cells]:
    """Of all rows, in two reads."""
    data, k = request.data, request.k
    far = yield Draw(1 + k // 2, request.stream("far"), centers, distinct=True)
    usual = sample.take(slice(k, count - len(far)))
    seeds = np.vstack([centers, usual.as_centers(data.space), far.as_centers(data.space)])
    totals = yield Assign(standing(seeds), first_anchors(data, seeds), None, data.grid)
    means, weights = means_of(data, totals, seeds), weights_of(data, totals)
    del totals, seeds  # each is several times as large as the centres
    yield None
    return _filled(request, means, weights)


def cells_of_sample(request: Request, sample: Picks, centers: np.ndarray, count: int) -> Cells:
    space, weights = request.data.space, sample.weights / sample.weights.max()
    with np.errstate(divide="ignore", over="ignore"):
        keys = request.random("cells").random(len(sample)) / weights / sample.costs(centers, space)
    chosen = sample.take(np.union1d(np.arange(count // 2), smallest(keys, count // 2)))
    seeds = np.vstack([centers, chosen.as_centers(space)])
    seeds = seeds[first_distinct(as_rows(seeds))]
    rows = sample.rows(space)._replace(weights=weights)
    return _filled(request, *group_means(rows, nearest(rows, seeds), seeds))


def cells_of_copies(sample: Picks, space: Space) -> Cells:
    """Equal rows as one. Moving them one at a time seldom pays, even where moving all would."""
    rows = sample.rows(space)
    _, firsts, copies = np.unique(hash_rows(rows), return_index=True, return_inverse=True)
    if len(firsts) == rows.n:
        return rows, sample.weights
    weights = np.bincount(firsts[copies], sample.weights)
    return sample.take(np.flatnonzero(weights)).rows(space), weights[weights > 0]


def _filled(request: Request, means: np.ndarray, weights: np.ndarray) -> Cells:
    return as_rows(means[weights > 0, : request.data.source.n_features]), weights[weights > 0]


def group_means(
    rows: Rows, labels: np.ndarray, otherwise: np.ndarray, spherical: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the mass of each group of weighted rows."""
    # Rounders of zero cut nothing off: plain sums, which are enough in a fixed order.
    tally = new_tally(np.zeros((1, rows.width + LANES)), len(otherwise))
    transfer(rows, Moves(new=labels), tally)
    means, masses = otherwise.copy(), np.empty(len(otherwise))
    update_centers(tally, spherical, means, masses)
    return means, masses
