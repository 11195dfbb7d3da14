"""Connect a job to its cluster: one that exists, or one that lives as long as the job."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dask
from dask.utils import parse_timedelta

from dkm.errors import InputError
from dkm.runtime.attendance import POLL_SECONDS, Say, Workers, await_workers, watch_workers
from dkm.runtime.cluster_spec import ANY_LOOPBACK_PORT, LOOPBACK, ClusterSpec


@contextmanager
def connect(
    scheduler: str | None = None,
    scheduler_file: str | Path | None = None,
    cluster: ClusterSpec | None = None,
    *,
    say: Say = lambda message: None,
) -> Iterator[None]:
    """Run the block with an active client that has a worker. Without arguments, do nothing."""
    given = {"--scheduler": scheduler, "--scheduler-file": scheduler_file, "[cluster]": cluster}
    chosen = [name for name, value in given.items() if value is not None]
    if len(chosen) > 1:
        raise InputError(f"{' and '.join(chosen)} each name a cluster: give only one.")
    with ExitStack() as stack:
        if chosen:
            if cluster is not None:
                target, workers = stack.enter_context(_start(cluster))
            else:
                target = _read_address(Path(scheduler_file)) if scheduler_file else scheduler
                workers = Workers()
            client = stack.enter_context(_open_client(target))
            await_workers(client, workers, say)
            stack.enter_context(watch_workers(client, workers))
        yield


def local_cluster(workers: int, threads: int = 1, memory: int | None = None) -> Any:
    """Worker processes on this machine. Dask's own defaults listen on every interface."""
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=workers,
        threads_per_worker=threads,
        memory_limit=memory or "auto",
        host=LOOPBACK,
        dashboard_address=ANY_LOOPBACK_PORT,
        worker_dashboard_address=ANY_LOOPBACK_PORT,
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.CRITICAL,  # a task's error reaches the caller, who reports it once
    )


@contextmanager
def _start(spec: ClusterSpec) -> Iterator[tuple[Any, Workers]]:
    with ExitStack() as stack:
        if spec.type == "local":
            started = local_cluster(spec.workers, *spec.worker_size())
            cluster = stack.enter_context(started)
            workers = Workers(spec.workers, spec.wait, cluster)
        else:
            from dkm.runtime.batch_systems import batch_cluster

            cluster, workers = stack.enter_context(batch_cluster(spec))
        if spec.most_workers > spec.workers:
            from dkm.runtime.scaling import WhileBusy

            cluster.adapt(WhileBusy, minimum=spec.workers, maximum=spec.most_workers)
        yield cluster, workers


def _read_address(file: Path) -> str:
    """Dask would wait for ever for a missing file. Wait as long as it does for a connection."""
    import distributed  # noqa: F401 (loads its defaults into dask.config)

    patience = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
    deadline = time.monotonic() + patience
    while True:
        try:
            return str(json.loads(file.read_bytes())["address"])
        except (OSError, ValueError, LookupError, TypeError) as error:
            if time.monotonic() > deadline:
                cause = error.strerror if isinstance(error, OSError) else "it holds no address"
                raise InputError(
                    f"Cannot use the scheduler file {file} after {patience:g} s: {cause}"
                ) from error
        time.sleep(POLL_SECONDS)


def _open_client(target: Any) -> Any:
    from distributed import Client

    try:
        return Client(target)  # takes its TLS files from Dask's configuration
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        if not isinstance(target, str):
            raise
        cause = str(error).splitlines()[0]
        raise InputError(f"Cannot connect to the scheduler at {target}: {cause}") from error
