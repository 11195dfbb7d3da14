"""Lloyd's pass under size bounds: sums at given prices, and a sample of rows to correct them by.

The sample is stratified by each row's cluster and the power of two of its margin. Each stratum
gives as many rows, those with the smallest keys, so those nearest to moving are all in it.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dkm.kernels.base.random import uniform
from dkm.kernels.nearest.priced import choose, costs_for
from dkm.model import Prices
from dkm.passes.assigners import PartialSums, Streamed, Summation
from dkm.passes.base import Pass, RunCache
from dkm.passes.blocks import Block, stack, take_rows

STRATA = 64  # for each cluster
_BELOW_JITTER = 30  # of them, for the margins of up to a billion equal rows
_KEY_BITS = 40  # after the stratum
_NO_CEILING = np.iinfo(np.int64).max
_USUAL_ROWS, _USUAL_VALUES = 1 << 15, 1 << 20
MOST_HELD = 1.25  # times the sample's size, before the rows that have dropped out are let go


def most_sampled(k: int, d: int) -> int:
    return max(STRATA * k, min(_USUAL_ROWS, _USUAL_VALUES // d))


class KeyedRows(NamedTuple):
    keys: np.ndarray
    numbers: np.ndarray
    values: Any  # as stored
    weights: np.ndarray | None

    def take(self, places: np.ndarray) -> "KeyedRows":
        weights = None if self.weights is None else self.weights[places]
        values = take_rows(self.values, places)
        return KeyedRows(self.keys[places], self.numbers[places], values, weights)

    def under(self, ceilings: np.ndarray) -> "KeyedRows":
        return self.take(np.flatnonzero(self.keys <= ceilings[self.keys >> _KEY_BITS]))


@dataclass(frozen=True)
class StratifiedSample:
    size: int  # at most
    counts: np.ndarray  # of all rows, in each stratum
    ceilings: np.ndarray  # no row with a higher key is in the sample
    parts: tuple[KeyedRows, ...] = ()

    @property
    def cluster_sizes(self) -> np.ndarray:
        return self.counts.reshape(-1, STRATA).sum(axis=1)

    def _held(self) -> int:
        return sum(len(part.keys) for part in self.parts)

    def _rows_per_stratum(self) -> int:
        """The most that there is room for. Further rows can only lower it."""
        counts = np.sort(self.counts[self.counts > 0])
        shares = (self.size - (np.cumsum(counts) - counts)) // np.arange(len(counts), 0, -1)
        return int(shares[np.argmax(shares < counts)])

    def _trimmed(self, *more_keys: np.ndarray) -> "StratifiedSample":
        keys = np.sort(np.concatenate([*(part.keys for part in self.parts), *more_keys]))
        count, ceilings = self._rows_per_stratum(), self.ceilings.copy()
        full = np.flatnonzero(self.counts > count)
        ceilings[full] = keys[np.searchsorted(keys, full << _KEY_BITS) + count - 1]
        parts = [part.under(ceilings) for part in self.parts]
        return replace(self, ceilings=ceilings, parts=tuple(p for p in parts if len(p.keys)))

    def with_rows(self, rows: KeyedRows) -> "StratifiedSample":
        strata = rows.keys >> _KEY_BITS
        grown = replace(self, counts=self.counts + np.bincount(strata, minlength=len(self.counts)))
        keys = rows.keys[rows.keys <= self.ceilings[strata]]
        if self._held() + len(keys) > MOST_HELD * self.size:
            grown = grown._trimmed(keys)
        return replace(grown, parts=(*grown.parts, rows.under(grown.ceilings)))

    def __add__(self, other: "StratifiedSample") -> "StratifiedSample":
        counts, ceilings = self.counts + other.counts, np.minimum(self.ceilings, other.ceilings)
        both = StratifiedSample(self.size, counts, ceilings, self.parts + other.parts)
        return both._trimmed() if counts.sum() > self.size else both

    def rows(self) -> tuple[KeyedRows, np.ndarray]:
        """In an order that no cut changes, and how many rows each stands for."""
        is_all = self.counts.sum() <= self.size
        *columns, weights = map(
            list, zip(*(self if is_all else self._trimmed()).parts, strict=True)
        )
        keys, numbers, values = map(stack, columns)
        rows = KeyedRows(keys, numbers, values, None if weights[0] is None else stack(weights))
        if is_all:
            return rows.take(np.argsort(numbers, kind="stable")), np.ones(len(rows.keys), int)
        rows = rows.take(np.lexsort((numbers, keys)))
        strata = rows.keys >> _KEY_BITS
        drawn = np.bincount(strata)
        ranks = np.arange(len(strata)) - (np.cumsum(drawn) - drawn)[strata]
        return rows, (self.counts[strata] + ranks) // drawn[strata]


class _Labelled(Streamed):
    """It is told the labels, and keeps them only to follow the moves in its sums."""

    def add_labelled(self, block: Block, labels: np.ndarray) -> None:
        self._relabel(block, labels)


@dataclass(frozen=True)
class AssignPriced(Pass[tuple[PartialSums, StratifiedSample]]):
    """The sums share memory with the cache: use them before the next pass."""

    centers: np.ndarray
    prices: Prices
    summation: Summation
    stream: int

    @staticmethod
    def merge(left: Any, right: Any) -> Any:  # type: ignore[override]
        return left[0].beside(right[0]), left[1] + right[1]

    def visit(self, cache: RunCache, state: Any, block: Block) -> Any:
        assigner, sample = state or (self._assigner(cache), self._empty_sample())
        numbers = block.numbers()
        chosen = choose(costs_for(block.rows, numbers, self.centers, self.prices), self.prices)
        assigner.add_labelled(block, chosen.labels)
        powers = chosen.margins.view(np.int64) >> 52
        powers -= (np.float64(self.prices.jitter).view(np.int64) >> 52) - _BELOW_JITTER
        keys = (powers.clip(0, STRATA - 1) + chosen.labels * STRATA) << _KEY_BITS
        keys += (uniform(self.stream, numbers) * 2.0**_KEY_BITS).astype(np.int64)
        rows = KeyedRows(keys, block.index(), block.values, block.weights)
        return assigner, sample.with_rows(rows)

    def finish(self, state: Any) -> tuple[PartialSums, StratifiedSample]:
        return state[0].finish(), state[1]

    def _empty_sample(self) -> StratifiedSample:
        counts = np.zeros(len(self.centers) * STRATA, np.int64)
        return StratifiedSample(most_sampled(*self.centers.shape), counts, counts + _NO_CEILING)

    def _assigner(self, cache: RunCache) -> _Labelled:
        assigner, finder = cache.get(_Labelled), cache.finder(self.centers)
        if assigner and assigner.summation.name == self.summation.name:
            assigner.update(finder)
            return assigner
        cache.keep(None, 0)  # frees what it held first
        assigner = _Labelled(self.summation, finder, cache, cache.room)
        cache.keep(assigner, assigner.nbytes)
        return assigner
