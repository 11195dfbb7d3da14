"""The assigner for rows in scratch space.

It holds the rows as slabs, each about a block long and sorted as its `TileIndex` wants. An
iteration reads back only the tiles that the bounds cannot settle. Bounds bite only where a slab has
many rows of each cluster, so at large k the rows of neighbouring slabs are dealt anew by cluster.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import count, pairwise

import numpy as np

from dkm.kernels.base.rows import Rows, as_rows
from dkm.kernels.nearest.bounds import MAX_ROWS
from dkm.kernels.nearest.finder import Finder
from dkm.kernels.nearest.groups import neighbours_together
from dkm.kernels.nearest.index import TileIndex
from dkm.model import Space
from dkm.monitor import count_rows
from dkm.passes.assigners import Assigner, PartialSums, SharedScanner, Summation
from dkm.passes.base import RunCache
from dkm.passes.blocks import Block
from dkm.passes.scratch import BYTES_PER_MEMORY_BYTE, Spilled, read_ahead
from dkm.polling import poll

_SLAB_BYTES, _FEWEST_ROWS = 6_000_000, 128
_ALL_SLABS_BYTES = 12_000_000  # in the hands of all threads; more comes out of the runs' room
_DEALT_BYTES = 256_000_000  # of rows are dealt among each other, as many as a resident block has
_ENOUGH_ROWS = 256  # in a slab for each cluster
_DEAL_AGAIN = 2  # once there have been so many moves for each row


@dataclass
class _Slab:
    key: int
    columns: list[Spilled]  # the rows, and their weights if they have any
    index: TileIndex

    def __len__(self) -> int:
        return len(self.columns[0])


@dataclass
class _Neighbours:
    """Slabs whose rows are dealt among each other."""

    slabs: list[_Slab]
    nbytes: int = 0
    moved: float = np.inf  # rows, since they were last dealt


def _slab_bytes(cache: RunCache) -> tuple[float, float]:
    """The size of a slab, and the room that its copies take beyond a thread's working space."""
    free = _ALL_SLABS_BYTES / cache.context.threads
    size = min(_SLAB_BYTES, free + cache.room / 3)
    return size, 2 * max(0, size - free)


def _slab_rows(block: Block, size: float) -> int:
    return int(size // (block.values.shape[1] * block.values.itemsize + 32))


def _scratch_bytes(block: Block, k: int, cache: RunCache) -> float:
    """For a sorted copy of the rows and their bounds, and to deal them."""
    d = block.values.shape[1]
    size = cache.n_rows * d * block.values.itemsize
    bounds = TileIndex.bytes_for(cache.n_rows, k, d, keeps_tiles=False)
    return size + bounds + min(size, _DEALT_BYTES)


class OnScratch(Assigner):
    def __init__(self, summation: Summation, finder: Finder, cache: RunCache, first: Block) -> None:
        super().__init__(summation, finder)
        centers = self.centers
        assert cache.scratch is not None
        self._scratch, self._spilled, k = cache.scratch, cache.spilled, len(centers)
        self._slab_bytes, working = _slab_bytes(cache)
        # The file's checksums will take some of the room as it grows.
        self.nbytes = max(0, cache.room - _scratch_bytes(first, k, cache) / BYTES_PER_MEMORY_BYTE)
        self._bounds, _ = cache.new_arrays(self.nbytes - working)
        self._slab_rows = MAX_ROWS
        self._scanner, self._keys, self._space = SharedScanner(summation, centers), count(), Space()
        self._sets = [_Neighbours([])]

    @staticmethod
    def suits(block: Block, k: int, cache: RunCache) -> bool:
        if not block.is_dense or _slab_rows(block, _slab_bytes(cache)[0]) < _FEWEST_ROWS:
            return False
        return cache.has_scratch_room(_scratch_bytes(block, k, cache))

    def add(self, block: Block) -> None:
        # Until its first sort, a slab can be the partition's own copy of a block.
        spilled = self._spilled.get(block.number) if len(block) <= MAX_ROWS else None
        if spilled and spilled.columns[0].dtype != block.values.dtype:
            block = replace(block, values=block.values.astype(spilled.columns[0].dtype))
        self._space = block.space  # a dealt slab takes the widest type among its rows
        self._slab_rows = min(self._slab_rows, _slab_rows(block, self._slab_bytes))
        length = max(1, len(block)) if spilled else self._slab_rows
        hints = self.hints.pop(block, len(self.centers))
        for first in range(0, len(block), length):
            arrays = [each[first : first + length] for each in block.columns]
            rows, index = self._rows(arrays), self._scanner.new_index(arrays[0], self._space)
            moves = index.update(rows, self.finder, None, hints[first : first + length])
            self.sums.apply(rows, moves)
            columns = spilled.columns if spilled else self._write(arrays)
            if self._sets[-1].nbytes >= _DEALT_BYTES:
                self._sets.append(_Neighbours([]))
            self._sets[-1].slabs.append(self._put_away(_Slab(next(self._keys), columns, index)))
            self._sets[-1].nbytes += arrays[0].nbytes

    def update(self, finder: Finder) -> PartialSums:
        if (shifts := self._move_to(finder)).any():
            for neighbours in self._sets:
                if self._should_deal(neighbours):
                    self._deal(neighbours)
                load = partial(self._load, shifts=shifts)
                for slab, arrays in read_ahead(load, neighbours.slabs, self._scratch.is_cold):
                    neighbours.moved += self._update(slab, arrays, shifts)
                    count_rows(len(slab))
                    del arrays
        return self.sums.report()

    def _load(self, slab: _Slab, shifts: np.ndarray) -> tuple[_Slab, list[np.ndarray]]:
        poll()
        slab.index.restore(*self._bounds.pop(slab.key))
        due = slab.index.due_rows(shifts)
        return slab, [column.read(due) for column in slab.columns]

    def _update(self, slab: _Slab, arrays: list[np.ndarray], shifts: np.ndarray) -> int:
        """Returns how many rows moved."""
        rows = self._rows(arrays)
        moves = slab.index.update(rows, self.finder, shifts)
        self.sums.apply(rows, moves)
        if (order := slab.index.take_order()) is not None:
            self._rewrite(slab, arrays, order)
        self._put_away(slab)
        return len(moves.new)

    def _rows(self, arrays: list[np.ndarray]) -> Rows:
        return as_rows(arrays[0], arrays[1] if len(arrays) > 1 else None, self._space)

    def _write(self, arrays: list[np.ndarray]) -> list[Spilled]:
        return [self._scratch.write(array) for array in arrays]

    def _rewrite(self, slab: _Slab, arrays: list[np.ndarray], order: np.ndarray) -> None:
        slab.columns = []  # frees their place first
        slab.columns = self._write([array.take(order, axis=0) for array in arrays])

    def _put_away(self, slab: _Slab) -> _Slab:
        self._bounds.put(slab.key, slab.index.take_state())
        return slab

    def _should_deal(self, neighbours: _Neighbours) -> bool:
        slabs, k = neighbours.slabs, len(self.centers)
        n = sum(map(len, slabs))
        enough = (
            _ENOUGH_ROWS * k
            if neighbours.moved < np.inf
            else max(_ENOUGH_ROWS * k, self._slab_rows / 2)
        )
        if len(slabs) < 2 or n >= enough * len(slabs) or n < 4 * k:
            return False
        slab = slabs[len(slabs) // 2]
        return neighbours.moved > _DEAL_AGAIN * n and slab.index.wants_sorting()

    def _deal(self, neighbours: _Neighbours) -> None:
        """A merge sort by cluster: sort each slab, then gather each new one from parts of all."""
        k = len(self.centers)
        ranks = np.empty(k, np.min_scalar_type(k))
        ranks[neighbours_together(self.centers)] = np.arange(k)
        below = []  # for each slab and rank, its rows of a lower rank
        for slab in neighbours.slabs:
            poll()
            slab.index.restore(*self._bounds.pop(slab.key))
            labels = slab.index.labels
            slab.index.take_state()
            arrays = [*(column.read() for column in slab.columns), labels]
            self._rewrite(slab, arrays, np.argsort(ranks[labels], kind="stable"))
            below.append(
                np.append(0, np.bincount(ranks[labels], minlength=k).cumsum()).astype("i4")
            )

        # Cuts are fractions of ranks, so that a large cluster is spread over several slabs.
        total, steps = np.sum(below, axis=0), np.arange(k + 1)
        n_slabs = -(-total[-1] // self._slab_rows)
        cuts = np.interp(np.linspace(0, total[-1], n_slabs + 1)[1:-1], total, steps)
        ends = [[0, *np.interp(cuts, steps, each).round().astype(int), each[-1]] for each in below]
        old, neighbours.slabs, neighbours.moved = neighbours.slabs, [], 0
        for spans in zip(*map(pairwise, ends), strict=True):
            poll()
            parts = [
                [column.read_range(start, stop) for column in slab.columns]
                for slab, (start, stop) in zip(old, spans, strict=True)
                if start < stop
            ]
            if parts:
                *arrays, labels = map(np.concatenate, zip(*parts, strict=True))
                index = self._scanner.new_index(arrays[0], self._space, labels)
                slab = _Slab(next(self._keys), self._write(arrays), index)
                neighbours.slabs.append(self._put_away(slab))
