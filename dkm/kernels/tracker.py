"""The labels of some rows, kept current as centres move. Everything here affects time alone."""

import numpy as np

from dkm.kernels.groups import Groups, bounds_per_tile, group_centers, per_group
from dkm.kernels.lattice import fit_lattice, new_targets, new_tiles, pack_tiles
from dkm.kernels.rows import Rows, aligned_empty
from dkm.kernels.scan import PLACE_BITS, Bounds, Horizons, Moves, Outputs, scan
from dkm.kernels.screen import new_bench
from dkm.kernels.simd import TILE

MAX_ROWS = 1 << PLACE_BITS
_EVERYTHING = 1e30  # a shift that uses up any slack


def whole_tiles(n: int) -> int:
    return -(-n // TILE) * TILE


def new_moves(n: int) -> Moves:
    return Moves(*np.empty((3, n), np.int32))


def index_bytes(n: float, k: int, d: int) -> float:
    """What a `Tracker` holds for n rows: tiles, norms, labels, order and slack."""
    return n * (2 * (d + 1) + 12 + 4 * bounds_per_tile(k, d) / TILE)


def _scan_once(rows: Rows, centers: np.ndarray, groups: Groups, out: Outputs) -> tuple[int, float]:
    lattice, tiles, bench = fit_lattice(rows), new_tiles(rows, False), new_bench(rows, groups)
    return scan(rows, lattice, tiles, new_targets(centers), groups, bench, out)[0], lattice.density


def nearest(rows: Rows, centers: np.ndarray) -> np.ndarray:
    """Each row's nearest centre."""
    labels = np.empty(whole_tiles(rows.n), np.int32)
    _scan_once(rows, centers, group_centers(centers, rows.d, by_position=False), Outputs(labels))
    return labels[: rows.n]


def relabel(rows: Rows, centers: np.ndarray, labels: np.ndarray) -> Moves:
    """Bring `labels`, which is padded to whole tiles, up to date."""
    moves, groups = new_moves(rows.n), group_centers(centers, rows.d, by_position=False)
    count, _ = _scan_once(rows, centers, groups, Outputs(labels, moves=moves))
    return Moves(*(column[:count] for column in moves))


def nearest_with_horizons(
    rows: Rows,
    centers: np.ndarray,
    groups: Groups,
    speeds: np.ndarray,
    stretches: np.ndarray,
    shrinks: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's nearest centre, and its horizon as `Horizons` defines it, in the rows' units."""
    labels = np.empty(whole_tiles(rows.n), np.int32)
    # The factors are bent by more than float32 rounds, so that horizons err on the short side.
    horizons = Horizons(
        np.empty(len(labels), np.float32),
        (speeds * (1 + 1e-6)).astype(np.float32),
        (stretches * (1 + 1e-6)).astype(np.float32),
        per_group(groups, speeds * (1 + 1e-6), np.maximum).astype(np.float32),
        per_group(groups, shrinks * (1 - 1e-6), np.minimum).astype(np.float32),
    )
    _, density = _scan_once(rows, centers, groups, Outputs(labels, horizons=horizons))
    return labels[: rows.n], np.divide(horizons.out[: rows.n], density, dtype=np.float64)


def shifts_between(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """How far each centre has moved: never less, and zero only if it has not."""
    difference = new - old
    shifts = np.sqrt(np.einsum("ij,ij->i", difference, difference)) * (1 + 1e-6)
    unsure = np.flatnonzero(shifts < 1e-150)
    shifts[unsure] = 1e-150 * difference[unsure].any(axis=1)
    return shifts


class Tracker:
    """Rows packed once into tiles, and sorted now and then so that bounds on tiles bite."""

    def __init__(self, rows: Rows, groups: Groups) -> None:
        self.rows, self._groups = rows, groups
        self._lattice = fit_lattice(rows)
        self._tiles = new_tiles(rows, packed=True)
        self._bench = new_bench(rows, groups)
        self._labels = aligned_empty(whole_tiles(rows.n), np.int32)
        self._slack = Bounds().slack
        self._scans = self._moved = 0
        self._work = 0.0  # cycles per row since the last sort, roughly
        self._slack_is_new = False
        pack_tiles(rows, self._bench.batch, self._lattice, self._tiles)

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
        n, first = self.rows.n, self._scans == 0
        out = Outputs(self._labels, moves=Moves() if first else new_moves(n))
        if sorting := self._time_to_sort():
            out = out._replace(sort_keys=np.empty(n, np.int64))
        elif self._slack.size:
            out = out._replace(bounds=self._bounds(shifts))
        moved, tried = scan(
            self.rows,
            self._lattice,
            self._tiles,
            new_targets(centers),
            self._groups,
            self._bench,
            out,
        )
        self._scans += 1
        self._moved += moved
        self._work += self._cycles(tried * TILE / n)
        moves = (
            Moves(new=self.labels) if first else Moves(*(column[:moved] for column in out.moves))
        )
        if sorting:
            self._sort(out.sort_keys)
        return moves

    def _cycles(self, groups_per_row: float) -> float:
        return groups_per_row * self._groups.size * (self.rows.d / 2 + 4) / TILE

    def _time_to_sort(self) -> bool:
        """Sort once scanning has cost as much as sorting would, unless the order is still good."""
        if self.rows.n < 4 * TILE or not self._scans:
            return False
        sort = 60 + 2 * self.rows.d
        if not self._slack.size:
            return self._work > sort
        # A sort also loses the bounds, which takes two full scans to make good.
        stale = self._moved > 0.1 * self.rows.n
        return stale and self._work > 2 * (sort + 2 * self._cycles(self._groups.number))

    def _sort(self, keys: np.ndarray) -> None:
        keys.sort()
        places = keys.astype(np.int32)
        places &= MAX_ROWS - 1
        self._labels[: len(places)] = self._labels.take(places)
        order = self._tiles.order.take(places) if self._tiles.order.size else places
        self._tiles = self._tiles._replace(order=order)
        pack_tiles(self.rows, self._bench.batch, self._lattice, self._tiles)
        if not self._slack.size:
            tiles, width = len(self._labels) // TILE, whole_tiles(self._groups.number)
            self._slack = aligned_empty(tiles * width, np.float32)
        slack = self._slack.reshape(len(self._labels) // TILE, -1)
        slack[:, : self._groups.number], slack[:, self._groups.number :] = 0.0, np.inf
        self._slack_is_new, self._moved, self._work = True, 0, 0.0

    def _bounds(self, shifts: np.ndarray) -> Bounds:
        # The constant covers what float32 loses when it takes a shift from a slack.
        steps = np.minimum(shifts * self._lattice.density, _EVERYTHING) + 0.01 * (shifts > 0)
        if self._slack_is_new:
            steps, self._slack_is_new = np.ones_like(steps), False
        group_steps = np.zeros(whole_tiles(self._groups.number), np.float32)
        group_steps[: self._groups.number] = per_group(self._groups, steps, np.maximum)
        return Bounds(self._slack, steps.astype(np.float32), group_steps)
