"""Lloyd's pass: each row goes to its nearest centre, and each cluster's rows are summed.

A partition answers in one of three ways, by the memory that it has, with the same bits.
1. Rows in memory, with room to spare: `Tracker`s prune the work with bounds.
2. Otherwise it keeps the sums of all rows and only the rows that lie near a boundary. While the
   centres stay within the horizon of the others, nothing has to be read.
3. With nothing kept, or past that horizon, it reads its rows once.
"""

from dataclasses import dataclass, field

import numpy as np

from dkm.kernels.exact import drain_bins
from dkm.kernels.groups import Groups, group_centers
from dkm.kernels.rows import Rows, new_batch
from dkm.kernels.scan import Moves
from dkm.kernels.totals import Tally, new_tally, transfer
from dkm.kernels.tracker import (
    MAX_ROWS,
    Tracker,
    index_bytes,
    nearest_with_horizons,
    relabel,
    shifts_between,
)
from dkm.passes.base import Memo, Pass
from dkm.passes.blocks import Block
from dkm.passes.boundary import Boundary


@dataclass(frozen=True)
class Totals:
    sums: np.ndarray  # as in `Tally`
    counts: np.ndarray
    to_anchors: int  # the exact sum of squared distances to them
    moved: int | None  # unknown where the earlier labels were not kept

    def __add__(self, other: "Totals") -> "Totals":
        moved = None if self.moved is None or other.moved is None else self.moved + other.moved
        return Totals(
            self.sums + other.sums,
            self.counts + other.counts,
            self.to_anchors + other.to_anchors,
            moved,
        )


@dataclass
class Ledger:
    """A partition's totals under `centers`, and what it takes to bring them up to date."""

    anchors: np.ndarray
    epoch: str | None
    centers: np.ndarray
    tally: Tally
    groups: Groups
    boundary: Boundary | None
    trackers: list[Tracker] = field(default_factory=list)
    to_anchors: int = 0

    def book(self, rows: Rows, moves: Moves) -> int:
        if len(moves.new):
            transfer(rows, new_batch(rows), moves, len(moves.new), self.anchors, self.tally)
        return len(moves.new)

    def follow(self, centers: np.ndarray) -> int:
        """Move to new centres, and return how many rows changed cluster."""
        if self.boundary is not None:
            moved = sum(
                self.book(rows, relabel(rows, centers, labels))
                for rows, labels in self.boundary.pieces
            )
        else:
            shifts = shifts_between(self.centers, centers)
            moved = sum(
                self.book(each.rows, each.follow(centers, shifts)) for each in self.trackers
            )
        self.centers = centers
        return moved

    def totals(self, moved: int | None) -> Totals:
        self.to_anchors += drain_bins(self.tally.bins)
        return Totals(self.tally.sums, self.tally.counts, self.to_anchors, moved)


def in_pieces(block: Block) -> list[Rows]:
    if len(block) <= MAX_ROWS:
        return [block.rows]
    return [
        block.take(slice(first, first + MAX_ROWS)).rows for first in range(0, len(block), MAX_ROWS)
    ]


@dataclass(frozen=True)
class Assign(Pass[Totals]):
    """The summary shares memory with the cache: use it before the next pass."""

    centers: np.ndarray
    anchors: np.ndarray
    epoch: str | None  # changes whenever the anchors do; None if no other pass will follow
    grid: np.ndarray
    speeds: np.ndarray  # a guess at how fast each centre will move, which affects time alone

    merge = staticmethod(Totals.__add__)

    def recall(self, memo: Memo) -> Totals | None:
        ledger = memo.kept
        if not isinstance(ledger, Ledger) or ledger.epoch != self.epoch:
            return None
        if ledger.boundary is not None and not ledger.boundary.covers(self.centers):
            return None
        return ledger.totals(ledger.follow(self.centers))

    def _open_ledger(self, memo: Memo, d: int) -> Ledger:
        k, tally = len(self.centers), new_tally(self.grid, len(self.centers))
        room = memo.allowance - tally.sums.nbytes if self.epoch else 0
        held = sum(map(len, memo.blocks or []))
        if memo.blocks is not None and index_bytes(held, k, d) <= room:
            size, boundary = index_bytes(held, k, d), None
        else:
            size, boundary = room, Boundary(self.centers, self.speeds, room, memo)
        groups = group_centers(self.centers, d, by_position=True)
        ledger = Ledger(self.anchors, self.epoch, self.centers, tally, groups, boundary)
        memo.keep(ledger if room > 0 else None, size + tally.sums.nbytes)
        return ledger

    def visit(self, memo: Memo, state: Ledger | None, block: Block) -> Ledger:
        if state is None:
            memo.keep(None, 0)
            state = self._open_ledger(memo, block.rows.d)
        if state.boundary is None:
            for rows in in_pieces(block):
                state.trackers.append(tracker := Tracker(rows, state.groups))
                state.book(rows, tracker.follow(self.centers, np.zeros(len(self.centers))))
        else:
            ones = np.ones(len(self.centers))
            labels, horizons = nearest_with_horizons(
                block.rows, self.centers, state.groups, self.speeds, ones, ones
            )
            state.book(block.rows, Moves(new=labels))
            state.boundary.offer(block, labels, horizons)
        return state

    def finish(self, memo: Memo, state: Ledger) -> Totals:
        if state.boundary is not None:
            state.boundary.seal()
        return state.totals(None)
