"""The workers, threads and memory that a job can use."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import dask.config
from dask.system import CPU_COUNT

from dkm.runtime.memory import local_budget, worker_budget
from dkm.runtime.plan import Machines

_thread_limit = ContextVar("thread_limit", default=-1)


def active_client() -> Any:
    """The default `distributed.Client`, if there is one. Importing the package takes a while."""
    if "distributed" not in sys.modules:
        return None
    try:
        return sys.modules["distributed"].default_client()
    except ValueError:
        return None


def planned_workers() -> int:
    """To measure the cost of a pass on more workers than there are."""
    return int(dask.config.get("dkm.workers", 0))


@contextmanager
def limited_threads(count: int | None) -> Iterator[None]:
    """Of this process. As in joblib, -1 is all of them, and -2 all but one."""
    token = _thread_limit.set(count or -1)
    try:
        yield
    finally:
        _thread_limit.reset(token)


def find_machines(client: Any, memory: int | None) -> Machines:
    if client is None:
        count, limit = dask.config.get("num_workers", None) or CPU_COUNT, _thread_limit.get()
        count = min(count, limit) if limit > 0 else max(1, count + 1 + limit)
        return Machines(1, count, memory or local_budget())
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    limits = [worker["memory_limit"] for worker in workers if worker["memory_limit"]]
    if limits:
        memory = worker_budget(min(limits), memory)
    threads = max((worker["nthreads"] for worker in workers), default=1)
    count = planned_workers() or max(1, len(workers))
    return Machines(count, threads, memory or local_budget() // count, remote=True)
