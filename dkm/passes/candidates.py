"""The pass of the start for large k: a Lloyd step in which a row meets only a few centres."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dkm.kernels.nearest.index import Labels
from dkm.kernels.starts.candidates import (
    NO_USEFULNESS,
    Lists,
    Usefulness,
    new_usefulness,
    step_among,
)
from dkm.kernels.sums.accumulator import Accumulator, new_accumulator
from dkm.passes.assigners import PartialSums
from dkm.passes.base import NO_HINTS, Hints, Pass, RunCache
from dkm.passes.blocks import Block
from dkm.passes.scratch import ArrayCache


class Cells(NamedTuple):
    """A fixed division of the rows, by their nearest point."""

    name: str  # changes whenever the points do
    points: np.ndarray


class _KnownCells(NamedTuple):
    name: str
    by_block: ArrayCache


class StepTotals(NamedTuple):
    sums: PartialSums
    usefulness: Usefulness


@dataclass(frozen=True)
class StepAmong(Pass[StepTotals]):
    """Each row goes to the nearest of its cell's candidates."""

    centers: np.ndarray
    cells: Cells
    candidates: Lists
    rounders: np.ndarray
    unit: float | None  # of the errors, if they are asked for
    n_rows: int
    keeps_labels: bool  # as hints for an exact pass that may follow

    @staticmethod
    def merge(left: StepTotals, right: StepTotals) -> StepTotals:
        one, other = left.usefulness, right.usefulness
        usefulness = one._replace(
            errors=one.errors + other.errors,
            losses=one.losses + other.losses,
            rivals=np.minimum(one.rivals, other.rivals),
        )
        return StepTotals(left.sums.beside(right.sums), usefulness)

    def visit(self, cache: RunCache, state: Any, block: Block) -> tuple[Any, ...]:
        k, points = len(self.centers), self.cells.points
        known, earlier, sums, usefulness = state = state or self._begin(cache)
        (cells,) = known.by_block.pop(block.number) or [
            cache.finder(points).nearest(block.rows, earlier.pop(block, len(points)))
        ]
        known.by_block.put(block.number, cells.astype(np.min_scalar_type(len(points))))
        finder = cache.finder(self.centers)
        labels = step_among(block.rows, cells, self.candidates, finder, sums, usefulness)
        cache.hints.by_block.put(block.number, labels.astype(np.min_scalar_type(k)))
        return state  # type: ignore[no-any-return]

    def _begin(self, cache: RunCache) -> tuple[_KnownCells, Hints, Accumulator, Usefulness]:
        k, known, earlier = len(self.centers), cache.get(_KnownCells), cache.hints
        size = min(cache.room / 2, Labels.bytes_for(cache.n_rows, 1 + len(self.cells.points)))
        if known is None or known.name != self.cells.name:
            cache.keep(known := _KnownCells(self.cells.name, cache.new_arrays(size)[0]), 2 * size)
        cache.hints = Hints(k, cache.new_arrays(size)[0]) if self.keeps_labels else NO_HINTS
        use = NO_USEFULNESS if self.unit is None else new_usefulness(k, self.unit, self.n_rows)
        return known, earlier, new_accumulator(self.rounders, k), use

    def finish(self, state: Any) -> StepTotals:
        return StepTotals(PartialSums(*state[2][:3]), state[3])
