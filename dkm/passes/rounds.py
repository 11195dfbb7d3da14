"""The task that runs passes over one partition, with one read of its rows."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from dkm.monitor import count_rows, expect_rows
from dkm.passes.base import Pass, RunCache
from dkm.passes.blocks import Block, size_of, span_of
from dkm.passes.fetching import Reader
from dkm.passes.gaps import Gaps
from dkm.passes.partition import Partition, PartitionCache
from dkm.passes.reading import Reading
from dkm.passes.scratch import ScratchError
from dkm.runtime.executors import TaskContext


@dataclass(frozen=True)
class Answers:
    summaries: dict[int, Any]  # by run; one is absent where the partition has no rows for it
    rows_read: int  # from the input
    scratch_bytes: int  # read back
    checksums: dict[int, int]  # of the blocks, until the client has them
    gaps: Gaps  # if the reading counts them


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
