"""The sums of many clusters, as they are merged and sent: with no copy of them all.

They are an array with a row for each cluster, or several such arrays that are yet to be added up.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dkm.kernels.base.arrays import aligned_zeros

_SMALL_BYTES = 1 << 20  # smaller sums are quicker to add up and to send whole
_VALUES_AT_ONCE = 1 << 17


def cluster_runs(k: int, d: int) -> list[slice]:
    """The clusters, few enough at a time for the CPU's cache."""
    step = max(1, _VALUES_AT_ONCE // d)
    return [slice(first, min(k, first + step)) for first in range(0, k, step)]


class _Term(NamedTuple):
    sums: np.ndarray
    clusters: np.ndarray | None = None  # in rising order, unless all have a row


@dataclass(frozen=True)
class SplitSums:
    shape: tuple[int, ...]
    terms: tuple[_Term, ...]

    def __getitem__(self, run: slice) -> np.ndarray:
        start, stop, _ = run.indices(self.shape[0])
        total = aligned_zeros(stop - start, *self.shape[1:])
        for sums, clusters in self.terms:
            if clusters is None:
                total += sums[run]
            else:
                own = slice(*np.searchsorted(clusters, (start, stop)))
                total[clusters[own] - start] += sums[own]
        return total


Sums = np.ndarray | SplitSums


def _terms(sums: Sums) -> tuple[_Term, ...]:
    return sums.terms if isinstance(sums, SplitSums) else (_Term(sums),)


def _is_small(sums: Sums) -> bool:
    return isinstance(sums, np.ndarray) and sums.nbytes < _SMALL_BYTES


def side_by_side(left: Sums, right: Sums) -> SplitSums:
    """Their total, which holds on to both. An array that both have counts once."""
    terms = {id(term.sums): term for term in (*_terms(left), *_terms(right))}
    return SplitSums(left.shape, tuple(terms.values()))


def joined(left: Sums, right: Sums) -> Sums:
    """The total of sums that stay in memory anyway."""
    return left[:] + right[:] if _is_small(left) else side_by_side(left, right)


def touched_only(sums: Sums) -> Sums:
    """What is sent to another process: without the clusters whose sums are all zero."""
    if _is_small(sums):
        return sums
    k, *rest = sums.shape
    runs, touched = cluster_runs(k, rest[-1]), np.zeros(k, bool)
    for term, clusters in _terms(sums):
        touched[slice(None) if clusters is None else clusters] |= term.any(axis=(1, 2))
    if isinstance(sums, np.ndarray) and touched.all():
        return sums
    clusters = np.flatnonzero(touched)
    kept = np.empty((len(clusters), *rest))
    for run in runs:
        own = slice(*np.searchsorted(clusters, (run.start, run.stop)))
        kept[own] = sums[run][touched[run]]
    return SplitSums(sums.shape, (_Term(kept, clusters),))
