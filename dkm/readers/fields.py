"""Fields as rows: several dimensions, such as lat and lon, read as one axis of features."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import product

import numpy as np

from dkm.boxes import Box, extent, whole
from dkm.errors import InputError
from dkm.readers.arrays import Array, Wrapped, copy_with

_MOST_CELLS = 1 << 20  # as many features as the kernels take


class Flattened(Wrapped):
    """An array with the axes `along` moved to the end, and joined in C order.

    With no other axes, it is one row.
    """

    def __init__(self, inner: Array, along: Sequence[int]) -> None:
        super().__init__(inner)
        self.dtype, self.along = inner.dtype, tuple(along)
        self.others = [axis for axis in range(len(inner.shape)) if axis not in along]
        self.grid = [inner.shape[axis] for axis in along]
        self.stride = math.prod(self.grid[1:])
        self.shape = (*([inner.shape[axis] for axis in self.others] or [1]), math.prod(self.grid))
        if inner.starts is not None:
            rows = [inner.starts[axis] for axis in self.others] or [[0]]
            self.starts = (*rows, [start * self.stride for start in inner.starts[along[0]]])

    def inner_box(self, box: Box) -> Box:
        cells = box[-1]
        first = slice(cells.start // self.stride, -(-cells.stop // self.stride))
        parts = dict(zip(self.others, box, strict=False))
        parts |= zip(self.along, (first, *whole(self.grid[1:])), strict=True)
        return tuple(parts[axis] for axis in range(len(parts)))

    def read(self, box: Box) -> np.ndarray:
        values = self.inner.read(self.inner_box(box)).transpose(*self.others, *self.along)
        *rows, count = extent(box)
        first = box[-1].start % self.stride
        return values.reshape(*rows, -1)[..., first : first + count]

    def restrict(self, box: Box) -> "Flattened":
        return copy_with(self, inner=self.inner.restrict(self.inner_box(box)))


def check_cells(count: int, name: str) -> None:
    if count > _MOST_CELLS:
        raise InputError(
            f"{name} has fields of {count:,} cells, and dkm reads up to {_MOST_CELLS:,}. Choose a "
            "region, or a coarser grid."
        )


@lru_cache(maxsize=1)  # many files share a grid
def cell_names(steps: tuple[tuple[str, tuple[str, ...]], ...]) -> tuple[str, ...]:
    """Such as "lat=10.0 lon=2.5", from each dimension's name and steps."""
    parts = ([f"{dim}={step}" for step in each] for dim, each in steps)
    return tuple(map(" ".join, product(*parts)))
