"""Map over partitions and tree-reduce the results, on threads or on a cluster.

Each process holds one group of partitions, runs it on its own threads and merges the results, so a
pass is one task for each worker.
"""

import os
import sys
import threading
import time
import traceback
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce
from typing import Any, Protocol, Self

import dask.config
from dask.system import CPU_COUNT
from dask.task_spec import Task, TaskRef

from dkm.errors import RunError
from dkm.monitor import Meter, current_monitor, metered
from dkm.polling import Cancelled, cancel_if, on_poll
from dkm.runtime.memory import keep_freed_buffers, local_budget, reusing_memory, worker_budget
from dkm.runtime.plan import Limits, Machines, Plan, cut_evenly
from dkm.runtime.worker_polling import in_touch, reported

FAN_IN = 8
_thread_limit = ContextVar("thread_limit", default=-1)
_ROLL_CALL_SECONDS = 0.5
_PAUSE_SECONDS = 20.0
_EMPTY_SECONDS = 60.0  # in which a cluster of local processes has replaced a worker, if it can
_STOPPING_SECONDS = 0.75  # for cancelled threads, of which one may be waiting for a store
_MOST_SENT_CHECKSUMS = 256
_MOST_LOSSES = 5  # of workers, while partitions are being placed
_ADVICE = "Give each worker more memory: Python and its libraries alone take about 350MB."
_WORKERS_DIE = f"Workers die again and again, probably for lack of memory. {_ADVICE}"

Merge = Callable[[Any, Any], Any]


_living: weakref.WeakSet["PartitionGroup"] = weakref.WeakSet()
_living_lock = threading.RLock()  # fits start and end on any thread
_one_at_a_time = threading.Lock()  # on a worker, where each task uses all threads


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


def active_client() -> Any:
    """The default `distributed.Client`, if there is one. Importing the package takes a while."""
    if "distributed" not in sys.modules:
        return None
    try:
        return sys.modules["distributed"].default_client()
    except ValueError:
        return None


def _planned_workers() -> int:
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
    count = _planned_workers() or max(1, len(workers))
    return Machines(count, threads, memory or local_budget() // count, remote=True)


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


def _new_group(whole: Movable, results: dict[Any, Any], count: int, size: int) -> PartitionGroup:
    return PartitionGroup(whole.arrived(results), count, size)


def _run(group: PartitionGroup, job: MapReduce, checksums: Any) -> Any:
    from distributed import Reschedule, get_worker

    worker = get_worker()
    try:
        with _one_at_a_time, reusing_memory(), on_poll(in_touch(worker, job.reports, group.done)):
            return group.run(job, checksums, worker.local_directory)
    except Cancelled:
        raise Reschedule from None  # the scheduler may have asked for it again meanwhile


def _fold(merge: Merge, *results: Any) -> Any:
    return reduce(merge, results)


def _same(value: Any) -> Any:
    return value


def _tree(
    name: str, groups: list[Any], job: MapReduce, checksums: Any
) -> tuple[dict[Any, Any], list[Any]]:
    """A task for each group, and merges of neighbours up to the last few results."""
    graph: dict[Any, Any] = {}
    argument: Any = job
    if len(groups) > FAN_IN:  # sent once, the centres then spread from worker to worker
        shared = Task(f"dkm-centers-{name}", _same, job)
        graph[shared.key], argument = shared, shared.ref()
    keys, level = [(f"dkm-pass-{name}", i) for i in range(len(groups))], 0
    for key, group in zip(keys, groups, strict=True):
        graph[key] = Task(key, _run, group, argument, checksums)
    while len(keys) > FAN_IN:
        runs = [keys[first : first + FAN_IN] for first in range(0, len(keys), FAN_IN)]
        keys, level = [(f"dkm-merge-{level}-{name}", i) for i in range(len(runs))], level + 1
        for key, run in zip(keys, runs, strict=True):
            graph[key] = Task(key, _fold, job.merge, *map(TaskRef, run))
    return graph, keys


class Cluster:
    """Each group is steered to one worker, and moves only when workers come or go."""

    def __init__(self, plan: Plan, part: Part, client: Any) -> None:
        self._plan, self._part, self._client = plan, part, client
        self._shares = plan.shares(plan.workers)
        self._groups: dict[int, tuple[str | None, Any]] = {}
        self._checksums: Any = None
        self._workers: set[str] = set()
        self._paused: dict[str, float] = {}  # since when
        self._last_roll_call = -_ROLL_CALL_SECONDS
        self._present: set[str] = set()  # at the last look
        self._empty_since: float | None = None

    def remember(self, checksums: Any) -> None:
        """Each worker gets a long table once, not with every task."""
        self._checksums = checksums
        if len(checksums) > _MOST_SENT_CHECKSUMS:
            self._checksums = self._client.submit(_same, checksums, pure=False)

    def map_reduce(self, job: MapReduce, n_rows: int) -> Any:
        from distributed import KilledWorker

        monitor, name, futures = current_monitor(), uuid.uuid4().hex, []
        done: dict[int, float] = {}
        job = replace(job, reports=monitor.listens)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                self._follow_workers()
                groups = [self._groups[number][1] for number in range(len(self._shares))]
                futures = self._client.get(*_tree(name, groups, job, self._checksums), sync=False)
            with monitor.following(n_rows, lambda: sum(done.values()) / len(groups)):
                while not self._await(futures):
                    if job.reports:
                        done = done | reported(self._client, f"dkm-pass-{name}")
            return reduce(job.merge, self._client.gather(futures))
        except KilledWorker:
            raise RunError(_WORKERS_DIE) from None
        finally:
            for future in futures:
                future.release()

    def _await(self, futures: list[Any]) -> bool:
        """Whether the futures end, or one fails, in a moment. Dask waits for a paused worker."""
        from distributed import wait

        try:
            wait(futures, timeout=_ROLL_CALL_SECONDS)
        except TimeoutError:
            workers = self._client.scheduler_info(n_workers=-1)["workers"]
            self._notice_losses(set(workers))
            self._refuse_paused_workers(workers)
            return any(future.status == "error" for future in futures)
        self._paused.clear()
        return True

    def _notice_losses(self, present: set[str]) -> None:
        """Dask would wait for ever for a local process that dies as it starts."""
        from distributed import LocalCluster

        for address in sorted(self._present - present):
            current_monitor().note(f"Lost the worker {address}; workers left: {len(present)}")
        self._present, now = present, time.monotonic()
        self._empty_since = None if present else self._empty_since or now
        is_local = isinstance(self._client.cluster, LocalCluster)
        if is_local and now - (self._empty_since or now) > _EMPTY_SECONDS:
            raise RunError(
                f"The local cluster has had no worker for {_EMPTY_SECONDS:g} s. They may die as "
                f"they start, for lack of memory. {_ADVICE}"
            )

    def _refuse_paused_workers(self, workers: dict[str, Any]) -> None:
        now = time.monotonic()
        paused = [address for address, worker in workers.items() if worker["status"] == "paused"]
        self._paused = {address: self._paused.get(address, now) for address in paused}
        for address, since in self._paused.items():
            stuck = len(paused) == len(workers) or workers[address]["metrics"]["task_counts"]
            if now - since > _PAUSE_SECONDS and stuck:
                raise RunError(
                    f"The worker {address} has paused for {_PAUSE_SECONDS:g} s, as it is near its "
                    f"memory limit of {workers[address]['memory_limit'] / 1e6:,.0f}MB. {_ADVICE}"
                )

    def _follow_workers(self) -> None:
        if time.monotonic() < self._last_roll_call + _ROLL_CALL_SECONDS:
            return
        workers, self._last_roll_call = set(self._client.nthreads()), time.monotonic()
        self._notice_losses(workers)
        if self._groups and (workers == self._workers or not workers):
            return
        self._workers = workers
        if workers and not 0.7 < len(workers) / self._plan.workers < 1.4 and not _planned_workers():
            self._release()
            self._plan = replace(self._plan, workers=len(workers))
            self._shares = self._plan.shares(len(workers))
        self._place()

    def _place(self, losses: int = 0) -> None:
        """Leave each worker up to a fair share of its groups; the least busy get the rest."""
        fair_share = -(-len(self._shares) // max(1, len(self._workers)))
        loads = dict.fromkeys(sorted(self._workers), 0)
        for number, (worker, group) in list(self._groups.items()):
            if worker in loads and loads[worker] < fair_share:
                loads[worker] += 1
            else:
                group.release()
                del self._groups[number]
        places = iter(
            [worker for load in range(fair_share) for worker in loads if loads[worker] <= load]
        )
        for number, share in enumerate(self._shares):
            if number not in self._groups:
                worker = next(places, None)
                self._groups[number] = worker, self._submit(share, worker)
        self._unpin(losses)

    def _unpin(self, losses: int) -> None:
        """Wait for the groups, then drop their preferences.

        A task that once found no running worker waits for the one it names, even if others are
        allowed and that one is dead.
        """
        groups = [group for _, group in self._groups.values()]
        while not self._await(groups):
            if self._workers - (workers := set(self._client.nthreads())):
                if losses == _MOST_LOSSES:
                    raise RunError(_WORKERS_DIE)
                self._workers = workers
                self._place(losses + 1)
                return
        free: dict[Any, list[str]] = {group.key: [] for group in groups}
        self._client.sync(self._client.scheduler.set_restrictions, worker=free)

    def _submit(self, share: range, worker: str | None) -> Any:
        return self._client.submit(
            _new_group,
            *self._part(share).to_send(),
            self._plan.partitions_per_worker,
            self._plan.iterating.cache_bytes,
            key=f"dkm-partitions-{uuid.uuid4().hex}",
            workers=worker and [worker],
            allow_other_workers=worker is not None,
        )

    def _release(self) -> None:
        for _, group in self._groups.values():
            group.release()
        self._groups.clear()

    def close(self) -> None:
        self._release()
        self._checksums = None
