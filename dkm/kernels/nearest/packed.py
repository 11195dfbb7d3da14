"""Rows that stay quantised in their own order, so that any run of them is screened sooner."""

import numpy as np

from dkm.kernels.base.arrays import whole_tiles
from dkm.kernels.base.rows import Rows
from dkm.kernels.base.simd import TILE
from dkm.kernels.nearest.groups import Groups
from dkm.kernels.nearest.quantizer import fit_quantizer
from dkm.kernels.nearest.scan import nearest_with_margins
from dkm.kernels.nearest.tiles import new_tiles, pack_tiles


class PackedRows:
    """For dense rows."""

    def __init__(self, rows: Rows, centers: np.ndarray) -> None:
        self._rows, self._quantizer = rows, fit_quantizer(rows, centers)
        self._tiles = new_tiles(rows, packed=True)
        pack_tiles(rows, self._quantizer, self._tiles)

    @staticmethod
    def bytes_for(n: int, d: int) -> int:
        return (whole_tiles(n) + TILE) * (2 * d + 8)

    def margins(
        self, run: range, centers: np.ndarray, groups: Groups, *factors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """`nearest_with_margins` for a run of the rows."""
        rows, tiles, early = self._rows, self._tiles, run.start % TILE
        first = run.start - early
        rows = rows._replace(data=rows.data[first * rows.d * rows.itemsize :], n=run.stop - first)
        tiles = tiles._replace(
            words=tiles.words[first * ((rows.d + 1) // 2) :], half_norms=tiles.half_norms[first:]
        )
        labels, margins, step = nearest_with_margins(
            rows, centers, groups, *factors, packed=(self._quantizer, tiles)
        )
        return labels[early:], margins[early:], step
