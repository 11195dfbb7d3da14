"""The labels of some rows, kept current as centres move. Everything here affects time alone."""

import numpy as np

from dkm.kernels.base.arrays import NO_FLOAT32, NO_INDEX, NO_INT32, aligned_empty, whole_tiles
from dkm.kernels.base.moves import Moves, first_moves, new_moves
from dkm.kernels.base.rows import Rows
from dkm.kernels.base.simd import TILE
from dkm.kernels.nearest.bounds import Bounds, charge, spent_bounds
from dkm.kernels.nearest.groups import Groups, bounds_per_tile, per_group
from dkm.kernels.nearest.lattice import BEYOND_ALL, fit_lattice
from dkm.kernels.nearest.scan import Outputs, Scanner
from dkm.kernels.nearest.sorting import sorted_places
from dkm.kernels.nearest.tiles import new_tiles, pack_tiles

_FEW_ROWS_PER_CENTER = 32
_DOUBTFUL_SHARE = 0.05
_RESORT_SHARE = 0.05  # of the rows must have moved before the order can be stale


def index_bytes(n: float, k: int, d: int) -> float:
    """What a `Tracker` holds for n rows: tiles, norms, labels, order and slack."""
    return n * (2 * (d + 1) + 16 + 4 * bounds_per_tile(k, d) / TILE)


class Tracker:
    """Rows packed once into tiles, and sorted now and then so that bounds on tiles bite."""

    def __init__(self, rows: Rows, groups: Groups, centers: np.ndarray) -> None:
        self.rows, self._groups = rows, groups
        self._scanner = Scanner(rows, fit_lattice(rows, centers), groups)
        self._tiles = new_tiles(rows, packed=True)
        self._labels = aligned_empty(whole_tiles(rows.n), dtype=np.int32)
        self._bounds = Bounds()
        self._scans = self._moved = 0
        self._work = 0.0  # cycles per row since the last sort, roughly
        self._all_due = False
        self._pack()
        charge(self._bounds, NO_INT32, 0, NO_FLOAT32, False)  # compiles with the rest, not mid-fit

    @property
    def labels(self) -> np.ndarray:
        """In the rows' own order."""
        if not self._tiles.order.size:
            return self._labels[: self.rows.n]
        labels = np.empty(self.rows.n, np.int32)
        labels[self._tiles.order] = self._labels[: self.rows.n]
        return labels

    def follow(self, centers: np.ndarray, shifts: np.ndarray) -> Moves:
        """Relabel the rows. The first time, all of them count as joining from nowhere."""
        n, first, sorting = self.rows.n, self._scans == 0, self._time_to_sort()
        out = Outputs(
            self._labels,
            self._charge(shifts, sorting) if self._bounds.slack.size else Bounds(),
            Moves() if first else new_moves(n),
            sort_keys=np.empty(len(self._labels), np.int64) if sorting else NO_INDEX,
        )
        moved, doubted, tried = self._scanner.scan(self._tiles, centers, out)
        self._scans += 1
        self._moved += moved
        self._work += self._cycles(tried * TILE / n)
        if sorting:
            self._reorder(sorted_places(out.sort_keys[:n]))
        if doubted > _DOUBTFUL_SHARE * n:
            self._refit(centers)
        return Moves(new=self.labels) if first else first_moves(out.moves, moved)

    def _pack(self) -> None:
        pack_tiles(self.rows, self._scanner.batch, self._scanner.lattice, self._tiles, 0)

    def _refit(self, centers: np.ndarray) -> None:
        """Round the rows afresh, if the centres have left their lattice or drawn in on it."""
        lattice = fit_lattice(self.rows, centers)
        if not 0.8 < lattice.density / self._scanner.lattice.density < 2:
            self._scanner = Scanner(self.rows, lattice, self._groups)
            self._pack()
            if self._bounds.slack.size:
                self._forget_bounds()

    def _forget_bounds(self) -> None:
        self._bounds = Bounds()  # frees the old ones first
        self._bounds = spent_bounds(len(self._labels) // TILE, self._groups)
        self._all_due = True

    def _cycles(self, groups_per_row: float) -> float:
        return groups_per_row * self._groups.size * (self.rows.d / 2 + 4) / TILE

    def _time_to_sort(self) -> bool:
        """Sort once scanning has cost as much as sorting would, unless the order is still good."""
        if self.rows.n < 4 * TILE:
            return False
        sort, full_scan = 150 + 3 * self.rows.d, self._cycles(self._groups.number)
        if not self._bounds.slack.size:
            # Small clusters settle at once, so bounds pay from the second scan on.
            small = self.rows.n < _FEW_ROWS_PER_CENTER * len(self._groups.places)
            return self._work > sort or (small and full_scan > 2 * sort)
        # A sort also loses the bounds, which takes a full scan to make good.
        stale = self._moved > _RESORT_SHARE * self.rows.n
        return stale and self._work - full_scan > 2 * (sort + full_scan)

    def _reorder(self, places: np.ndarray) -> None:
        self._labels[: len(places)] = self._labels.take(places)
        order = self._tiles.order.take(places) if self._tiles.order.size else places
        self._tiles = self._tiles._replace(order=order)
        self._pack()
        self._forget_bounds()
        self._moved, self._work = 0, 0.0

    def _charge(self, shifts: np.ndarray, sorting: bool) -> Bounds:
        steps = np.minimum(shifts * self._scanner.lattice.density, BEYOND_ALL)
        steps[shifts > 0] += 0.01  # what float32 loses when it takes a shift from a slack
        group_steps = np.zeros(whole_tiles(self._groups.number), np.float32)
        group_steps[: self._groups.number] = per_group(self._groups, steps, np.maximum)
        due = np.empty(len(self._labels) // TILE, np.int32)
        bounds = self._bounds._replace(group_shifts=group_steps, due=due)
        everywhere, self._all_due = sorting or self._all_due, False
        count = charge(bounds, self._labels, self.rows.n, steps.astype(np.float32), everywhere)
        return bounds._replace(due=due[:count])
