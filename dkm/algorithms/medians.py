"""k-medians: Lloyd's algorithm for the Manhattan metric, with exact medians as centres.

Each median lies in a bracket. A pass bins the values inside it, and the bin that holds the middle
weight becomes the next bracket, until one value is left.
"""

from itertools import count
from typing import NamedTuple

import numpy as np

from dkm.algorithms.lloyd import end_iteration
from dkm.algorithms.state import Iteration, RunState
from dkm.kernels.sums.exact import to_float
from dkm.kernels.sums.histograms import LEAST, MOST, WEIGHT, new_brackets
from dkm.passes.base import Run
from dkm.passes.dataset import Dataset
from dkm.passes.histograms import Histograms

_MOST_BINS = 1 << 19  # over all clusters and features
_ROUNDS_BY_VALUE = 4


class _Search(NamedTuple):
    """The medians that are not yet known."""

    places: np.ndarray  # among the flattened centres
    low: np.ndarray
    high: np.ndarray
    lead: np.ndarray  # the weight below the bracket less that above it, in exact pieces

    def take(self, chosen: np.ndarray) -> "_Search":
        return _Search(*(each[chosen] for each in self))


def _narrow(search: _Search, bins: np.ndarray) -> tuple[_Search, np.ndarray]:
    """The next brackets, and whether each holds its median at the middle."""
    weights, least, most = bins[..., WEIGHT:], bins[..., LEAST], bins[..., MOST]
    through = weights.cumsum(axis=1)
    balance = search.lead[:, None] + 2 * through - through[:, -1:]  # just above each bin
    filled, tilt, each = least <= most, balance.sum(axis=2), np.arange(len(bins))
    middle = each, (filled & (tilt >= 0)).argmax(axis=1)
    beyond = each, (filled & (tilt > 0)).argmax(axis=1)
    # With exactly half the weight on either side, the median lies midway between two values.
    even = (tilt[middle] == 0) & (tilt[beyond] > 0)
    low = np.where(even, most[middle], least[middle])
    high = np.where(even, least[beyond], most[middle])
    return _Search(search.places, low, high, balance[middle] - weights[middle]), even | (
        low == high
    )


def k_medians(data: Dataset, state: RunState, *, refills: bool = True) -> Run[None]:
    while not state.stop_reason:
        step, empty = yield from _step(data, state.centers)
        yield from end_iteration(data, state, step, empty & refills)


def _step(data: Dataset, centers: np.ndarray) -> Run[tuple[Iteration, np.ndarray]]:
    """Also returns which clusters are empty. Those keep their centres."""
    medians, (k, d), rounders = centers.copy(), centers.shape, data.summands.weight_rounders()

    def histograms(search: _Search, round_: int) -> Histograms:
        unknown = len(search.places)
        n_bins = min(_MOST_BINS // unknown, 2 * np.sqrt(data.n_rows / k))
        brackets = new_brackets((k, d), *search[:3], by_bits=round_ >= _ROUNDS_BY_VALUE)
        shape = unknown, int(np.clip(n_bins, 4, 4096))
        return Histograms(centers, brackets, shape, rounders, with_cost=not round_)

    low, high = np.tile(data.summands.value_range(), k)
    search = _Search(np.arange(k * d), low, high, np.zeros((k * d, len(rounders))))
    counted = yield histograms(search, 0)
    objective, bins = to_float(counted.total_cost), counted.bins
    empty = ~bins[::d, :, WEIGHT:].any(axis=(1, 2))
    wanted = np.repeat(~empty, d)
    for round_ in count(1):
        search, found = _narrow(search, bins)
        known = search.take(wanted & found)
        medians.flat[known.places] = (known.low + known.high) / 2 + 0.0  # never -0.0
        search = search.take(wanted & ~found)
        if not len(search.places):
            break
        bins = (yield histograms(search, round_)).bins
        wanted = np.ones(len(bins), bool)
    return Iteration(medians, objective, None), empty
