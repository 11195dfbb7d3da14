"""The rows' covariance, or its product with a few axes, in sums that merge in any order.

Both factors of each product are rounded to whole steps, about a millionth of their range. The sums
are then integers that float64 holds, so they are exact whichever way BLAS adds them up.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dkm.kernels.base.arrays import aligned_zeros
from dkm.kernels.base.rows import as_rows, embed
from dkm.kernels.projection import GROUP, add_sparse_products, grouped
from dkm.model import Space
from dkm.passes.base import Pass, RunCache
from dkm.passes.blocks import Block
from dkm.passes.steps import Centring, Projection

STEPS = 2**20  # on either side of zero
MOST_ROWS = 2**22  # int64 holds the sum of twice as many products
BATCH_BYTES = 1 << 23
_BATCH_ROWS = 2**12  # and so does float64, of these
_BATCH_COLUMNS = BATCH_BYTES // 8 // _BATCH_ROWS


def step_for(reach: np.ndarray) -> np.ndarray:
    """A power of two, so that counts and the like are not rounded at all."""
    return np.ldexp(1 / STEPS, np.frexp(reach)[1].clip(-900))


def _batches(block: Block, rows: int, heaviest: float) -> Iterator[tuple[Any, Any]]:
    """Values, and a column of their weights relative to the heaviest."""
    for first in range(0, len(block), rows):
        part = slice(first, first + rows)
        values = block.values if len(block) <= rows else _cut(block.values, part)
        yield values, 1.0 if block.weights is None else block.weights[part, None] / heaviest


def _cut(values: Any, rows: slice) -> Any:
    if isinstance(values, np.ndarray):
        return values[rows]
    ends = values.indptr[rows.start : rows.stop + 1]
    cut = type(values)((len(ends) - 1, values.shape[1]), dtype=values.dtype)  # slicing copies
    cut.data, cut.indices = values.data[ends[0] : ends[-1]], values.indices[ends[0] : ends[-1]]
    cut.indptr = ends - ends[0]
    return cut


@dataclass(frozen=True)
class Products:
    sums: np.ndarray  # int64, in steps
    factors: Any  # the sums of the second factors alone
    weight: int  # of the rows, in 2 ** -40 of the heaviest

    def __add__(self, other: "Products") -> "Products":
        return Products(*map(operator.add, vars(self).values(), vars(other).values()))

    @property
    def total_weight(self) -> float:
        return max(1, self.weight) / 2**40


class _RunningProducts:
    """Rows are added to `recent`, which moves on to the integers before it would be rounded."""

    def __init__(self, *shape: int) -> None:
        self.recent, self._sums = aligned_zeros(*shape), np.zeros(shape, np.int64)
        self.factors: Any = 0
        self._rows = self._weight = 0

    def make_room(self, rows: int, weights: Any) -> None:
        if self._rows + rows > _BATCH_ROWS:
            self._move_on()
        self._rows += rows
        self._weight += int(np.broadcast_to(np.rint(weights * 2.0**40), (rows, 1)).sum())

    def _move_on(self) -> None:
        np.add(self._sums, self.recent, self._sums, dtype=np.int64, casting="unsafe")
        self.recent[...] = self._rows = 0

    def finish(self) -> Products:
        self._move_on()
        return Products(self._sums, self.factors, self._weight)


class _ProductsPass(Pass[Products]):
    merge = staticmethod(Products.__add__)

    def finish(self, state: _RunningProducts) -> Products:
        return state.finish()


@dataclass(frozen=True)
class Covariance(_ProductsPass):
    mean: np.ndarray
    steps: np.ndarray
    heaviest: float

    def visit(self, cache: RunCache, state: Any, block: Block) -> _RunningProducts:
        d, space = len(self.mean), Space(offset=self.mean, scale=self.steps)
        state = state or _RunningProducts(d, d)
        count = min(_BATCH_ROWS, max(d, BATCH_BYTES // 8 // d))
        for values, weights in _batches(block, count, self.heaviest):
            rows = embed(as_rows(values, None, space))
            if block.weights is not None:
                rows *= np.sqrt(weights)
            state.make_room(len(rows), weights)
            state.recent += np.rint(rows, out=rows).T @ rows
        return state

    def result(self, found: Products) -> np.ndarray:
        return found.sums / found.total_weight * self.steps * self.steps[:, None]


@dataclass(frozen=True)
class CovarianceTimes(_ProductsPass):
    """For features too many to hold the covariance. Sparse rows stay sparse."""

    centring: Centring
    steps: np.ndarray  # of the features
    projection: Projection  # in steps
    heaviest: float

    def visit(self, cache: RunCache, state: Any, block: Block) -> _RunningProducts:
        before, per_step = self.centring.before, 1 / self.steps
        for values, weights in _batches(block, _BATCH_ROWS, self.heaviest):
            scores = np.rint(self.projection(values) * weights)
            state = state or _RunningProducts(scores.shape[1] // GROUP, len(before), GROUP)
            state.make_room(len(scores), weights)
            if block.is_dense or before.any():
                for first in range(0, len(before), _BATCH_COLUMNS):
                    part = slice(first, first + _BATCH_COLUMNS)
                    some = values[:, part] if block.is_dense else values[:, part].toarray()
                    some = np.subtract(some, before[part], dtype=np.float64)
                    some *= per_step[part]
                    state.recent[:, part] += grouped(np.rint(some, out=some).T @ scores)
            else:
                add_sparse_products(as_rows(values), per_step, scores, state.recent)
            state.factors += scores.sum(axis=0).astype(np.int64)
        return state

    def result(self, found: Products) -> np.ndarray:
        """(d, axes), in the projection's steps."""
        sums = np.hstack(list(found.sums), dtype=np.float64)
        sums *= self.steps[:, None]
        sums -= np.outer(self.centring.after, found.factors)
        return np.divide(sums, found.total_weight, out=sums)
