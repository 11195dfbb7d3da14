"""A block: the usable rows of one box of the input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from dkm.kernels.base.arrays import NO_FLOATS, NO_INDEX, NO_INT32
from dkm.kernels.base.random import Numbers
from dkm.kernels.base.rows import Rows, as_rows
from dkm.kernels.hashes import checksum, fingerprint, hash_rows
from dkm.kernels.inspection import Ranges, survey
from dkm.kernels.nearest.finder import Finder
from dkm.kernels.nearest.manhattan import nearest_by_manhattan, rank_by_manhattan
from dkm.kernels.sums.costs import costs_of
from dkm.model import Space
from dkm.passes.scratch import Scratch, Spilled
from dkm.source import Box

_COMPARED_BYTES = 1 << 20


def size_of(box: Box) -> int:
    return math.prod(edge.stop - edge.start for edge in box)


def span_of(box: Box, shape: tuple[int, ...]) -> range:
    """The row numbers from a box's first row to its last."""
    first = last = 0
    for edge, size in zip(box, shape, strict=True):
        first, last = first * size + edge.start, last * size + edge.stop - 1
    return range(first, last + 1)


@dataclass(frozen=True)
class Block:
    number: int
    box: Box
    shape: tuple[int, ...]  # of the input
    space: Space
    values: Any  # as stored: dense or CSR
    weights: np.ndarray | None = None
    places: np.ndarray | None = None  # where the rows are in the box, unless they are all of it

    def __getstate__(self) -> dict[str, Any]:
        """Without the cached properties: `rows` would send the values twice."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def __len__(self) -> int:
        return int(self.values.shape[0])

    @cached_property
    def rows(self) -> Rows:
        return as_rows(self.values, self.weights, self.space)

    @property
    def stored_rows(self) -> Rows:
        return as_rows(self.values, self.weights)

    @cached_property
    def ranges(self) -> Ranges:
        return survey(self.stored_rows)

    @property
    def nbytes(self) -> int:
        rows = self.rows
        arrays = rows.data, rows.starts, rows.columns, rows.weights, self.places
        return sum(array.nbytes for array in arrays if array is not None)

    @property
    def is_dense(self) -> bool:
        return isinstance(self.values, np.ndarray)

    @property
    def columns(self) -> list[np.ndarray]:
        """The stored arrays: of the values, then of any weights."""
        values = self.values
        arrays = [values] if self.is_dense else [values.data, values.indices, values.indptr]
        return arrays if self.weights is None else [*arrays, self.weights]

    def nearest(self, finder: Finder, hints: np.ndarray = NO_INT32) -> np.ndarray:
        return nearest_in(self.space, self.rows, finder, hints)

    def find(self, finder: Finder, out: np.ndarray) -> None:
        """Fill `out` (n, count) with each row's nearest centres, in order."""
        if finder.count == 1:
            out[:, 0] = self.nearest(finder)
        elif self.space.metric == "manhattan":
            rank_by_manhattan(self.rows, finder.centers, out)
        else:
            finder.find(self.rows, out=out)

    def costs(self, labels: np.ndarray, centers: np.ndarray) -> np.ndarray:
        """Each row's squared distance to its centre, or its Manhattan distance."""
        return costs_of(self.rows, labels, centers, self.space.metric == "manhattan")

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

    def checksum(self) -> int:
        """Of the stored bytes. Far cheaper than `fingerprint`, but only for this very box."""
        return checksum(*self.columns, self.places)

    def take(self, chosen: np.ndarray | slice) -> "Block":
        """Some of the rows, by position."""
        if self.places is not None:
            places = self.places[chosen]
        else:
            places = np.arange(*chosen.indices(len(self))) if isinstance(chosen, slice) else chosen
            places = places.astype(np.min_scalar_type(size_of(self.box)))
        weights = None if self.weights is None else self.weights[chosen]
        return replace(self, values=take_rows(self.values, chosen), weights=weights, places=places)

    def take_as(self, other: "Block") -> "Block":
        """The rows that `other` has kept of the same box."""
        if len(other) == len(self):
            return self
        return self.take(np.searchsorted(self.index(), other.index()))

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


@dataclass(frozen=True)
class SpilledBlock:
    """A block in scratch space."""

    shell: Block  # without rows
    share: float  # of the rows that it was read with
    columns: list[Spilled]
    places: Spilled | None

    @classmethod
    def write(cls, block: Block, share: float, scratch: Scratch) -> "SpilledBlock":
        places = None if block.places is None else scratch.write(block.places)
        values, *others = block.columns
        columns = [
            scratch.write(each)
            for each in (_narrowest(values) if block.is_dense else values, *others)
        ]
        weights = None if block.weights is None else NO_FLOATS
        shell = replace(block, values=block.values[:0].copy(), weights=weights, places=None)
        return cls(shell, share, columns, places)

    def read(self, space: Space) -> Block:
        shell, arrays = self.shell, [column.read() for column in self.columns]
        weights, values = None if shell.weights is None else arrays.pop(), arrays[0]
        if not shell.is_dense:
            values = type(shell.values)(tuple(arrays), (len(arrays[2]) - 1, shell.values.shape[1]))
        places = None if self.places is None else self.places.read()
        return replace(shell, space=space, values=values, weights=weights, places=places)


def _narrowest(values: np.ndarray) -> np.ndarray:
    """The same values in the smallest type that holds them. Counts are often stored as floats."""

    def survives(narrow: np.ndarray) -> bool:
        if values.dtype.kind == "u" and narrow.min(initial=0) < 0:  # which would wrap round again
            return False
        bits, count = f"u{values.itemsize}", 1 + values.nbytes // _COMPARED_BYTES
        parts = zip(np.array_split(narrow, count), np.array_split(values, count), strict=True)
        # Bits tell -0.0 from 0.
        return all((a.astype(b.dtype).view(bits) == b.view(bits)).all() for a, b in parts)

    some = values[:: 1 + len(values) // 64]
    with np.errstate(all="ignore"):
        for dtype in map(np.dtype, ("u1", "i1", "u2", "i2", "f4")):
            promising = dtype.itemsize < values.itemsize and (some.astype(dtype) == some).all()
            if promising and survives(narrow := values.astype(dtype)):
                return narrow
    return values


def nearest_in(
    space: Space, rows: Rows, finder: Finder, hints: np.ndarray = NO_INT32
) -> np.ndarray:
    if space.metric == "manhattan":
        return nearest_by_manhattan(rows, finder.centers)
    return finder.nearest(rows, hints)


def take_rows(values: Any, chosen: np.ndarray | slice) -> Any:
    if isinstance(values, np.ndarray) and not isinstance(chosen, slice):
        return values.take(chosen, axis=0)  # several times faster than indexing, for short rows
    return values[chosen]


def stack(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    from scipy import sparse

    return sparse.vstack(parts, format="csr")


def joined_rows(blocks: Sequence[Block], order: np.ndarray | slice = slice(None)) -> Rows:
    """The rows of the blocks, one after another, and then in this order."""
    values, weights = stack([block.values for block in blocks]), None
    if blocks[0].weights is not None:
        weights = stack([block.weights for block in blocks])[order]
    return as_rows(take_rows(values, order), weights, blocks[0].space)
