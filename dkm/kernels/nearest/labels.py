"""Each row's nearest centre, found once and with nothing kept."""

import numpy as np

from dkm.kernels.base.arrays import whole_tiles
from dkm.kernels.base.moves import Moves, first_moves, new_moves
from dkm.kernels.base.rows import Rows
from dkm.kernels.inspection import LARGEST, FaultyRowsError
from dkm.kernels.nearest.groups import Groups, group_centers
from dkm.kernels.nearest.horizons import new_horizons
from dkm.kernels.nearest.lattice import RADIUS, fit_lattice
from dkm.kernels.nearest.scan import Outputs, Scanner
from dkm.kernels.nearest.sparse import is_sparse_enough, scan_sparse
from dkm.kernels.nearest.tiles import new_tiles


def _blank_labels(rows: Rows) -> np.ndarray:
    return np.empty(whole_tiles(rows.n), np.int32)


def _label_once(rows: Rows, centers: np.ndarray, labels: np.ndarray, moves: Moves) -> int:
    if is_sparse_enough(rows):
        return scan_sparse(rows, centers, labels, moves)
    scanner = Scanner(
        rows, fit_lattice(rows, centers), group_centers(centers, rows.d, by_position=False)
    )
    return scanner.scan(new_tiles(rows, packed=False), centers, Outputs(labels, moves=moves)).moved


def nearest(rows: Rows, centers: np.ndarray) -> np.ndarray:
    """Each row's nearest centre."""
    labels = _blank_labels(rows)
    _label_once(rows, centers, labels, Moves())
    return labels[: rows.n]


def nearest_unchecked(rows: Rows, centers: np.ndarray) -> np.ndarray:
    """`nearest` for dense rows as stored, or FaultyRowsError.

    Only a row outside the lattice can be faulty, so the others are spared a trip from memory.
    """
    with np.errstate(all="ignore"):
        lattice = fit_lattice(rows, centers)
        if not (LARGEST / 2 - np.abs(lattice.origin).max()) * lattice.density > RADIUS:
            raise FaultyRowsError
    labels = _blank_labels(rows)
    scanner = Scanner(rows, lattice, group_centers(centers, rows.d, by_position=False))
    scanner.scan(new_tiles(rows, packed=False), centers, Outputs(labels), unchecked=True)
    return labels[: rows.n]


def relabel(rows: Rows, centers: np.ndarray, labels: np.ndarray) -> Moves:
    """Bring `labels`, which is padded to whole tiles, up to date."""
    moves = new_moves(rows.n)
    return first_moves(moves, _label_once(rows, centers, labels, moves))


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
    scanner, labels = Scanner(rows, fit_lattice(rows, centers), groups), _blank_labels(rows)
    density = scanner.lattice.density
    horizons = new_horizons(len(labels), groups, spreads, stretches, shrinks, sags * density)
    scanner.scan(new_tiles(rows, packed=False), centers, Outputs(labels, horizons=horizons))
    return labels[: rows.n], horizons.out[: rows.n], 1 / density
