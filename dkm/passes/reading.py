"""How stored values become a block: which rows are usable, and which are refused."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dkm.errors import InputError
from dkm.kernels.base.chance import stream, uniform
from dkm.kernels.inspection import (
    HAS_NAN,
    LARGEST,
    NOT_ZERO,
    TOO_LARGE,
    all_ordinary,
    are_ordinary,
    flag_rows,
)
from dkm.model import Space
from dkm.passes.blocks import Block
from dkm.settings import Settings
from dkm.storage.source import Box, Source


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
    check: bool = True  # False once all rows are known to be usable
    is_ordinary: Callable[[Block], bool] = by_scanning  # free of NaN and values that are too large
    usable: float = 1.0  # the share of rows that are, once known
    share: float = 1.0  # only rows whose sampling key is below this are read
    stash: float = 0.0  # a smaller share that later passes will ask for

    def sampling_keys(self, block: Block) -> np.ndarray:
        return uniform(stream(self.seed, "sample"), block.numbers())


def _refuse_first(block: Block, faulty: np.ndarray, fault: str) -> None:
    if faulty.any():
        number = int(block.index()[faulty.argmax()])
        cell = tuple(map(int, np.unravel_index(number, block.shape)))
        name = f"Row {number}" if len(cell) == 1 else f"The cell at {cell}"
        raise InputError(f"{name} (counting from 0) {fault}")


def _drop_unusable(block: Block, nodata: np.ndarray | None, reading: Reading) -> Block:
    missing = np.zeros(len(block), bool) if nodata is None else nodata
    advice = 'Set missing to "skip" to leave such rows out.'
    if not reading.is_ordinary(block):
        flags = flag_rows(block.stored_rows)
        too_large = (flags & TOO_LARGE > 0) & ~missing
        _refuse_first(block, too_large, f"holds infinity, or a value too large (over {LARGEST:g}).")
        missing = missing | (flags & HAS_NAN > 0)
    if not reading.skip_missing:
        _refuse_first(block, missing, f"holds NaN, a missing value. {advice}")
    if reading.needs_direction:
        missing = missing | (flag_rows(block.rows) & NOT_ZERO == 0)
        if not reading.skip_missing:
            kind = "all zeros" if block.space.metric == "cosine" else "constant"
            fault = f"is {kind}, so it has no direction and counts as missing."
            _refuse_first(block, missing, f"{fault} {advice}")
    if block.weights is not None:
        bad = ~((block.weights >= 0) & (block.weights <= 1e50) | missing)
        _refuse_first(block, bad, "has a weight that is negative, missing, infinite or over 1e50.")
    return block.take(np.flatnonzero(~missing)) if missing.any() else block


def take_share(block: Block, reading: Reading) -> Block:
    if reading.share >= 1:
        return block
    return block.take(np.flatnonzero(reading.sampling_keys(block) < reading.share))


def read_block(source: Source, box: Box, reading: Reading) -> Block:
    stored = source.read(box)
    block = Block(box, source.shape, reading.space, stored.rows, stored.weights)
    if reading.check:
        block = _drop_unusable(block, stored.nodata, reading)
    return take_share(block, reading)


def reading_for(source: Source, settings: Settings, space: Space) -> Reading:
    skip = settings.missing == "skip" or source.declares_nodata
    return Reading(space, settings.seed, skip, space.spherical)
