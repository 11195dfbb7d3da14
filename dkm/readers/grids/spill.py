"""Values that are costly to parse, parsed once and kept as raw bytes for the passes."""

import errno
import os
import shutil
import socket
import tempfile
import weakref
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import dask.config
import numpy as np
import psutil

from dkm.boxes import Box
from dkm.errors import InputError, RunError
from dkm.readers.grids.grid import Grid, MemoryGrid
from dkm.readers.grids.raw_file import RawFileGrid
from dkm.readers.request import Request

_RUN = 2**10  # strings whose mean length is taken together
_ADVICE = (
    "Set DASK_TEMPORARY_DIRECTORY to a folder that all workers share and that has room, or turn "
    "the input into Zarr with `dkm convert`."
)


class Folder:
    """A temporary folder that goes with its last reference, or when closed."""

    def __init__(self, scratch: str | None) -> None:
        configured = dask.config.get("temporary-directory", None)
        parent = Path(configured or scratch or tempfile.gettempdir())
        prefix = f"dkm-spill-{socket.gethostname()}-{_process_namespace()}-"
        try:
            parent.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(parent, prefix)
            self.path = Path(tempfile.mkdtemp(prefix=f"{prefix}{os.getpid()}-", dir=parent))
        except OSError as error:
            raise InputError(f"Cannot make a temporary folder in {parent}: {error}") from None
        self._remove = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)

    @property
    def file(self) -> Path:
        return self.path / "values"

    def close(self) -> None:
        if self._remove is not None:
            self._remove()

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "_remove": None}  # a worker's copy must not delete it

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


def _process_namespace() -> int:
    """Containers can share a host name and a disk, and not see each other's processes."""
    link = Path("/proc/self/ns/pid")
    return link.stat().st_ino if link.exists() else 0


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """Those of killed processes."""
    for folder in parent.glob(f"{prefix}*"):
        owner = folder.name.removeprefix(prefix).partition("-")[0]
        if owner.isdecimal() and not psutil.pid_exists(int(owner)):
            shutil.rmtree(folder, ignore_errors=True)


class SpilledGrid(RawFileGrid):
    missing_advice = f"It is a temporary copy of the input. {_ADVICE}"

    def __init__(
        self, folder: Folder, shape: tuple[int, ...], dtype: np.dtype, offset: int = 0
    ) -> None:
        super().__init__(str(folder.file), shape, dtype, offset)
        self.folder = folder

    def close(self) -> None:
        self.folder.close()


class Spill:
    """Rows appended in order. While few, they stay in memory and travel with the tasks."""

    def __init__(
        self, request: Request, dtype: Any, row: tuple[int, ...] = (), share: int = 1
    ) -> None:
        """`row` is the shape of a row. `share` is how many spills divide the memory allowed."""
        self.dtype = np.dtype(dtype)
        self.row = row
        self.scratch = request.scratch
        self.limit = request.allowance // share
        self.count = self.written = 0
        self.held = bytearray()
        self.folder: Folder | None = None

    def append(self, rows: np.ndarray) -> None:
        data = np.ascontiguousarray(rows, self.dtype).reshape(-1).view(np.uint8).data
        self.count += len(rows)
        if self.folder is None and len(self.held) + len(data) <= self.limit:
            self.held += data
            return
        self.folder = self.folder or Folder(self.scratch)
        self.folder.write(self.written, self.held, data)
        self.written += len(self.held) + len(data)
        self.held = bytearray()

    def finish(self) -> Grid:
        shape = (self.count, *self.row)
        if self.folder is not None:
            return SpilledGrid(self.folder, shape, self.dtype)
        grid = MemoryGrid(np.frombuffer(self.held, self.dtype).reshape(shape))
        grid.in_memory = False  # a file gives the same kind of result whatever its size
        return grid


class TextSpill:
    def __init__(self, request: Request) -> None:
        self.text = Spill(request, np.uint8, share=4)
        self.ends = Spill(request, np.int64, share=4)
        self.ends.append(np.zeros(1))
        self.cell_bytes = 0

    def append(self, strings: Any) -> None:
        """Add a PyArrow string array that has no nulls."""
        _, offsets, text = strings.buffers()
        ends = np.frombuffer(offsets, np.int32, len(strings) + 1, 4 * strings.offset)
        self.ends.append((ends[1:] - ends[0]).astype(np.int64) + self.text.count)
        self.text.append(np.frombuffer(text or b"", np.uint8)[ends[0] : ends[-1]])
        run = min(_RUN, len(strings)) or 1
        self.cell_bytes = max(
            self.cell_bytes, int((ends[run:] - ends[:-run]).max(initial=0)) // run
        )

    def finish(self) -> Grid:
        return TextGrid(self.text.finish(), self.ends.finish(), self.cell_bytes)


class TextGrid(Grid):
    dtype = np.dtype(object)

    def __init__(self, text: Grid, ends: Grid, cell_bytes: int) -> None:
        """`cell_bytes` is the mean length of the strings where they are longest."""
        self.text, self.ends, self.cell_bytes = text, ends, cell_bytes
        self.shape = (ends.shape[0] - 1,)

    def read(self, box: Box) -> np.ndarray:
        import pyarrow as pa

        ends = self.ends[box[0].start : box[0].stop + 1]
        buffers = map(pa.py_buffer, (ends - ends[0], self.text[ends[0] : ends[-1]]))
        strings = pa.LargeStringArray.from_buffers(len(ends) - 1, *buffers)
        return np.array(strings.to_pylist(), object)

    def close(self) -> None:
        self.text.close()
        self.ends.close()


class LazySpill(Grid):
    """A column that is cheap to read only from start to end. It is copied when first needed."""

    def __init__(
        self, batches: Callable[[], Iterable[Any]], size: int, dtype: np.dtype, request: Request
    ) -> None:
        """`batches` gives NumPy arrays of numbers, or PyArrow arrays of text."""
        self.batches, self.shape, self.dtype, self.request = batches, (size,), dtype, request

    @cached_property
    def copy(self) -> Any:
        is_text = self.dtype.kind == "O"
        spill = TextSpill(self.request) if is_text else Spill(self.request, self.dtype, share=4)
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
