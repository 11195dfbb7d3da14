"""How stored values become a block: which rows are usable, and which are refused."""

import threading
import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dkm.boxes import whole
from dkm.errors import InputError
from dkm.kernels.base.random import stream, uniform
from dkm.kernels.inspection import (
    HAS_NAN,
    LARGEST,
    NOT_ZERO,
    TOO_LARGE,
    all_ordinary,
    are_ordinary,
    flag_rows,
)
from dkm.model import AS_READ, Model, Preparation, Space
from dkm.passes.blocks import Block, span_of, take_rows
from dkm.passes.gaps import Gaps, interpolating, without_gaps
from dkm.passes.steps import ProjectedBlock, rescaled, row_error
from dkm.settings import Settings
from dkm.source import Box, Source, Values

RETRY_SECONDS = 0.1, 0.5, 2.5
_HOLDS_NAN = "holds NaN, a missing value."
_CHANGED = "The input changed after it was first read"


def by_scanning(block: Block) -> bool:
    return all_ordinary(block.stored_rows)


def by_survey(block: Block) -> bool:
    """Free for a pass that needs the ranges anyway."""
    return are_ordinary(block.ranges)


def on_trust(block: Block) -> bool:
    """For a pass that notices faulty values itself."""
    return True


@dataclass(frozen=True)
class Reading:
    space: Space
    seed: int
    skip_missing: bool
    needs_direction: bool  # a row that is zero in `space` counts as missing
    preparation: Preparation = AS_READ
    again: bool = False  # the rows will be wanted again, so checksums and rows are worth keeping
    from_input: bool = False  # and not from scratch space, to see that it has not changed
    with_unprojected: bool = False  # blocks come with the rows that they were projected from
    check: bool = True  # False once all rows are known to be usable
    keeps_gaps: bool = False  # rows are left as read, and the next pass takes them over
    counts_gaps: bool = False
    is_ordinary: Callable[[Block], bool] = by_scanning  # free of NaN and values that are too large
    usable: float = 1.0  # the share of rows that are, once known
    share: float = 1.0  # only rows whose sampling key is below this are read
    seeding: bool = False  # which needs more memory for the model, and leaves less for the cache
    stash: float = 0.0  # a smaller share that later passes will ask for

    def sampling_keys(self, block: Block) -> np.ndarray:
        return uniform(stream(self.seed, "sample"), block.numbers())


def _refuse_first(block: Block, faulty: np.ndarray, fault: str) -> None:
    if faulty.any():
        raise row_error(block, int(faulty.argmax()), fault)


def _without(block: Block, missing: np.ndarray, reading: Reading, fault: str) -> Block:
    if not reading.skip_missing:
        fill = ', or to "interpolate" or "mean" to fill them' if fault == _HOLDS_NAN else ""
        advice = f'Set missing to "skip" to leave such rows out{fill}.'
        _refuse_first(block, missing, f"{fault} {advice}")
    return block.take(np.flatnonzero(~missing)) if missing.any() else block


def _drop_unusable(block: Block, reading: Reading) -> Block:
    if not reading.is_ordinary(block):
        flags = flag_rows(block.stored_rows)
        fault = f"holds infinity, or a value too large (over {LARGEST:g})."
        _refuse_first(block, flags & TOO_LARGE > 0, fault)
        block = _without(block, flags & HAS_NAN > 0, reading, _HOLDS_NAN)
    if reading.needs_direction:
        kind = "all zeros" if block.space.metric == "cosine" else "constant"
        fault = f"is {kind}, so it has no direction and counts as missing."
        block = _without(block, flag_rows(block.rows) & NOT_ZERO == 0, reading, fault)
    if block.weights is not None:
        bad = ~((block.weights >= 0) & (block.weights <= 1e50))
        _refuse_first(block, bad, "has a weight that is negative, missing, infinite or over 1e50.")
    return block


def take_share(block: Block, reading: Reading) -> Block:
    if reading.share >= 1:
        return block
    return block.take(np.flatnonzero(reading.sampling_keys(block) < reading.share))


def _read_with_retries(source: Source, box: Box) -> Values:
    for seconds in RETRY_SECONDS:
        try:
            return source.read(box)
        except (InputError, MemoryError):
            raise
        except Exception:  # each library has errors of its own for a fault that may pass
            time.sleep(seconds)
    return source.read(box)


def _prepared(block: Block, reading: Reading) -> Block:
    preparation = reading.preparation
    block = without_gaps(block, preparation)
    if not (preparation.normalize or preparation.log1p or preparation.components is not None):
        return block
    if reading.check:  # or these steps could turn infinity into NaN, which is only skipped
        block = _drop_unusable(
            block, replace(reading, needs_direction=False, is_ordinary=by_scanning)
        )
    block = rescaled(block, preparation)
    return block if preparation.components is None else ProjectedBlock.of(block, preparation)


def usable_rows(stored: Block, reading: Reading) -> Block:
    block = _prepared(stored, reading) if reading.preparation else stored
    return _drop_unusable(block, reading) if reading.check else block


def read_block(
    source: Source, number: int, box: Box, reading: Reading, checksum: int | None = None
) -> tuple[Block, int]:
    """The usable rows, prepared, and the checksum of the stored ones."""
    stored, found = read_stored(source, number, box, reading, checksum)
    return usable_rows(stored, reading), found


def read_stored(
    source: Source,
    number: int,
    box: Box,
    reading: Reading,
    checksum: int | None = None,
    gaps: list[Gaps] | None = None,
) -> tuple[Block, int]:
    """A block that was read before must still have its own checksum.

    `gaps` gains those of the rows that a nodata value rules out.
    """
    try:
        stored = _read_with_retries(source, box)
        block = Block(number, box, source.shape, reading.space, stored.rows, stored.weights)
        if stored.nodata is not None:
            block = _without(block, stored.nodata, reading, _HOLDS_NAN)
            if gaps is not None:
                skipped = take_rows(stored.rows, np.flatnonzero(stored.nodata))
                gaps.append(Gaps.of_skipped(skipped, source.nodata_value))
    except InputError as error:
        raise error if checksum is None else InputError(f"{_CHANGED}: {error}") from None
    found = block.checksum() if reading.again else 0
    if checksum not in (None, found):
        rows = span_of(box, source.shape)
        raise InputError(
            f"{_CHANGED}, somewhere in rows {rows.start:,} to {rows.stop - 1:,}. Fit again once "
            "nothing writes to it."
        )
    return block, found


class SharedChunks:
    """A source whose chunks are decoded once for all the blocks, and threads, that share one."""

    def __init__(self, source: Source, edges: Sequence[int]) -> None:
        """`edges`: each chunk's first row, and the end of the last."""
        self._source, self._edges = source, edges
        self._locks = [threading.Lock() for _ in edges]
        self._held: dict[int, tuple[Values, int]] = {}  # with the rows not yet handed out

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedChunks, (self._source, self._edges)

    def touched(self, box: Box) -> range:
        """The numbers of the chunks that hold a box."""
        span = span_of(box, self._source.shape)
        return range(bisect_right(self._edges, span.start) - 1, bisect_left(self._edges, span.stop))

    def _box_of(self, chunks: range) -> Box:
        shape, edges = self._source.shape, self._edges
        return (
            (slice(edges[chunks.start], edges[chunks.stop]),) if len(shape) == 1 else whole(shape)
        )

    def restrict(self, box: Box) -> "SharedChunks":
        chunks = self.touched(box)
        edges = self._edges[chunks.start : chunks.stop + 1]
        return SharedChunks(self._source.restrict(self._box_of(chunks)), edges)

    def resolve(self, results: dict[Any, Any]) -> "SharedChunks":
        return SharedChunks(self._source.resolve(results), self._edges)

    def read(self, box: Box) -> Values:
        span, (chunk,) = span_of(box, self._source.shape), self.touched(box)
        first, stop = self._edges[chunk : chunk + 2]
        with self._locks[chunk]:
            if chunk not in self._held:
                self._held[chunk] = self._source.read(self._box_of(self.touched(box))), stop - first
            values, left = self._held.pop(chunk)
            if left > len(span):
                self._held[chunk] = values, left - len(span)
        part = slice(span.start - first, span.stop - first)
        return Values(*(None if each is None else each[part] for each in vars(values).values()))


def reading_for(source: Source, settings: Settings, model: Model | None = None) -> Reading:
    """As a model reads rows, or as a fit first does."""
    space = Space(settings.metric)
    preparation = Preparation(normalize=settings.normalize, log1p=settings.log1p)
    if model is not None:
        space, preparation = model.space, model.preparation
    preparation = interpolating(preparation, source, settings, model is not None)
    skip = settings.missing != "error" or source.declares_nodata
    return Reading(space, settings.seed, skip, space.spherical, preparation)
