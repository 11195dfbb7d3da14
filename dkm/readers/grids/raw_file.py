"""Uncompressed arrays in files: .npy, memory maps and spills."""

import math
import mmap
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from dkm.boxes import Box, extent, pieces, regular_starts, within
from dkm.errors import InputError
from dkm.readers.grids.grid import Grid, MemoryGrid
from dkm.storage.location import is_url, open_filesystem, redact

_MAPPED_BYTES = 2**22


class RawFileGrid(Grid):
    """Keeps no map open, because touched pages count against a worker's memory limit."""

    missing_advice = "Every worker must be able to read it at that path."

    def __init__(
        self,
        path: str,
        shape: tuple[int, ...],
        dtype: np.dtype,
        offset: int = 0,
        strides: tuple[int, ...] | None = None,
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
            if self._is_run(out):
                raw = out.transpose(self.order).reshape(-1).view(np.uint8)
                self._read_run(self._position(box), raw)
            else:
                self._read_strided(box, out)
        except FileNotFoundError:
            raise InputError(f"{redact(self.path)} is not there. {self.missing_advice}") from None

    def _is_run(self, out: np.ndarray) -> bool:
        """Whether `out` is one stretch of memory, laid out as the file is."""
        steps = zip(out.shape, out.strides, self.strides, strict=True)
        same_steps = all(size == 1 or ours == stored for size, ours, stored in steps)
        return same_steps and out.transpose(self.order).flags.c_contiguous

    def _position(self, box: Box) -> int:
        return self.offset + sum(p.start * s for p, s in zip(box, self.strides, strict=True))

    def _read_run(self, position: int, out: np.ndarray) -> None:
        filesystem, path = open_filesystem(self.path)
        with filesystem.open(path, "rb", cache_type="none") as file:
            file.seek(position)
            if file.readinto(out) != out.size:
                raise InputError(f"{redact(self.path)} is cut short.")

    def _read_strided(self, box: Box, out: np.ndarray) -> None:
        """Go through the file in order, holding a few megabytes of it at a time."""
        lengths = [max(1, _MAPPED_BYTES // max(1, abs(stride))) for stride in self.strides]
        for _, part in pieces(box, regular_starts(self.shape, lengths)):
            target = out[within(part, box)]
            if self._is_run(target):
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
            self._read_run(start, raw)
        else:
            raw = np.memmap(self.path, np.uint8, "r", start, (size,))
        return np.ndarray(extent(box), self.dtype, raw, before, self.strides)


def open_npy(location: str) -> Grid:
    filesystem, path = open_filesystem(location)
    with filesystem.open(path, "rb", cache_type="none") as file:
        try:
            is_first = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, fortran, dtype = read_header(file)
        except ValueError as error:
            raise InputError(f"{redact(location)} is not a .npy file: {error}") from None
        offset = file.tell()
    if dtype.hasobject:
        raise InputError(f"{redact(location)} holds pickled Python objects, not numbers.")
    expected = offset + math.prod(shape) * dtype.itemsize
    size = filesystem.size(path)
    if size < expected:
        raise InputError(f"{redact(location)} is cut short: {size:,} of {expected:,} bytes.")
    return RawFileGrid(location, shape, dtype, offset, _strides(shape, dtype, fortran=fortran))


def from_memmap(array: np.memmap) -> Grid:
    """The file behind a memory map, or behind a view of one."""
    root: np.ndarray = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    mapped = isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)
    # Changes to a copy-on-write map are not in its file.
    if not mapped or array.mode == "c" or not (array.filename and Path(array.filename).exists()):
        return MemoryGrid(np.asarray(array))
    offset = array.offset + array.ctypes.data - root.ctypes.data
    return RawFileGrid(str(array.filename), array.shape, array.dtype, offset, array.strides)


def _strides(shape: tuple[int, ...], dtype: np.dtype, *, fortran: bool) -> tuple[int, ...]:
    return tuple(
        dtype.itemsize * math.prod(shape[:axis] if fortran else shape[axis + 1 :])
        for axis in range(len(shape))
    )
