"""Passes over a stretch of rows, for the algorithms that visit rows in order."""

from dataclasses import dataclass

import numpy as np

from dkm.kernels.nearest.finder import Finder
from dkm.kernels.nearest.groups import group_centers
from dkm.kernels.nearest.scan import nearest_with_margins
from dkm.passes.base import BlockPass
from dkm.passes.blocks import Block

OVERDRAFT = 4  # a screen sends at most this many times its share
_JUDGED_ROWS = 2000

RowLabels = list[tuple[np.ndarray | slice, np.ndarray]]


@dataclass(frozen=True)
class Nearest(BlockPass[RowLabels]):
    """Row numbers, and the nearest centre of each."""

    rows: range
    centers: np.ndarray
    dtype: np.dtype

    merge = staticmethod(list.__add__)

    def span(self) -> range:
        return self.rows

    def summarize(self, block: Block) -> RowLabels:
        block = block.within(self.rows)
        return [(block.positions(), block.nearest(Finder(self.centers)).astype(self.dtype))]


@dataclass(frozen=True)
class Unsettled:
    """The rows that could move before some centre has moved by `allowance`."""

    allowance: float  # not positive if they are too many to send
    parts: list[Block]

    def __add__(self, other: "Unsettled") -> "Unsettled":
        return Unsettled(min(self.allowance, other.allowance), self.parts + other.parts)


@dataclass(frozen=True)
class Screen(BlockPass[Unsettled]):
    """Find the rows that want to move, and about `share` of all rows that come closest to it."""

    rows: range
    share: float
    labels: np.ndarray  # of `rows`
    centers: np.ndarray
    stretches: np.ndarray  # see `kernels.nearest.margins`
    shrinks: np.ndarray

    visits_empty_blocks = True
    merge = staticmethod(Unsettled.__add__)

    def span(self) -> range:
        return self.rows

    def summarize(self, block: Block) -> Unsettled:
        block = block.within(self.rows)
        if self.share >= 1 or not len(block):
            return Unsettled(np.inf, [block])
        groups = group_centers(self.centers, block.rows.d, by_position=False)
        nearest, margins, step = nearest_with_margins(
            block.rows, self.centers, groups, self.stretches, self.stretches, self.shrinks
        )
        margins[nearest != self.labels[block.positions(self.rows.start)]] = -np.inf
        some = margins[:: 1 + len(block) // _JUDGED_ROWS]
        rank = np.count_nonzero(some <= 0) + int(self.share * len(some))
        ceiling = np.partition(some, rank)[rank] if rank < len(some) else np.inf
        chosen = np.flatnonzero(margins < ceiling)
        if len(chosen) > OVERDRAFT * self.share * len(block) + _JUDGED_ROWS // 100:
            return Unsettled(0.0, [])
        return Unsettled(float(ceiling) * step * (1 - 1e-6), [block.take(chosen)])
