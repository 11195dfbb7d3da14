"""The passes of k-medians."""

from dataclasses import dataclass, field

import numpy as np

from dkm.kernels.base.arrays import as_centers
from dkm.kernels.sums.costs import exact_total
from dkm.kernels.sums.histograms import (
    LEAST,
    MOST,
    Brackets,
    Listed,
    Sides,
    add_to_bins,
    list_inside,
    new_bins,
    new_sides,
)
from dkm.passes.base import Pass, RunCache
from dkm.passes.blocks import Block
from dkm.passes.scratch import ArrayCache

_MOST_LISTED = 1 << 19  # values


@dataclass
class _KnownLabels:
    centers: np.ndarray
    by_block: ArrayCache


@dataclass
class Inside:
    """The values within the brackets: listed while they are few, and otherwise binned."""

    sides: Sides
    total_cost: int = 0
    lists: list[Listed] = field(default_factory=list)
    bins: np.ndarray | None = None  # (histograms, bins, entries)


@dataclass(frozen=True)
class Histograms(Pass[Inside]):
    """Collect the values of each cluster and feature that lie within their bracket."""

    centers: np.ndarray
    brackets: Brackets
    shape: tuple[int, int]  # histograms, and bins in each
    rounders: np.ndarray
    with_cost: bool
    counts_ties: bool  # with the centres, in place of listing them

    def merge(self, left: Inside, right: Inside) -> Inside:  # type: ignore[override]
        one, other = left.sides, right.sides
        sides = Sides(one.leads + other.leads, one.ties + other.ties, one.filled | other.filled)
        both = Inside(sides, left.total_cost + right.total_cost, left.lists + right.lists)
        if left.bins is not None and right.bins is not None:
            both.bins = left.bins + right.bins
            for entry, join in ((LEAST, np.minimum), (MOST, np.maximum)):
                join(left.bins[..., entry], right.bins[..., entry], out=both.bins[..., entry])
        elif (bins := right.bins if left.bins is None else left.bins) is not None:
            both.bins = bins.copy()
        self._bin_if_many(both)
        return both

    def _bin_if_many(self, inside: Inside) -> None:
        if inside.bins is None and sum(len(each.places) for each in inside.lists) > _MOST_LISTED:
            inside.bins = new_bins(*self.shape, self.rounders)
        while inside.bins is not None and inside.lists:
            add_to_bins(inside.lists.pop(), self.brackets, self.rounders, inside.bins)

    def _labels(self, cache: RunCache, block: Block) -> np.ndarray:
        known = cache.get(_KnownLabels)
        if known is None or not np.array_equal(known.centers, self.centers):
            arrays, size = cache.new_arrays(4 * cache.n_rows)
            cache.keep(known := _KnownLabels(self.centers, arrays), size)
        (labels,) = known.by_block.pop(block.number) or [block.nearest(cache.finder(self.centers))]
        known.by_block.put(block.number, labels)
        return labels

    def visit(self, cache: RunCache, state: Inside | None, block: Block) -> Inside:
        rows, labels = block.rows, self._labels(cache, block)
        state = state or Inside(new_sides(self.brackets, self.rounders, self.counts_ties))
        costs, centers = np.empty(rows.n * self.with_cost), as_centers(self.centers)
        for listed in list_inside(
            rows, labels, self.brackets, self.rounders, state.sides, centers, costs
        ):
            state.lists.append(Listed(*map(np.copy, listed)) if state.bins is None else listed)
            self._bin_if_many(state)
        if self.with_cost:
            state.total_cost += exact_total(costs, rows.weights)
        return state
