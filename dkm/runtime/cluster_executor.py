"""Map and reduce on a cluster: place the groups of partitions, and watch the workers."""

import threading
import time
import uuid
import warnings
from dataclasses import replace
from functools import reduce
from typing import Any

from dask.task_spec import Task, TaskRef

from dkm.errors import RunError
from dkm.monitor import current_monitor
from dkm.polling import Cancelled, on_poll
from dkm.runtime.executors import MapReduce, Merge, Movable, Part, PartitionGroup
from dkm.runtime.machines import planned_workers
from dkm.runtime.memory import reusing_memory
from dkm.runtime.plan import Plan
from dkm.runtime.worker_polling import in_touch, reported

FAN_IN = 8
_ROLL_CALL_SECONDS = 0.5
_PAUSE_SECONDS = 20.0
_EMPTY_SECONDS = 60.0  # in which a cluster of local processes has replaced a worker, if it can
_MOST_SENT_CHECKSUMS = 256
_MOST_LOSSES = 5  # of workers, while partitions are being placed
_ADVICE = "Give each worker more memory: Python and its libraries alone take about 350MB."
_WORKERS_DIE = f"Workers die again and again, probably for lack of memory. {_ADVICE}"
_one_at_a_time = threading.Lock()  # on a worker, where each task uses all threads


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
        if workers and not 0.7 < len(workers) / self._plan.workers < 1.4 and not planned_workers():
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
