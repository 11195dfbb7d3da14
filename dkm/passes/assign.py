"""Lloyd's pass: each row goes to its nearest centre, and each cluster's rows are summed.

A partition answers in one of three ways, by the memory that it has, with the same bits.
1. Rows in memory, with room to spare: `Tracker`s prune the work with bounds.
2. Otherwise it keeps the sums of all rows and only the rows that lie near a boundary. While the
   centres stay near their expected route, nothing has to be read.
3. With nothing kept, or once they stray, it reads its rows once.
"""

from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np

from dkm.kernels.doubts import Moves
from dkm.kernels.exact import drain_bins
from dkm.kernels.groups import Groups, group_centers
from dkm.kernels.rows import Rows
from dkm.kernels.shifts import shifts_between
from dkm.kernels.sparse import is_sparse_enough
from dkm.kernels.totals import Tally, new_tally, transfer
from dkm.kernels.tracker import MAX_ROWS, Tracker, index_bytes, relabel
from dkm.passes.base import Memo, Pass
from dkm.passes.blocks import Block
from dkm.passes.boundary import Boundary, Route, label_type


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
class LastRead:
    """Totals and labels as of the last read, so that the next books only the rows that moved."""

    totals: Totals | None = None
    labels: list[np.ndarray] = field(default_factory=list)  # of each block, in turn

    def swap(self, labels: np.ndarray, dtype: np.dtype) -> Moves:
        self.labels.append(labels.astype(dtype))
        if self.totals is None:
            return Moves(new=labels)
        old = self.labels.pop(0)
        rows = np.flatnonzero(old != self.labels[-1]).astype(np.int32)
        return Moves(rows, old[rows].astype(np.int32), labels[rows])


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
    last_read: LastRead | None = None

    def resume_from(self, last_read: LastRead) -> None:
        self.last_read = last_read
        if (totals := last_read.totals) is not None:
            self.tally.sums[:], self.tally.counts[:] = totals.sums, totals.counts
            self.to_anchors = totals.to_anchors

    def book(self, rows: Rows, moves: Moves) -> int:
        if len(moves.new):
            transfer(rows, moves, self.tally, self.anchors)
            self.to_anchors += drain_bins(self.tally.bins)
        return len(moves.new)

    @property
    def is_whole(self) -> bool:
        return self.boundary is None or self.boundary.keeps_all

    def labels_of(self, rows: Rows) -> np.ndarray | None:
        for kept, labels in self.boundary.pieces if self.boundary else []:
            if kept is rows:
                return labels[: rows.n]
        return next((each.labels for each in self.trackers if each.rows is rows), None)

    def covers(self, centers: np.ndarray) -> bool:
        return self.boundary is None or self.boundary.covers(centers)

    def follow(self, centers: np.ndarray) -> int:
        """Move to new centres, and return how many rows changed cluster."""
        if centers is self.centers or np.array_equal(centers, self.centers):
            return 0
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
        return Totals(self.tally.sums, self.tally.counts, self.to_anchors, moved)


def in_pieces(block: Block) -> list[Rows]:
    if len(block) <= MAX_ROWS:
        return [block.rows] if len(block) else []
    return [
        block.take(slice(first, first + MAX_ROWS)).rows for first in range(0, len(block), MAX_ROWS)
    ]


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
        if memo.blocks is None or size > room or any(is_sparse_enough(b.rows) for b in memo.blocks):
            size, labels_size = room, tally.sums.nbytes + memo.n_rows * label_type(k).itemsize
            if memo.blocks is None and labels_size < room / 12:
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
        for rows in in_pieces(block):
            state.trackers.append(tracker := Tracker(rows, state.groups))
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
