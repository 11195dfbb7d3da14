"""Scratch space: arrays that do not fit the budget, in a file on a local disk. It is a cache.

The file has no name, so other users cannot open it, and it goes with its process however that ends.
All that is read back is checked.
"""

import os
import resource
import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import IO, TypeVar

import numpy as np
import psutil

from dkm.kernels.base.arrays import aligned_empty
from dkm.kernels.hashes import segment_checksums
from dkm.polling import Pool

FREE_SHARE = 0.05  # of the disk is left free
BYTES_PER_MEMORY_BYTE = 1000  # checksums and offsets stay in memory
_PAGE = 4096
_SEGMENT_BYTES = 1 << 15  # the least that is read and checked on its own
_SHORTEST_SKIP = 2  # segments: reading through a shorter gap is quicker than another call

Key = TypeVar("Key")
T = TypeVar("T")


class ScratchError(Exception):
    """What was written is lost, or there is no room for more."""

    def __init__(self, *, damaged: bool) -> None:
        self.damaged = damaged


@lru_cache
def is_memory(folder: str) -> bool:
    """Files on tmpfs would take the same memory as the rows that they are meant to spare."""
    path = Path(folder).resolve()
    mounts = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    mount = next((each for each in (path, *path.parents) if each in mounts), path)
    return mounts.get(mount) in ("tmpfs", "ramfs", "devtmpfs")


def room_in(folder: str) -> int:
    """The bytes that scratch space may take in a folder, which need not exist yet."""
    path = Path(folder).absolute()
    try:
        disk = shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists()))
    except OSError:
        return 0
    return 0 if is_memory(folder) else max(0, disk.free - int(FREE_SHARE * disk.total))


def open_file(folder: str) -> IO[bytes]:
    Path(folder).mkdir(0o700, parents=True, exist_ok=True)
    return tempfile.TemporaryFile(buffering=0, prefix="dkm-scratch-", dir=folder)


class Scratch:
    """One partition's file."""

    def __init__(self, folder: str, most_bytes: float) -> None:
        self._folder, self._most_bytes = folder, most_bytes
        self._file: IO[bytes] | None = None
        self._end, self.is_full = 0, False
        self._gaps: list[tuple[int, int]] = []  # their starts and stops, in order
        self.released: deque[tuple[int, int]] = deque()  # any thread may add to it, at any time
        self.lock = threading.Lock()
        self.bytes_read = 0
        self._blocks_in = resource.getrusage(resource.RUSAGE_SELF).ru_inblock

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()

    @property
    def descriptor(self) -> int:
        assert self._file is not None
        return self._file.fileno()

    @property
    def memory_bytes(self) -> int:
        return self._end // BYTES_PER_MEMORY_BYTE

    def is_cold(self) -> bool:
        """Whether reads have gone to a disk, not the page cache, since this was last asked."""
        last, self._blocks_in = self._blocks_in, resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        return self._blocks_in > last

    def has_room(self, size: float) -> bool:
        return not self.is_full and size <= min(self._most_bytes - self._end, room_in(self._folder))

    def write(self, array: np.ndarray) -> "Spilled":
        """Raises ScratchError if there is no room."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        try:
            spilled = Spilled(self, self._allocate(len(data)), array, data)
            done = 0
            while done < len(data):
                done += os.pwrite(self.descriptor, data[done:].data, spilled.extent[0] + done)
        except OSError:
            self.is_full = True
            raise ScratchError(damaged=False) from None
        return spilled

    def _allocate(self, size: int) -> tuple[int, int]:
        size += -size % _PAGE
        with self.lock:
            self._file = self._file or open_file(self._folder)
            self._join_gaps()
            for number, (start, stop) in enumerate(self._gaps):
                if start + size <= stop:
                    self._gaps[number : number + 1] = [(start + size, stop)] * (start + size < stop)
                    return start, start + size
            if not self.has_room(size):
                raise OSError
            self._end += size
            return self._end - size, self._end

    def _join_gaps(self) -> None:
        if self.released:
            freed = [self.released.popleft() for _ in range(len(self.released))]
            gaps, self._gaps = sorted(self._gaps + freed), []
            for start, stop in gaps:
                if self._gaps and self._gaps[-1][1] == start:
                    start = self._gaps.pop()[0]
                self._gaps.append((start, stop))


class Spilled:
    """An array in scratch space, until the last reference to this goes."""

    def __init__(
        self, scratch: Scratch, extent: tuple[int, int], array: np.ndarray, data: np.ndarray
    ) -> None:
        self._scratch, self.extent = scratch, extent
        self.shape, self.dtype, self.nbytes = array.shape, array.dtype, array.nbytes
        segments = np.arange(-(-self.nbytes // _SEGMENT_BYTES))
        self._checksums = segment_checksums(data, _SEGMENT_BYTES, segments)

    def __del__(self) -> None:
        self._scratch.released.append(self.extent)

    def __len__(self) -> int:
        return self.shape[0]

    def read(self, runs: tuple[np.ndarray, int] | None = None) -> np.ndarray:
        """With `runs`, (numbers, length), only those runs of rows are sure to be filled in."""
        out = aligned_empty(*self.shape, dtype=self.dtype)
        data = out.reshape(-1).view(np.uint8)
        if runs is None:
            self._fill(data, 0, [0], [len(self._checksums)])
        elif len(runs[0]):
            size = runs[1] * (self.nbytes // len(self))
            starts = runs[0].astype(np.int64) * size
            firsts, stops = starts // _SEGMENT_BYTES, -(-(starts + size) // _SEGMENT_BYTES)
            breaks = np.flatnonzero(firsts[1:] >= stops[:-1] + _SHORTEST_SKIP)
            stops = np.minimum(stops[np.append(breaks, -1)], len(self._checksums))
            self._fill(data, 0, firsts[np.append(0, breaks + 1)].tolist(), stops.tolist())
        return out

    def read_range(self, start: int, stop: int) -> np.ndarray:
        row = self.nbytes // len(self)
        first, last = start * row // _SEGMENT_BYTES, -(-stop * row // _SEGMENT_BYTES)
        offset = first * _SEGMENT_BYTES
        data = np.empty(min(last * _SEGMENT_BYTES, self.nbytes) - offset, np.uint8)
        self._fill(data, first, [0], [last - first])
        wanted = data[start * row - offset : stop * row - offset]
        return wanted.view(self.dtype).reshape(stop - start, *self.shape[1:])

    def _fill(self, data: np.ndarray, base: int, firsts: list[int], stops: list[int]) -> None:
        """Read runs of segments into `data`, which starts at the segment `base`."""
        scratch, size, view = self._scratch, _SEGMENT_BYTES, data.data
        total, wanted = 0, np.zeros(-(-len(data) // size), bool)
        try:
            for first, stop in zip(firsts, stops, strict=True):
                part, at = view[first * size : stop * size], self.extent[0] + (base + first) * size
                while part and (count := os.preadv(scratch.descriptor, [part], at)):
                    part, at = part[count:], at + count
                    total += count
                if part:
                    raise OSError
                wanted[first:stop] = True
        except OSError:
            raise ScratchError(damaged=True) from None
        with scratch.lock:
            scratch.bytes_read += total
        segments = wanted.nonzero()[0]
        if (segment_checksums(data, size, segments) != self._checksums[base + segments]).any():
            raise ScratchError(damaged=True)


def read_ahead(
    read: Callable[[Key], T], keys: Sequence[Key], pays: Callable[[], bool]
) -> Iterator[T]:
    """`map(read, keys)`. Once that `pays`, another thread reads the next while one is in use."""
    done = 0
    while done < len(keys) and not (done + 1 < len(keys) and pays()):
        yield read(keys[done])
        done += 1
    if done < len(keys):
        with Pool(1) as pool:
            coming = pool.submit(read, keys[done])
            for key in keys[done + 1 :]:
                ready, coming = coming, pool.submit(read, key)
                yield ready.result()
            del ready
            yield coming.result()


class ArrayCache:
    """Arrays by key: in memory while there is room, then in scratch space if there is any."""

    def __init__(self, room: float, scratch: Scratch | None) -> None:
        self._room, self._scratch = room, scratch
        self._lock = threading.Lock()  # against a thread that reads ahead
        self._in_memory: dict[Hashable, list[np.ndarray]] = {}
        self._spilled: dict[Hashable, list[Spilled]] = {}

    def put(self, key: Hashable, *arrays: np.ndarray) -> None:
        with self._lock:
            if (size := sum(array.nbytes for array in arrays)) <= self._room:
                self._in_memory[key], self._room = list(arrays), self._room - size
                return
        if self._scratch is not None:
            self._spilled[key] = [self._scratch.write(array) for array in arrays]

    def pop(self, key: Hashable) -> list[np.ndarray]:
        """No arrays, if they were not kept."""
        with self._lock:
            arrays = self._in_memory.pop(key, [])
            self._room += sum(array.nbytes for array in arrays)
        return arrays or [each.read() for each in self._spilled.pop(key, [])]
