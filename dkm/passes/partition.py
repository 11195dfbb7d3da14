"""One task: answer a round of passes for one partition, with at most one read of it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dkm.passes.base import Memo, Pass
from dkm.passes.blocks import Block, span_of
from dkm.passes.reader import Partition, Reader
from dkm.passes.reading import Reading
from dkm.runtime.cache import Cache
from dkm.source import Box


@dataclass(frozen=True)
class Round:
    reading: Reading
    passes: dict[int, Pass[Any]]  # by the number of the run that asks
    waiting: tuple[int, ...] = ()  # runs that sit this round out
    checksums: np.ndarray | None = None  # of each block, once it has been read


@dataclass(frozen=True)
class Answers:
    summaries: dict[int, Any]  # a run is absent where the partition has no rows for it
    rows_read: int
    checksums: dict[int, int]  # of the blocks that were read for the first time


@dataclass(frozen=True)
class Merger:
    merges: dict[int, Callable[[Any, Any], Any]]

    def __call__(self, left: Answers, right: Answers) -> Answers:
        summaries = left.summaries | right.summaries
        for run in left.summaries.keys() & right.summaries.keys():
            summaries[run] = self.merges[run](left.summaries[run], right.summaries[run])
        return Answers(
            summaries, left.rows_read + right.rows_read, left.checksums | right.checksums
        )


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
    reader = Reader(partition, cache, reading, request.checksums, cancelled)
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
            wanted = len(block) or passes[run].visits_empty_blocks
            if wanted and _overlaps(span, block.box, shape):
                states[run] = passes[run].visit(memos[run], states.get(run), block)
        del block  # or it would live on while the next one is read
        reader.tidy(allowance)
    summaries = {run: summary for run, summary in recalled.items() if run not in spans}
    summaries |= {run: passes[run].finish(memos[run], state) for run, state in states.items()}
    return Answers(summaries, reader.rows_read, reader.new_checksums)
