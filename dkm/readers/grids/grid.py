"""An N-D array that is read a box at a time, wherever it is kept."""

import copy
from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np

from dkm.boxes import Box, Starts, regular_starts, whole, within
from dkm.source import Portable


class Grid(Portable, ABC):
    shape: tuple[int, ...]
    dtype: np.dtype
    starts: Starts | None = None  # None if any box is as cheap as any other
    in_memory: bool = False
    masked: bool = False  # `read` may return a masked array
    sparse: bool = False  # `read` returns whole rows as a CSR array; `per_row` is their mean size

    @abstractmethod
    def read(self, box: Box) -> np.ndarray:
        """The values of a box, in any memory layout. The caller must not write to them."""

    def __getitem__(self, key: slice | Box) -> np.ndarray:
        parts = key if isinstance(key, tuple) else (key,)
        given = (slice(*p.indices(n)[:2]) for p, n in zip(parts, self.shape, strict=False))
        box = (*given, *whole(self.shape[len(parts) :]))
        if any(part.start >= part.stop for part in box):
            return np.empty([max(0, part.stop - part.start) for part in box], self.dtype)
        values = np.asarray(self.read(box))
        return _as_text(values) if values.dtype.kind in "OSTU" else values


class SlicedGrid(Grid):
    """Anything with a shape, a dtype and NumPy's slicing, such as an HDF5 dataset."""

    def __init__(self, array: Any, chunk: tuple[int, ...] | None = None) -> None:
        self.array, self.shape, self.dtype = array, tuple(array.shape), np.dtype(array.dtype)
        self.starts = regular_starts(self.shape, chunk) if chunk else None

    def read(self, box: Box) -> np.ndarray:
        return np.asarray(self.array[box])


class MemoryGrid(Grid):
    """A NumPy array, masked or not. A worker is sent only its own part."""

    in_memory = True

    def __init__(self, array: Any, dtype: np.dtype | None = None) -> None:
        self.array, self.shape = array, array.shape
        self.dtype = array.dtype if dtype is None else dtype
        self.held, self.masked = whole(self.shape), isinstance(array, np.ma.MaskedArray)

    def read(self, box: Box) -> np.ndarray:
        return self.cut(box)

    def cut(self, box: Box) -> Any:
        return self.array[(*within(box, self.held), ...)]

    def restrict(self, box: Box) -> Self:
        return changed(self, array=self.cut(box), held=box)


def _as_text(values: np.ndarray) -> np.ndarray:
    text = [v.decode() if isinstance(v, bytes) else str(v) for v in values.ravel().tolist()]
    return np.array(text, object).reshape(values.shape)


def changed(original: Any, **attributes: Any) -> Any:
    """A shallow copy with some attributes replaced."""
    result = copy.copy(original)
    vars(result).update(attributes)
    return result
