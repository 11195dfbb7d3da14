"""Lloyd's step for the Manhattan metric: centres move to their rows' exact medians.

Each median lies in a bracket. A pass bins the values inside it, and the bin that holds the middle
weight becomes the next bracket, until one value is left.
"""

from itertools import count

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


def _at(array: np.ndarray, bins: np.ndarray) -> np.ndarray:
    return np.take_along_axis(array, bins.reshape(*bins.shape, *[1] * (array.ndim - 2)), axis=2)[
        :, :, 0
    ]


def _narrow(bins: np.ndarray, lead: np.ndarray) -> tuple[np.ndarray, ...]:
    """The next brackets, their `lead`, and whether each holds its median at the middle.

    `lead` is the weight below a bracket less that above it, in exact pieces.
    """
    weights = bins[..., WEIGHT:]
    through = weights.cumsum(axis=2)
    balance = lead[:, :, None] + 2 * through - through[:, :, -1:]  # just above each bin
    filled, tilt = bins[..., LEAST] <= bins[..., MOST], balance.sum(axis=3)
    middle = (filled & (tilt >= 0)).argmax(axis=2)
    low, high = _at(bins[..., LEAST], middle), _at(bins[..., MOST], middle)
    # With exactly half the weight on either side, the median lies midway between two values.
    after = filled & (tilt > 0)
    even = (_at(tilt, middle) == 0) & after.any(axis=2)
    low, high = (
        np.where(even, high, low),
        np.where(even, _at(bins[..., LEAST], after.argmax(axis=2)), high),
    )
    return low, high, _at(balance, middle) - _at(weights, middle), even | (low == high)


class Medians:
    def __init__(self, data: Dataset) -> None:
        self._data = data
        self.state: dict[str, np.ndarray] = {}

    def step(self, centers: np.ndarray) -> Run[tuple[Step, np.ndarray]]:
        """Also returns which clusters are empty. Those keep their centres."""
        data, k, d = self._data, len(centers), self._data.source.n_features
        grid, medians = weight_grid(data.facts), centers.copy()
        n_bins = int(np.clip(min(_MOST_BINS // (k * d), 2 * np.sqrt(data.n_rows / k)), 4, 4096))
        low, high = (
            np.broadcast_to(end[:d], (k, d)) for end in value_range(data.facts, data.space)
        )
        lead, unknown = np.zeros((k, d, len(grid))), np.ones((k, d), bool)
        for round_ in count():
            ends = padded(np.where(unknown, low, np.inf), np.inf), padded(high)
            brackets = Brackets(*ends, round_ >= _ROUNDS_BY_VALUE)
            counted = yield Histograms(centers, brackets, n_bins, grid, with_cost=not round_)
            if not round_:
                objective = to_float(counted.total_cost)
                empty = ~counted.bins[:, 0, :, WEIGHT:].any(axis=(1, 2))
                unknown[empty] = False
            low, high, lead, found = _narrow(counted.bins, lead)
            found &= unknown
            medians[:, :d][found] = (low[found] + high[found]) / 2
            unknown &= ~found
            if not unknown.any():
                break
        return Step(medians, objective, None), empty
