"""Wait for a cluster's workers, and notice when it has none. Dask would wait for ever."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from dkm.errors import InputError, RunError
from dkm.runtime.cluster_spec import DEFAULT_WAIT_SECONDS

POLL_SECONDS = 0.1
WATCH_SECONDS = 1.0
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
