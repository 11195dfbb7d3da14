"""A partition, and how a task gets its rows."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dkm.passes.blocks import Block, size_of
from dkm.passes.reading import Reading, read_block, read_first_time, take_share
from dkm.runtime.allocator import return_free_memory
from dkm.runtime.cache import Cache
from dkm.runtime.plan import Blocks
from dkm.source import Box, Source

_TIDY_BYTES = 32_000_000


@dataclass(frozen=True)
class Partition:
    source: Source
    blocks: Blocks
    numbers: range
    read_ahead: bool

    def boxes(self) -> list[Box]:
        return [self.blocks.box(number) for number in self.numbers]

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


class Reader:
    """The rows of a partition, from its cache where they are and from the store where not."""

    def __init__(
        self,
        partition: Partition,
        cache: Cache,
        reading: Reading,
        checksums: np.ndarray | None,
        cancelled: Callable[[], bool],
    ) -> None:
        self._checksums = checksums
        self.new_checksums: dict[int, int] = {}
        self.partition, self.reading, self._cancelled = partition, reading, cancelled
        self._cache = cache
        self._resident: dict[float, Resident] = cache.setdefault("resident", {})
        if "boxes" not in cache:
            cache["boxes"] = partition.boxes()
            cache["n_rows"] = sum(map(size_of, cache["boxes"]))
        self.boxes: list[Box] = cache["boxes"]
        self.n_rows: int = cache["n_rows"]
        self.rows_read = self._tidied = 0
        self._stashing: list[Block] | None = None

    @property
    def held_bytes(self) -> int:
        return sum(resident.nbytes for resident in self._resident.values())

    def settle(self, allowance: int) -> list[Block] | None:
        """The rows, if they fit in memory."""
        share, stash = self.reading.share, self.reading.stash
        for smaller in [held for held in self._resident if held < share and held != stash]:
            del self._resident[smaller]
        if self.held_bytes > allowance:
            self._resident.clear()
        room, in_memory = allowance - self.held_bytes, self.partition.source.in_memory
        if share not in self._resident:
            if self._expected(share) <= room or (in_memory and share == 1):
                self._resident[share] = self._load(room)
            elif stash and not self._resident and self._expected(stash) <= 0.9 * room:
                self._resident[stash] = Resident(None, int(self._expected(stash)))
                self._stashing = []
        return self._resident.get(share, Resident(None)).blocks

    def _expected(self, share: float) -> float:
        row_bytes = self.partition.source.row_bytes + 4 * (share < 1)
        return self.n_rows * self.reading.usable * share * row_bytes

    def stash(self, block: Block) -> None:
        """Put a share of the rows aside as they go by, which saves a later pass its read."""
        if self._stashing is not None:
            smaller = replace(self.reading, share=self.reading.stash)
            self._stashing.append(take_share(block, smaller))
            if len(self._stashing) == len(self.boxes):
                size = sum(each.nbytes for each in self._stashing)
                self._resident[self.reading.stash] = Resident(self._stashing, size)

    def _load(self, room: int) -> Resident:
        blocks, nbytes = [], 0
        for block in self.stream(self.boxes):
            blocks.append(block)
            nbytes += 0 if self._is_view(block) else block.nbytes
            if nbytes > room:
                return Resident(None)
        return Resident(blocks, nbytes)

    def _is_view(self, block: Block) -> bool:
        source = self.partition.source
        if not source.in_memory or source.sparse or block.places is not None:
            return False
        if block.values.flags.owndata:
            return False
        return np.may_share_memory(block.values, source.read(block.box).rows)

    def stream(self, boxes: list[Box]) -> Iterator[Block]:
        for share, resident in self._resident.items():
            if share > self.reading.share and resident.blocks is not None:
                every = len(boxes) == len(self.boxes)
                wanted = (block for block in resident.blocks if every or block.box in boxes)
                yield from (take_share(block, self.reading) for block in wanted)
                return
        if not self.partition.read_ahead or len(boxes) < 2:
            yield from map(self._read, boxes)
            return
        with ThreadPoolExecutor(1) as pool:
            coming = pool.submit(self._read, boxes[0])
            for box in boxes[1:]:
                block, coming = coming.result(), pool.submit(self._read, box)
                yield block
            yield coming.result()

    def stream_part(self, boxes: list[Box]) -> Iterator[Block]:
        """For passes that work along the rows, where the next starts as this one ends."""
        last = self._cache.pop("last", None)
        if boxes and last is not None and last.box == boxes[0]:
            boxes = boxes[1:]
            yield last
        for last in self.stream(boxes):
            yield last
        self._cache["last"] = last

    def tidy(self, allowance: int) -> None:
        """Hand freed memory back each time that about an allowance's worth of rows has gone by."""
        gone_by = (self.rows_read - self._tidied) * self.partition.source.row_bytes
        if gone_by > max(allowance, _TIDY_BYTES) and not self.partition.source.in_memory:
            self._tidied = self.rows_read
            return_free_memory()

    def _read(self, box: Box) -> Block:
        if self._cancelled():
            raise CancelledError
        self.rows_read += size_of(box)
        source, number = self.partition.source, self.partition.blocks.number(box)
        if self._checksums is not None:
            return read_block(source, box, self.reading, int(self._checksums[number]))
        block, self.new_checksums[number] = read_first_time(source, box, self.reading)
        return block
