"""Cut a job into blocks, the units of reading, and partitions, the units of work."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import dask.config
from dask.utils import format_bytes

from dkm.errors import InputError

_BUFFERS = 64_000_000  # working space that counts as the interpreter's own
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
class Demand:
    """The size of a job."""

    shape: tuple[int, ...]
    chunks: tuple[tuple[int, ...], ...] | None
    row_bytes: float
    in_memory: bool
    model_bytes: int  # what one task needs for centres, sums and samples
    cycles_per_row: float  # of one iteration, roughly
    passes_again: bool = True  # if not, there is no use in keeping rows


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
    needed = max(2 * chunk, 2 * chunk + rows * _ROW_SCRATCH + demand.model_bytes - _BUFFERS)
    if budget < needed:
        raise InputError(
            f"A memory budget of {format_bytes(budget)} is too small: one stored chunk of rows "
            f"takes {format_bytes(chunk)}, twice over while it is decoded, and the model takes "
            f"{format_bytes(demand.model_bytes)}. {-(-needed // 1_000_000)}MB would do."
        )


def make_plan(demand: Demand, machines: Machines) -> Plan:
    _check_budget(demand, machines.budget)
    n, budget = math.prod(demand.shape), machines.budget
    threads = machines.threads
    if not machines.remote:
        threads = max(1, min(threads, int(n * demand.cycles_per_row / _CYCLES_WORTH_A_THREAD)))
        threads = max(1, min(threads, (budget + _BUFFERS) // (2 * demand.model_bytes)))
    slots = machines.workers * threads
    held_bytes = 0 if demand.in_memory else demand.row_bytes
    resident = demand.in_memory or 2 * n * held_bytes < machines.workers * budget

    # Large blocks sort into better tiles; small ones leave more of the budget to the cache.
    roomy = resident and demand.passes_again
    room = (budget / 4 if roomy else budget / 32) + _BUFFERS / 2
    largest = _RESIDENT_BLOCK if roomy else _STREAMED_BLOCK
    rows = min(room / threads / (3 * demand.row_bytes + _ROW_SCRATCH), largest / demand.row_bytes)
    rounds = math.ceil(n / slots / max(1, min(rows, _MOST_BLOCK_ROWS)))
    blocks, block_shape = _cut(demand, dask.config.get("dkm.block-rows", -(-n // (slots * rounds))))

    block_rows = math.prod(block_shape)
    block_bytes = int(block_rows * demand.row_bytes)
    per_thread = 2 * block_bytes + block_rows * _ROW_SCRATCH + demand.model_bytes
    threads = max(1, min(threads, (budget + _BUFFERS) // per_thread))
    read_ahead = (
        not demand.in_memory and threads * (per_thread + block_bytes) <= budget / 4 + _BUFFERS
    )
    working = threads * (per_thread + read_ahead * block_bytes)

    # Spare partitions even out the threads' loads, but each one holds its own sums.
    sums_are_small = 64 * demand.model_bytes <= n * demand.row_bytes
    spare = 2 if sums_are_small and threads > 1 and not machines.remote else 1
    partitions = dask.config.get("dkm.partitions", machines.workers * threads * spare)
    cache_bytes = max(0, budget - max(0, working - _BUFFERS))
    return Plan(
        blocks,
        block_shape,
        block_bytes,
        min(partitions, len(blocks)),
        machines.remote,
        machines.workers,
        threads,
        budget,
        cache_bytes,
        read_ahead,
        resident or n * held_bytes < machines.workers * cache_bytes,
    )
