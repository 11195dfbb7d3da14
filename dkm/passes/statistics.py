"""The first pass: it counts the rows, and finds their range, fingerprint, moments and a sample."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from dkm.kernels.base.arrays import aligned_zeros
from dkm.kernels.base.rows import as_rows, new_batch
from dkm.kernels.inspection import Ranges, add_moments, survey
from dkm.kernels.sums.exact import piece_bits, rounders_for
from dkm.passes.base import Memo, Pass
from dkm.passes.blocks import Block
from dkm.passes.picks import Picks, pick
from dkm.passes.reading import Reading

# Pieces of sums, by the exponent of their unit. Each is (3, width): see `add_moments`.
Moments = dict[int, np.ndarray]


def exponents(ranges: Ranges) -> tuple[np.ndarray, np.ndarray]:
    """For each feature, (top, low) such that its values are multiples of 2**low below 2**top."""
    top = np.frexp(np.maximum(np.abs(ranges.minimum), np.abs(ranges.maximum)))[1]
    return top, np.where(np.isinf(ranges.finest), top, np.frexp(ranges.finest)[1] - 1)


def _widest(left: Ranges, right: Ranges) -> Ranges:
    return Ranges(
        np.minimum(left.minimum, right.minimum),
        np.maximum(left.maximum, right.maximum),
        np.minimum(left.finest, right.finest),
    )


def _moments(block: Block, ranges: Ranges, weight_ranges: Ranges) -> Moments:
    """The grid is this block's own, but its units are those of every other block's."""
    rows, bits = block.stored_rows, piece_bits(4 * int(np.prod(block.shape)))
    (top, low), (weight_top, weight_low) = exponents(ranges), exponents(weight_ranges)
    highest = max(0, 2 * top.max(), top.max()) + weight_top[0]
    lowest = min(0, 2 * low.min()) + weight_low[0]
    units = bits * np.arange(-(-highest // bits) - 1, lowest // bits - 1, -1)
    grid = np.repeat(rounders_for(units)[:, None], rows.width, axis=1)
    sums = aligned_zeros(3, *grid.shape)
    add_moments(rows, new_batch(rows), grid, sums)
    return {int(unit): sums[:, piece] for piece, unit in enumerate(units)}


@dataclass(frozen=True)
class Facts:
    n_rows: int
    fingerprint: int
    ranges: Ranges
    weight_ranges: Ranges  # in the first column
    moments: Moments
    sample: Picks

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
class Statistics(Pass[Facts]):
    reading: Reading
    sample_size: int
    with_fingerprint: bool
    with_moments: bool = False

    def visit(self, memo: Memo, state: Facts | None, block: Block) -> Facts:
        ranges = block.ranges
        weight_ranges = _UNWEIGHTED
        if block.weights is not None:
            weight_ranges = survey(as_rows(block.weights[:, None]))
        keys = self.reading.sampling_keys(block)
        facts = Facts(
            len(block),
            block.fingerprint() if self.with_fingerprint else 0,
            ranges,
            weight_ranges,
            _moments(block, ranges, weight_ranges) if self.with_moments else {},
            pick(state.sample if state else None, block, keys, self.sample_size),
        )
        return facts if state is None else _join(state, facts, facts.sample)

    @staticmethod
    def merge(left: Facts, right: Facts) -> Facts:
        return _join(left, right, left.sample.merge(right.sample))


def _join(left: Facts, right: Facts, sample: Picks) -> Facts:
    moments = left.moments | right.moments
    for unit in left.moments.keys() & right.moments.keys():
        moments[unit] = left.moments[unit] + right.moments[unit]
    return Facts(
        left.n_rows + right.n_rows,
        left.fingerprint + right.fingerprint,
        _widest(left.ranges, right.ranges),
        _widest(left.weight_ranges, right.weight_ranges),
        moments,
        sample,
    )
