"""The first pass: it counts the rows, and finds their range, fingerprint, moments and a sample."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dkm.kernels.base.rows import as_rows
from dkm.kernels.inspection import Ranges, moments, survey
from dkm.kernels.sums.exact import rounders_at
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
        """Rounded once, from Python's integers."""
        # A rounder is 0.75 * 2 ** (unit + 53), but units beyond float64's range were clipped.
        units = {unit: math.frexp(rounders_at(np.array(unit)))[1] - 53 for unit in self.moments}
        finest, whole = min(units.values()), np.frompyfunc(int, 1, 1)
        totals: Any = sum(
            whole(np.ldexp(self.moments[key][:, :d], -unit)) << (unit - finest)
            for key, unit in units.items()
        )
        weight, sums, squares = totals[0, 0], totals[1], totals[2]
        variances = (squares * weight - sums * sums) / weight**2
        return (sums / weight).astype(float), np.sqrt(variances.astype(float).clip(0))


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
