"""The `[cluster]` table of a config file: the cluster that a job starts for itself."""

from dataclasses import dataclass

from dkm.errors import InputError

BATCH_SYSTEMS = ("slurm", "pbs", "sge", "lsf")
DEFAULT_WAIT_SECONDS = 1800.0
SMALLEST_WORKER_MB = 256
LOOPBACK = "127.0.0.1"
ANY_LOOPBACK_PORT = f"{LOOPBACK}:0"

_BATCH_ONLY = ("queue", "account", "walltime", "interface", "directives", "prologue")


@dataclass(frozen=True)
class ClusterSpec:
    type: str = "local"
    workers: int = 2  # one process each; on a batch system, one job each
    max_workers: int | None = None  # makes the cluster adaptive, from `workers` up
    threads: int | None = None  # per worker
    memory: int | None = None  # bytes per worker
    wait: float = DEFAULT_WAIT_SECONDS  # how long the job may be without any worker
    queue: str | None = None
    account: str | None = None
    walltime: str | None = None
    interface: str | None = None
    directives: tuple[str, ...] = ()  # further #SBATCH, #PBS, #$ or #BSUB lines
    prologue: tuple[str, ...] = ()  # shell lines that run before a worker
    directory: str = "."  # seen by every node: holds the TLS key and the workers' logs
    tls: bool = True

    def __post_init__(self) -> None:
        if self.most_workers < self.workers:
            raise InputError(f"cluster.max-workers is below cluster.workers ({self.workers}).")
        if self.memory is not None and self.memory < SMALLEST_WORKER_MB * 1e6:
            raise InputError(
                f"cluster.memory is {self.memory:,} bytes; a worker needs {SMALLEST_WORKER_MB}MB."
            )
        for key in _BATCH_ONLY:
            if self.type == "local" and getattr(self, key):
                raise InputError(f"cluster.{key} is for a batch system, but the type is 'local'.")
        for key in ("threads", "memory"):
            if self.type != "local" and getattr(self, key) is None:
                raise InputError(f"cluster.{key} (per worker) is needed for {self.type}.")

    @property
    def most_workers(self) -> int:
        return self.workers if self.max_workers is None else self.max_workers

    def worker_size(self) -> tuple[int, int]:
        """Threads and bytes of one worker. Left unsaid, they are its share of this machine."""
        from dask.system import CPU_COUNT
        from distributed.system import MEMORY_LIMIT

        threads = self.threads or max(1, CPU_COUNT // self.most_workers)
        return threads, self.memory or MEMORY_LIMIT // self.most_workers
