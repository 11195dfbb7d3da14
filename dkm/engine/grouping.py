"""Write the labelled rows by cluster and distance, on the workers and within their budgets."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import zarr

from dkm.engine import memory
from dkm.errors import InputError
from dkm.model import Model
from dkm.monitor import count_rows, expect_rows
from dkm.passes.dataset import format_fingerprint
from dkm.passes.grouping import CHANGED, Layout, Sorted, SortRows, write_file
from dkm.passes.partition import Partition, ScratchChoice
from dkm.passes.prepared import prepared
from dkm.passes.reading import reading_for
from dkm.passes.runner import by_blocks
from dkm.runtime.cluster_executor import Cluster
from dkm.runtime.executors import MapReduce, Part, TaskContext, Threads
from dkm.runtime.machines import active_client, find_machines
from dkm.runtime.memory import return_free_memory
from dkm.runtime.plan import Blocks, Plan, cut_evenly, make_plan
from dkm.settings import Settings
from dkm.source import Source
from dkm.storage import sorting
from dkm.storage.arrays import read_array
from dkm.storage.paths import StoragePath
from dkm.storage.row_columns import RowColumns
from dkm.storage.sorting import HIGHEST, LOWEST, Run, Sorter, between, cuts

# The bytes of rows that a thread sorts at once. More than the usual only saves a merge.
_LEAST_SORTED, _USUAL_SORTED, _MOST_SORTED = 8_000_000, 32_000_000, 256_000_000
_COPIES = 3  # of those rows: as they are read and once joined, each with some of their neighbours
_WRITER_BYTES = 12_000_000  # in each thread: a row group, its levels and its pages
_SMALLEST_FILE, _LARGEST_FILE, _USUAL_FILES = 8_000_000, 256_000_000, 16
_SAMPLES_PER_FILE = 32
_CYCLES_PER_ROW = 1000


def write_grouped(
    source: Source,
    model: Model,
    result: zarr.Group,
    settings: Settings,
    per_cluster: int | None,
    folder: StoragePath,
    temporary: StoragePath,
) -> None:
    """`result` holds the source's labels. Every worker must reach it and both folders."""
    plan, weight = _plan(source, model, settings)
    if (files := source.description.files) is not None:
        files = replace(files, describe=None)  # which cannot be sent to a worker
    layout = Layout.of(source, RowColumns(result, source.kept, files))
    # The length of any text is not known yet.
    n_runs = plan.n_partitions + _size(source) / weight if not source.kept else sorting.FAN_IN
    batch_weight = math.ceil(weight / (4 * np.clip(n_runs, 16, sorting.FAN_IN)))
    sorter = Sorter(temporary, layout.schema, weight, batch_weight, per_cluster)
    most_files = (
        4 * _USUAL_FILES + (_size(source) + source.n_rows * _zero_bytes(source)) // _LARGEST_FILE
    )
    spacing = int(source.n_rows // (most_files * _SAMPLES_PER_FILE)) | 1
    reading = reading_for(source, settings, model)
    sort = SortRows(result, files, reading, model.centers, layout, sorter, spacing)
    no_scratch = ScratchChoice("none", "")
    part = partial(
        Partition, by_blocks(source, plan), plan.blocks, read_ahead=False, scratch=no_scratch
    )
    found: Sorted = _map_reduce(plan, part, sort, source.n_rows)
    job: Any = result.attrs["job"]
    if format_fingerprint(source, found.fingerprint) != job["values"]:
        raise InputError(CHANGED)
    runs = found.runs
    while len(runs) > sorting.FAN_IN:
        runs = _fewer_runs(plan, sorter, runs)
    bounds = _file_bounds(source, found, read_array(result, "counts"), per_cluster)
    digits = max(5, len(str(len(bounds))))
    parts = [
        (between(runs, *pair), *pair, folder / f"part-{n:0{digits}}.parquet")
        for n, pair in enumerate(itertools.pairwise(bounds))
    ]
    _run_all(plan, [partial(write_file, sorter, layout, *each) for each in parts], source.n_rows)


def _size(source: Source) -> float:
    """Of the rows with their keys."""
    return source.n_rows * (source.row_bytes + 36)


def _zero_bytes(source: Source) -> int:
    """What a sparse row's zeros count for. They take little room, but fill many row groups."""
    return source.n_features // 2 if source.sparse else 0


def _plan(source: Source, model: Model, settings: Settings) -> tuple[Plan, int]:
    """Also the bytes of rows that a thread may sort at once."""
    machines = find_machines(active_client(), settings.memory)
    room = machines.budget - 2 * model.centers.nbytes
    threads = max(1, min(machines.threads, room // (_COPIES * _LEAST_SORTED + _WRITER_BYTES) + 1))
    # No centres are compared or summed, so tasks need as little as for one cluster.
    rows = prepared(source, model.preparation)
    demand = replace(memory.to_label(rows, 1), cycles_per_row=_CYCLES_PER_ROW)
    plan = make_plan(demand, replace(machines, threads=threads))
    allowed = (room // plan.threads - max(_WRITER_BYTES, 2 * plan.block_bytes)) // _COPIES
    wanted = max(_USUAL_SORTED, 2 * _size(source) // sorting.FAN_IN)
    return plan, int(max(_LEAST_SORTED, min(allowed, wanted, _MOST_SORTED)))


def _fewer_runs(plan: Plan, sorter: Sorter, runs: list[Run]) -> list[Run]:
    """Merge the shortest, and no more of them than it takes to leave `FAN_IN`."""
    runs = sorted(runs, key=len)
    groups: list[list[Run]] = []
    while (
        size := min(len(runs) + len(groups) + 1 - sorting.FAN_IN, sorting.FAN_IN, len(runs))
    ) > 1:
        groups.append(runs[:size])
        del runs[:size]
    total = sum(int(run["weight"].sum()) for group in groups for run in group)
    share = max(sorter.weight, total / (4 * plan.workers * plan.threads))
    ranges = [list(itertools.pairwise(cuts(group, share, LOWEST, HIGHEST))) for group in groups]
    tasks = [
        partial(sorter.merge_runs, between(group, *pair), *pair)
        for group, pairs in zip(groups, ranges, strict=True)
        for pair in pairs
    ]
    parts = iter(_run_all(plan, tasks))
    sorter.remove([run for group in groups for run in group])
    return runs + [np.concatenate([next(parts) for _ in pairs]) for pairs in ranges]


def _file_bounds(
    source: Source, found: Sorted, counts: np.ndarray, per_cluster: int | None
) -> list[bytes]:
    """The key at which each file starts, whatever the budget and the workers."""
    keys = np.sort(np.concatenate([np.empty(0, sorting.KEY), *found.samples]))
    if not len(keys):
        return [LOWEST, HIGHEST]
    wanted = np.minimum(counts, min(per_cluster or math.inf, counts.max()))
    size = (found.weight / counts.sum() + _zero_bytes(source)) * wanted.sum()
    n_files = math.ceil(size / np.clip(size / _USUAL_FILES, _SMALLEST_FILE, _LARGEST_FILE))
    shares = np.cumsum((wanted / np.maximum(counts, 1))[sorting.labels_in(keys)])
    starts = keys[np.searchsorted(shares, np.arange(1, n_files) / n_files * shares[-1])]
    least = keys[:1]
    if per_cluster is not None:  # a cluster's rows are counted by one task
        starts, least = sorting.cluster_starts(starts), sorting.cluster_starts(least)
    return [LOWEST, *np.unique(starts[starts > least]), HIGHEST]


@dataclass(frozen=True)
class _Tasks:
    """Calls that an executor deals out as it does partitions."""

    calls: list[Callable[[], Any]]

    def split(self, count: int) -> list["_Tasks"]:
        return [_Tasks(calls) for calls in cut_evenly(self.calls, count)]

    def to_send(self) -> tuple["_Tasks", dict[Any, Any]]:
        return self, {}

    def arrived(self, results: dict[Any, Any]) -> "_Tasks":
        return self

    def run(self, cache: None, context: TaskContext) -> tuple[list[Any], None]:
        results = []
        expect_rows(len(self.calls))
        for call in self.calls:
            results.append(call())
            count_rows(1)
        return results, None


def _run_all(plan: Plan, calls: Sequence[Callable[[], Any]], n_rows: int = 0) -> list[Any]:
    """`n_rows`, if it is known how many the calls go through."""
    plan = replace(plan, blocks=Blocks((range(len(calls)),), (len(calls),)), shared_chunks=())
    return _map_reduce(plan, lambda run: _Tasks([calls[n] for n in run]), _Tasks.run, n_rows)


def _map_reduce(plan: Plan, part: Part, work: Any, n_rows: int) -> Any:
    return_free_memory()
    client = active_client()
    with closing(
        Threads(plan, part) if client is None else Cluster(plan, part, client)
    ) as executor:
        return executor.map_reduce(MapReduce(work, operator.add, plan.iterating), n_rows)
