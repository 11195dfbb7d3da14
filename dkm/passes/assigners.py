"""Assigners: each keeps one partition's partial sums up to date as the centres move.

There is one for each way of holding rows, and all give the same bits. Only the rows that change
cluster are taken out of one sum and added to another.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dkm.kernels.base.arrays import as_centers, empty_padded
from dkm.kernels.base.decoding import working_type
from dkm.kernels.base.distances import shifts_between
from dkm.kernels.base.rows import Moves, Rows, as_rows
from dkm.kernels.nearest.bounds import MAX_ROWS
from dkm.kernels.nearest.finder import Finder
from dkm.kernels.nearest.groups import Groups, group_centers
from dkm.kernels.nearest.index import Labels, TileIndex
from dkm.kernels.nearest.quantizer import fit_quantizer
from dkm.kernels.nearest.scan import Scanner
from dkm.kernels.sums import accumulator
from dkm.kernels.sums.accumulator import Accumulator, accumulator_of, new_accumulator
from dkm.kernels.sums.exact import drain_bins, to_float
from dkm.model import Space
from dkm.monitor import count_rows
from dkm.passes.base import NO_HINTS, Hints, RunCache, laid_out
from dkm.passes.blocks import Block
from dkm.passes.scratch import ArrayCache
from dkm.passes.sums import Sums, cluster_runs, joined, touched_only

_FLOAT32_RANGE = 1e38


class Summation(NamedTuple):
    """How a run's rows are added up. Sums that were made another way are of no use to it."""

    rounders: np.ndarray
    anchors: np.ndarray  # see `kernels.sums.accumulator`
    name: str | None  # changes whenever the anchors do; None if no other pass will follow
    some_rows: np.ndarray | None = None  # as stored, from all over the data: to fit a quantiser to

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, tuple(self)


def _arrived(rounders: np.ndarray, anchors: np.ndarray, *others: Any) -> Summation:
    """On a worker, whose partitions can then share one copy of the anchors."""
    return Summation(rounders, laid_out(anchors), *others)


@dataclass(frozen=True)
class PartialSums:
    """Each cluster's exact sum and count, over some of the rows."""

    rounders: np.ndarray
    sums: Sums  # in pieces, as in `Accumulator`
    counts: np.ndarray
    to_anchors: int = 0  # the exact sum of squared distances to them
    moved: int | None = None  # unknown where the earlier labels were not kept
    has_boundary_rows: bool = False  # see `passes.boundary`

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"sums": touched_only(self.sums)}

    def __add__(self, other: "PartialSums") -> "PartialSums":
        return self._with(other, self.sums[:] + other.sums[:])

    def beside(self, other: "PartialSums") -> "PartialSums":
        """`+` with no copy of large sums, for those that their partitions keep anyway."""
        return self._with(other, joined(self.sums, other.sums))

    def _with(self, other: "PartialSums", sums: Sums) -> "PartialSums":
        return PartialSums(
            self.rounders,
            sums,
            self.counts + other.counts,
            self.to_anchors + other.to_anchors,
            None if self.moved is None or other.moved is None else self.moved + other.moved,
            self.has_boundary_rows or other.has_boundary_rows,
        )

    def _accumulators(self) -> Iterator[tuple[slice, Accumulator]]:
        for run in cluster_runs(len(self.counts), self.rounders.shape[1]):
            yield run, accumulator_of(self.rounders, self.sums[run], self.counts[run])

    def means(self, otherwise: np.ndarray, spherical: bool) -> np.ndarray:
        """Empty clusters stay at `otherwise`."""
        means = empty_padded(*otherwise.shape)
        for run, some in self._accumulators():
            means[run] = as_centers(accumulator.means_of(some, otherwise[run], spherical)[0])
        return means[:, : otherwise.shape[1]]

    def weights(self, weighted: bool) -> np.ndarray:
        if not weighted:
            return self.counts.astype(float)
        return np.concatenate([accumulator.weights_of(some) for _, some in self._accumulators()])

    def sum_of_squares(self, anchors: np.ndarray, centers: np.ndarray) -> float:
        excess = sum(
            accumulator.excess_over_anchors(some, anchors[run], centers[run])
            for run, some in self._accumulators()
        )
        return max(0.0, to_float(self.to_anchors) + excess)

    def copy(self) -> "PartialSums":
        return replace(self, sums=self.sums[:].copy(), counts=self.counts.copy())


class RunningSums:
    """Partial sums that follow the rows as they move."""

    def __init__(self, summation: Summation, start: PartialSums | None = None) -> None:
        self._anchors = as_centers(summation.anchors)
        self._accumulator = new_accumulator(summation.rounders, len(summation.anchors))
        self.nbytes, self._to_anchors = self._accumulator.sums.nbytes, 0
        self._moved: int | None = None
        if start is not None:
            self._accumulator.sums[:], self._accumulator.counts[:] = start.sums[:], start.counts
            self._to_anchors, self._moved = start.to_anchors, 0

    def apply(self, rows: Rows, moves: Moves) -> None:
        if len(moves.new):
            accumulator.apply_moves(rows, moves, self._accumulator, self._anchors)
            self._to_anchors += drain_bins(self._accumulator.bins)
            self._moved = None if self._moved is None else self._moved + len(moves.new)

    def report(self) -> PartialSums:
        """With the moves since the last report. It shares memory with this, so use it first."""
        rounders, sums, counts, *_ = self._accumulator
        moved, self._moved = self._moved, 0
        return PartialSums(rounders, sums, counts, self._to_anchors, moved)


class Assigner(ABC):
    """The first centres are assigned by `add`ing each block, and later ones by `update`."""

    nbytes: float = 0  # the memory that it will hold, apart from its sums
    hints = NO_HINTS  # for the blocks that are added first

    def __init__(self, summation: Summation, finder: Finder) -> None:
        self.summation, self.finder = summation, finder
        self.sums = RunningSums(summation)

    @property
    def centers(self) -> np.ndarray:
        return self.finder.given

    @abstractmethod
    def add(self, block: Block) -> None: ...

    def finish(self) -> PartialSums:
        return self.sums.report()

    @abstractmethod
    def update(self, finder: Finder) -> PartialSums | None:
        """The partial sums for new centres, or None if the blocks must be added again."""

    def labels(self, block: Block) -> np.ndarray | None:
        """Under the latest centres, if they are at hand."""
        return None

    def _move_to(self, finder: Finder) -> np.ndarray:
        """Returns how far each centre has moved."""
        old, self.finder = self.finder, finder
        old.release()
        return shifts_between(old.centers, finder.centers)


def groups_of(centers: np.ndarray) -> Groups:
    return group_centers(centers, centers.shape[1], by_position=True)


class SharedScanner:
    """One for all blocks, so that the centres are quantised once for each type of rows."""

    def __init__(self, summation: Summation, centers: np.ndarray) -> None:
        self.groups, self._some_rows, self._centers = (
            groups_of(centers),
            summation.some_rows,
            centers,
        )
        self._scanners: dict[np.dtype, Scanner] = {}

    def new_index(
        self, values: np.ndarray, space: Space, labels: np.ndarray | None = None
    ) -> TileIndex:
        dtype = working_type(values.dtype)
        if dtype not in self._scanners:
            assert self._some_rows is not None
            values = self._some_rows.astype(float)
            if dtype == np.float32:  # other blocks may hold what this type cannot
                values = values.clip(-_FLOAT32_RANGE, _FLOAT32_RANGE)
            some = as_rows(values.astype(dtype), None, space)
            self._scanners[dtype] = Scanner(
                fit_quantizer(some, self._centers, is_sample=True), self.groups
            )
        return TileIndex(self.groups, shared=self._scanners[dtype], labels=labels)


class InMemory(Assigner):
    """For resident rows. It keeps bounds and quantised tiles, bounds alone, or labels alone."""

    def __init__(
        self, summation: Summation, finder: Finder, cache: RunCache, bounds_pay: bool
    ) -> None:
        super().__init__(summation, finder)
        lengths, (k, d) = [len(block) for block in cache.resident or []], self.centers.shape
        n = sum(lengths)
        sizes = {
            tiles: sum(TileIndex.bytes_for(length, k, d, tiles) for length in lengths)
            for tiles in (True, False)
        }
        self._keeps_tiles = sizes[True] <= cache.room
        self.has_bounds = bounds_pay and sizes[False] <= cache.room
        self.nbytes = sizes[self._keeps_tiles] if self.has_bounds else Labels.bytes_for(n, k)
        self._groups = groups_of(self.centers) if self.has_bounds else None
        self._parts: dict[int, list[tuple[Rows, TileIndex | Labels]]] = {}

    def add(self, block: Block) -> None:
        parts = self._parts[block.number] = []
        hints = self.hints.pop(block, len(self.centers))
        for first in range(0, len(block), MAX_ROWS):
            part = block if len(block) <= MAX_ROWS else block.take(slice(first, first + MAX_ROWS))
            index: TileIndex | Labels = Labels(len(self.centers))
            if self._groups is not None and TileIndex.suits(part.rows):
                index = TileIndex(self._groups, self._keeps_tiles)
            moves = index.update(part.rows, self.finder, None, hints[first : first + MAX_ROWS])
            self.sums.apply(part.rows, moves)
            parts.append((part.rows, index))

    def update(self, finder: Finder) -> PartialSums:
        if (shifts := self._move_to(finder)).any():
            for rows, index in (part for parts in self._parts.values() for part in parts):
                self.sums.apply(rows, index.update(rows, finder, shifts))
                count_rows(rows.n)
        return self.sums.report()

    def labels(self, block: Block) -> np.ndarray | None:
        labels = [index.labels for _, index in self._parts[block.number]]
        return labels[0] if len(labels) == 1 else np.concatenate(labels) if labels else None


class Streamed(Assigner):
    """For rows that are read in each iteration. It keeps labels, and bounds, as far as they fit."""

    def __init__(self, summation: Summation, finder: Finder, cache: RunCache, room: float) -> None:
        super().__init__(summation, finder)
        k, self._d = self.centers.shape
        size = Labels.bytes_for(cache.n_rows, k)
        self._keeps_labels = size <= room or (room >= 0 and cache.has_scratch_room(size))
        self.nbytes = min(size, room) if self._keeps_labels else 0
        # No label may be lost, though a share can have a few more rows than were expected.
        self._labels = ArrayCache(self.nbytes if cache.scratch else np.inf, cache.scratch)
        self._indexes: dict[int, tuple[TileIndex, np.dtype]] = {}
        self._scanner: SharedScanner | None = None
        self._shifts: np.ndarray | None = None
        self._bounds_room = 0.0

    def with_bounds(self, room: float) -> "Streamed":
        """Let blocks have bounds, as far as the room goes."""
        if self._keeps_labels and room > self.nbytes:
            self._bounds_room = room - self.nbytes
            self._scanner = SharedScanner(self.summation, self.centers)
            self.nbytes = room
        return self

    def update(self, finder: Finder) -> None:
        self._shifts = self._move_to(finder)
        if not self._keeps_labels:
            self.sums = RunningSums(self.summation)

    def add(self, block: Block) -> None:
        if not len(block):
            return
        if self._shifts is None and self._scanner is not None and TileIndex.suits(block.rows):
            size = TileIndex.bytes_for(len(block), len(self.centers), self._d, keeps_tiles=False)
            if size <= self._bounds_room:
                self._bounds_room -= size
                index = self._scanner.new_index(block.values, block.space)
                self._indexes[block.number] = index, block.values.dtype
        if block.number in self._indexes:
            index, dtype = self._indexes[block.number]
            if working_type(block.values.dtype) != working_type(dtype):  # narrowed since then
                block = replace(block, values=block.values.astype(dtype))
            hints = self.hints.pop(block, len(self.centers))
            self.sums.apply(block.rows, index.update(block.rows, self.finder, self._shifts, hints))
        else:
            self._relabel(block)

    def as_hints(self) -> Hints:
        return Hints(len(self.centers), self._labels, self.centers)

    def _relabel(self, block: Block, known: np.ndarray | None = None) -> None:
        labels = Labels(len(self.centers), *self._labels.pop(block.number))
        if known is None:
            hints = self.hints.pop(block, len(self.centers))
            moves = labels.update(block.rows, self.finder, None, hints)
        else:
            moves = labels.replace(known)
        self.sums.apply(block.rows, moves)
        if self._keeps_labels and labels.stored is not None:
            self._labels.put(block.number, labels.stored)
