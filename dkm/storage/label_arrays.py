"""Stored labels, read a box at a time within a budget, and written as a .npy file."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from dkm.boxes import Box, extent, pieces, regular_starts, split_box, whole, within
from dkm.monitor import count_rows

MOST_CELLS = 2**22
_BUDGET_PER_CELL = 32  # a box, its copies in another type and order, and the decoded chunks


@dataclass(frozen=True)
class Labels:
    shape: tuple[int, ...]
    chunks: tuple[int, ...]  # boxes that keep to these decode each chunk once
    cells: int  # to read at a time
    read: Callable[[Box], np.ndarray]

    @classmethod
    def of(cls, array: zarr.Array, memory: int | None) -> "Labels":
        cells = min(MOST_CELLS, max(2**16, (memory or 2**40) // _BUDGET_PER_CELL))
        starts = regular_starts(array.shape, array.chunks)
        # Small files share a chunk.
        chunk = lru_cache(max(1, cells // math.prod(array.chunks)))(array.get_block_selection)

        def read(box: Box) -> np.ndarray:
            out = np.empty(extent(box), np.int32)
            for position, part in pieces(box, starts):
                corner = tuple(slice(s[n], None) for s, n in zip(starts, position, strict=True))
                out[within(part, box)] = np.asarray(chunk(position))[within(part, corner)]
            return out

        return cls(array.shape, array.chunks, cells, read)

    def part(self, box: Box, shape: tuple[int, ...]) -> "Labels":
        """The labels in a box, in the `shape` that their own file has."""
        if len(box) == 1 < len(shape):
            read = partial(_read_flat, self.read, box[0].start, shape)
            return replace(self, shape=shape, chunks=(1, *shape[1:]), read=read)
        # A file of one date may lack the axis along which the files are joined.
        sizes, kept = extent(box), list(range(len(box)))
        while len(kept) > len(shape):
            kept.remove(next(a for n, a in enumerate(kept) if (sizes[a],) != shape[n : n + 1]))

        def shifted(inner: Box) -> np.ndarray:
            outer = list(box)
            for axis, part in zip(kept, inner, strict=True):
                outer[axis] = slice(box[axis].start + part.start, box[axis].start + part.stop)
            return self.read(tuple(outer)).reshape(extent(inner))

        return replace(self, shape=shape, chunks=tuple(self.chunks[a] for a in kept), read=shifted)

    def boxes(self, tile: tuple[int, ...]) -> Iterator[Box]:
        """Boxes of whole tiles that cover the labels, and of whole chunks too if those fit."""
        unit = [
            min(-(-c // t) * t, s) for c, t, s in zip(self.chunks, tile, self.shape, strict=True)
        ]
        for box in split_box(whole(self.shape), regular_starts(self.shape, unit), self.cells):
            yield from split_box(box, regular_starts(self.shape, tile), self.cells)
            count_rows(math.prod(extent(box)))


def runs(box: Box, shape: tuple[int, ...]) -> tuple[np.ndarray, int]:
    """Where each run of a box's consecutive cells starts in C order, and their one length."""
    sizes = extent(box)
    axis = max((n for n in range(len(box)) if sizes[n] < shape[n]), default=0)
    firsts = [np.arange(part.start, part.stop) for part in box[:axis]]
    corners: Any = np.ix_(*firsts, *(np.array([part.start]) for part in box[axis:]))
    return np.ravel_multi_index(corners, shape).ravel(), math.prod(sizes[axis:])


def _read_flat(
    read: Callable[[Box], np.ndarray], offset: int, shape: tuple[int, ...], box: Box
) -> np.ndarray:
    starts, length = runs(box, shape)
    parts = [read((slice(start, start + length),)) for start in (starts + offset).tolist()]
    return np.concatenate(parts).reshape(extent(box))


def write_npy(path: str, labels: Labels) -> None:
    with Path(path).open("xb") as file:
        header = {"descr": "<i4", "fortran_order": False, "shape": tuple(map(int, labels.shape))}
        np.lib.format.write_array_header_1_0(file, header)
        first = file.tell()
        for box in labels.boxes((1,) * len(labels.shape)) if math.prod(labels.shape) else ():
            starts, length = runs(box, labels.shape)
            values = labels.read(box).astype("<i4", copy=False).reshape(-1, length)
            for start, run in zip(starts.tolist(), values, strict=True):
                file.seek(first + 4 * start)
                file.write(run.data)
