"""The centres nearest to each of as many points, in less than quadratic time."""

import numpy as np

from dkm.kernels.base.rows import as_rows
from dkm.kernels.base.sorting import order_by
from dkm.kernels.nearest.finder import Finder, nearest
from dkm.kernels.starts.candidates import Lists, new_lists
from dkm.polling import Pool

_FEW_FEATURES = 12  # for which a tree finds them among all centres
_POOL = 4096  # at least so many centres are searched
_POOL_CELLS = 8  # and so many coarse cells' worth
_AT_ONCE = 1024


def members_of(points: np.ndarray, coarse: np.ndarray) -> list[np.ndarray]:
    """For each coarse centre, the points that it is nearest to."""
    labels = np.concatenate([nearest(as_rows(points[run]), coarse) for run in _runs(len(points))])
    ends = np.bincount(labels, minlength=len(coarse)).cumsum()
    return np.split(order_by(labels, len(coarse)), ends[:-1])


def _runs(n: int) -> list[slice]:
    return [slice(first, first + _AT_ONCE) for first in range(0, n, _AT_ONCE)]


def neighbours(
    points: np.ndarray, centers: np.ndarray, coarse: np.ndarray, count: int, threads: int
) -> Lists:
    """With many centres and features, a point looks only in the coarse cells around its own."""
    (k, d), pool = centers.shape, max(_POOL, _POOL_CELLS * len(centers) // len(coarse))
    count = min(count, k)
    lists = new_lists(np.full(len(points), count))
    out = lists.members[: len(points) * count].reshape(-1, count)
    if k <= 2 * pool or d <= _FEW_FEATURES:
        finder = Finder(centers, count)

        def search(run: slice) -> None:
            out[run] = finder.find(as_rows(points[run]))

        with Pool(threads) as workers:
            list(workers.map(search, _runs(len(points))))
        return lists

    members = members_of(centers, coarse)
    sizes = np.array([len(each) for each in members])

    def search_around(own: np.ndarray, cells: np.ndarray) -> None:
        if len(own):
            enough = np.searchsorted(sizes[cells].cumsum(), pool) + 1
            near = np.concatenate([members[cell] for cell in cells[:enough]])
            out[own] = near[Finder(centers[near], count).find(as_rows(points[own]))]

    by_distance = Finder(coarse, len(coarse)).find(as_rows(coarse))
    owners = members if points is centers else members_of(points, coarse)
    with Pool(threads) as workers:
        list(workers.map(search_around, owners, by_distance))
    return lists
