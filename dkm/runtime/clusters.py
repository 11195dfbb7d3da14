"""Connect a job to its cluster, and notice when that has no workers. Dask would wait for ever."""

import json
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask
from dask.utils import parse_timedelta

from dkm.errors import InputError, RunError
from dkm.runtime.cluster_spec import ANY_LOOPBACK_PORT, DEFAULT_WAIT_SECONDS, LOOPBACK, ClusterSpec

POLL_SECONDS = 0.1
WATCH_SECONDS = 1.0
_LEAVING_SECONDS = 0.4
STRAGGLER_SECONDS = 20.0  # the work is divided among those present, so let the rest arrive

Say = Callable[[str], None]


@dataclass
class Workers:
    """Where a job's workers come from, and how long the job may be without any."""

    expected: int = 1
    wait_seconds: float = DEFAULT_WAIT_SECONDS
    cluster: Any = None  # if the job has started it

    def tend(self) -> None:
        """Replace lost workers. Raise if there is no hope of any."""
        # Dask forgets a lost worker, but starts another only when it is next asked to scale.
        if self.cluster and len(self.cluster.workers) < len(self.cluster.worker_spec):
            self.cluster.scale(len(self.cluster.worker_spec))

    def explain(self) -> str:
        return "Check that its workers start and can reach it, then run the job again."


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
            stack.callback(cluster.sync, _end_workers, cluster)
            workers = Workers(spec.workers, spec.wait, cluster)
        else:
            from dkm.runtime.batch_systems import batch_cluster

            cluster, workers = stack.enter_context(batch_cluster(spec))
        if spec.most_workers > spec.workers:
            from dkm.runtime.scaling import WhileBusy

            cluster.adapt(WhileBusy, minimum=spec.workers, maximum=spec.most_workers)
        yield cluster, workers


async def _end_workers(cluster: Any) -> None:
    """They hold only caches. Dask would give each 4 s, for which a stopped job cannot wait."""
    import asyncio

    closing = [nanny.close(timeout=_LEAVING_SECONDS) for nanny in cluster.workers.values()]
    await asyncio.gather(*closing, return_exceptions=True)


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


def await_workers(client: Any, workers: Workers, say: Say) -> None:
    if not client.nthreads():
        say(f"Waiting up to {workers.wait_seconds:g} s for a worker of {client.scheduler.address}")
        demand = client.submit(int, pure=False)  # makes an adaptive cluster grow from nothing
        arrived = _wait_for(1, workers.wait_seconds, client, workers)
        demand.cancel()
        if not arrived:
            raise RunError(_no_workers(client, workers))
    _wait_for(workers.expected, min(STRAGGLER_SECONDS, workers.wait_seconds), client, workers)
    say(f"Running on {client.scheduler.address}; workers: {len(client.nthreads())}")


def _wait_for(count: int, seconds: float, client: Any, workers: Workers) -> bool:
    deadline = time.monotonic() + seconds
    while len(client.nthreads()) < count:
        workers.tend()
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True


@contextmanager
def watch_workers(client: Any, workers: Workers) -> Iterator[None]:
    """End the block if the cluster stays empty."""
    done = threading.Event()
    verdict: list[str] = []

    def watch() -> None:
        last_seen = time.monotonic()
        while not done.wait(WATCH_SECONDS):
            try:
                workers.tend()
                if client.nthreads():
                    last_seen = time.monotonic()
            except (OSError, InputError):
                continue  # the job itself hears of a lost scheduler
            if time.monotonic() - last_seen > workers.wait_seconds:
                verdict.append(_no_workers(client, workers))
                client.close()  # cancels whatever the job is waiting for
                return

    threading.Thread(target=watch, name="dkm-cluster-watch", daemon=True).start()
    try:
        yield
    except BaseException as error:
        if verdict:
            raise RunError(verdict[0]) from error
        raise
    finally:
        done.set()


def _no_workers(client: Any, workers: Workers) -> str:
    address, waited = client.scheduler.address, workers.wait_seconds
    return f"The scheduler at {address} has had no worker for {waited:g} s. {workers.explain()}"
