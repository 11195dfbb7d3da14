"""A block: the usable rows of one box of the input."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dkm.errors import InputError
from dkm.kernels.arrays import NO_INDEX
from dkm.kernels.chance import Numbers, uniform
from dkm.kernels.hashes import fingerprint, hash_rows
from dkm.kernels.inspection import HAS_NAN, LARGEST, NOT_ZERO, TOO_LARGE, all_ordinary, flag_rows
from dkm.kernels.rows import Rows, as_rows
from dkm.model import Space
from dkm.storage.source import Box, Source


def stream(*names: object) -> int:
    """A key for `uniform`. Other names give independent numbers."""
    digest = hashlib.blake2b(" ".join(map(str, names)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def size_of(box: Box) -> int:
    return math.prod(edge.stop - edge.start for edge in box)


def span_of(box: Box, shape: tuple[int, ...]) -> range:
    """The row numbers from a box's first row to its last."""
    first = last = 0
    for edge, size in zip(box, shape, strict=True):
        first, last = first * size + edge.start, last * size + edge.stop - 1
    return range(first, last + 1)


@dataclass(frozen=True)
class Reading:
    """How stored values become the rows of a pass."""

    space: Space
    seed: int
    skip_missing: bool
    needs_direction: bool  # a row that is zero in `space` counts as missing
    check: bool = True  # False once all rows are known to be usable
    trusts_values: bool = False  # the pass itself notices NaN and values that are too large
    usable: float = 1.0  # the share of rows that are, once known
    share: float = 1.0  # only rows whose sampling key is below this are read
    stash: float = 0.0  # a smaller share that later passes will ask for

    def sampling_keys(self, block: "Block") -> np.ndarray:
        return uniform(stream(self.seed, "sample"), block.numbers())


@dataclass(frozen=True)
class Block:
    box: Box
    shape: tuple[int, ...]  # of the input
    space: Space
    values: Any  # as stored: dense or CSR
    weights: np.ndarray | None = None
    places: np.ndarray | None = None  # where the rows are in the box, unless they are all of it

    def __getstate__(self) -> dict[str, Any]:
        """Without `rows`, which would send the values twice."""
        return {name: value for name, value in vars(self).items() if name != "rows"}

    def __len__(self) -> int:
        return int(self.values.shape[0])

    @cached_property
    def rows(self) -> Rows:
        return as_rows(self.values, self.weights, self.space)

    @property
    def stored_rows(self) -> Rows:
        return as_rows(self.values, self.weights)

    @property
    def nbytes(self) -> int:
        rows = self.rows
        arrays = rows.data, rows.starts, rows.columns, rows.weights, self.places
        return sum(array.nbytes for array in arrays if array is not None)

    def index(self) -> np.ndarray:
        """The rows' numbers in the whole input, which rise."""
        span = span_of(self.box, self.shape)
        if len(span) == size_of(self.box):
            if self.places is None:
                return np.arange(span.start, span.stop)
            return np.add(self.places, span.start, dtype=np.int64)
        index = np.ravel_multi_index(tuple(np.ogrid[self.box]), self.shape).ravel()
        return index if self.places is None else index[self.places]

    def numbers(self) -> Numbers:
        """`index`, without spelling out an unbroken run."""
        span = span_of(self.box, self.shape)
        return Numbers(len(self), span.start, NO_INDEX if len(span) == len(self) else self.index())

    def positions(self, first: int = 0) -> np.ndarray | slice:
        """Where the rows are in an array that starts at row number `first`."""
        n, start, listed = self.numbers()
        return listed - first if len(listed) else slice(start - first, start - first + n)

    def fingerprint(self) -> int:
        hashes = hash_rows(self.stored_rows)
        if self.weights is not None:
            hashes ^= hash_rows(as_rows(self.weights[:, None])) * 3
        return int(fingerprint(hashes, self.numbers()))

    def take(self, chosen: np.ndarray | slice) -> "Block":
        """Some of the rows, by position."""
        if self.places is not None:
            places = self.places[chosen]
        else:
            places = np.arange(*chosen.indices(len(self))) if isinstance(chosen, slice) else chosen
            places = places.astype(np.min_scalar_type(size_of(self.box)))
        weights = None if self.weights is None else self.weights[chosen]
        return replace(self, values=take_rows(self.values, chosen), weights=weights, places=places)

    def within(self, span: range) -> "Block":
        """The rows whose numbers are in `span`."""
        if self.places is None and len(self.box) == 1:
            own = self.box[0]
            start, stop = np.clip((span.start, span.stop), own.start, own.stop).tolist()
            part = slice(start - own.start, stop - own.start)
            weights = None if self.weights is None else self.weights[part]
            return replace(
                self, box=(slice(start, stop),), values=self.values[part], weights=weights
            )
        first, stop = np.searchsorted(self.index(), (span.start, span.stop))
        return self if stop - first == len(self) else self.take(slice(first, stop))

    def spread_over_box(self, values: np.ndarray, fill: float) -> np.ndarray:
        """A value for each row of the box, from one for each usable row."""
        if self.places is None:
            return values
        whole = np.full((size_of(self.box), *values.shape[1:]), fill, values.dtype)
        whole[self.places] = values
        return whole


def take_rows(values: Any, chosen: np.ndarray | slice) -> Any:
    if isinstance(values, np.ndarray) and not isinstance(chosen, slice):
        return values.take(chosen, axis=0)  # several times faster than indexing, for short rows
    return values[chosen]


def stack(parts: list[Any]) -> Any:
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    from scipy import sparse

    return sparse.vstack(parts, format="csr")


def joined_rows(blocks: Sequence[Block]) -> Rows:
    """The rows of the blocks, one after another."""
    if len(blocks) == 1:
        return blocks[0].rows
    weights = None if blocks[0].weights is None else stack([block.weights for block in blocks])
    return as_rows(stack([block.values for block in blocks]), weights, blocks[0].space)


def _refuse_first(block: Block, faulty: np.ndarray, fault: str) -> None:
    if faulty.any():
        number = int(block.index()[faulty.argmax()])
        cell = tuple(map(int, np.unravel_index(number, block.shape)))
        name = f"Row {number}" if len(cell) == 1 else f"The cell at {cell}"
        raise InputError(f"{name} (counting from 0) {fault}")


def _drop_unusable(block: Block, nodata: np.ndarray | None, reading: Reading) -> Block:
    missing = np.zeros(len(block), bool) if nodata is None else nodata
    advice = 'Set missing to "skip" to leave such rows out.'
    if not reading.trusts_values and not all_ordinary(block.stored_rows):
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
            _refuse_first(
                block, missing, f"is {kind}, so it has no direction and counts as missing. {advice}"
            )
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
