"""Fetch a partition's blocks, and keep those that will be wanted again."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from dkm.model import Space
from dkm.monitor import count_rows, expect_rows
from dkm.passes.blocks import Block, SpilledBlock, size_of
from dkm.passes.gaps import Gaps
from dkm.passes.partition import PartitionCache, Resident
from dkm.passes.prepared import prepared
from dkm.passes.reading import Reading, read_stored, take_share, usable_rows
from dkm.passes.scratch import ScratchError, read_ahead
from dkm.passes.steps import ProjectedBlock
from dkm.polling import poll
from dkm.runtime.executors import TaskContext
from dkm.runtime.memory import return_free_memory
from dkm.source import Source

_TIDY_BYTES = 32_000_000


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
