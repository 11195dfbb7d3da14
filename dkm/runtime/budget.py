"""How much memory a process may use for data when the user has not said."""

import os
import resource
import time
from functools import lru_cache
from pathlib import Path, PurePosixPath

import psutil
from dask.system import CPU_COUNT

INTERPRETER = 350_000_000  # Python, its libraries, compiled kernels and small buffers
_SMALLEST_DEFAULT = 32_000_000
_ADDRESSES_PER_THREAD = 150_000_000  # a stack and a heap, for it and for its reader
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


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
