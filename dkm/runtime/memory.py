"""How much memory a process may use, and a few requests to glibc's allocator."""

import ctypes
import os
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path, PurePosixPath

import numpy as np
import psutil
from dask.system import CPU_COUNT

INTERPRETER = 350_000_000  # Python, its libraries, compiled kernels and small buffers
_SMALLEST_DEFAULT = 32_000_000
_ADDRESSES_PER_THREAD = 150_000_000  # a stack and a heap, for it and for its reader
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_C = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_C, "gnu_get_libc_version")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_USUAL_MMAP_THRESHOLD, _LARGEST_REUSED = 128 << 10, 32 << 20


def cgroup_limits() -> list[int]:
    """The limits of this process's control groups and their ancestors, in versions 1 and 2."""
    files = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                files += [_CGROUPS / folder / "memory.max", _CGROUPS / folder / "memory.high"]
            elif "memory" in controllers.split(","):
                files.append(_CGROUPS / "memory" / folder / "memory.limit_in_bytes")
    texts = (file.read_text().strip() for file in files if os.access(file, os.R_OK))
    return [int(text) for text in texts if text.isdigit()]


def slurm_limits() -> list[int]:
    """Slurm gives megabytes, with 0 for all of the node."""
    per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0))
    cpus = int(os.environ.get("SLURM_CPUS_ON_NODE", 1))
    megabytes = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or per_cpu * cpus
    return [megabytes << 20] if megabytes else []


def ulimit_rooms() -> list[int]:
    """What is left under `ulimit -v` and `-d`. They count addresses, whether in use or not."""
    memory = psutil.Process().memory_info()
    used = {
        resource.RLIMIT_AS: memory.vms + INTERPRETER + CPU_COUNT * _ADDRESSES_PER_THREAD,
        resource.RLIMIT_DATA: getattr(memory, "data", memory.rss) + INTERPRETER,
    }
    limits = {kind: resource.getrlimit(kind)[0] for kind in used}
    return [limits[kind] - used[kind] for kind in used if limits[kind] != resource.RLIM_INFINITY]


def local_budget() -> int:
    """A share of what this process can still get, leaving room for the allocator's slack."""
    return _local_budget_during(int(time.monotonic()))


@lru_cache(1)
def _local_budget_during(second: int) -> int:
    """Asking the system takes a tenth of a small fit, so the answer stands for a second."""
    used = max(psutil.Process().memory_info().rss, INTERPRETER)
    rooms = [limit - used for limit in (*cgroup_limits(), *slurm_limits())] + ulimit_rooms()
    return max(int(0.7 * min([psutil.virtual_memory().available, *rooms])), _SMALLEST_DEFAULT)


def worker_budget(limit: int, asked: int | None) -> int:
    """A Dask worker starts to spill at 70% of its limit, so no budget may take it past that."""
    room = max(int(0.7 * limit) - INTERPRETER, _SMALLEST_DEFAULT)
    return int(0.85 * room) if asked is None else min(asked, max(room, limit // 2))


def return_free_memory() -> None:
    """glibc keeps what each thread has freed, which over many blocks adds up to several budgets."""
    if _IS_GLIBC:
        _C.malloc_trim(0)


def use_one_heap() -> None:
    """For a process of dkm's own. With a heap for each thread, none can reuse another's memory."""
    if _IS_GLIBC:
        _C.mallopt(_M_ARENA_MAX, 1)


@cache
def keep_freed_buffers() -> None:
    """glibc keeps twice the largest buffer yet freed, and that must cover a block's few buffers.

    Otherwise each block's come fresh from the system, and the page faults treble a pass.
    """
    if _IS_GLIBC:
        np.empty(_LARGEST_REUSED // 2, np.uint8)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Suspend the trim threshold that Dask gives its workers.

    Under it every block's buffers come fresh from the system, and each page of them faults.
    """
    threshold = os.environ.get("MALLOC_TRIM_THRESHOLD_", "") if _IS_GLIBC else ""
    if threshold.isdigit():
        _set_thresholds(2 * _LARGEST_REUSED, _LARGEST_REUSED)
    try:
        yield
    finally:
        if threshold.isdigit():
            _set_thresholds(int(threshold), _USUAL_MMAP_THRESHOLD)


def _set_thresholds(trim: int, mmap: int) -> None:
    _C.mallopt(_M_TRIM_THRESHOLD, trim)
    _C.mallopt(_M_MMAP_THRESHOLD, mmap)
