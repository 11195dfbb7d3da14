"""A partition's rows, wherever they are held, and the task that runs passes over them."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dkm.model import Space
from dkm.monitor import count_rows, expect_rows
from dkm.passes.base import Pass, RunCache
from dkm.passes.blocks import Block, SpilledBlock, size_of, span_of
from dkm.passes.gaps import Gaps
from dkm.passes.prepared import prepared
from dkm.passes.reading import Reading, read_stored, take_share, usable_rows
from dkm.passes.scratch import Scratch, ScratchError, read_ahead
from dkm.passes.steps import ProjectedBlock
from dkm.polling import poll
from dkm.runtime.executors import TaskContext
from dkm.runtime.memory import return_free_memory
from dkm.runtime.plan import Blocks, cut_evenly
from dkm.source import Source

_TIDY_BYTES = 32_000_000
_MOST_DAMAGE = 3  # times, after which a partition does without scratch space


@dataclass(frozen=True)
class ScratchChoice:
    asked: str | None  # a folder, or "none"
    temporary: str  # the folder for a job that runs in one process
    most_bytes: float = np.inf  # for one partition

    def folder(self, worker_folder: str | None = None) -> str | None:
        return None if self.asked == "none" else self.asked or worker_folder or self.temporary


@dataclass(frozen=True)
class Partition:
    source: Source
    blocks: Blocks
    numbers: range  # of its blocks
    read_ahead: bool
    scratch: ScratchChoice

    def split(self, count: int) -> list["Partition"]:
        return [replace(self, numbers=run) for run in cut_evenly(self.numbers, count)]

    def to_send(self) -> tuple["Partition", dict[Any, Any]]:
        source = self.source.restrict(self.blocks.hull(self.numbers))
        return replace(self, source=source), source.dependencies()

    def arrived(self, results: dict[Any, Any]) -> "Partition":
        return replace(self, source=self.source.resolve(results)) if results else self


@dataclass(frozen=True)
class Resident:
    """Rows that stay in memory; `blocks` is None for a share that proved too large."""

    blocks: list[Block] | None
    nbytes: int = 0


@dataclass(frozen=True)
class Answers:
    summaries: dict[int, Any]  # by run; one is absent where the partition has no rows for it
    rows_read: int  # from the input
    scratch_bytes: int  # read back
    checksums: dict[int, int]  # of the blocks, until the client has them
    gaps: Gaps  # if the reading counts them


class PartitionCache:
    """What a partition keeps between passes. Rows are kept by the share of them that was read."""

    def __init__(self, partition: Partition, context: TaskContext) -> None:
        self.partition = partition
        self.boxes = {number: partition.blocks.box(number) for number in partition.numbers}
        self.n_rows = sum(map(size_of, self.boxes.values()))
        self.reading: Reading | None = None
        self.resident: dict[float, Resident] = {}
        self.spilled: dict[float, dict[int, SpilledBlock]] = {}
        self.runs: dict[int, RunCache] = {}
        self.settled: tuple[list[int], int] | None = None  # resident rows' runs and allowance
        self.last: Block | None = None  # for passes that work along the rows
        self.checksums: dict[int, int] = {}  # kept, as Dask may run the first pass here again
        self.with_gaps: dict[int, Block | SpilledBlock] = {}  # kept as read, until next wanted
        self.gaps, self.counted = Gaps(), set[int]()  # and the blocks that they are of
        self._folder, self._damage = partition.scratch.folder(context.worker_folder), 0
        self.scratch = self._new_scratch()
        self._kept_bytes = 0.0

    def _new_scratch(self) -> Scratch | None:
        usable = self._folder is not None and self._damage < _MOST_DAMAGE
        return Scratch(str(self._folder), self.partition.scratch.most_bytes) if usable else None

    @property
    def held_bytes(self) -> int:
        return sum(resident.nbytes for resident in self.resident.values())

    def follow(self, reading: Reading) -> None:
        """Forget what is out of date. Rows outlive a change of space that leaves them usable."""
        before, self.reading = self.reading, reading
        if (
            before is None
            or before.keeps_gaps != reading.keeps_gaps
            or before.needs_direction != reading.needs_direction
            or before.preparation.digest != reading.preparation.digest
        ):
            self.with_gaps = self._all_blocks() if before and before.keeps_gaps else {}
            self.resident, self.spilled = {}, {}
            self.gaps, self.counted = Gaps(), set()
        elif (before.space.offset is None) != (reading.space.offset is None):
            for blocks in filter(None, (resident.blocks for resident in self.resident.values())):
                blocks[:] = [replace(block, space=reading.space) for block in blocks]
        elif before.share == reading.share:
            return
        self.runs, self.last = {}, None

    def _all_blocks(self) -> dict[int, Block | SpilledBlock]:
        resident = self.resident.get(1.0, Resident(None)).blocks or ()
        return {**self.spilled.get(1.0, {}), **{block.number: block for block in resident}}

    def tidy(self) -> None:
        """Out of core, hand back the memory of caches that have ended: it is in small pieces."""
        last = self._kept_bytes
        self._kept_bytes = self.held_bytes + sum(run.nbytes for run in self.runs.values())
        if self._kept_bytes < last and self.resident.get(1.0, Resident(None)).blocks is None:
            return_free_memory()

    def recover(self, error: ScratchError) -> None:
        """Runs may have been left half updated."""
        self.runs = {}
        if error.damaged:
            self._damage += 1
            self.spilled, self.with_gaps, self.scratch = {}, {}, self._new_scratch()


@dataclass
class Reader:
    """A partition's blocks for one task: from memory, else scratch space, else the input."""

    cache: PartitionCache
    reading: Reading
    context: TaskContext
    rows_read: int = 0
    _spills: bool = True
    _stash: list[Block] | None = None
    _tidied: int = 0

    @property
    def source(self) -> Source:
        return prepared(self.cache.partition.source, self.reading.preparation)

    def restart(self) -> None:
        if self._stash is not None:
            self._stash.clear()

    def settle(self) -> list[Block] | None:
        """The rows, if they fit in memory."""
        cache, share, stash = self.cache, self.reading.share, self.reading.stash
        for held in (cache.resident, cache.spilled):
            for smaller in [each for each in held if each < share and each != stash]:
                del held[smaller]
        if cache.held_bytes > self.context.allowance:
            cache.resident.clear()
        room, source = self.context.allowance - cache.held_bytes, self.source
        if share not in cache.resident:
            if self._expected(share) <= room or (source.in_memory and share == 1):
                cache.resident[share] = self._load(room)
            elif stash and not cache.resident and self._expected(stash) <= 0.9 * room:
                cache.resident[stash], self._stash = Resident(None, int(self._expected(stash))), []
        return cache.resident.get(share, Resident(None)).blocks

    def _expected(self, share: float) -> float:
        row_bytes = self.source.row_bytes + 4 * (share < 1)
        return self.cache.n_rows * self.reading.usable * share * row_bytes

    def _load(self, room: int) -> Resident:
        blocks, nbytes, self._spills = [], 0, False
        expect_rows(self.cache.n_rows)
        try:
            for block in self.stream(list(self.cache.boxes)):
                blocks.append(block)
                count_rows(size_of(block.box))
                nbytes += 0 if self._is_view(block) else block.nbytes
                if nbytes > room:
                    return Resident(None)
        finally:
            self._spills = True
        return Resident(blocks, nbytes)

    def _is_view(self, block: Block) -> bool:
        source = self.source
        if not source.in_memory or source.sparse or block.places is not None:
            return False
        if block.values.flags.owndata:
            return False
        return np.may_share_memory(block.values, source.read(block.box).rows)

    def stream(self, numbers: list[int]) -> Iterator[Block]:
        cache, reading = self.cache, self.reading
        for share, resident in cache.resident.items():
            if share > reading.share and resident.blocks is not None:
                first = cache.partition.numbers.start
                yield from (take_share(resident.blocks[n - first], reading) for n in numbers)
                return
        from_input = cache.partition.read_ahead and not all(map(self._spilled, numbers))
        scratch = cache.scratch if cache.spilled.get(1.0) else None
        yield from read_ahead(
            self._fetch, numbers, lambda: from_input or bool(scratch and scratch.is_cold())
        )

    def stream_on(self, numbers: list[int]) -> Iterator[Block]:
        """For passes that work along the rows, where the next starts as this one ends."""
        last, self.cache.last = self.cache.last, None
        if numbers and last is not None and last.number == numbers[0]:
            numbers = numbers[1:]
            yield last
        for last in self.stream(numbers):
            yield last
        self.cache.last = last

    def stash(self, block: Block) -> None:
        """Put a share of the rows aside as they go by, which saves a later pass its read."""
        if self._stash is not None:
            self._stash.append(take_share(block, replace(self.reading, share=self.reading.stash)))
            if len(self._stash) == len(self.cache.boxes):
                size = sum(each.nbytes for each in self._stash)
                self.cache.resident[self.reading.stash] = Resident(self._stash, size)

    def tidy(self) -> None:
        """Hand freed memory back each time that an allowance's worth of rows has been read."""
        source = self.cache.partition.source
        gone_by = (self.rows_read - self._tidied) * source.row_bytes
        if gone_by > max(self.context.allowance, _TIDY_BYTES) and not source.in_memory:
            self._tidied = self.rows_read
            return_free_memory()

    def _spilled(self, number: int) -> SpilledBlock | None:
        """The least share of a block in scratch space that has all the rows wanted."""
        held = {} if self.reading.from_input else self.cache.spilled
        shares = [
            each for each in list(held) if each >= self.reading.share and number in held[each]
        ]
        return held[min(shares)][number] if shares else None

    def _fetch(self, number: int) -> Block:
        poll()
        share, spilled = self.reading.share, self._spilled(number)
        if spilled is not None:
            block = spilled.read(self.reading.space)
            if spilled.share == share:
                return block
        else:
            block = self._read(number)
            if self._spills or share < 1:
                self._spill(block, 1.0)
        block = take_share(block, self.reading)
        if self._spills and share < 1:
            self._spill(block, share)
        return block

    def _read(self, number: int) -> Block:
        cache, reading = self.cache, self.reading
        gaps: list[Gaps] | None = (
            [] if reading.counts_gaps and number not in cache.counted else None
        )
        stored = cache.with_gaps.pop(number, None)
        if stored is None:
            stored = self._read_input(number, gaps)
        elif isinstance(stored, SpilledBlock):
            stored = stored.read(reading.space)
        block = usable_rows(stored, reading)
        if gaps is not None:
            cache.gaps = sum(gaps, cache.gaps + Gaps.between(stored, block, reading.preparation))
            cache.counted.add(number)
        return block

    def _read_input(self, number: int, gaps: list[Gaps] | None) -> Block:
        box, known = self.cache.boxes[number], self.context.checksums
        self.rows_read += size_of(box)
        checksum = None if known is None else int(known[number])
        block, checksum = read_stored(
            self.cache.partition.source, number, box, self.reading, checksum, gaps
        )
        if known is None:
            self.cache.checksums[number] = checksum
        return block

    def with_unprojected(self, block: Block) -> Block:
        """The projected rows are cached, so only the others are read."""
        assert isinstance(block, ProjectedBlock)
        reading = replace(self.reading, preparation=self.reading.preparation.unprojected)
        stored = replace(self._read_input(block.number, None), space=Space()).take_as(block)
        return replace(block, unprojected=usable_rows(stored, replace(reading, check=False)))

    def _spill(self, block: Block, share: float) -> None:
        scratch, source = self.cache.scratch, self.source
        if (
            scratch
            and self.reading.again
            and not self.reading.from_input
            and not (source.in_memory and share == 1)
        ):
            with suppress(ScratchError):  # with no room, the block is read again when it is needed
                spilled = SpilledBlock.write(block, share, scratch)
                self.cache.spilled.setdefault(share, {})[block.number] = spilled


@dataclass(frozen=True)
class Round:
    """The passes that share one read."""

    reading: Reading
    passes: dict[int, Pass[Any]]  # by the number of the run that asks
    waiting: tuple[int, ...] = ()  # runs that sit this round out

    def __call__(
        self, partition: Partition, cache: PartitionCache | None, context: TaskContext
    ) -> tuple[Answers, PartitionCache]:
        cache = cache or PartitionCache(partition, context)
        cache.follow(self.reading)
        if context.checksums is not None:
            cache.checksums = {}
        reader, read_back = Reader(cache, self.reading, context), 0
        expect_rows(cache.n_rows * len(self.passes))
        while True:
            scratch, summaries = cache.scratch, None
            try:
                summaries = self._summarize(cache, reader)
            except ScratchError as error:
                cache.recover(error)
                reader.restart()
            if scratch is not None:
                read_back, scratch.bytes_read = read_back + scratch.bytes_read, 0
            if summaries is not None:
                cache.tidy()
                gaps = cache.gaps if self.reading.counts_gaps else Gaps()
                return Answers(summaries, reader.rows_read, read_back, cache.checksums, gaps), cache

    def _run_caches(self, cache: PartitionCache, reader: Reader) -> dict[int, RunCache]:
        """Runs that have ended lose their caches, and so do those that hold over their share."""
        runs, scratch = [*self.passes, *self.waiting], cache.scratch
        if cache.settled == (runs, reader.context.allowance) and cache.runs:
            for kept in cache.runs.values():
                kept.context = reader.context
            return cache.runs
        resident = reader.settle() if self.reading.again else None
        cache.settled = None if resident is None else (runs, reader.context.allowance)
        room = (
            reader.context.allowance - cache.held_bytes - (scratch.memory_bytes if scratch else 0)
        )
        spilled = cache.spilled.setdefault(self.reading.share, {})
        scratch = None if scratch is None or scratch.is_full else scratch
        is_local = len(spilled) == len(cache.boxes) or scratch is not None
        n_rows = math.ceil(cache.n_rows * min(1.0, 1.1 * self.reading.share))
        sizes = max(0, room) // len(runs), n_rows, len(cache.boxes), len(runs)
        fields = *sizes, resident, spilled, scratch, is_local, reader.context
        caches = {run: RunCache(*fields) for run in runs}
        for run in caches.keys() & cache.runs.keys():
            caches[run].inherit(cache.runs[run])
        cache.runs = caches
        return caches

    def _summarize(self, cache: PartitionCache, reader: Reader) -> dict[int, Any]:
        passes, shape = self.passes, cache.partition.source.shape
        caches = self._run_caches(cache, reader)
        summaries = {run: each.from_cache(caches[run]) for run, each in passes.items()}
        cache.tidy()
        spans = {run: passes[run].span() for run, found in summaries.items() if found is None}
        if not spans:
            return summaries

        def wanted_by(number: int) -> list[int]:
            if not any(spans.values()):
                return list(spans)
            own = span_of(cache.boxes[number], shape)
            return [
                run
                for run, span in spans.items()
                if span is None or (own.start < span.stop and span.start < own.stop)
            ]

        blocks: Iterable[Block] | None = caches[next(iter(spans))].resident
        if blocks is None:
            numbers = [number for number in cache.boxes if wanted_by(number)]
            blocks = reader.stream(numbers) if None in spans.values() else reader.stream_on(numbers)
        states: dict[int, Any] = {}
        for block in blocks:
            reader.stash(block)
            block = reader.with_unprojected(block) if self.reading.with_unprojected else block
            for run in wanted_by(block.number):
                if len(block) or passes[run].visits_empty_blocks:
                    states[run] = passes[run].visit(caches[run], states.get(run), block)
                count_rows(size_of(block.box))
            del block  # or it would live on while the next one is read
            reader.tidy()
        summaries = {run: summary for run, summary in summaries.items() if run not in spans}
        return summaries | {run: passes[run].finish(state) for run, state in states.items()}
