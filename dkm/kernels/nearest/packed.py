"""Rows that stay quantised in their own order, so that any run of them is screened sooner."""

from typing import NamedTuple

import numpy as np

from dkm.kernels.base.arrays import whole_tiles
from dkm.kernels.base.rows import Rows
from dkm.kernels.base.simd import TILE
from dkm.kernels.nearest.quantizer import Quantizer, fit_quantizer
from dkm.kernels.nearest.tiles import Tiles, new_tiles, pack_tiles


class TiledRows(NamedTuple):
    rows: Rows
    quantizer: Quantizer
    tiles: Tiles
    start: int = 0  # the rows before it only fill the first tile


def tiled(rows: Rows, centers: np.ndarray, *, packed: bool) -> TiledRows:
    """Unless they are `packed` now, rows are quantised as they are screened."""
    quantizer, tiles = fit_quantizer(rows, centers), new_tiles(rows, packed)
    if packed:
        pack_tiles(rows, quantizer, tiles)
    return TiledRows(rows, quantizer, tiles)


def packed_bytes(n: int, d: int) -> int:
    return (whole_tiles(n) + TILE) * (2 * d + 8)


def run_of(whole: TiledRows, run: range) -> TiledRows:
    """Some of the rows, which must be dense and packed."""
    rows, quantizer, tiles, _ = whole
    first = run.start - run.start % TILE
    rows = rows._replace(
        data=rows.data[first * rows.d * rows.itemsize :],
        weights=rows.weights[first:],
        n=run.stop - first,
    )
    tiles = tiles._replace(
        words=tiles.words[first * ((rows.d + 1) // 2) :], half_norms=tiles.half_norms[first:]
    )
    return TiledRows(rows, quantizer, tiles, run.start - first)
