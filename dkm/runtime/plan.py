"""Cut a job into blocks, the units of reading, and partitions, the units of work."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import dask.config
from dask.utils import format_bytes

from dkm.boxes import chunk_sizes
from dkm.errors import InputError

_BUFFERS = 64_000_000  # working space that counts as the interpreter's own
_MOST_BUFFERS = 170_000_000  # the same, for a job that has no room for a cache
_LEAST_BLOCK_ROOM = 12_000_000  # each block pays for laying out the centres, so none may be tiny
_ROW_WORK_BYTES = 32  # labels, costs and row numbers of the block in hand
_MOST_BLOCK_ROWS = 1 << 21
_STREAMED_BLOCK, _RESIDENT_BLOCK = 32_000_000, 256_000_000
_CYCLES_WORTH_A_THREAD = 2_000_000
_FEWEST_SHARED_ROWS = 4096  # of a stored chunk, for threads to share it

Items = TypeVar("Items", range, list[Any])


@dataclass(frozen=True)
class Machines:
    workers: int
    threads: int  # in each worker
    budget: int  # bytes, for each worker
    remote: bool = False


@dataclass(frozen=True)
class Stage:
    """The bytes of centres, sums and samples that one stage of a job holds in a process."""

    shared: int
    per_task: int
    merge_copies: bool = True  # if not, the tasks' results are merged where they lie

    def nbytes(self, tasks: int) -> int:
        """At the peak, where a copy of the merged results takes as much as one more task."""
        return self.shared + (tasks + (tasks > 1 and self.merge_copies)) * self.per_task


@dataclass(frozen=True)
class Demand:
    """The size of a job."""

    shape: tuple[int, ...]
    chunks: tuple[tuple[int, ...], ...] | None
    row_bytes: float
    in_memory: bool
    stages: tuple[Stage, ...]
    cycles_per_row: float  # of one iteration, roughly
    passes_again: bool = True  # if not, there is no use in keeping rows
    seeding: tuple[Stage, ...] = ()  # come before `stages`
    library_bytes: int = 0  # the reader's, which come out of the cache
    kept_share: float = 1.0  # of `row_bytes`, once a row is prepared

    def model_bytes(self, tasks: int, seeding: bool = True) -> int:
        return max(stage.nbytes(tasks) for stage in self.stages + self.seeding * seeding)


@dataclass(frozen=True)
class Blocks:
    """A grid of boxes, numbered in C order."""

    starts: tuple[Sequence[int], ...]  # along each axis
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return math.prod(map(len, self.starts))

    def box(self, number: int) -> tuple[slice, ...]:
        box = []
        for starts, size in zip(self.starts[::-1], self.shape[::-1], strict=True):
            number, i = divmod(number, len(starts))
            box.append(slice(starts[i], starts[i + 1] if i + 1 < len(starts) else size))
        return tuple(box[::-1])

    def hull(self, numbers: range) -> tuple[slice, ...]:
        """The smallest box around a run of blocks."""
        hull: list[slice] = []
        wrapped = False
        for first, last, size in zip(
            self.box(numbers[0]), self.box(numbers[-1]), self.shape, strict=True
        ):
            hull.append(slice(0, size) if wrapped else slice(first.start, last.stop))
            wrapped |= first != last
        return tuple(hull)


@dataclass(frozen=True)
class Limits:
    """For each worker."""

    threads: int
    cache_bytes: int  # the part of the budget left for keeping things between passes


@dataclass(frozen=True)
class Plan:
    blocks: Blocks
    block_shape: tuple[int, ...]
    block_bytes: int
    shared_chunks: Sequence[int]  # the first row of each stored chunk, if blocks are parts of them
    remote: bool
    workers: int
    partitions_per_worker: int
    budget: int
    seeding: Limits
    iterating: Limits
    read_ahead: bool
    resident: bool  # all rows are expected to stay in memory

    @property
    def n_blocks(self) -> int:
        return len(self.blocks)

    @property
    def n_partitions(self) -> int:
        return min(self.workers * self.partitions_per_worker, self.n_blocks)

    @property
    def threads(self) -> int:
        return self.iterating.threads

    def shares(self, workers: int) -> list[range]:
        """Each worker's blocks. A stored chunk is decoded by one worker."""
        if not self.shared_chunks:
            return cut_evenly(range(self.n_blocks), workers)
        each = self.n_blocks // len(self.shared_chunks)
        runs = cut_evenly(range(len(self.shared_chunks)), workers)
        return [range(run.start * each, run.stop * each) for run in runs]


def cut_evenly(items: Items, count: int) -> list[Items]:
    n, count = len(items), min(count, len(items))
    return [items[n * i // count : n * (i + 1) // count] for i in range(count)]


def _grow(shape: tuple[int, ...], unit: tuple[int, ...], rows: int) -> tuple[int, ...]:
    """Whole units, added along the last axes first, up to about `rows` rows."""
    block = list(unit)
    for axis in reversed(range(len(shape))):
        available = -(-shape[axis] // unit[axis])
        count = -(-available // max(1, round(rows / math.prod(block))))
        block[axis] = min(shape[axis], unit[axis] * -(-available // count))
        if count > 1:
            break
    return tuple(block)


def _gather(chunks: tuple[int, ...], rows: int) -> list[int]:
    """Starts of runs of uneven chunks, each of at most `rows` rows unless it is one chunk."""
    starts = [0]
    for size, stop in zip(chunks, accumulate(chunks), strict=True):
        if size and stop - starts[-1] > rows and stop - size > starts[-1]:
            starts.append(stop - size)
    return starts


def _cut(demand: Demand, rows: int) -> tuple[Blocks, tuple[int, ...]]:
    shape, chunks = demand.shape, demand.chunks
    unit = tuple(max(sizes) for sizes in chunks) if chunks else (1,) * len(shape)
    if chunks and len(shape) == 1 and set(chunks[0][:-1]) - set(unit):
        return Blocks((_gather(chunks[0], rows),), shape), (min(max(rows, *unit), *shape),)
    block = _grow(shape, unit, rows)
    return Blocks(tuple(range(0, *pair) for pair in zip(shape, block, strict=True)), shape), block


def _chunk_rows(demand: Demand) -> int:
    return math.prod(map(max, demand.chunks)) if demand.chunks else 1


def _check_budget(demand: Demand, budget: int, block_rows: int) -> None:
    chunk = 0 if demand.in_memory else int(_chunk_rows(demand) * demand.row_bytes)
    model, work = demand.model_bytes(1), block_rows * _ROW_WORK_BYTES
    beside_model = max(work, _LEAST_BLOCK_ROOM - 2 * chunk)
    needed = 2 * chunk + max(0, work - _BUFFERS, beside_model + model - _MOST_BUFFERS)
    if budget < needed:
        raise InputError(
            f"A memory budget of {format_bytes(budget)} is too small: one stored chunk of rows "
            f"takes {format_bytes(chunk)}, twice over while it is decoded, and the centres, their "
            f"sums and the sample take {format_bytes(model)}. {-(-needed // 1_000_000)}MB would do."
        )


def _most_threads(threads: int, fits: Callable[[int], bool]) -> int:
    return next((count for count in range(threads, 1, -1) if fits(count)), 1)


def _surely_resident(demand: Demand, machines: Machines) -> bool:
    size = math.prod(demand.shape) * demand.row_bytes
    return demand.in_memory or 2 * size < machines.workers * machines.budget


def _rows_per_block(demand: Demand, machines: Machines, threads: int) -> int:
    n, budget, slots = math.prod(demand.shape), machines.budget, machines.workers * threads
    # Large blocks sort into better tiles; small ones leave more of the budget to the cache.
    roomy = _surely_resident(demand, machines) and demand.passes_again
    room = (budget / 4 if roomy else budget / 32) + _BUFFERS / 2
    room = min(room, budget + _MOST_BUFFERS - demand.model_bytes(threads, seeding=False))
    largest = _RESIDENT_BLOCK if roomy else _STREAMED_BLOCK
    rows = min(
        room / threads / (3 * demand.row_bytes + _ROW_WORK_BYTES), largest / demand.row_bytes
    )
    rounds = math.ceil(n / slots / max(1, min(rows, _MOST_BLOCK_ROWS)))
    return int(dask.config.get("dkm.block-rows", -(-n // (slots * rounds))))


def _chunks_to_share(demand: Demand, machines: Machines, threads: int) -> list[int]:
    """The first row of each stored chunk, if they are too few for the threads, or there is one."""
    count = math.prod(map(len, demand.chunks)) if demand.chunks and not demand.in_memory else 0
    size = _chunk_rows(demand) * demand.row_bytes
    if count == 1 and _chunk_rows(demand) >= _FEWEST_SHARED_ROWS:
        return [0]
    if not 1 < count < machines.workers * threads or len(demand.shape) > 1 or threads == 1:
        return []
    assert demand.chunks is not None
    held = 2 * size * math.ceil(count / machines.workers)
    if held > machines.budget or min(demand.chunks[0]) < _FEWEST_SHARED_ROWS:
        return []
    return [0, *accumulate(demand.chunks[0][:-1])]


def _cut_chunks(demand: Demand, starts: list[int], rows: int) -> tuple[Blocks, tuple[int, ...]]:
    """Each chunk into the same number of blocks."""
    if len(starts) == 1:
        return _cut(replace(demand, chunks=None), rows)
    sizes = chunk_sizes(starts, demand.shape[0])
    parts = min(-(-max(sizes) // rows), *sizes)
    edges = [
        at + size * i // parts for at, size in zip(starts, sizes, strict=True) for i in range(parts)
    ]
    return Blocks((edges,), demand.shape), (-(-max(sizes) // parts),)


def make_plan(demand: Demand, machines: Machines, earlier: Plan | None = None) -> Plan:
    """An `earlier` plan's blocks are kept."""
    n, budget, threads = math.prod(demand.shape), machines.budget, machines.threads
    if machines.remote:  # results are copied to be sent
        demand = replace(demand, stages=tuple(replace(s, merge_copies=True) for s in demand.stages))
    else:
        threads = min(threads, int(n * demand.cycles_per_row / _CYCLES_WORTH_A_THREAD))
    threads = _most_threads(
        threads, lambda t: demand.model_bytes(t, False) + _LEAST_BLOCK_ROOM < budget + _MOST_BUFFERS
    )
    if earlier:
        blocks, block_shape, shared = earlier.blocks, earlier.block_shape, earlier.shared_chunks
    elif shared := _chunks_to_share(demand, machines, threads):
        machines = replace(machines, workers=min(machines.workers, len(shared)))
        rows = _rows_per_block(demand, machines, threads)
        blocks, block_shape = _cut_chunks(demand, shared, rows)
    else:
        blocks, block_shape = _cut(demand, _rows_per_block(demand, machines, threads))
    _check_budget(demand, budget, 1 if shared else _chunk_rows(demand))

    block_rows = math.prod(block_shape)
    block_bytes = int(block_rows * demand.row_bytes)
    per_thread = 2 * block_bytes + block_rows * _ROW_WORK_BYTES

    def fits(count: int, seeding: bool) -> bool:
        # A seeding on fewer threads has as many partitions, so each holds a total beside its task.
        model = demand.model_bytes(min(threads, 2 * count) if seeding else count, seeding)
        return count * per_thread <= budget + min(_BUFFERS, _MOST_BUFFERS - model)

    threads = _most_threads(threads, partial(fits, seeding=False))
    threads = threads if fits(1, seeding=True) else 1
    # Spare partitions even out the threads' loads, but each one holds its own sums.
    sums_are_small = 16 * demand.model_bytes(2 * threads, False) <= min(
        n * demand.row_bytes, 4 * budget
    )
    partitions = threads * (2 if sums_are_small and threads > 1 else 1)
    working = threads * (per_thread + block_bytes) + demand.model_bytes(partitions)
    read_ahead = not (demand.in_memory or shared) and working <= budget / 4 + _BUFFERS

    def limits(count: int, seeding: bool) -> Limits:
        model = demand.model_bytes(
            partitions if count == threads else min(threads, 2 * count), seeding
        )
        working = count * (per_thread + read_ahead * block_bytes) + model
        cache = max(0, budget - max(0, working - _BUFFERS))
        return Limits(count, cache - min(demand.library_bytes, cache * 2 // 3))

    iterating = limits(threads, False)
    asked = dask.config.get("dkm.partitions", 0)
    return Plan(
        blocks,
        block_shape,
        block_bytes,
        shared,
        machines.remote,
        machines.workers,
        -(-asked // machines.workers) or partitions,
        budget,
        limits(_most_threads(threads, partial(fits, seeding=True)), True),
        iterating,
        read_ahead,
        _surely_resident(demand, machines)
        or n * demand.row_bytes * demand.kept_share < machines.workers * iterating.cache_bytes,
    )
