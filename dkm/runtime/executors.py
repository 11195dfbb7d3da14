"""Map over partitions and tree-reduce the results, on Dask's threads or on a cluster."""

import sys
import time
import uuid
import warnings
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Protocol

import dask.config
import dask.threaded
from dask.system import CPU_COUNT
from dask.task_spec import Task, TaskRef

from dkm.errors import RunError
from dkm.runtime.allocator import reusing_memory
from dkm.runtime.budget import local_budget, worker_budget
from dkm.runtime.cache import Home
from dkm.runtime.plan import Machines, Plan

FAN_IN = 8
_ROLL_CALL_SECONDS = 0.5
_PAUSE_SECONDS = 20.0
_MOST_LOSSES = 5  # of workers, while partitions are being placed
_ADVICE = "Give each worker more memory: Python and its libraries alone take about 350MB."
_WORKERS_DIE = f"Workers die again and again, probably for lack of memory. {_ADVICE}"

Merge = Callable[[Any, Any], Any]


class Movable(Protocol):
    """A partition, as far as a cluster is concerned."""

    def to_send(self) -> tuple[Any, dict[Any, Any]]:
        """A small copy, and the futures that it needs."""

    def arrived(self, results: dict[Any, Any]) -> Any:
        """That copy, given the futures' results."""


Split = Callable[[int], Sequence[Movable]]


def active_client() -> Any:
    """The default `distributed.Client`, if there is one. Importing the package takes a while."""
    if "distributed" not in sys.modules:
        return None
    try:
        return sys.modules["distributed"].default_client()
    except ValueError:
        return None


def find_machines(client: Any, memory: int | None) -> Machines:
    if client is None:
        return Machines(
            1, dask.config.get("num_workers", None) or CPU_COUNT, memory or local_budget()
        )
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    limits = [worker["memory_limit"] for worker in workers if worker["memory_limit"]]
    if limits:
        memory = worker_budget(min(limits), memory)
    threads = max((worker["nthreads"] for worker in workers), default=1)
    count = max(1, len(workers))
    return Machines(count, threads, memory or local_budget() // count, remote=True)


def _fold(merge: Merge, *results: Any) -> Any:
    return reduce(merge, results)


def _run(home: Home, work: Callable[..., Any], argument: Any) -> Any:
    with reusing_memory():
        return home.run(work, argument)


def _tree(
    name: str, leaves: list[tuple[Any, ...]], merge: Merge
) -> tuple[dict[Any, Any], list[Any]]:
    """A graph of `_run` tasks and of merges of neighbours, up to the last few results."""
    graph = {
        (f"dkm-pass-{name}", i): Task((f"dkm-pass-{name}", i), _run, *leaf)
        for i, leaf in enumerate(leaves)
    }
    keys, level = list(graph), 0
    while len(keys) > FAN_IN:
        runs = [keys[first : first + FAN_IN] for first in range(0, len(keys), FAN_IN)]
        keys, level = [(f"dkm-merge-{level}-{name}", i) for i in range(len(runs))], level + 1
        for key, run in zip(keys, runs, strict=True):
            graph[key] = Task(key, _fold, merge, *map(TaskRef, run))
    return graph, keys


class Threads:
    def __init__(self, plan: Plan, split: Split) -> None:
        self._homes = [Home(part, plan.cache_bytes) for part in split(plan.n_partitions)]
        self._threads = plan.threads

    def map_reduce(self, work: Callable[..., Any], argument: Any, merge: Merge) -> Any:
        if self._threads == 1 or len(self._homes) == 1:
            return reduce(merge, (home.run(work, argument) for home in self._homes))
        graph, keys = _tree("local", [(home, work, argument) for home in self._homes], merge)
        return reduce(merge, dask.threaded.get(graph, keys, num_workers=self._threads))

    def close(self) -> None:
        for home in self._homes:
            home.close()


def _settle(partition: Movable, results: dict[Any, Any], cache_bytes: int) -> Home:
    return Home(partition.arrived(results), cache_bytes)


def _same(value: Any) -> Any:
    return value


class Cluster:
    """Each partition is steered to one worker, and moves only when workers come or go."""

    def __init__(self, plan: Plan, split: Split, client: Any) -> None:
        self._plan, self._split, self._client = plan, split, client
        self._partitions = split(plan.n_partitions)
        self._homes: dict[int, tuple[str | None, Any]] = {}
        self._workers: set[str] = set()
        self._paused: dict[str, float] = {}  # since when
        self._split_for = plan.workers
        self._last_roll_call = -_ROLL_CALL_SECONDS

    def map_reduce(self, work: Callable[..., Any], argument: Any, merge: Merge) -> Any:
        from distributed import KilledWorker

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            self._follow_workers()
            name = uuid.uuid4().hex
            homes = [self._homes[i][1] for i in range(len(self._partitions))]
            # Sent once, the centres then spread from worker to worker.
            shared = Task(f"dkm-centers-{name}", _same, argument)
            spread = len(homes) > FAN_IN
            leaves = [(home, work, shared.ref() if spread else argument) for home in homes]
            graph, keys = _tree(name, leaves, merge)
            if spread:
                graph[shared.key] = shared
            futures = self._client.get(graph, keys, sync=False)
            try:
                while not self._await(futures):
                    continue
                return reduce(merge, self._client.gather(futures))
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
            self._refuse_paused_workers()
            return any(future.status == "error" for future in futures)
        self._paused.clear()
        return True

    def _refuse_paused_workers(self) -> None:
        workers, now = self._client.scheduler_info(n_workers=-1)["workers"], time.monotonic()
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
        if self._homes and (workers == self._workers or not workers):
            return
        self._workers = workers
        if workers and not 0.7 < len(workers) / self._split_for < 1.4:
            self.close()
            self._split_for = len(workers)
            self._partitions = self._split(len(workers) * self._plan.threads)
        self._rehouse()

    def _rehouse(self, losses: int = 0) -> None:
        """Leave each worker up to a fair share of its partitions; the least busy get the rest."""
        fair_share = -(-len(self._partitions) // max(1, len(self._workers)))
        loads = dict.fromkeys(sorted(self._workers), 0)
        for number, (worker, home) in list(self._homes.items()):
            if worker in loads and loads[worker] < fair_share:
                loads[worker] += 1
            else:
                home.release()
                del self._homes[number]
        places = iter(
            [worker for load in range(fair_share) for worker in loads if loads[worker] <= load]
        )
        for number, partition in enumerate(self._partitions):
            if number not in self._homes:
                worker = next(places, None)
                self._homes[number] = worker, self._submit(partition, worker)
        self._unpin(losses)

    def _unpin(self, losses: int) -> None:
        """Wait for the homes, then drop their preferences.

        A task that once found no running worker waits for the one it names, even if others are
        allowed and that one is dead.
        """
        homes = [home for _, home in self._homes.values()]
        while not self._await(homes):
            if self._workers - (workers := set(self._client.nthreads())):
                if losses == _MOST_LOSSES:
                    raise RunError(_WORKERS_DIE)
                self._workers = workers
                self._rehouse(losses + 1)
                return
        free: dict[Any, list[str]] = {home.key: [] for home in homes}
        self._client.sync(self._client.scheduler.set_restrictions, worker=free)

    def _submit(self, partition: Movable, worker: str | None) -> Any:
        return self._client.submit(
            _settle,
            *partition.to_send(),
            self._plan.cache_bytes,
            key=f"dkm-home-{uuid.uuid4().hex}",
            workers=worker and [worker],
            allow_other_workers=worker is not None,
        )

    def close(self) -> None:
        for _, home in self._homes.values():
            home.release()
        self._homes.clear()
