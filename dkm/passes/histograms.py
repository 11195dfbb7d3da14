"""The passes of k-medians."""

from dataclasses import dataclass

import numpy as np

from dkm.kernels.base.arrays import aligned_empty
from dkm.kernels.base.rows import new_batch
from dkm.kernels.base.simd import LANES
from dkm.kernels.sums.histograms import LEAST, MOST, WEIGHT, Brackets, add_to_histograms
from dkm.kernels.sums.measures import exact_total
from dkm.passes.base import Memo, Pass, costs, label
from dkm.passes.blocks import Block, span_of


@dataclass
class _KnownLabels:
    centers: np.ndarray
    by_block: dict[int, np.ndarray]


@dataclass
class Counted:
    bins: np.ndarray  # (histograms, bins, entries)
    total_cost: int = 0


@dataclass(frozen=True)
class Histograms(Pass[Counted]):
    """Bin the values of each cluster and feature that lie within their bracket."""

    centers: np.ndarray
    brackets: Brackets
    shape: tuple[int, int]  # histograms, and bins in each
    weight_grid: np.ndarray
    with_cost: bool

    @staticmethod
    def merge(left: Counted, right: Counted) -> Counted:
        bins = left.bins + right.bins
        bins[..., LEAST] = np.minimum(left.bins[..., LEAST], right.bins[..., LEAST])
        bins[..., MOST] = np.maximum(left.bins[..., MOST], right.bins[..., MOST])
        return Counted(bins, left.total_cost + right.total_cost)

    def _labels(self, memo: Memo, block: Block) -> np.ndarray:
        known = memo.kept
        if not isinstance(known, _KnownLabels) or not np.array_equal(known.centers, self.centers):
            known = _KnownLabels(self.centers, {})
        key = span_of(block.box, block.shape).start
        labels = known.by_block[key] if key in known.by_block else label(block, self.centers)
        if 4 * memo.n_rows <= memo.allowance:
            known.by_block[key] = labels
            memo.keep(known, 4 * memo.n_rows)
        return labels

    def visit(self, memo: Memo, state: Counted | None, block: Block) -> Counted:
        rows, labels = block.rows, self._labels(memo, block)
        if state is None:
            state = Counted(np.zeros((*self.shape, WEIGHT + len(self.weight_grid))))
            state.bins[..., LEAST], state.bins[..., MOST] = np.inf, -np.inf
        batch, spare = new_batch(rows), aligned_empty(LANES)
        add_to_histograms(rows, batch, labels, self.brackets, self.weight_grid, spare, state.bins)
        if self.with_cost:
            state.total_cost += exact_total(costs(block, labels, self.centers), rows.weights)
        return state
