"""Temporary copies: values that are costly to decode, decoded once and kept as raw bytes."""

import errno
import math
import os
import shutil
import socket
import tempfile
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import dask.config
import numpy as np
import psutil
from dask.base import get_scheduler
from dask.system import CPU_COUNT

from dkm.boxes import Box, chunk_sizes, extent, pieces, whole, within
from dkm.errors import InputError, RunError
from dkm.readers.arrays import Array, MemoryArray, RawFileArray
from dkm.readers.fields import Flattened
from dkm.readers.options import ReadOptions
from dkm.readers.rows import ColumnGroup, DenseSource

_WINDOW = 2**10  # strings whose mean length is taken together
_ADVICE = (
    "Set DASK_TEMPORARY_DIRECTORY to a folder that all workers share and that has room, or turn "
    "the input into Zarr with `dkm convert`."
)
_WORTH_SPLITTING = 2**25  # bytes
_HELD_OF_A_FILE = 2**22


class TemporaryFolder:
    """A temporary folder that goes with its last reference, or when closed."""

    def __init__(self, temporary: str | None) -> None:
        configured = dask.config.get("temporary-directory", None)
        parent = Path(configured or temporary or tempfile.gettempdir())
        # Containers can share a host name and a disk, and not see each other's processes.
        link = Path("/proc/self/ns/pid")
        prefix = f"dkm-spill-{socket.gethostname()}-{link.stat().st_ino if link.exists() else 0}-"
        try:
            parent.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(parent, prefix)
            self.path = Path(tempfile.mkdtemp(prefix=f"{prefix}{os.getpid()}-", dir=parent))
        except OSError as error:
            raise InputError(f"Cannot make a temporary folder in {parent}: {error}") from None
        self.file = self.path / "values"
        self._remove = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)

    def close(self) -> None:
        if self._remove is not None:
            self._remove()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_remove": None}  # a worker's copy must not delete it

    def write(self, position: int, *values: Any) -> None:
        try:
            self.file.touch()
            with self.file.open("r+b") as file:
                file.seek(position)
                file.writelines(values)
        except OSError as error:
            self.close()
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise RunError(
                f"{self.path.parent} has no room for a copy of the input. {_ADVICE}"
            ) from None


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """Delete the folders of processes that were killed."""
    for folder in parent.glob(f"{prefix}*"):
        owner = folder.name.removeprefix(prefix).partition("-")[0]
        if owner.isdecimal() and not psutil.pid_exists(int(owner)):
            shutil.rmtree(folder, ignore_errors=True)


class SpilledArray(RawFileArray):
    missing_advice = f"It is a temporary copy of the input. {_ADVICE}"

    def __init__(
        self, folder: TemporaryFolder, shape: tuple[int, ...], dtype: np.dtype, offset: int = 0
    ) -> None:
        super().__init__(str(folder.file), shape, dtype, offset)
        self.folder = folder

    def close(self) -> None:
        self.folder.close()


class Spill:
    """Rows appended in order. While few, they stay in memory and travel with the tasks."""

    def __init__(
        self, options: ReadOptions, dtype: Any, row: tuple[int, ...] = (), share: int = 1
    ) -> None:
        """`row` is the shape of a row. `share` is how many spills divide the memory allowed."""
        self.dtype, self.row = np.dtype(dtype), row
        self.temporary, self.limit = options.temporary, options.buffer_bytes // share
        if options.one_of_many:  # each read of such a file loads all that it holds
            self.limit = min(self.limit, _HELD_OF_A_FILE)
        self.count = self.written = 0
        self.held = bytearray()
        self.folder: TemporaryFolder | None = None

    def append(self, rows: np.ndarray) -> None:
        data = np.ascontiguousarray(rows, self.dtype).reshape(-1).view(np.uint8).data
        self.count += len(rows)
        if self.folder is None and len(self.held) + len(data) <= self.limit:
            self.held += data
            return
        self.folder = self.folder or TemporaryFolder(self.temporary)
        self.folder.write(self.written, self.held, data)
        self.written += len(self.held) + len(data)
        self.held = bytearray()

    def finish(self) -> Array:
        shape = (self.count, *self.row)
        if self.folder is not None:
            return SpilledArray(self.folder, shape, self.dtype)
        array = MemoryArray(np.frombuffer(self.held, self.dtype).reshape(shape))
        array.in_memory = False  # a file gives the same kind of result whatever its size
        return array


class TextSpill(Array):
    """Strings appended in order, and read once finished."""

    dtype = np.dtype(object)
    cell_bytes = 0  # the mean length of the strings where they are longest

    def __init__(self, options: ReadOptions, share: int = 4) -> None:
        self.spills = Spill(options, np.uint8, share=share), Spill(options, np.int64, share=share)
        self.spills[1].append(np.zeros(1))

    def append(self, strings: Any) -> None:
        """Add a PyArrow string array that has no nulls."""
        all_text, all_ends = self.spills
        _, offsets, text = strings.buffers()
        ends = np.frombuffer(offsets, np.int32, len(strings) + 1, 4 * strings.offset)
        all_ends.append((ends[1:] - ends[0]).astype(np.int64) + all_text.count)
        all_text.append(np.frombuffer(text or b"", np.uint8)[ends[0] : ends[-1]])
        window = min(_WINDOW, len(strings)) or 1
        longest = int((ends[window:] - ends[:-window]).max(initial=0))
        self.cell_bytes = max(self.cell_bytes, longest // window)

    def finish(self) -> Array:
        self.text, self.ends = (spill.finish() for spill in self.spills)
        self.shape = (self.ends.shape[0] - 1,)
        del self.spills
        return self

    def read(self, box: Box) -> np.ndarray:
        return np.array(self.strings(box[0].start, box[0].stop).to_pylist(), object)

    def strings(self, start: int, stop: int) -> Any:
        import pyarrow as pa

        ends = self.ends[start : stop + 1]
        buffers = map(pa.py_buffer, (ends - ends[0], self.text[ends[0] : ends[-1]]))
        return pa.LargeStringArray.from_buffers(len(ends) - 1, *buffers)

    def close(self) -> None:
        self.text.close()
        self.ends.close()


class LazySpill(Array):
    """A column that is cheap to read only from start to end. It is copied when first needed."""

    def __init__(
        self, batches: Callable[[], Iterable[Any]], size: int, dtype: np.dtype, options: ReadOptions
    ) -> None:
        """`batches` gives NumPy arrays of numbers, or PyArrow arrays of text."""
        self.batches, self.shape, self.dtype, self.options = batches, (size,), dtype, options

    @cached_property
    def copy(self) -> Any:
        is_text = self.dtype.kind == "O"
        spill = TextSpill(self.options) if is_text else Spill(self.options, self.dtype, share=4)
        for batch in self.batches():
            spill.append(batch)
        return spill.finish()

    @property
    def cell_bytes(self) -> int:
        return self.copy.cell_bytes

    def read(self, box: Box) -> np.ndarray:
        return self.copy.read(box)

    def close(self) -> None:
        if "copy" in vars(self):
            self.copy.close()


class DecodedCopy(Array):
    """The chunks of a part of an array, decoded, one after another in a file."""

    def __init__(self, array: Array, box: Box, options: ReadOptions, threads: int) -> None:
        assert array.starts is not None
        self.shape, self.dtype, self.edges = array.shape, array.dtype, array.starts
        self.parts = dict(pieces(box, self.edges))
        sizes = (math.prod(extent(part)) * self.dtype.itemsize for part in self.parts.values())
        self.offsets = dict(zip(self.parts, accumulate(sizes, initial=0), strict=False))
        self.folder, self.known_notes = TemporaryFolder(options.temporary), array.notes()

        def copy(position: tuple[int, ...]) -> None:
            values = np.ascontiguousarray(array.read(self.parts[position]), self.dtype)
            self.folder.write(self.offsets[position], values)

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(copy, self.parts))

    def read(self, box: Box) -> np.ndarray:
        out = np.empty(extent(box), self.dtype)
        for position, part in pieces(box, self.edges):
            chunk = self.parts[position]
            stored = SpilledArray(self.folder, extent(chunk), self.dtype, self.offsets[position])
            stored.read_into(within(part, chunk), out[within(part, box)])
        return out

    def notes(self) -> list[str]:
        return self.known_notes

    def close(self) -> None:
        self.folder.close()


def decode_once(source: DenseSource, options: ReadOptions) -> DenseSource:
    """The source, read from a decoded copy if its chunks of rows are too large or too few.

    Where each chunk holds a few features of very many rows, such as one whole band, a block of
    rows would need every chunk decoded whole.
    """
    groups = [group for group in source.groups if group.data.starts is not None]
    if not groups or source.chunks is None or any(group.data.masked for group in groups):
        return source
    row_chunk = math.prod(map(max, source.chunks)) * source.row_bytes
    stored_chunk = max(map(_chunk_bytes, groups))
    if row_chunk < 2 * stored_chunk or not options.fits_in_block(stored_chunk // 2):
        return source  # nothing to gain
    # Workers on other hosts can be sure to see only the folder that the caller names.
    is_seen = options.temporary is not None or get_scheduler() is None
    too_few = math.prod(map(len, source.chunks)) < CPU_COUNT and row_chunk > _WORTH_SPLITTING
    if options.fits_in_block(int(row_chunk)) and not (
        too_few and is_seen and not source.dependencies() and not options.one_of_many
    ):
        return source
    threads = CPU_COUNT if options.fits_in_block(stored_chunk * CPU_COUNT) else 1
    box = whole(source.shape)
    for n, group in enumerate(source.groups):
        if group.data.starts is not None:
            copy = _decoded(group.data, group.data_box(box), options, threads)
            source.groups[n] = replace(group, data=copy)
    del source.chunks  # cached, and no longer true
    return source


def _decoded(array: Array, box: Box, options: ReadOptions, threads: int) -> Array:
    if isinstance(array, Flattened):
        return Flattened(_decoded(array.inner, array.inner_box(box), options, threads), array.along)
    return DecodedCopy(array, box, options, threads)


def _chunk_bytes(group: ColumnGroup) -> int:
    array = group.data.inner if isinstance(group.data, Flattened) else group.data
    axes = zip(array.starts or (), array.shape, strict=True)
    return math.prod(max(chunk_sizes(edges, size)) for edges, size in axes) * array.dtype.itemsize
