"""What a partition keeps from one of Lloyd's passes to the next."""

from dataclasses import dataclass, field

import numpy as np

from dkm.kernels.base.moves import Moves
from dkm.kernels.base.rows import Rows
from dkm.kernels.nearest.groups import Groups
from dkm.kernels.nearest.labels import relabel
from dkm.kernels.nearest.shifts import shifts_between
from dkm.kernels.nearest.tracker import Tracker
from dkm.kernels.sums.bins import drain_bins
from dkm.kernels.sums.totals import Tally, transfer
from dkm.passes.base import Memo, label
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
        shifts = shifts_between(self.centers, centers)
        if not shifts.any():
            return 0
        if self.boundary is not None:
            pieces = self.boundary.pieces
            moves = ((rows, relabel(rows, centers, labels)) for rows, labels in pieces)
        else:
            moves = ((each.rows, each.follow(centers, shifts)) for each in self.trackers)
        self.centers = centers
        return sum(self.book(*each) for each in moves)

    def totals(self, moved: int | None) -> Totals:
        return Totals(self.tally.sums, self.tally.counts, self.to_anchors, moved)


def labels_under(memo: Memo, block: Block, centers: np.ndarray) -> np.ndarray:
    """Each row's nearest centre: from the run's ledger, if that stands at these centres."""
    ledger = memo.kept
    if isinstance(ledger, Ledger) and np.array_equal(ledger.centers, centers):
        known = ledger.labels_of(block.rows)
        if known is not None:
            return known
    return label(block, centers)
