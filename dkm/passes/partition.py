"""One task: answer a round of passes for one partition, with at most one read of it."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dkm.passes.base import Memo, Pass
from dkm.passes.blocks import Block, Reading, read_block, size_of, span_of, take_share
from dkm.runtime.budget import return_free_memory
from dkm.runtime.cache import Cache
from dkm.runtime.plan import Blocks
from dkm.storage.source import Box, Source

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
class Round:
    reading: Reading
    passes: dict[int, Pass[Any]]  # by the number of the run that asks
    waiting: tuple[int, ...] = ()  # runs that sit this round out


@dataclass(frozen=True)
class Answers:
    summaries: dict[int, Any]  # a run is absent where the partition has no rows for it
    rows_read: int


@dataclass(frozen=True)
class Merger:
    merges: dict[int, Callable[[Any, Any], Any]]

    def __call__(self, left: Answers, right: Answers) -> Answers:
        summaries = left.summaries | right.summaries
        for run in left.summaries.keys() & right.summaries.keys():
            summaries[run] = self.merges[run](left.summaries[run], right.summaries[run])
        return Answers(summaries, left.rows_read + right.rows_read)


@dataclass(frozen=True)
class Resident:
    """Rows that stay in memory; `blocks` is None for a share that proved too large."""

    blocks: list[Block] | None
    nbytes: int = 0


class _Reader:
    """The rows of a partition, from its cache where they are and from the store where not."""

    def __init__(
        self, partition: Partition, cache: Cache, reading: Reading, cancelled: Callable[[], bool]
    ) -> None:
        self.partition, self.reading, self._cancelled = partition, reading, cancelled
        self._cache = cache
        self._resident: dict[float, Resident] = cache.setdefault("resident", {})
        self.boxes: list[Box] = cache.get("boxes") or cache.setdefault("boxes", partition.boxes())
        self.n_rows: int = cache.get("n_rows") or cache.setdefault(
            "n_rows", sum(map(size_of, self.boxes))
        )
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
            self._stashing.append(
                take_share(block, replace(self.reading, share=self.reading.stash))
            )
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
        return not block.values.flags.owndata and np.may_share_memory(
            block.values, source.read(block.box).rows
        )

    def stream(self, boxes: list[Box]) -> Iterator[Block]:
        for share, resident in self._resident.items():
            if share > self.reading.share and resident.blocks is not None:
                yield from (
                    take_share(block, self.reading)
                    for block in resident.blocks
                    if block.box in boxes
                )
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
        if (self.rows_read - self._tidied) * self.partition.source.row_bytes > max(
            allowance, _TIDY_BYTES
        ):
            self._tidied = self.rows_read
            return_free_memory()

    def _read(self, box: Box) -> Block:
        if self._cancelled():
            raise CancelledError
        self.rows_read += size_of(box)
        return read_block(self.partition.source, box, self.reading)


def _forget_outdated(cache: Cache, reading: Reading) -> None:
    """Rows outlive a change of space, unless that may change which of them are usable."""
    before = cache.get("reading")
    cache["reading"] = reading
    if before is None or before.needs_direction != reading.needs_direction:
        cache.pop("resident", None)
    elif (before.space.offset is None) != (reading.space.offset is None):
        for resident in cache["resident"].values():
            blocks = resident.blocks or []
            blocks[:] = [replace(block, space=reading.space) for block in blocks]
    elif before.share == reading.share:
        return
    cache.pop("memos", None)
    cache.pop("last", None)


def _overlaps(span: range | None, box: Box, shape: tuple[int, ...]) -> bool:
    if span is None:
        return True
    own = span_of(box, shape)
    return own.start < span.stop and span.start < own.stop


def _memos(cache: Cache, runs: Iterable[int], blank: Memo) -> dict[int, Memo]:
    """Runs that have ended lose their memos, and so do those that hold more than their share."""
    memos = {}
    for run in runs:
        memo, old = replace(blank), cache.get("memos", {}).get(run)
        if old is not None and old.kept_bytes <= memo.allowance and old.blocks is memo.blocks:
            memo.keep(old.kept, old.kept_bytes)
        memos[run] = memo
    cache["memos"] = memos
    return memos


def answer(
    partition: Partition,
    cache: Cache,
    allowance: int,
    cancelled: Callable[[], bool],
    request: Round,
) -> Answers:
    reading, passes, shape = request.reading, request.passes, partition.source.shape
    _forget_outdated(cache, reading)
    reader = _Reader(partition, cache, reading, cancelled)
    resident = reader.settle(allowance) if allowance else None
    runs = [*passes, *request.waiting]
    blank = Memo((allowance - reader.held_bytes) // len(runs), reader.n_rows, resident)
    memos = _memos(cache, runs, blank)

    recalled = {run: each.recall(memos[run]) for run, each in passes.items()}
    spans = {run: passes[run].span() for run, summary in recalled.items() if summary is None}
    boxes = [
        box for box in reader.boxes if any(_overlaps(span, box, shape) for span in spans.values())
    ]
    if resident is not None:
        blocks: Iterable[Block] = resident if spans else []
    else:
        blocks = reader.stream(boxes) if None in spans.values() else reader.stream_part(boxes)

    states: dict[int, Any] = {}
    for block in blocks:
        reader.stash(block)
        for run, span in spans.items():
            if (len(block) or passes[run].visits_empty_blocks) and _overlaps(
                span, block.box, shape
            ):
                states[run] = passes[run].visit(memos[run], states.get(run), block)
        del block  # or it would live on while the next one is read
        reader.tidy(allowance)
    summaries = {run: summary for run, summary in recalled.items() if run not in spans}
    summaries |= {run: passes[run].finish(memos[run], state) for run, state in states.items()}
    return Answers(summaries, reader.rows_read)
