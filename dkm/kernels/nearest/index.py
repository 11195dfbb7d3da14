"""The labels of a block, kept up to date as the centres move. All of this affects time alone."""

from typing import Any

import numpy as np

from dkm.kernels.base.arrays import (
    NO_INDEX,
    NO_INT32,
    aligned_empty,
    whole_tiles,
)
from dkm.kernels.base.rows import Moves, Rows, first_moves, new_moves
from dkm.kernels.base.simd import TILE
from dkm.kernels.base.sorting import order_by
from dkm.kernels.nearest.bounds import MAX_ROWS, Bounds, blank_bounds, loosen, sorted_places
from dkm.kernels.nearest.finder import Finder
from dkm.kernels.nearest.groups import Groups, bounds_per_tile, per_group
from dkm.kernels.nearest.quantizer import BEYOND_ALL, fit_quantizer
from dkm.kernels.nearest.scan import Outputs, Scanner, screen_moves
from dkm.kernels.nearest.sieve import RowSketches
from dkm.kernels.nearest.sparse import is_sparse_enough
from dkm.kernels.nearest.tiles import Tiles, new_tiles, pack_tiles

_FEW_ROWS_PER_CENTER = 32
_RECHECKED_SHARE = 0.05  # if more rows are rechecked, the quantiser may no longer fit
# With a share of the rows moving, a scan with bounds costs about so many times that of a full one.
_COST_PER_MOVE = 12
_LEAST_BOUNDED_COST = 0.06  # of a full scan, however few rows move
_RESORT_SHARE = 0.05  # of the rows must have moved before the order can be stale


def bounds_may_pay(finder: Finder, cost: float) -> bool:
    """Whether enough passes at the finder's cost may follow to earn back a sort and a full scan."""
    return cost == 1 or (cost - _LEAST_BOUNDED_COST) * finder.passes_left > 2


class Labels:
    """Labels alone: every update looks at every row."""

    def __init__(self, k: int, labels: np.ndarray | None = None) -> None:
        self._dtype = np.min_scalar_type(k - 1)
        self.stored = labels

    @staticmethod
    def bytes_for(n: float, k: int) -> float:
        return n * np.min_scalar_type(k - 1).itemsize

    @property
    def labels(self) -> np.ndarray:
        assert self.stored is not None
        return self.stored.astype(np.int32)

    def update(
        self, rows: Rows, finder: Finder, shifts: Any = None, hints: np.ndarray = NO_INT32
    ) -> Moves:
        """The first time, all rows count as joining from nowhere."""
        if self.stored is None:
            return self.replace(finder.nearest(rows, hints))
        if finder.cost(rows, hinted=True) < 1:
            return self.replace(finder.nearest(rows, self.labels))
        moves = screen_moves(rows, finder.centers, self.stored)
        self.stored[moves.rows] = moves.new
        return moves

    def replace(self, labels: np.ndarray) -> Moves:
        """`update`, where the new labels are known."""
        old, self.stored = self.stored, labels.astype(self._dtype)
        return Moves(new=labels) if old is None else _moves_between(old, labels)


def _moves_between(old: np.ndarray, new: np.ndarray) -> Moves:
    rows = np.flatnonzero(old != new).astype(np.int32)
    return Moves(rows, old[rows].astype(np.int32), new[rows])


class TileIndex:
    """Labels with bounds for each tile. Rows are sorted now and then, so that the bounds bite.

    While many rows move, bounds rule little out. Until then a `Finder` that prunes does the work.
    """

    def __init__(
        self,
        groups: Groups,
        keeps_tiles: bool = False,
        shared: Scanner | None = None,
        labels: np.ndarray | None = None,
    ) -> None:
        """Without `keeps_tiles`, rows are quantised again whenever they are screened.

        With no `shared` scanner, the index fits one of its own to its rows.
        """
        self._groups, self._keeps_tiles, self._is_shared = groups, keeps_tiles, shared is not None
        self._scanner: Any = shared
        self._labels, self._n, self._d = NO_INT32, 0, 0
        self._state: np.ndarray | None = None  # which holds the labels and bounds, after `restore`
        self._tiles: Tiles | None = None
        self._order, self._bounds = NO_INT32, Bounds()
        self._moved, self._work = 0, 0.0  # since the last sort: rows, and rough cycles per row
        self._finder_pays = False
        self._sketches: RowSketches | None = None
        self._has_bounds = self._all_due = self._may_refit = self._sorting = self._loosened = False
        if labels is not None:
            self._n, self._work = len(labels), np.inf
            self._labels = np.resize(labels, whole_tiles(len(labels)))

    @staticmethod
    def bytes_for(n: int, k: int, d: int, keeps_tiles: bool) -> float:
        per_row = 12 + 4 * bounds_per_tile(k, d) / TILE + keeps_tiles * (2 * (d + 1) + 4)
        return whole_tiles(n) * per_row + 16 * d + 4 * TILE * bounds_per_tile(k, d)

    @staticmethod
    def suits(rows: Rows) -> bool:
        return 0 < rows.n <= MAX_ROWS and not is_sparse_enough(rows)

    @property
    def labels(self) -> np.ndarray:
        """In the rows' own order."""
        if not self._order.size:
            return self._labels[: self._n]
        labels = np.empty(self._n, np.int32)
        labels[self._order] = self._labels[: self._n]
        return labels

    def due_rows(self, shifts: np.ndarray) -> tuple[np.ndarray, int] | None:
        """The runs of so many rows that the next `update` will look at, or None for all rows."""
        self._sorting, self._loosened = self.wants_sorting(), True
        if not self._bounds.slack.size:
            return None
        self._loosen(shifts)
        return None if self._order.size or self._may_refit else (self._bounds.due, TILE)

    def update(
        self, rows: Rows, finder: Finder, shifts: np.ndarray | None, hints: np.ndarray = NO_INT32
    ) -> Moves:
        """The first time, all rows count as joining from nowhere."""
        n, first, centers = rows.n, not self._labels.size, finder.centers
        self._n, self._d = n, rows.d
        if first:
            self._labels = aligned_empty(whole_tiles(n), dtype=np.int32)
            loosen(Bounds(), NO_INT32, 0, Bounds().slack, False)  # compiles now, not mid-fit
        hints = hints if first else self._labels[:n]
        # Sketches stay in the room that tiles would take. The first centres' axes will not last.
        kept = self._keeps_tiles and not first and finder.passes_left > 2
        if not self._has_bounds:
            cost = finder.cost(rows, hinted=hints.size > 0, kept=kept)
            if cost < 1 and (kept or self._sketches):
                self._tiles = self._scanner = None
                labels, self._sketches = finder.nearest_again(rows, hints, self._sketches)
                return self._find(rows, finder, labels, cost, first)
            if cost < 1:
                return self._find(rows, finder, finder.nearest(rows, hints), cost, first)
        self._finder_pays, self._sketches = False, None
        if self._scanner is None or self._may_refit:
            self._refit(rows, centers)
        if shifts is not None and not self._loosened:
            self.due_rows(shifts)
        keys = np.empty(len(self._labels), np.int64) if self._sorting else NO_INDEX
        out = Outputs(
            self._labels, self._bounds, Moves() if first else new_moves(n), sort_keys=keys
        )
        tiles = self._tiles or new_tiles(rows, packed=False)._replace(order=self._order)
        scan = self._scanner.scan(rows, tiles, centers, out)
        if not self._is_shared:
            self._scanner.forget_centers()
        self._moved += scan.moved
        self._work += self._cycles(scan.tried * TILE / n)
        self._may_refit, self._loosened = (
            not self._is_shared and scan.rechecked > _RECHECKED_SHARE * n,
            False,
        )
        if self._has_bounds:
            self._bounds = Bounds(*self._bounds[:3])
        if self._sorting:
            self._reorder(rows, sorted_places(keys[:n]))
        return Moves(new=self.labels) if first else first_moves(out.moves, scan.moved)

    def _find(
        self, rows: Rows, finder: Finder, labels: np.ndarray, cost: float, first: bool
    ) -> Moves:
        known, full_scan = self._labels[: rows.n], self._cycles(self._groups.number)
        moves = Moves(new=labels) if first else _moves_between(known, labels)
        known[:], self._labels[rows.n :] = labels, 0
        self._work += cost * full_scan
        if finder.choice.axes is None:  # with few features, bounds bite even while many rows move
            is_time = self._work > full_scan / 2
        else:
            is_time = _COST_PER_MOVE * len(moves.new) < cost * rows.n and self._work > 2 * full_scan
        self._finder_pays = not (is_time and bounds_may_pay(finder, cost))
        if self._sorting if self._loosened else not first and self.wants_sorting():
            self._sketches = None
            self._scanner = self._scanner or Scanner(
                fit_quantizer(rows, finder.centers), self._groups
            )
            self._reorder(rows, order_by(self._groups.places[labels], len(finder.centers)))
        self._loosened = False
        return moves

    def take_order(self) -> np.ndarray | None:
        """After a sort, the order into which the caller now puts the rows themselves."""
        order, self._order = self._order, NO_INT32
        return order if order.size else None

    def take_state(self) -> np.ndarray:
        """Hand over the labels and bounds as one array, until `restore`."""
        state = self._state
        if state is None:
            state = np.concatenate([self._labels.view(np.float32), *self._bounds[:3]])
        self._labels, self._bounds, self._state = NO_INT32, Bounds(), None
        return state

    def restore(self, state: np.ndarray) -> None:
        places = whole_tiles(self._n)
        self._labels, self._state = state[:places].view(np.int32), state
        if self._has_bounds:
            end = len(state) - places // TILE
            self._bounds = Bounds(
                state[places : end - places], state[end - places : end], state[end:]
            )

    def wants_sorting(self) -> bool:
        """Sort once scanning has cost as much as sorting would, unless the order is still good."""
        if self._n < 4 * TILE or self._finder_pays:
            return False
        sort, full_scan = 150 + 3 * self._d, self._cycles(self._groups.number)
        if not self._has_bounds:
            # Small clusters settle at once, so bounds pay from the second scan on.
            small = self._n < _FEW_ROWS_PER_CENTER * len(self._groups.places)
            return self._work > sort or (small and full_scan > 2 * sort)
        # A sort also loses the bounds, which takes a full scan to make good.
        stale = self._moved > _RESORT_SHARE * self._n
        return stale and self._work - full_scan > 2 * (sort + full_scan)

    def _cycles(self, groups_per_row: float) -> float:
        return groups_per_row * self._groups.size * (self._d / 2 + 4) / TILE

    def _refit(self, rows: Rows, centers: np.ndarray) -> None:
        """Quantise the rows afresh, if the centres have left their range or drawn in on it."""
        new, old = fit_quantizer(rows, centers), self._scanner
        if old is None or not 0.8 < new.density / old.quantizer.density < 2:
            self._scanner = Scanner(new, self._groups)
            self._pack(rows)
            if self._bounds.slack.size:
                self._forget_bounds()
                self._loosened = False

    def _pack(self, rows: Rows) -> None:
        if self._keeps_tiles:
            self._tiles = (self._tiles or new_tiles(rows, packed=True))._replace(order=self._order)
            pack_tiles(rows, self._scanner.quantizer, self._tiles)

    def _forget_bounds(self) -> None:
        self._bounds, self._state = Bounds(), None  # frees the old ones first
        self._bounds = blank_bounds(len(self._labels) // TILE, self._groups)
        self._has_bounds = self._all_due = True

    def _reorder(self, rows: Rows, places: np.ndarray) -> None:
        self._labels[: len(places)] = self._labels.take(places)
        self._order = self._order.take(places) if self._order.size else places
        self._pack(rows)
        self._forget_bounds()
        self._moved, self._work, self._sorting = 0, 0.0, False

    def _loosen(self, shifts: np.ndarray) -> None:
        steps = np.minimum(shifts * self._scanner.quantizer.density, BEYOND_ALL)
        steps[shifts > 0] += 0.01  # what float32 loses when it takes a shift from a slack
        group_steps = np.zeros(whole_tiles(self._groups.number), np.float32)
        group_steps[: self._groups.number] = per_group(self._groups, steps, np.maximum)
        due = np.empty(len(self._labels) // TILE, np.int32)
        bounds = self._bounds._replace(group_shifts=group_steps, due=due)
        everywhere, self._all_due = self._sorting or self._all_due, False
        count = loosen(bounds, self._labels, self._n, steps.astype(np.float32), everywhere)
        self._bounds = bounds._replace(due=due[:count])
