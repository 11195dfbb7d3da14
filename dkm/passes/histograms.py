"""The passes of k-medians."""

from dataclasses import dataclass

import numpy as np

from dkm.kernels.sums.costs import exact_total
from dkm.kernels.sums.histograms import LEAST, MOST, WEIGHT, Brackets, add_to_histograms
from dkm.passes.base import Pass, RunCache
from dkm.passes.blocks import Block
from dkm.passes.scratch import ArrayCache


@dataclass
class _KnownLabels:
    centers: np.ndarray
    by_block: ArrayCache


@dataclass
class BinCounts:
    bins: np.ndarray  # (histograms, bins, entries)
    total_cost: int = 0


@dataclass(frozen=True)
class Histograms(Pass[BinCounts]):
    """Bin the values of each cluster and feature that lie within their bracket."""

    centers: np.ndarray
    brackets: Brackets
    shape: tuple[int, int]  # histograms, and bins in each
    rounders: np.ndarray
    with_cost: bool

    @staticmethod
    def merge(left: BinCounts, right: BinCounts) -> BinCounts:
        bins = left.bins + right.bins
        bins[..., LEAST] = np.minimum(left.bins[..., LEAST], right.bins[..., LEAST])
        bins[..., MOST] = np.maximum(left.bins[..., MOST], right.bins[..., MOST])
        return BinCounts(bins, left.total_cost + right.total_cost)

    def _labels(self, cache: RunCache, block: Block) -> np.ndarray:
        known = cache.get(_KnownLabels)
        if known is None or not np.array_equal(known.centers, self.centers):
            arrays, size = cache.new_arrays(4 * cache.n_rows)
            cache.keep(known := _KnownLabels(self.centers, arrays), size)
        (labels,) = known.by_block.pop(block.number) or [block.nearest(cache.finder(self.centers))]
        known.by_block.put(block.number, labels)
        return labels

    def visit(self, cache: RunCache, state: BinCounts | None, block: Block) -> BinCounts:
        rows, labels = block.rows, self._labels(cache, block)
        if state is None:
            state = BinCounts(np.zeros((*self.shape, WEIGHT + len(self.rounders))))
            state.bins[..., LEAST], state.bins[..., MOST] = np.inf, -np.inf
        add_to_histograms(rows, labels, self.brackets, self.rounders, state.bins)
        if self.with_cost:
            state.total_cost += exact_total(block.costs(labels, self.centers), rows.weights)
        return state
