"""Cut a job into blocks, the units of reading, and partitions, the units of work."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import dask.config
from dask.utils import format_bytes

from dkm.errors import InputError

_BUFFERS = 64_000_000  # working space that counts as the interpreter's own
_MOST_BUFFERS = 170_000_000  # the same, for a job that has no room for a cache
_ROW_SCRATCH = 32  # labels, costs and row numbers of the block in hand
_MOST_BLOCK_ROWS = 1 << 21
_STREAMED_BLOCK, _RESIDENT_BLOCK = 32_000_000, 256_000_000
_CYCLES_WORTH_A_THREAD = 2_000_000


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

    def model_bytes(self, tasks: int) -> int:
        """At the peak, where the merge of several tasks' results takes as much as one more."""
        return max(stage.shared + (tasks + (tasks > 1)) * stage.per_task for stage in self.stages)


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

    def number(self, box: tuple[slice, ...]) -> int:
        number = 0
        for starts, edge in zip(self.starts, box, strict=True):
            number = number * len(starts) + bisect_left(starts, edge.start)
        return number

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

    def runs(self, count: int) -> list[range]:
        count = min(count, len(self))
        return [range(len(self) * i // count, len(self) * (i + 1) // count) for i in range(count)]


@dataclass(frozen=True)
class Plan:
    blocks: Blocks
    block_shape: tuple[int, ...]
    block_bytes: int
    n_partitions: int
    remote: bool
    workers: int
    threads: int  # in use in each worker
    budget: int
    cache_bytes: int  # the part of the budget left for keeping things between passes
    read_ahead: bool
    resident: bool  # all rows are expected to stay in memory

    @property
    def n_blocks(self) -> int:
        return len(self.blocks)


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


def _check_budget(demand: Demand, budget: int) -> None:
    rows = math.prod(map(max, demand.chunks)) if demand.chunks else 1
    chunk = 0 if demand.in_memory else int(rows * demand.row_bytes)
    model = demand.model_bytes(1)
    needed = 2 * chunk + max(0, rows * _ROW_SCRATCH - _BUFFERS)
    needed = max(needed, 2 * chunk + rows * _ROW_SCRATCH + model - _MOST_BUFFERS)
    if budget < needed:
        raise InputError(
            f"A memory budget of {format_bytes(budget)} is too small: one stored chunk of rows "
            f"takes {format_bytes(chunk)}, twice over while it is decoded, and the centres, their "
            f"sums and the sample take {format_bytes(model)}. {-(-needed // 1_000_000)}MB would do."
        )


def _most_threads(threads: int, fits: Callable[[int], bool]) -> int:
    return next((count for count in range(threads, 1, -1) if fits(count)), 1)


def _choose_blocks(
    demand: Demand, machines: Machines, threads: int
) -> tuple[Blocks, tuple[int, ...]]:
    n, budget, slots = math.prod(demand.shape), machines.budget, machines.workers * threads
    # Large blocks sort into better tiles; small ones leave more of the budget to the cache.
    roomy = _surely_resident(demand, machines) and demand.passes_again
    room = (budget / 4 if roomy else budget / 32) + _BUFFERS / 2
    room = min(room, budget + _MOST_BUFFERS - demand.model_bytes(threads))
    largest = _RESIDENT_BLOCK if roomy else _STREAMED_BLOCK
    rows = min(room / threads / (3 * demand.row_bytes + _ROW_SCRATCH), largest / demand.row_bytes)
    rounds = math.ceil(n / slots / max(1, min(rows, _MOST_BLOCK_ROWS)))
    return _cut(demand, dask.config.get("dkm.block-rows", -(-n // (slots * rounds))))


def _surely_resident(demand: Demand, machines: Machines) -> bool:
    size = math.prod(demand.shape) * demand.row_bytes
    return demand.in_memory or 2 * size < machines.workers * machines.budget


def make_plan(demand: Demand, machines: Machines, earlier: Plan | None = None) -> Plan:
    """An `earlier` plan's blocks are kept."""
    _check_budget(demand, machines.budget)
    n, budget, threads = math.prod(demand.shape), machines.budget, machines.threads
    if not machines.remote:
        threads = min(threads, int(n * demand.cycles_per_row / _CYCLES_WORTH_A_THREAD))
    threads = _most_threads(threads, lambda t: demand.model_bytes(t) < budget + _MOST_BUFFERS)
    if earlier:
        blocks, block_shape = earlier.blocks, earlier.block_shape
    else:
        blocks, block_shape = _choose_blocks(demand, machines, threads)

    block_rows = math.prod(block_shape)
    block_bytes = int(block_rows * demand.row_bytes)
    per_thread = 2 * block_bytes + block_rows * _ROW_SCRATCH
    threads = _most_threads(
        threads,
        lambda t: (
            t * per_thread <= budget + _BUFFERS
            and t * per_thread + demand.model_bytes(t) <= budget + _MOST_BUFFERS
        ),
    )
    # Spare partitions even out the threads' loads, but each one holds its own sums.
    sums_are_small = 16 * demand.model_bytes(2 * threads) <= min(n * demand.row_bytes, 4 * budget)
    tasks = threads * (2 if sums_are_small and threads > 1 and not machines.remote else 1)
    working = threads * per_thread + demand.model_bytes(tasks)
    read_ahead = not demand.in_memory and working + threads * block_bytes <= budget / 4 + _BUFFERS
    working += read_ahead * threads * block_bytes
    cache_bytes = max(0, budget - max(0, working - _BUFFERS))
    return Plan(
        blocks,
        block_shape,
        block_bytes,
        min(dask.config.get("dkm.partitions", machines.workers * tasks), len(blocks)),
        machines.remote,
        machines.workers,
        threads,
        budget,
        cache_bytes,
        read_ahead,
        _surely_resident(demand, machines) or n * demand.row_bytes < machines.workers * cache_bytes,
    )
