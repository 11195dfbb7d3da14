"""The labels of some rows, kept current as centres move. Everything here affects time alone."""

import numpy as np

from dkm.kernels.arrays import NO_FLOAT32, NO_INT32, aligned_empty, whole_tiles
from dkm.kernels.bounds import Bounds, charge
from dkm.kernels.doubts import Moves
from dkm.kernels.groups import Groups, bounds_per_tile, group_centers, per_group
from dkm.kernels.inspection import LARGEST, FaultyRowsError
from dkm.kernels.lattice import RADIUS, fit_lattice, new_tiles, pack_tiles
from dkm.kernels.rows import Rows
from dkm.kernels.scan import PLACE_BITS, Horizons, Outputs, Scanner
from dkm.kernels.simd import TILE
from dkm.kernels.sparse import is_sparse_enough, scan_sparse

MAX_ROWS = 1 << PLACE_BITS
_EVERYTHING = 1e12  # a shift that uses up any slack


def new_moves(n: int) -> Moves:
    return Moves(*np.empty((3, n), np.int32))


def index_bytes(n: float, k: int, d: int) -> float:
    """What a `Tracker` holds for n rows: tiles, norms, labels, order and slack."""
    return n * (2 * (d + 1) + 16 + 4 * bounds_per_tile(k, d) / TILE)


def _label_once(rows: Rows, centers: np.ndarray, labels: np.ndarray, moves: Moves) -> int:
    if is_sparse_enough(rows):
        return scan_sparse(rows, centers, labels, moves)
    scanner = Scanner(rows, fit_lattice(rows), group_centers(centers, rows.d, by_position=False))
    return scanner.scan(new_tiles(rows, packed=False), centers, Outputs(labels, moves=moves))[0]


def nearest(rows: Rows, centers: np.ndarray) -> np.ndarray:
    """Each row's nearest centre."""
    labels = np.empty(whole_tiles(rows.n), np.int32)
    _label_once(rows, centers, labels, Moves())
    return labels[: rows.n]


def nearest_unchecked(rows: Rows, centers: np.ndarray) -> np.ndarray:
    """`nearest` for dense rows as stored, or FaultyRowsError.

    Only a row outside the lattice can be faulty, so the others are spared a trip from memory.
    """
    with np.errstate(all="ignore"):
        lattice = fit_lattice(rows)
        if not (LARGEST / 2 - np.abs(lattice.origin).max()) * lattice.density > RADIUS:
            raise FaultyRowsError
    labels = np.empty(whole_tiles(rows.n), np.int32)
    scanner = Scanner(rows, lattice, group_centers(centers, rows.d, by_position=False))
    scanner.scan(new_tiles(rows, packed=False), centers, Outputs(labels), unchecked=True)
    return labels[: rows.n]


def relabel(rows: Rows, centers: np.ndarray, labels: np.ndarray) -> Moves:
    """Bring `labels`, which is padded to whole tiles, up to date."""
    moves = new_moves(rows.n)
    count = _label_once(rows, centers, labels, moves)
    return Moves(*(column[:count] for column in moves))


def nearest_with_horizons(
    rows: Rows,
    centers: np.ndarray,
    groups: Groups,
    spreads: np.ndarray,
    stretches: np.ndarray | float = 1.0,
    shrinks: np.ndarray | float = 1.0,
    sags: np.ndarray | float = 0.0,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Each row's nearest centre, its horizon as `Horizons` defines it, and the length of a step."""
    labels, scanner = (
        np.empty(whole_tiles(rows.n), np.int32),
        Scanner(rows, fit_lattice(rows), groups),
    )
    # The factors are bent by more than float32 rounds, so that horizons err on the short side.
    more, less = np.full(len(centers), 1 + 1e-6), np.full(len(centers), 1 - 1e-6)
    density = scanner.lattice.density
    factors = (
        spreads * more,
        stretches * more,
        per_group(groups, spreads * more, np.maximum),
        per_group(groups, shrinks * less, np.minimum),
        per_group(groups, np.minimum(sags * more * density, _EVERYTHING) ** 2, np.maximum),
    )
    horizons = Horizons(
        np.empty(len(labels), np.float32), *(each.astype(np.float32) for each in factors)
    )
    scanner.scan(new_tiles(rows, packed=False), centers, Outputs(labels, horizons=horizons))
    return labels[: rows.n], horizons.out[: rows.n], 1 / density


class Tracker:
    """Rows packed once into tiles, and sorted now and then so that bounds on tiles bite."""

    def __init__(self, rows: Rows, groups: Groups) -> None:
        self.rows, self._groups = rows, groups
        self._scanner = Scanner(rows, fit_lattice(rows), groups)
        self._tiles = new_tiles(rows, packed=True)
        self._labels = aligned_empty(whole_tiles(rows.n), dtype=np.int32)
        self._bounds = Bounds()
        self._scans = self._moved = 0
        self._work = 0.0  # cycles per row since the last sort, roughly
        self._just_sorted = False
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
            sort_keys=np.empty(len(self._labels) * sorting, np.int64),
        )
        moved, tried = self._scanner.scan(self._tiles, centers, out)
        self._scans += 1
        self._moved += moved
        self._work += self._cycles(tried * TILE / n)
        if sorting:
            self._sort(out.sort_keys[:n])
        return Moves(new=self.labels) if first else Moves(*(column[:moved] for column in out.moves))

    def _pack(self) -> None:
        pack_tiles(self.rows, self._scanner.batch, self._scanner.lattice, self._tiles, 0)

    def _cycles(self, groups_per_row: float) -> float:
        return groups_per_row * self._groups.size * (self.rows.d / 2 + 4) / TILE

    def _time_to_sort(self) -> bool:
        """Sort once scanning has cost as much as sorting would, unless the order is still good."""
        if self.rows.n < 4 * TILE or not self._scans:
            return False
        sort = 150 + 3 * self.rows.d
        if not self._bounds.slack.size:
            return self._work > sort
        # A sort also loses the bounds, which takes a full scan to make good.
        full_scan = self._cycles(self._groups.number)
        return self._moved > 0.05 * self.rows.n and self._work - full_scan > 2 * (sort + full_scan)

    def _sort(self, keys: np.ndarray) -> None:
        keys.sort()
        places = keys.astype(np.int32)
        places &= MAX_ROWS - 1
        self._labels[: len(places)] = self._labels.take(places)
        order = self._tiles.order.take(places) if self._tiles.order.size else places
        self._tiles = self._tiles._replace(order=order)
        self._pack()
        tiles, number = len(self._labels) // TILE, self._groups.number
        self._bounds = Bounds()
        slack = aligned_empty(tiles * whole_tiles(number), dtype=np.float32)
        slack.reshape(tiles, -1)[:] = np.where(np.arange(whole_tiles(number)) < number, -1, np.inf)
        self._bounds = Bounds(
            slack, np.zeros(tiles * TILE, np.float32), np.zeros(tiles, np.float32)
        )
        self._just_sorted, self._moved, self._work = True, 0, 0.0

    def _charge(self, shifts: np.ndarray, sorting: bool) -> Bounds:
        # The constant covers what float32 loses when it takes a shift from a slack.
        steps = np.minimum(shifts * self._scanner.lattice.density, _EVERYTHING) + 0.01 * (
            shifts > 0
        )
        group_steps = np.zeros(whole_tiles(self._groups.number), np.float32)
        group_steps[: self._groups.number] = per_group(self._groups, steps, np.maximum)
        tiles = len(self._labels) // TILE
        due = np.empty(tiles, np.int32)
        bounds = Bounds(*self._bounds[:3], group_steps, due)
        everywhere, self._just_sorted = sorting or self._just_sorted, False
        count = charge(bounds, self._labels, self.rows.n, steps.astype(np.float32), everywhere)
        return bounds._replace(due=due[:count])
