"""One sweep of MacQueen or Hartigan-Wong: every row in order, without visiting most of them.

Workers screen a window of rows for those that could move while the centres stay within some
allowance. Only those are visited here. Once the allowance is spent, the rest is screened again.
Windows grow as the centres settle, until one screen of all rows lasts for many sweeps.
"""

from dataclasses import dataclass

import numpy as np

from dkm.algorithms.memberships import MOST_IN_HAND, Memberships
from dkm.kernels.arrays import padded
from dkm.kernels.direct import new_panels
from dkm.kernels.rows import Rows, as_rows, new_batch
from dkm.kernels.sequential import Leash, visit
from dkm.kernels.totals import Tally, update_centers
from dkm.passes.base import Run
from dkm.passes.dataset import Dataset
from dkm.passes.windows import Screen

_UNSCREENED = 1 << 15  # a window this short is visited whole
_SCREENED_SHARE = 4
_MASS_ALLOWANCE = 0.75


@dataclass(frozen=True)
class _Window:
    span: range
    index: np.ndarray  # of the rows to visit, rising
    listed: np.ndarray  # where they are in `rows`
    rows: Rows
    labels: np.ndarray  # of `rows`
    leash: Leash


class Sweeper:
    """Changes `centers`, `tally` and `memberships` in place."""

    def __init__(
        self,
        data: Dataset,
        hartigan: bool,
        centers: np.ndarray,
        tally: Tally,
        memberships: Memberships,
    ) -> None:
        self._data, self._hartigan = data, hartigan
        self.centers, self.tally, self.memberships = centers, tally, memberships
        self._masses = padded(np.empty(len(centers)), 1.0)
        update_centers(tally, data.space.spherical, centers, self._masses)
        plan = data.runner.plan
        room = max(plan.cache_bytes // (4 * plan.threads), 4_000_000)
        self._most_picks = max(2, int(room / (data.source.row_bytes + 32)))
        self._length = self._shortest = min(_UNSCREENED, self._most_picks - 1)
        self._window: _Window | None = None
        self._lasted = 0  # rows passed since the last screen

    def sweep(self) -> Run[tuple[int, float]]:
        """Returns the number of moves, and the fall in the sum of squares."""
        position, moves, saved = 0, 0, 0.0
        while position < self._data.source.n_rows:
            if self._window is None or position not in self._window.span:
                self._window, self._lasted = (yield from self._screen(position)), 0
            reached, holds = position, False
            if self._window is not None:
                reached, moved, saved, holds = self._visit(self._window, position, saved)
                moves += moved
            self._lasted += reached - position
            position = reached
            self._length = max(
                self._shortest, min(int((2 if holds else 1.1) * self._lasted), MOST_IN_HAND)
            )
            if not holds:
                self._window = None
        return moves, saved

    def _factors(self, least_masses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The most that Hartigan's rule stretches a row's own distance, or shrinks another."""
        if not self._hartigan:
            return np.ones(len(least_masses)), np.ones(len(least_masses))
        weight = self._data.facts.weight_ranges.maximum[0]
        stretches = np.sqrt(
            np.divide(
                least_masses,
                least_masses - weight,
                out=np.full(len(least_masses), 1e24),
                where=least_masses > weight,
            )
        )
        return stretches, np.sqrt(least_masses / (least_masses + weight))

    def _screen(self, position: int) -> Run[_Window | None]:
        data, n = self._data, self._data.source.n_rows
        span = range(n) if self._length >= n else range(position, min(n, position + self._length))
        count = int(np.clip(len(span) // _SCREENED_SHARE, self._shortest + 1, self._most_picks))
        centers = self.centers.copy()
        least_masses = self._masses[: len(centers)] * _MASS_ALLOWANCE * self._hartigan
        labels = self.memberships.read(span)
        picks = yield Screen(span, count, labels, centers, *self._factors(least_masses))
        if picks is None:
            picks = data.sample.take(slice(0))
        if len(picks) < count:
            leash = Leash(centers, np.inf, np.zeros(len(centers)))
        elif picks.keys[-1] > 0:
            leash = Leash(centers, float(picks.keys[-1]) * (1 - 1e-6), least_masses)
        else:
            return None  # more rows want to move than were picked
        listed = np.argsort(picks.index).astype(np.int32)
        rows = as_rows(picks.values, picks.weights, data.space)
        return _Window(
            span,
            picks.index[listed],
            listed,
            rows,
            labels[picks.index - span.start].astype(np.int32),
            leash,
        )

    def _visit(self, window: _Window, position: int, saved: float) -> tuple[int, int, float, bool]:
        first, batch = int(np.searchsorted(window.index, position)), new_batch(window.rows)
        panels = new_panels(window.rows, batch, self.centers, False)
        visited, moves, saved, holds = visit(
            window.rows,
            batch,
            window.listed[first:],
            window.labels,
            self._hartigan,
            self.tally,
            panels,
            self._masses,
            window.leash,
            saved,
        )
        done = slice(first, first + visited)
        self.memberships.write(window.index[done], window.labels[window.listed[done]])
        return window.span.stop if holds else int(window.index[done][-1]) + 1, moves, saved, holds
