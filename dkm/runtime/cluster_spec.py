"""The `[cluster]` table of a config file: the cluster that a job starts for itself."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dask.utils import parse_bytes, parse_timedelta

from dkm.errors import InputError

BATCH_SYSTEMS = ("slurm", "pbs", "sge", "lsf")
DEFAULT_WAIT = "30m"
SMALLEST_WORKER = "256MB"
LOOPBACK = "127.0.0.1"
ANY_LOOPBACK_PORT = f"{LOOPBACK}:0"

_NAMES = ("queue", "account", "walltime", "interface")
_BATCH_ONLY = (*_NAMES, "directives", "prologue")


class ClusterError(RuntimeError):
    """A cluster has no workers. The message says why, and is shown without a traceback."""


@dataclass(frozen=True)
class ClusterSpec:
    type: str = "local"
    workers: int = 2  # one process each; on a batch system, one job each
    max_workers: int | None = None  # makes the cluster adaptive, from `workers` up
    threads: int | None = None  # per worker
    memory: str | None = None  # per worker
    wait: str = DEFAULT_WAIT  # how long the job may be without any worker
    queue: str | None = None
    account: str | None = None
    walltime: str | None = None
    interface: str | None = None
    directives: tuple[str, ...] = ()  # further #SBATCH, #PBS, #$ or #BSUB lines
    prologue: tuple[str, ...] = ()  # shell lines that run before a worker
    directory: Path = Path()  # seen by every node: holds the TLS key and the workers' logs
    tls: bool = True

    def __post_init__(self) -> None:
        types = ("local", *BATCH_SYSTEMS)
        _check(self.type in types, f"type must be one of {', '.join(types)}, not {self.type!r}")
        _check(self.workers >= 1, "workers must be at least 1")
        _check(self.threads is None or self.threads >= 1, "threads must be at least 1")
        _check(self.most_workers >= self.workers, f"max-workers is below workers ({self.workers})")
        self._check_quantities()
        if self.type == "local":
            for key in _BATCH_ONLY:
                _check(not getattr(self, key), f"{key} is for a batch system, but type is 'local'")
        else:
            self._check_job_script()

    @property
    def most_workers(self) -> int:
        return self.workers if self.max_workers is None else self.max_workers

    @property
    def wait_seconds(self) -> float:
        return parse_timedelta(self.wait)

    def worker_size(self) -> tuple[int, int]:
        """Threads and bytes of one worker. Left unsaid, they are its share of this machine."""
        from dask.system import CPU_COUNT
        from distributed.system import MEMORY_LIMIT

        memory = parse_bytes(self.memory) if self.memory else MEMORY_LIMIT // self.most_workers
        return self.threads or max(1, CPU_COUNT // self.most_workers), memory

    def _check_quantities(self) -> None:
        wait = _amount(parse_timedelta, self.wait)
        _check(wait > 0, f"wait must be a time such as '30m', not {self.wait!r}")
        if self.memory is not None:
            enough = _amount(parse_bytes, self.memory) >= parse_bytes(SMALLEST_WORKER)
            _check(enough, f"memory must be {SMALLEST_WORKER} or more, not {self.memory!r}")

    def _check_job_script(self) -> None:
        for key in ("threads", "memory"):
            _check(getattr(self, key) is not None, f"{key} (per worker) is needed for {self.type}")
        # Each batch system reads quotes in its own way, so names get none and need none.
        for key in _NAMES:
            name = getattr(self, key)
            plain = name is None or re.fullmatch(r"[\w.,:@/+=-]+", name) is not None
            _check(plain, f"{key} {name!r} may hold only letters, digits and _.,:@/+=-")
        _check("\n" not in "".join(self.directives), "each of directives must be one line")


def _check(holds: bool, problem: str) -> None:
    if not holds:
        raise InputError(f"[cluster] {problem}")


def _amount(parse: Callable[[str], float], text: str) -> float:
    try:
        return parse(text)
    except (ValueError, LookupError):
        return 0
