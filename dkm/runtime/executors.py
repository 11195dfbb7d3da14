"""Map over partitions and reduce the results, on the threads of one process.

Each process holds one group of partitions, runs it on its own threads and merges the results, so a
pass on a cluster is one task for each worker (`cluster_executor.py`).
"""

import os
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from typing import Any, Protocol, Self

from dkm.monitor import Meter, current_monitor, metered
from dkm.polling import cancel_if, on_poll
from dkm.runtime.memory import keep_freed_buffers
from dkm.runtime.plan import Limits, Plan, cut_evenly

_STOPPING_SECONDS = 0.75  # for cancelled threads, of which one may be waiting for a store

Merge = Callable[[Any, Any], Any]


_living: weakref.WeakSet["PartitionGroup"] = weakref.WeakSet()
_living_lock = threading.RLock()  # fits start and end on any thread


class Movable(Protocol):
    """A partition, as far as an executor is concerned."""

    def split(self, count: int) -> Sequence[Self]: ...

    def to_send(self) -> tuple[Self, dict[Any, Any]]:
        """A small copy, and the futures that it needs."""

    def arrived(self, results: dict[Any, Any]) -> Self:
        """That copy, given the futures' results."""


@dataclass(frozen=True)
class TaskContext:
    allowance: int  # bytes that one partition may keep
    threads: int  # that share the process's working space
    checksums: Any  # what the executor was told to `remember`
    worker_folder: str | None
    shared: dict[Any, Any] = field(default_factory=dict)  # by the partitions, for this pass only


@dataclass(frozen=True)
class MapReduce:
    """`work(partition, cache, context)` returns a result and the cache, which starts as None."""

    work: Callable[[Any, Any, TaskContext], tuple[Any, Any]]
    merge: Merge
    limits: Limits
    reports: bool = False  # workers say how far they have got


@lru_cache(8)
def _pool(threads: int, *user: object) -> ThreadPoolExecutor:
    """Kept, as starting threads would be much of a small pass."""
    return ThreadPoolExecutor(threads, "dkm")


class PartitionGroup:
    """One process's partitions and their caches. Losing it costs time and nothing else.

    On a cluster this is a task's result, so Dask sends later tasks to it, makes a new one if its
    worker dies, and frees it when the client goes away.
    """

    def __init__(self, whole: Movable, count: int, cache_bytes: int) -> None:
        self._arguments, self._partitions = (whole, count, cache_bytes), whole.split(count)
        self._caches: dict[int, Any] = {}
        self._closed = threading.Event()
        self._meters: dict[int, Meter] = {}
        with _living_lock:
            _living.add(self)
        keep_freed_buffers()

    def __reduce__(self) -> tuple[Any, ...]:
        return PartitionGroup, self._arguments

    def __sizeof__(self) -> int:
        # Dask moves tasks whose inputs look cheap to move.
        return max(1 << 20, min(self._arguments[2] // 16, 64 << 20))

    def run(self, job: MapReduce, checksums: Any, worker_folder: str | None = None) -> Any:
        with _living_lock:
            if not self._closed.is_set():
                _living.add(self)  # again, if this is a retry
            # All partitions in a process share its budget, those of other fits included.
            allowance = job.limits.cache_bytes // max(1, sum(len(g._partitions) for g in _living))
        numbers, threads = range(len(self._partitions)), job.limits.threads
        failed, futures = threading.Event(), list[Future]()
        context = TaskContext(allowance, threads, checksums, worker_folder)
        try:
            with on_poll(cancel_if(failed, self._closed)):
                if threads == 1 or len(numbers) == 1:
                    return self._fold(job, context, numbers)
                pool = _pool(threads, os.getpid(), worker_folder or threading.get_ident())
                count = 2 * threads if len(numbers) <= 2 * threads else threads
                for run in cut_evenly(numbers, count):
                    futures.append(pool.submit(copy_context().run, self._fold, job, context, run))
            for future in wait(futures, return_when="FIRST_EXCEPTION").done:
                future.result()
            return reduce(job.merge, (future.result() for future in futures))
        except BaseException as error:
            # The fit may be over, but a worker holds the traceback until it next collects garbage.
            failed.set()
            wait(futures, _STOPPING_SECONDS)
            traceback.clear_frames(error.__traceback__)
            self._forget()
            raise
        finally:
            context.shared.clear()  # caches hold on to the context
            self._meters = {}

    def done(self) -> float:
        """The share of the present pass."""
        return sum(meter.share for meter in list(self._meters.values())) / len(self._partitions)

    def _fold(self, job: MapReduce, context: TaskContext, numbers: range) -> Any:
        total, caches, meters = None, self._caches, self._meters
        for number in numbers:
            # The cache is taken out meanwhile: a task that fails cannot leave it half updated.
            with metered(meters.setdefault(number, Meter())):
                result, caches[number] = job.work(
                    self._partitions[number], caches.pop(number, None), context
                )
            total = result if total is None else job.merge(total, result)
            del result
        return total

    def close(self) -> None:
        self._closed.set()
        self._forget()

    def _forget(self) -> None:
        self._caches = {}
        with _living_lock:
            _living.discard(self)


Part = Callable[[range], Movable]  # the partition of some blocks


class Threads:
    def __init__(self, plan: Plan, part: Part) -> None:
        self._group, self._checksums = (
            PartitionGroup(part(range(plan.n_blocks)), plan.n_partitions, 0),
            None,
        )

    def remember(self, checksums: Any) -> None:
        self._checksums = checksums

    def map_reduce(self, job: MapReduce, n_rows: int) -> Any:
        with current_monitor().following(n_rows, self._group.done):
            return self._group.run(job, self._checksums)

    def close(self) -> None:
        self._group.close()
