"""One epoch of MacQueen or Hartigan-Wong: every row in order, without visiting most of them.

Workers screen a window of rows for those that could move while the centres stay within some
allowance. Only those are visited here. Once the allowance is spent, the rest is screened again.
Windows grow as the centres settle, until one screen of all rows lasts for many epochs.
"""

import mmap
import tempfile
from dataclasses import dataclass

import numpy as np

from dkm.kernels.base.distances import shifts_between
from dkm.kernels.base.rows import Rows
from dkm.kernels.sequential import DriftLimit, MovingCenters
from dkm.passes.base import Run
from dkm.passes.blocks import Block, joined_rows
from dkm.passes.dataset import Dataset
from dkm.passes.windows import OVERDRAFT, Screen
from dkm.storage.checkpoints import let_go

MOST_HELD_ROWS = 1 << 25  # rows
_LEAST_SHARE = 1 / 16  # of a window's rows, that are visited
_MASS_ALLOWANCE = 0.75
_SCREEN_CYCLES, _REMOTE_SCREEN_CYCLES = 1.5e6, 1e8  # its fixed cost


class Memberships:
    """Each row's cluster. Many live in a temporary file, of which only a part is in memory."""

    def __init__(self, n: int, dtype: np.dtype) -> None:
        if n <= MOST_HELD_ROWS:
            self.labels = np.zeros(n, dtype)
            return
        with tempfile.TemporaryFile() as file:
            file.truncate(n * dtype.itemsize)
            self.labels = np.frombuffer(mmap.mmap(file.fileno(), 0), dtype)

    @classmethod
    def copy_of(cls, labels: np.ndarray) -> "Memberships":
        copy = cls(len(labels), labels.dtype)
        for span in copy.spans():
            copy.write(slice(span.start, span.stop), labels[span.start : span.stop])
            let_go(labels)
        return copy

    def spans(self) -> list[range]:
        n = len(self.labels)
        return [
            range(first, min(n, first + MOST_HELD_ROWS)) for first in range(0, n, MOST_HELD_ROWS)
        ]

    def read(self, span: range) -> np.ndarray:
        return self.labels[span.start : span.stop]

    def write(self, where: np.ndarray | slice, labels: np.ndarray) -> None:
        self.labels[where] = labels
        let_go(self.labels)


@dataclass(frozen=True)
class _Window:
    span: range
    index: np.ndarray  # of the rows to visit, rising
    listed: np.ndarray  # where they are in `rows`
    rows: Rows
    labels: np.ndarray  # of `rows`
    limit: DriftLimit


def _open_window(span: range, parts: list[Block], labels: np.ndarray, limit: DriftLimit) -> _Window:
    index = np.concatenate([part.index() for part in parts])
    listed = np.argsort(index, kind="stable").astype(np.int32)  # tiles of a cube interleave
    own = labels[index - span.start].astype(np.int32)
    return _Window(span, index[listed], listed, joined_rows(parts), own, limit)


def _visits_per_window(data: Dataset, k: int) -> tuple[int, int]:
    """As many rows as cost the same to visit as a screen does to run, and as many as fit."""
    plan, visit_cycles = data.runner.plan, 60 + k * data.source.n_features / 12
    room = max(plan.iterating.cache_bytes // (4 * plan.threads), 8_000_000)
    most = max(1, int(room / OVERDRAFT / (data.source.row_bytes + 32)))
    screen_cycles = _REMOTE_SCREEN_CYCLES if plan.remote else _SCREEN_CYCLES
    if not plan.resident:
        screen_cycles += plan.block_bytes
    return min(most, max(500, int(screen_cycles / visit_cycles))), most


def _hartigan_factors(masses: np.ndarray, weight: float) -> tuple[np.ndarray, np.ndarray]:
    """The most that Hartigan's rule stretches a row's own distance, or shrinks another."""
    stretches = np.full(len(masses), 1e24)  # where one row could be the whole cluster
    np.divide(masses, masses - weight, out=stretches, where=masses > weight)
    return np.sqrt(stretches), np.sqrt(masses / (masses + weight))


class Epochs:
    """Changes `moving` and `memberships` in place."""

    def __init__(
        self, data: Dataset, hartigan: bool, moving: MovingCenters, memberships: Memberships
    ) -> None:
        self._data, self._hartigan = data, hartigan
        self.moving, self.memberships, self.centers = moving, memberships, moving.centers
        self._worthwhile, self._most_visits = _visits_per_window(data, len(self.centers))
        self._length = self._worthwhile
        self._window: _Window | None = None
        self._lasted = 0  # rows passed since the last screen
        self._screened, self._paces = self.centers.copy(), np.ones(len(self.centers))

    def run(self) -> Run[tuple[int, float]]:
        """Returns the number of moves, and the fall in the sum of squares."""
        position, moves, saved = 0, 0, 0.0
        while position < self._data.source.n_rows:
            while self._window is None or position not in self._window.span:
                yield from self._screen(position)
            reached, moved, saved, holds = self._visit(self._window, position, saved)
            self._lasted += reached - position
            position, moves = reached, moves + moved
            self._resize(int(1.5 * max(self._lasted, self._length)) if holds else self._lasted)
            if not holds:
                self._window = None
        return moves, saved

    def _resize(self, length: int) -> None:
        self._length = max(self._worthwhile, min(length, MOST_HELD_ROWS))

    def _spreads(self, centers: np.ndarray) -> np.ndarray:
        """A few centres move far faster than the rest, and get larger allowances."""
        shifts, self._screened = shifts_between(self._screened, centers), centers
        if shifts.any():
            self._paces = (self._paces + shifts / shifts.mean()) / 2
        return self._paces + 0.5

    def _screen(self, position: int) -> Run[None]:
        """Open a window at `position`, or shorten the next if too many rows want to move."""
        n, k = self._data.source.n_rows, len(self.centers)
        span = range(n) if self._length >= n else range(position, min(n, position + self._length))
        visits = min(max(len(span) * _LEAST_SHARE, self._worthwhile), self._most_visits)
        centers, labels = self.centers.copy(), self.memberships.read(span)
        least_masses, factors = np.zeros(k), (np.ones(k), np.ones(k))
        if self._hartigan and visits < len(span):
            least_masses = self.moving.masses * _MASS_ALLOWANCE
            factors = _hartigan_factors(
                least_masses, self._data.statistics.weight_ranges.maximum[0]
            )
        spreads = self._spreads(centers)
        found = yield Screen(
            span, visits / len(span), labels, centers, spreads * factors[0], *factors
        )
        self._window, self._lasted = None, 0
        if found.allowance <= 0:
            self._resize(len(span) // 4)
        else:
            limit = DriftLimit(centers, found.allowance * spreads, least_masses)
            self._window = _open_window(span, found.parts, labels, limit)

    def _visit(self, window: _Window, position: int, saved: float) -> tuple[int, int, float, bool]:
        """Returns the row reached, the moves, the new `saved`, and whether the limit holds."""
        first = int(np.searchsorted(window.index, position))
        visited, moves, saved, holds = self.moving.visit(
            window.rows, window.listed[first:], window.labels, window.limit, saved
        )
        done = slice(first, first + visited)
        self.memberships.write(window.index[done], window.labels[window.listed[done]])
        return window.span.stop if holds else int(window.index[done][-1]) + 1, moves, saved, holds
