"""Passes over a stretch of rows, for the algorithms that visit rows in order."""

from dataclasses import dataclass

import numpy as np

from dkm.kernels.groups import group_centers
from dkm.kernels.tracker import nearest_with_horizons
from dkm.passes.base import BlockPass, Memo, Pass, label
from dkm.passes.blocks import Block
from dkm.passes.picks import Picks, pick

Labelled = list[tuple[np.ndarray | slice, np.ndarray]]


@dataclass(frozen=True)
class Nearest(BlockPass[Labelled]):
    """Row numbers, and the nearest centre of each."""

    rows: range
    centers: np.ndarray
    dtype: np.dtype

    merge = staticmethod(list.__add__)

    def span(self) -> range:
        return self.rows

    def summarize(self, block: Block) -> Labelled:
        block = block.within(self.rows)
        index = block.index()
        unbroken = len(index) and index[-1] - index[0] == len(index) - 1
        where = slice(index[0], index[-1] + 1) if unbroken else index
        return [(where, label(block, self.centers).astype(self.dtype))]


@dataclass(frozen=True)
class Screen(Pass[Picks]):
    """The rows that a move of the centres would unsettle first, keyed by how large it must be."""

    rows: range
    count: int
    labels: np.ndarray  # of `rows`
    centers: np.ndarray
    stretches: np.ndarray  # see `kernels.scan.Horizons`
    shrinks: np.ndarray

    merge = staticmethod(Picks.merge)

    def span(self) -> range:
        return self.rows

    def visit(self, memo: Memo, state: Picks | None, block: Block) -> Picks:
        block = block.within(self.rows)
        if self.count > len(self.rows) or not len(block):
            return pick(state, block, block.index().astype(float), self.count)
        groups = group_centers(self.centers, block.rows.d, by_position=False)
        nearest, steps, step = nearest_with_horizons(
            block.rows, self.centers, groups, self.stretches, self.stretches, self.shrinks
        )
        horizons = np.multiply(steps, step, dtype=float)
        horizons[nearest != self.labels[block.index() - self.rows.start]] = -np.inf
        return pick(state, block, horizons, self.count)
