"""Inputs whose chunks hold a few features of very many rows, such as one whole band each.

A block of rows would need every such chunk decoded whole. They are instead decoded once, into an
uncompressed temporary file from which any box can be read.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate

import numpy as np
from dask.base import get_scheduler
from dask.system import CPU_COUNT

from dkm.boxes import Box, chunk_sizes, extent, pieces, whole, within
from dkm.readers.grids.grid import Grid
from dkm.readers.grids.spill import Folder, SpilledGrid
from dkm.readers.request import Request
from dkm.readers.rows.dense import DenseSource
from dkm.readers.rows.layer import Layer

_WORTH_SPLITTING = 2**25  # bytes


class StagedGrid(Grid):
    """The chunks of a part of a grid, one after another in a file."""

    def __init__(self, grid: Grid, box: Box, request: Request, threads: int) -> None:
        assert grid.starts is not None
        self.shape, self.dtype, self.edges = grid.shape, grid.dtype, grid.starts
        self.parts = dict(pieces(box, self.edges))
        sizes = (math.prod(extent(part)) * self.dtype.itemsize for part in self.parts.values())
        self.offsets = dict(zip(self.parts, accumulate(sizes, initial=0), strict=False))
        self.folder, self.remarks = Folder(request.scratch), grid.notes()

        def copy(position: tuple[int, ...]) -> None:
            values = np.ascontiguousarray(grid.read(self.parts[position]), self.dtype)
            self.folder.write(self.offsets[position], values)

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(copy, self.parts))

    def read(self, box: Box) -> np.ndarray:
        out = np.empty(extent(box), self.dtype)
        for position, part in pieces(box, self.edges):
            chunk = self.parts[position]
            stored = SpilledGrid(self.folder, extent(chunk), self.dtype, self.offsets[position])
            stored.read_into(within(part, chunk), out[within(part, box)])
        return out

    def notes(self) -> list[str]:
        return self.remarks

    def close(self) -> None:
        self.folder.close()


def staged(source: DenseSource, request: Request) -> DenseSource:
    """The source, with its layers staged if its chunks of rows are too large or too few."""
    layers = [layer for layer in source.layers if layer.grid.starts is not None]
    if not layers or source.chunks is None or any(layer.grid.masked for layer in layers):
        return source
    row_chunk = math.prod(map(max, source.chunks)) * source.row_bytes
    stored_chunk = max(map(_chunk_bytes, layers))
    if row_chunk < 2 * stored_chunk or not request.holds(stored_chunk // 2):
        return source  # nothing to gain
    # Workers on other hosts can be sure to see only the folder that the caller names.
    is_seen = request.scratch is not None or get_scheduler() is None
    too_few = math.prod(map(len, source.chunks)) < CPU_COUNT and row_chunk > _WORTH_SPLITTING
    if request.holds(int(row_chunk)) and not (too_few and is_seen and not source.dependencies()):
        return source
    threads = CPU_COUNT if request.holds(stored_chunk * CPU_COUNT) else 1
    box = whole(source.shape)
    source.layers = [
        replace(layer, grid=StagedGrid(layer.grid, layer.grid_box(box), request, threads))
        if layer.grid.starts is not None
        else layer
        for layer in source.layers
    ]
    del source.chunks  # cached, and no longer true
    return source


def _chunk_bytes(layer: Layer) -> int:
    grid = layer.grid
    axes = zip(grid.starts or (), grid.shape, strict=True)
    return math.prod(max(chunk_sizes(edges, size)) for edges, size in axes) * grid.dtype.itemsize
