"""N-D arrays that are read a box at a time: from memory, HDF5, .npy files and memory maps."""

import copy
import io
import math
import mmap
import os
from abc import ABC, abstractmethod
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.lib import format as npy

from dkm.boxes import Box, Starts, extent, pieces, regular_starts, whole, within
from dkm.errors import InputError
from dkm.source import Readable
from dkm.storage.location import is_url, open_filesystem, redact

_MAPPED_BYTES = 2**22
BFLOAT16 = np.dtype("V2", metadata={"name": "bfloat16"})  # NumPy has no such type of its own


class Array(Readable, ABC):
    """An N-D array that is read a box at a time, wherever it is kept."""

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
        if values.dtype.kind not in "OSTU":
            return values
        text = [v.decode() if isinstance(v, bytes) else str(v) for v in values.ravel().tolist()]
        return np.array(text, object).reshape(values.shape)


class SlicedArray(Array):
    """Anything with a shape, a dtype and NumPy's slicing, such as an HDF5 dataset."""

    def __init__(self, array: Any, chunk: tuple[int, ...] | None = None) -> None:
        self.array, self.shape, self.dtype = array, tuple(array.shape), np.dtype(array.dtype)
        self.starts = regular_starts(self.shape, chunk) if chunk else None

    def read(self, box: Box) -> np.ndarray:
        return np.asarray(self.array[box])


class MemoryArray(Array):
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
        return copy_with(self, array=self.cut(box), held=box)


class Wrapped(Array):
    """Another array, whose values a subclass changes as they are read."""

    def __init__(self, inner: Array) -> None:
        self.inner, self.shape, self.starts = inner, inner.shape, inner.starts
        self.in_memory, self.library_bytes = inner.in_memory, inner.library_bytes
        self.masked |= inner.masked

    def restrict(self, box: Box) -> Self:
        return copy_with(self, inner=self.inner.restrict(box))

    def dependencies(self) -> dict[Any, Any]:
        return self.inner.dependencies()

    def resolve(self, results: dict[Any, Any]) -> Self:
        return copy_with(self, inner=self.inner.resolve(results))

    def notes(self) -> list[str]:
        return self.inner.notes()

    def close(self) -> None:
        self.inner.close()


class Widened(Wrapped):
    """bfloat16, or another of ml_dtypes' types, as float32, which holds each value exactly."""

    dtype = np.dtype(np.float32)

    def read(self, box: Box) -> np.ndarray:
        return as_float32(self.inner.read(box))

    def notes(self) -> list[str]:
        is_bare = self.inner.dtype == BFLOAT16 and not self.inner.dtype.metadata
        note = "Values of two bytes and no type are read as bfloat16, which NumPy saves that way."
        return super().notes() + [note] * is_bare


def is_narrow_float(dtype: np.dtype) -> bool:
    from_library = dtype.type.__module__ == "ml_dtypes" and np.can_cast(dtype, np.float32)
    return from_library or dtype == BFLOAT16


def widened(array: Array) -> Array:
    return Widened(array) if is_narrow_float(array.dtype) else array


def as_float32(values: np.ndarray) -> np.ndarray:
    if values.dtype != BFLOAT16:
        return values.astype(np.float32)
    return np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)


def copy_with(original: Any, **attributes: Any) -> Any:
    """A shallow copy with some attributes replaced."""
    result = copy.copy(original)
    vars(result).update(attributes)
    return result


class Hdf5Array(SlicedArray):
    """An HDF5 dataset, which a worker opens again by its file's name."""

    def __init__(self, dataset: Any, location: str | None = None) -> None:
        super().__init__(dataset, dataset.chunks)
        self.location = location or str(Path(dataset.file.filename).absolute())
        self.key = dataset.name

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "array": None}

    def read(self, box: Box) -> np.ndarray:
        if not self.array:  # never opened in this process, or closed by its owner
            self.array = open_hdf5(self.location)[self.key]
        return super().read(box)


def open_hdf5(location: str) -> Any:
    import h5py

    return h5py.File(open_seekable(location), "r")


def open_seekable(location: str) -> Any:
    """A local path as it is, or a remote file that can be read at any place."""
    filesystem, path = open_filesystem(location)
    if not is_url(location):
        return path
    file = filesystem.open(path, "rb")
    try:
        file.read(1)  # which fetches a small file whole
        file.seek(-1, os.SEEK_END)
        file.read(1)
        file.seek(0)
    except ValueError:
        raise _no_ranges(location) from None
    return file


def _no_ranges(location: str) -> InputError:
    return InputError(
        f"The server of {redact(location)} does not answer range requests, which this kind of "
        "file needs. Download the file."
    )


class RawFileArray(Array):
    """An uncompressed array. No map is kept open: touched pages count against a memory limit."""

    missing_advice = "Every worker must be able to read it at that path."

    def __init__(
        self, path: str, shape: tuple[int, ...], dtype: np.dtype, offset: int, strides: Any = None
    ) -> None:
        self.path, self.shape, self.dtype, self.offset = path, shape, dtype, offset
        self.strides = strides or _strides(shape, dtype, fortran=False)
        self.order = sorted(range(len(shape)), key=lambda axis: -abs(self.strides[axis]))

    def read(self, box: Box) -> np.ndarray:
        # In the file's own axis order, so that copying never transposes.
        values = np.empty([extent(box)[axis] for axis in self.order], self.dtype)
        out = values.transpose(np.argsort(self.order))
        self.read_into(box, out)
        return out

    def read_into(self, box: Box, out: np.ndarray) -> None:
        try:
            if self._is_contiguous(out):
                raw = out.transpose(self.order).reshape(-1).view(np.uint8)
                self._read_bytes(self._position(box), raw)
            else:
                self._read_strided(box, out)
        except FileNotFoundError:
            raise InputError(f"{redact(self.path)} is not there. {self.missing_advice}") from None

    def _is_contiguous(self, out: np.ndarray) -> bool:
        """Whether `out` is one stretch of memory, laid out as the file is."""
        steps = zip(out.shape, out.strides, self.strides, strict=True)
        same_steps = all(size == 1 or ours == stored for size, ours, stored in steps)
        return same_steps and out.transpose(self.order).flags.c_contiguous

    def _position(self, box: Box) -> int:
        return self.offset + sum(p.start * s for p, s in zip(box, self.strides, strict=True))

    def _read_bytes(self, position: int, out: np.ndarray) -> None:
        with _open_binary(self.path) as file:
            file.seek(position)
            if file.readinto(out) != out.size:
                raise InputError(f"{redact(self.path)} is cut short.")

    def _read_strided(self, box: Box, out: np.ndarray) -> None:
        """Go through the file in order, holding a few megabytes of it at a time."""
        lengths = [max(1, _MAPPED_BYTES // max(1, abs(stride))) for stride in self.strides]
        for _, part in pieces(box, regular_starts(self.shape, lengths)):
            target = out[within(part, box)]
            if self._is_contiguous(target):
                self.read_into(part, target)
            else:
                target[...] = self._view(part)

    def _view(self, box: Box) -> np.ndarray:
        reach = [(n - 1) * stride for n, stride in zip(extent(box), self.strides, strict=True)]
        before = -sum(min(0, step) for step in reach)  # a view may run backwards
        size = sum(map(abs, reach)) + self.dtype.itemsize
        start = self._position(box) - before
        if is_url(self.path):
            raw = np.empty(size, np.uint8)
            self._read_bytes(start, raw)
        else:
            raw = np.memmap(self.path, np.uint8, "r", start, (size,))
        return np.ndarray(extent(box), self.dtype, raw, before, self.strides)


def _open_binary(location: str) -> Any:
    if not is_url(location):  # fsspec would take longer than reading a small file
        return open(location, "rb")  # noqa: PTH123
    filesystem, path = open_filesystem(location)
    return filesystem.open(path, "rb", cache_type="none")


@lru_cache(4096)  # many files have few headers
def _npy_header(header: bytes, is_first: bool) -> tuple[tuple[int, ...], bool, np.dtype]:
    read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
    return read(io.BytesIO(header))


def open_npy(location: str) -> Array:
    with _open_binary(location) as file:
        try:
            is_first = npy.read_magic(file) == (1, 0)
            length = file.read(2 if is_first else 4)
            header = file.read(min(int.from_bytes(length, "little"), _MAPPED_BYTES))
            shape, fortran, dtype = _npy_header(length + header, is_first)
        except ValueError as error:
            if "range requests" in str(error):
                raise _no_ranges(location) from None
            raise InputError(f"{redact(location)} is not a .npy file: {error}") from None
        offset, size = file.tell(), file.seek(0, os.SEEK_END)
    if dtype.hasobject:
        raise InputError(f"{redact(location)} holds pickled Python objects, not numbers.")
    expected = offset + math.prod(shape) * dtype.itemsize
    if size < expected:
        raise InputError(f"{redact(location)} is cut short: {size:,} of {expected:,} bytes.")
    return RawFileArray(location, shape, dtype, offset, _strides(shape, dtype, fortran=fortran))


def from_memmap(array: np.memmap) -> Array:
    """The file behind a memory map, or behind a view of one."""
    root: np.ndarray = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    mapped = isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)
    # Changes to a copy-on-write map are not in its file.
    if not mapped or array.mode == "c" or not (array.filename and Path(array.filename).exists()):
        return MemoryArray(np.asarray(array))
    offset = array.offset + array.ctypes.data - root.ctypes.data
    return RawFileArray(str(array.filename), array.shape, array.dtype, offset, array.strides)


def _strides(shape: tuple[int, ...], dtype: np.dtype, *, fortran: bool) -> tuple[int, ...]:
    return tuple(
        dtype.itemsize * math.prod(shape[:axis] if fortran else shape[axis + 1 :])
        for axis in range(len(shape))
    )
