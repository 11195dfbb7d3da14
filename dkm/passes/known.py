"""The pass before the first, for rows with gaps: which features are known, and their means."""

import math
from dataclasses import dataclass, replace

import numpy as np

from dkm.kernels.base.rows import as_rows
from dkm.kernels.gaps import count_gaps
from dkm.kernels.inspection import moments, survey
from dkm.passes.base import BlockPass
from dkm.passes.blocks import Block
from dkm.passes.gaps import with_data
from dkm.passes.reading import Reading, by_survey, usable_rows


@dataclass(frozen=True)
class Known:
    counts: np.ndarray  # (d,) of the rows that have each feature
    # Exact pieces, (2, d) by their unit, of the known values' weighted sums and of their weights.
    sums: dict[int, np.ndarray]

    def means(self) -> np.ndarray:
        """NaN for a feature that no row of any weight has."""
        totals, weights = (
            np.array([math.fsum(each) for each in pieces.tolist()])
            for pieces in np.stack(list(self.sums.values()), axis=-1)
        )
        return np.divide(totals, weights, out=np.full(len(totals), np.nan), where=weights > 0)


@dataclass(frozen=True)
class FindKnown(BlockPass[Known]):
    reading: Reading
    with_means: bool

    def summarize(self, block: Block) -> Known:
        by_row, by_feature = count_gaps(block.values)
        counts, d = len(block) - by_feature, len(by_feature)
        if (by_row == d).any() and self.with_means:  # a skipped row need have no weight
            block = block.take(np.flatnonzero(by_row < d))
        return Known(counts, self._sums(block, counts) if self.with_means and len(block) else {})

    def _sums(self, block: Block, counts: np.ndarray) -> dict[int, np.ndarray]:
        stored = block.values if block.is_dense else block.values.data
        is_gap = np.isnan(stored)
        known = replace(block, values=with_data(block.values, np.where(is_gap, 0, stored)))
        usable_rows(known, replace(self.reading, check=True, is_ordinary=by_survey))  # or refused
        weights = np.ones(1) if block.weights is None else block.weights
        scope = survey(as_rows(weights[:, None])), math.prod(block.shape)
        found = moments(known.stored_rows, known.ranges, *scope)
        sums = {unit: np.array([each[1], np.zeros(len(counts))]) for unit, each in found.items()}
        if block.weights is None:
            return _added(sums, {0: np.array([np.zeros(len(counts)), counts])})
        gaps = as_rows(with_data(block.values, is_gap.view(np.uint8)), block.weights)
        found = moments(gaps, survey(gaps), *scope)
        return _added(
            sums, {unit: np.array([0 * x[1], x[0, 0] - x[1]]) for unit, x in found.items()}
        )

    @staticmethod
    def merge(left: Known, right: Known) -> Known:
        return Known(left.counts + right.counts, _added(left.sums, right.sums))


def _added(left: dict[int, np.ndarray], right: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
    return left | right | {unit: left[unit] + right[unit] for unit in left.keys() & right.keys()}
