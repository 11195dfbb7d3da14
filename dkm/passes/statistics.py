"""The first pass: it counts the rows, and finds their range, fingerprint, moments and a sample."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from dkm.kernels.base.rows import as_rows
from dkm.kernels.inspection import Ranges, moments, survey
from dkm.passes.base import Pass, RunCache
from dkm.passes.blocks import Block
from dkm.passes.reading import Reading
from dkm.passes.samples import DrawnRows, pick


def _widest(left: Ranges, right: Ranges) -> Ranges:
    return Ranges(
        np.minimum(left.minimum, right.minimum),
        np.maximum(left.maximum, right.maximum),
        np.minimum(left.finest, right.finest),
    )


@dataclass
class Statistics:
    n_rows: int
    fingerprint: int
    ranges: Ranges
    weight_ranges: Ranges  # in the first column
    moments: dict[int, np.ndarray]  # see `kernels.inspection.moments`
    sample: DrawnRows

    def shorten_sample(self, count: int) -> None:
        if count < len(self.sample):
            self.sample = self.sample.take(np.arange(count))  # a slice would hold on to the rest

    def mean_and_deviation(self, d: int) -> tuple[np.ndarray, np.ndarray]:
        pieces = np.stack(list(self.moments.values()), axis=-1)

        def exact(order: int, feature: int) -> Fraction:
            return sum(map(Fraction, filter(None, pieces[order, feature].tolist())), Fraction())

        weight = exact(0, 0)
        means = [exact(1, feature) / weight for feature in range(d)]
        variances = [exact(2, feature) / weight - mean**2 for feature, mean in enumerate(means)]
        return np.array(means, float), np.sqrt(np.array(variances, float).clip(0))


_UNWEIGHTED = Ranges(*np.ones((3, 1)))


@dataclass(frozen=True)
class Survey(Pass[Statistics]):
    reading: Reading
    sample_size: int
    with_fingerprint: bool
    with_moments: bool = False

    def visit(self, cache: RunCache, state: Statistics | None, block: Block) -> Statistics:
        ranges = block.ranges
        weight_ranges = _UNWEIGHTED
        if block.weights is not None:
            weight_ranges = survey(as_rows(block.weights[:, None]))
        keys = self.reading.sampling_keys(block)
        found = Statistics(
            len(block),
            block.fingerprint() if self.with_fingerprint else 0,
            ranges,
            weight_ranges,
            moments(block.stored_rows, ranges, weight_ranges, math.prod(block.shape))
            if self.with_moments
            else {},
            pick(state.sample if state else None, block, keys, self.sample_size),
        )
        return found if state is None else _join(state, found, found.sample)

    @staticmethod
    def merge(left: Statistics, right: Statistics) -> Statistics:
        return _join(left, right, left.sample.merge(right.sample))


def _join(left: Statistics, right: Statistics, sample: DrawnRows) -> Statistics:
    pieces = left.moments | right.moments
    for unit in left.moments.keys() & right.moments.keys():
        pieces[unit] = left.moments[unit] + right.moments[unit]
    return Statistics(
        left.n_rows + right.n_rows,
        left.fingerprint + right.fingerprint,
        _widest(left.ranges, right.ranges),
        _widest(left.weight_ranges, right.weight_ranges),
        pieces,
        sample,
    )
