"""Lloyd's step for the Manhattan metric: centres move to their rows' exact medians.

Each median lies in a bracket. A pass bins the values inside it, and the bin that holds the middle
weight becomes the next bracket, until one value is left.
"""

from itertools import count
from typing import NamedTuple

import numpy as np

from dkm.algorithms.stopping import Step
from dkm.kernels.base.arrays import padded
from dkm.kernels.sums.bins import to_float
from dkm.kernels.sums.histograms import LEAST, MOST, WEIGHT, Brackets
from dkm.passes.base import Run
from dkm.passes.dataset import Dataset
from dkm.passes.grids import value_range, weight_grid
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

    def brackets(self, shape: tuple[int, ...], by_bits: bool) -> Brackets:
        low, high, numbers = np.full(shape, np.inf), np.zeros(shape), np.zeros(shape, np.int32)
        low.flat[self.places], high.flat[self.places] = self.low, self.high
        numbers.flat[self.places] = np.arange(len(self.places))
        return Brackets(low, high, numbers, by_bits)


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


class Medians:
    def __init__(self, data: Dataset) -> None:
        self._data, self._grid = data, weight_grid(data.facts)
        self.state: dict[str, np.ndarray] = {}

    def step(self, centers: np.ndarray) -> Run[tuple[Step, np.ndarray]]:
        """Also returns which clusters are empty. Those keep their centres."""
        medians, d = padded(centers), self._data.source.n_features
        search = self._whole_ranges(*centers.shape)
        counted = yield self._histograms(centers, search, 0)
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
            bins = (yield self._histograms(centers, search, round_)).bins
            wanted = np.ones(len(bins), bool)
        return Step(medians, objective, None), empty

    def _whole_ranges(self, k: int, width: int) -> _Search:
        data, d = self._data, self._data.source.n_features
        low, high = np.tile(value_range(data.facts, data.space)[:, :d], k)
        places = np.arange(k * width).reshape(k, width)[:, :d].ravel()
        return _Search(places, low, high, np.zeros((k * d, len(self._grid))))

    def _histograms(self, centers: np.ndarray, search: _Search, round_: int) -> Histograms:
        unknown = len(search.places)
        n_bins = min(_MOST_BINS // unknown, 2 * np.sqrt(self._data.n_rows / len(centers)))
        brackets = search.brackets(centers.shape, by_bits=round_ >= _ROUNDS_BY_VALUE)
        shape = unknown, int(np.clip(n_bins, 4, 4096))
        return Histograms(centers, brackets, shape, self._grid, with_cost=not round_)
