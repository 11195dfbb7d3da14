"""One epoch of MacQueen or Hartigan-Wong: every row in order, a window of rows at a time.

Where it pays, workers first screen a window for the rows that could move while the centres stay
within some allowance. Only those are visited here. Once the allowance is spent, the rest is
screened again. Windows grow as the centres settle, until one screen lasts for many epochs.
"""

import math
import mmap
import tempfile
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from dkm.kernels.base.arrays import whole_tiles
from dkm.kernels.base.distances import shifts_between
from dkm.kernels.nearest.following import DriftLimit
from dkm.kernels.nearest.packed import TiledRows
from dkm.kernels.sequential import MovingCenters
from dkm.passes.base import Run
from dkm.passes.dataset import Dataset
from dkm.passes.windows import OVERDRAFT, RowNumbers, Screen
from dkm.storage.checkpoints import let_go

MOST_HELD_ROWS = 1 << 25  # rows
_SHARE = 1 / 8  # of a window's rows, that a screen sends
_MASS_ALLOWANCE = 0.75
_FIRST_MOVES = 0.2  # for each row, in a first epoch
_SCREEN_CYCLES, _REMOTE_SCREEN_CYCLES = 3e6, 1e8  # its fixed cost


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
class _Stretch:
    """Rows to visit, in order."""

    numbers: RowNumbers
    tiled: TiledRows
    labels: np.ndarray  # in the places of `tiled`


@dataclass(frozen=True)
class _Window:
    span: range
    stretches: list[_Stretch]
    limit: DriftLimit
    is_screened: bool


def _where(numbers: RowNumbers) -> np.ndarray | slice:
    return slice(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers


class _Costs:
    """Of the work on windows, in cycles. They are rough, and affect time alone."""

    def __init__(self, data: Dataset, k: int) -> None:
        plan, source, d = data.runner.plan, data.source, data.source.n_features
        room = max(plan.iterating.cache_bytes // (4 * plan.threads), 8_000_000)
        row_bytes = source.row_bytes + 32 + 2 * d * (not source.sparse)
        most = min(max(OVERDRAFT, int(room / row_bytes)), MOST_HELD_ROWS)
        self.most_sent = most // OVERDRAFT  # by a screen that keeps to its share
        # A worker copies what it sends, which is worth the memory only if it is sent once.
        self.most_unscreened = self.most_sent if plan.remote and source.n_rows > most else most
        self._n, self._threads = source.n_rows, plan.workers * plan.threads
        self._fixed = _REMOTE_SCREEN_CYCLES if plan.remote else _SCREEN_CYCLES
        self._fixed += plan.block_bytes * (not plan.resident)
        # The others are for one row.
        self._visit, self._read = 4 + k * (d + 8) / 64, source.row_bytes * (not plan.resident)
        self._fetch = 40 + 1.5 * d + source.row_bytes * (8 if plan.remote else 0.5)
        stays = self._n <= most or (plan.resident and not plan.remote)
        self._unscreened = self._visit + (0 if stays else self._fetch + self._read)
        worthwhile = max(500, int(self._fixed / (self._visit + self._fetch)))
        self.worthwhile_rows = min(self.most_sent, worthwhile)

    def screen_pays(self, lasting: float) -> bool:
        """For one that lasts so many rows, which may be several epochs."""
        screen = (40 + 1.7 * self._visit + self._read) / self._threads + _SHARE * self._fetch
        each = screen * min(1, self._n / lasting) + self._fixed / lasting + _SHARE * self._visit
        return each < self._unscreened and self._n > self.worthwhile_rows


def _hartigan_factors(masses: np.ndarray, weight: float) -> tuple[np.ndarray, np.ndarray]:
    """The most that Hartigan's rule stretches a row's own distance, or shrinks another."""
    stretches = np.full(len(masses), 1e24)  # where one row could be the whole cluster
    np.divide(masses, masses - weight, out=stretches, where=masses > weight)
    return np.sqrt(stretches), np.sqrt(masses / (masses + weight))


class Epochs:
    """Changes `moving` and `memberships` in place."""

    def __init__(self, data: Dataset, moving: MovingCenters, memberships: Memberships) -> None:
        self._data, self.moving, self.memberships = data, moving, memberships
        self._n, k = data.source.n_rows, len(moving.centers)
        self._costs = _Costs(data, k)
        self._window: _Window | None = None
        self._length = self._costs.worthwhile_rows  # of the next screened window
        self._lasted = self._moved = 0  # rows passed and moved since the window was opened
        self._move_rate = _FIRST_MOVES
        # The moves that a screen outlasts. Bounds are looser in more dimensions.
        self._endurance = _SHARE * self._n / (2 * math.sqrt(data.source.n_features))
        self._screened, self._paces = moving.centers.copy(), np.ones(k)

    def run(self) -> Run[tuple[int, float]]:
        """Returns the number of moves, and the fall in the sum of squares."""
        position, moves, saved = 0, 0, 0.0
        if self._window and not self._window.is_screened and self._screen_pays():
            self._window = None
        while position < self._n:
            while self._window is None or position not in self._window.span:
                self._window = None  # frees its rows first
                yield from self._open(position)
            reached, moved, saved, holds = self._visit(self._window, position, saved)
            self._lasted, self._moved = self._lasted + reached - position, self._moved + moved
            position, moves = reached, moves + moved
            self._resize(int(1.5 * max(self._lasted, self._length)) if holds else self._lasted)
            if not holds:
                self._window, self._endurance = None, (self._endurance + self._moved) / 2
        self._move_rate = (moves + 1) / self._n
        return moves, saved

    def _screen_pays(self) -> bool:
        return self._costs.screen_pays(self._endurance / self._move_rate)

    def _resize(self, length: int) -> None:
        self._length = max(self._costs.worthwhile_rows, min(length, MOST_HELD_ROWS))

    def _spreads(self, centers: np.ndarray) -> np.ndarray:
        """A few centres move far faster than the rest, and get larger allowances."""
        shifts, self._screened = shifts_between(self._screened, centers), centers
        if shifts.any():
            self._paces = (self._paces + shifts / shifts.mean()) / 2
        return self._paces + 0.5

    def _open(self, position: int) -> Run[None]:
        """Open a window at `position`, or shorten the next if too many rows want to move."""
        n, costs, screens = self._n, self._costs, self._screen_pays()
        length = self._length if screens else costs.most_unscreened
        span = range(n) if length >= n else range(position, min(n, position + length))
        visits = min(max(len(span) * _SHARE, costs.worthwhile_rows), costs.most_sent)
        share = visits / len(span) if screens else 1.0
        centers, k = self.moving.centers.copy(), len(self._paces)
        least_masses, factors = np.zeros(k), (np.ones(k), np.ones(k))
        if self.moving.hartigan and share < 1:
            least_masses = self.moving.masses * _MASS_ALLOWANCE
            heaviest = self._data.statistics.weight_ranges.maximum[0]
            factors = _hartigan_factors(least_masses, heaviest)
        spreads, here = self._spreads(centers), not self._data.runner.plan.remote
        labels = self.memberships.read(span if share < 1 else range(0))
        found = yield Screen(span, share, labels, centers, spreads * factors[0], *factors, here)
        self._lasted = self._moved = 0
        if found.allowance <= 0:
            self._resize(len(span) // 4)
            return
        parts = found.in_order(centers, lasts=len(span) == n)
        limit = DriftLimit(centers, found.allowance * spreads, least_masses)
        self._window = _Window(span, [self._stretch(*part) for part in parts], limit, share < 1)

    def _stretch(self, numbers: RowNumbers, rows: TiledRows) -> _Stretch:
        labels = np.zeros(whole_tiles(rows.rows.n), np.int32)
        labels[rows.start : rows.rows.n] = self.memberships.labels[_where(numbers)]
        let_go(self.memberships.labels)
        return _Stretch(numbers, rows, labels)

    def _visit(self, window: _Window, position: int, saved: float) -> tuple[int, int, float, bool]:
        """Returns the row reached, the moves, the new `saved`, and whether the limit holds."""
        moves = 0
        for stretch in window.stretches:
            numbers, early = stretch.numbers, stretch.tiled.start
            first = bisect_left(numbers, position)
            rest = stretch.tiled._replace(start=early + first)
            stop, moved, saved, holds = self.moving.visit(rest, stretch.labels, window.limit, saved)
            if moved:
                done = _where(numbers[first : stop - early])
                self.memberships.write(done, stretch.labels[rest.start : stop])
            moves += moved
            if not holds:
                return int(numbers[stop - early - 1]) + 1, moves, saved, False
        return window.span.stop, moves, saved, True
