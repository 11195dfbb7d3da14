"""k-medians: Lloyd's algorithm for the Manhattan metric, with exact medians as centres.

Each median is sought in a bracket around the last one. The values inside it are binned, and the bin
that holds the middle weight becomes the next bracket, until one value is left. Once the values are
few, a pass sends them all, and that is the iteration's last.
"""

import numpy as np

from dkm.algorithms.lloyd import end_iteration
from dkm.algorithms.state import Iteration, RunState
from dkm.kernels.base.arrays import padded
from dkm.kernels.sums.exact import to_float
from dkm.kernels.sums.histograms import (
    MEDIAN_IS_ABOVE,
    MEDIAN_IS_BELOW,
    Brackets,
    Listed,
    add_to_bins,
    keep_inside,
    listed_ties,
    narrow,
    new_bins,
)
from dkm.model import Space
from dkm.passes.base import Run
from dkm.passes.dataset import Dataset
from dkm.passes.histograms import Histograms, Inside

_MOST_BINS = 1 << 19  # over all clusters and features
_CACHED_BINS = 1 << 15  # so many are filled several times faster, which is worth a pass in memory
_ROUNDS_BY_VALUE = 4
_PROBES = 32  # rows and features

Reach = tuple[np.ndarray | float, np.ndarray | float]  # down and up


def k_medians(data: Dataset, state: RunState, *, refills: bool = True) -> Run[None]:
    reach: Reach = -np.inf, np.inf
    while not state.stop_reason:
        step, empty = yield from _step(data, state.centers, reach)
        reach = _reach(step.centers - state.centers)
        yield from end_iteration(data, state, step, empty & refills)


def _reach(moves: np.ndarray) -> Reach:
    """A guess at how far each median may move next. Too short a one costs a pass."""
    shifts = np.abs(moves)
    by_feature = shifts.sum(axis=0) / np.maximum(np.count_nonzero(shifts, axis=0), 1)
    by_cluster = (shifts / np.maximum(by_feature, 1e-300)).mean(axis=1, keepdims=True)
    spread = by_feature * np.maximum(by_cluster + 0.4, 1)
    return np.minimum(moves, 0) - spread, np.maximum(moves, 0) + spread


def _has_many_ties(data: Dataset) -> bool:
    """As counts, pixels and zeros have. Many values then equal their median."""
    some = np.sort(data.sample.take(slice(_PROBES)).as_centers(Space())[:, :_PROBES], axis=0)
    return bool((some[1:] == some[:-1]).sum() > some.size / 20)


def _step(data: Dataset, centers: np.ndarray, reach: Reach) -> Run[tuple[Iteration, np.ndarray]]:
    """Also returns which clusters are empty. Those keep their centres."""
    least, greatest = data.summands.value_range()
    low, high = (np.clip(centers + move, least, greatest) for move in reach)
    search = _Search(centers, low, high, data.summands.weight_rounders())
    inside = yield search.histograms(data, with_cost=True)
    objective, empty = to_float(inside.total_cost), inside.sides.filled == 0
    while True:
        misses = search.narrow(inside)
        misses[empty] = 0
        if misses.any():
            np.copyto(low, least, where=misses & MEDIAN_IS_BELOW > 0)
            np.copyto(high, greatest, where=misses & MEDIAN_IS_ABOVE > 0)
            search.reopen(misses > 0, low, high)
        if not len(search.places):
            return Iteration(search.medians[:, : centers.shape[1]], objective, None), empty
        del inside
        inside = yield search.histograms(data, with_cost=False)


class _Search:
    """The medians of one iteration, and the brackets of those that are not yet known."""

    def __init__(
        self, centers: np.ndarray, low: np.ndarray, high: np.ndarray, rounders: np.ndarray
    ) -> None:
        self._centers, self._rounders, self.medians = centers, rounders, padded(centers)
        numbers, self._rounds = np.zeros(self.medians.shape, np.int32), 0
        self._brackets = Brackets(padded(low, np.inf), padded(high, -np.inf), numbers, False)
        self._number_unknown()

    def _number_unknown(self) -> None:
        low, high, numbers, _ = self._brackets
        self.places = np.flatnonzero(low <= high)
        numbers.ravel()[self.places] = np.arange(len(self.places))
        self._brackets = Brackets(low, high, numbers, self._rounds >= _ROUNDS_BY_VALUE)

    def reopen(self, where: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
        for ends, new in ((self._brackets.low, low), (self._brackets.high, high)):
            np.copyto(ends[:, : new.shape[1]], new, where=where)
        self._rounds = 0
        self._number_unknown()

    def histograms(self, data: Dataset, *, with_cost: bool) -> Histograms:
        plan, unknown = data.runner.plan, len(self.places)
        n_bins = min(_MOST_BINS // unknown, data.n_rows // len(self._centers))
        if plan.resident and not plan.remote:
            n_bins = min(n_bins, max(_CACHED_BINS // unknown, 32))
        shape = unknown, min(max(n_bins, 4), 4096)
        fields = self._centers, self._brackets, shape, self._rounders
        return Histograms(*fields, with_cost, _has_many_ties(data))

    def narrow(self, inside: Inside) -> np.ndarray:
        """As far as a pass's values go. Returns where the brackets missed their medians."""
        misses = np.zeros(self.medians.shape, np.int8)

        def narrow_by(bins: np.ndarray) -> None:
            narrow(self.places, bins, self._brackets, inside.sides.leads, self.medians, misses)
            self._rounds += 1
            self._number_unknown()

        ties = listed_ties(inside.sides, padded(self._centers))
        if inside.bins is not None:
            add_to_bins(ties, self._brackets, self._rounders, inside.bins)
            narrow_by(inside.bins)
            return misses[:, : self._centers.shape[1]]
        nothing = Listed(np.empty(0, np.int32), np.empty(0), np.empty(0))
        listed = Listed(*map(np.concatenate, zip(nothing, *inside.lists, strict=True)))
        while unknown := len(self.places):
            n_bins = min(len(listed.places) // 4, _CACHED_BINS) // unknown
            bins = new_bins(unknown, max(n_bins, 4), self._rounders)
            for each in (listed, ties):
                add_to_bins(each, self._brackets, self._rounders, bins)
            narrow_by(bins)
            listed, ties = (
                each.first(keep_inside(each, self._brackets)) for each in (listed, ties)
            )
        return misses[:, : self._centers.shape[1]]
