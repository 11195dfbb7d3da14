"""Lloyd's pass: each row goes to its nearest centre, and each cluster's rows are summed.

A partition answers in one of three ways, by the memory that it has, with the same bits.
1. Rows in memory, with room to spare: `Tracker`s prune the work with bounds.
2. Otherwise it keeps the sums of all rows and only the rows that lie near a boundary. While the
   centres stay near their expected route, nothing has to be read.
3. With nothing kept, or once they stray, it reads its rows once.
"""

from copy import deepcopy
from dataclasses import dataclass

import numpy as np

from dkm.kernels.base.moves import Moves
from dkm.kernels.base.rows import Rows
from dkm.kernels.nearest.groups import group_centers
from dkm.kernels.nearest.sorting import MAX_ROWS
from dkm.kernels.nearest.sparse import is_sparse_enough
from dkm.kernels.nearest.tracker import Tracker, index_bytes
from dkm.kernels.sums.totals import new_tally
from dkm.passes.base import Memo, Pass, label_type
from dkm.passes.blocks import Block
from dkm.passes.boundary import Boundary, Route
from dkm.passes.ledger import LastRead, Ledger, Totals

_LABELS_SHARE = (
    1 / 12
)  # of the room: labels that need more would crowd out the rows near a boundary


def _trackable_pieces(block: Block) -> list[Rows]:
    if len(block) <= MAX_ROWS:
        return [block.rows] if len(block) else []
    firsts = range(0, len(block), MAX_ROWS)
    return [block.take(slice(first, first + MAX_ROWS)).rows for first in firsts]


def _can_track(blocks: list[Block] | None) -> bool:
    return blocks is not None and not any(is_sparse_enough(block.rows) for block in blocks)


def _ledger(memo: Memo, epoch: str | None) -> Ledger | None:
    return memo.kept if isinstance(memo.kept, Ledger) and memo.kept.epoch == epoch else None


@dataclass(frozen=True)
class Assign(Pass[Totals]):
    """The summary shares memory with the cache: use it before the next pass."""

    route: Route  # starts at the centres
    anchors: np.ndarray
    epoch: str | None  # changes whenever the anchors do; None if no other pass will follow
    grid: np.ndarray
    renew: bool = False  # others have to read, so read too, and keep the rows for this route

    visits_empty_blocks = True  # so that a partition with no usable row has a ledger too
    merge = staticmethod(Totals.__add__)

    def recall(self, memo: Memo) -> Totals | None:
        ledger, centers = _ledger(memo, self.epoch), self.route.start
        if ledger is None or not ledger.covers(centers) or (self.renew and memo.blocks is None):
            return None
        return ledger.totals(ledger.follow(centers))

    def _open_ledger(self, memo: Memo, d: int) -> Ledger:
        centers, old = self.route.start, _ledger(memo, self.epoch)
        k, tally = len(centers), new_tally(self.grid, len(centers))
        room = memo.allowance - tally.sums.nbytes if self.epoch else 0
        groups = group_centers(centers, d, by_position=room > 0)
        ledger = Ledger(self.anchors, self.epoch, centers, tally, groups, None)
        size = index_bytes(sum(map(len, memo.blocks or [])), k, d)
        if size > room or not _can_track(memo.blocks):
            size = room
            labels_size = tally.sums.nbytes + memo.n_rows * label_type(k).itemsize
            if memo.blocks is None and labels_size < room * _LABELS_SHARE:
                ledger.resume_from(old.last_read if old and old.last_read else LastRead())
                room -= labels_size
            last_horizon = old.boundary.horizon if old and old.boundary else 0.0
            ledger.boundary = Boundary(self.route, room, memo, last_horizon)
        memo.keep(ledger if room > 0 else None, size + tally.sums.nbytes)
        return ledger

    def visit(self, memo: Memo, state: Ledger | None, block: Block) -> Ledger:
        state = state or self._open_ledger(memo, block.rows.d)
        if state.boundary is not None:
            labels, last = state.boundary.offer(block, state.groups), state.last_read
            moves = last.swap(labels, label_type(len(state.centers))) if last else Moves(new=labels)
            state.book(block.rows, moves)
            return state
        for rows in _trackable_pieces(block):
            state.trackers.append(tracker := Tracker(rows, state.groups, state.centers))
            state.book(rows, tracker.follow(state.centers, np.zeros(len(state.centers))))
        return state

    def finish(self, memo: Memo, state: Ledger) -> Totals:
        if state.boundary is not None:
            state.boundary.seal()
        if state.last_read is not None:
            state.last_read.totals = deepcopy(state.totals(None))
        return state.totals(None)


@dataclass(frozen=True)
class Guess:
    totals: Totals | None  # None if some partition has kept nothing
    exact: bool
    kept: int  # rows

    def __add__(self, other: "Guess") -> "Guess":
        totals = self.totals and other.totals and self.totals + other.totals
        return Guess(totals, self.exact and other.exact, self.kept + other.kept)


@dataclass(frozen=True)
class Peek(Pass[Guess]):
    """`Assign` without reading: as if the rows that were not kept stayed where they are."""

    centers: np.ndarray
    epoch: str

    reads = False
    merge = staticmethod(Guess.__add__)

    def recall(self, memo: Memo) -> Guess:
        if (ledger := _ledger(memo, self.epoch)) is None:
            return Guess(None, False, 0)
        kept = sum(rows.n for rows, _ in ledger.boundary.pieces) if ledger.boundary else memo.n_rows
        return Guess(ledger.totals(ledger.follow(self.centers)), ledger.covers(self.centers), kept)

    def visit(self, memo: Memo, state: None, block: Block) -> None:
        pass
