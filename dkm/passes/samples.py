"""Every sample is the rows with the smallest keys, so chunking cannot change it."""

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dkm.kernels.base.random import uniform
from dkm.kernels.base.rows import Moves, Rows, as_rows, embed
from dkm.kernels.hashes import hash_rows
from dkm.kernels.nearest.finder import Finder
from dkm.kernels.sums.accumulator import Accumulator, apply_moves, new_accumulator
from dkm.kernels.sums.costs import costs_of
from dkm.kernels.sums.exact import pieces_of
from dkm.model import Space
from dkm.passes.assign import labels_under
from dkm.passes.assigners import PartialSums
from dkm.passes.base import BlockPass, Pass, RunCache
from dkm.passes.blocks import Block, nearest_in, stack, take_rows
from dkm.passes.scratch import ArrayCache

_ALL_BUT_LAST_BITS = -1 << 20
_MOST_HELD = 1.5  # times the rows drawn, before those that have dropped out are let go
_COPIED_BYTES = 1 << 20
_FIRST_TRIED, _MOST_LAZY_SHARE = 16, 1 / 8  # for each row drawn; of a block


def smallest(keys: np.ndarray, count: int, below: float = np.inf) -> np.ndarray:
    """Positions of the smallest keys under `below`, in order, with ties going to the first."""
    if len(keys) > 16 * count:
        # The count-th smallest of a few keys is a cheap ceiling for that of all.
        few = keys[:: int(np.sqrt(len(keys) / count))]
        below = min(below, np.nextafter(np.partition(few, count - 1)[count - 1], np.inf))
    places = np.flatnonzero(keys < below)
    if len(places) > count:
        near = keys[places]
        places = places[near <= np.partition(near, count - 1)[count - 1]]
    return places[_order(keys[places])[:count]]


def _has_ties(ordered: np.ndarray) -> bool:
    return bool((ordered[1:] == ordered[:-1]).any())


def _order(keys: np.ndarray) -> np.ndarray:
    order = np.argsort(keys)  # much faster than a stable sort, which only ties call for
    return np.argsort(keys, kind="stable") if _has_ties(keys[order]) else order


def _first_of_each(hashes: np.ndarray) -> np.ndarray:
    if not _has_ties(np.sort(hashes)):
        return np.arange(len(hashes))
    order = np.argsort(hashes)
    starts = np.flatnonzero(np.diff(hashes[order], prepend=~hashes[order[0]]))
    return np.sort(np.minimum.reduceat(order, starts))


def first_distinct(rows: Rows) -> np.ndarray:
    """Positions of the rows whose values have not come before."""
    return _first_of_each(hash_rows(rows))


class _Ungathered(NamedTuple):
    """The rows `stack(parts)[places]`. Most merges change few rows, so they copy none."""

    parts: tuple[Any, ...]
    places: np.ndarray

    @property
    def held(self) -> int:
        return sum(part.shape[0] for part in self.parts)

    def gather(self) -> Any:
        parts, places = self
        if not isinstance(parts[0], np.ndarray):
            return take_rows(stack(list(parts)), places)
        out = np.empty((len(places), parts[0].shape[1]), np.result_type(*{p.dtype for p in parts}))
        targets, first = np.full(self.held, -1), 0
        targets[places] = np.arange(len(places))
        for part in parts:
            own, first = targets[first : first + len(part)], first + len(part)
            for some in np.array_split(np.flatnonzero(own >= 0), 1 + part.nbytes // _COPIED_BYTES):
                out[own[some]] = take_rows(part, some)
        return out


@dataclass
class DrawnRows:
    """Up to `count` rows, as stored, in the order of their keys and then of their numbers."""

    count: int
    hashes: np.ndarray | None  # if given, rows with equal ones are picked once
    keys: np.ndarray
    index: np.ndarray
    _values: Any
    weights: np.ndarray

    def __len__(self) -> int:
        return len(self.keys)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_values": self.values}

    @property
    def values(self) -> Any:
        if isinstance(self._values, _Ungathered):
            self._values = self._values.gather()
        return self._values

    def take(self, chosen: np.ndarray | slice) -> "DrawnRows":
        keys, index, weights = self.keys[chosen], self.index[chosen], self.weights[chosen]
        hashes = None if self.hashes is None else self.hashes[chosen]
        return DrawnRows(self.count, hashes, keys, index, take_rows(self.values, chosen), weights)

    def rows(self, space: Space) -> Rows:
        return as_rows(self.values, None, space)

    def as_centers(self, space: Space) -> np.ndarray:
        return embed(self.rows(space))

    def costs(self, centers: np.ndarray, space: Space) -> np.ndarray:
        """Each row's cost at its nearest centre."""
        rows = self.rows(space)
        return costs_of(
            rows, nearest_in(space, rows, Finder(centers)), centers, space.metric == "manhattan"
        )

    def followed_by(self, other: "DrawnRows", weights: np.ndarray) -> "DrawnRows":
        """The rows of both with new weights, no longer in the order of their keys."""
        keys, index = np.append(self.keys, other.keys), np.append(self.index, other.index)
        return DrawnRows(len(keys), None, keys, index, stack([self.values, other.values]), weights)

    def merge(self, other: "DrawnRows") -> "DrawnRows":
        keys, index, weights = (
            np.concatenate([getattr(self, name), getattr(other, name)])
            for name in ("keys", "index", "weights")
        )
        order = np.argsort(keys, kind="stable")
        if _has_ties(keys[order]):
            order = np.lexsort((index, keys))
        hashes = None
        if self.hashes is not None and other.hashes is not None:
            hashes = np.concatenate([self.hashes, other.hashes])[order]
            first = _first_of_each(hashes)[: self.count]
            order, hashes = order[first], hashes[first]
        order, left, right = order[: self.count], self._ungathered(), other._ungathered()
        places = np.concatenate([left.places, right.places + left.held])[order]
        values = _Ungathered(left.parts + right.parts, places)
        if values.held > _MOST_HELD * len(order):
            values = values.gather()
        return DrawnRows(self.count, hashes, keys[order], index[order], values, weights[order])

    def _ungathered(self) -> _Ungathered:
        if isinstance(self._values, _Ungathered):
            return self._values
        return _Ungathered((self._values,), np.arange(len(self)))


def pick(
    so_far: DrawnRows | None, block: Block, keys: np.ndarray, count: int, *, distinct: bool = False
) -> DrawnRows:
    """Add a block's rows to those drawn, but for any with an infinite key or no weight."""
    if block.weights is not None:
        keys = np.where(block.weights > 0, keys, np.inf)
    full = so_far is not None and len(so_far) == count
    below = np.nextafter(so_far.keys[-1], np.inf) if so_far is not None and full else np.inf
    tried = count
    while True:
        places = smallest(keys, tried, below)
        exhausted = len(places) < tried
        if distinct:
            places = places[first_distinct(block.take(places).rows)[:count]]
        if exhausted or len(places) == count:
            break
        tried *= 8
    chosen = block.take(places)
    weights = np.ones(len(places)) if chosen.weights is None else chosen.weights
    hashes = hash_rows(chosen.rows) if distinct else None
    drawn = DrawnRows(count, hashes, keys[places], chosen.index(), chosen.values, weights)
    if so_far is None:
        return drawn
    return so_far.merge(drawn) if len(drawn) else so_far


def keys_by_cost(
    random: np.ndarray, weights: np.ndarray | None, costs: np.ndarray | None
) -> np.ndarray:
    """Turn random numbers into keys that favour rows by their weight times their cost."""
    with np.errstate(divide="ignore", over="ignore"):
        for rates in (weights, costs):
            if rates is not None:
                random /= rates
    return random


@dataclass
class _KnownCosts:
    """Each block's costs under the first so many of a growing list of centres."""

    centers: np.ndarray
    counts: dict[int, int]
    costs: ArrayCache


def _known_costs(cache: RunCache, centers: np.ndarray) -> _KnownCosts:
    known = cache.get(_KnownCosts)
    if known is None or not (
        known.centers is centers or np.array_equal(known.centers, centers[: len(known.centers)])
    ):
        costs, size = cache.new_arrays(8 * cache.n_rows)
        cache.keep(known := _KnownCosts(centers, {}, costs), size)
    known.centers = centers
    return known


def _lowered(block: Block, costs: np.ndarray | None, new: np.ndarray) -> np.ndarray:
    """Each row's cost, once there are some new centres too."""
    labels = block.nearest(Finder(new)) if len(new) > 1 else np.zeros(len(block), np.int32)
    found = block.costs(labels, new)
    # The last bits may depend on which of two tied centres was tried first.
    found.view(np.int64)[:] &= _ALL_BUT_LAST_BITS
    return found if costs is None else np.minimum(costs, found, out=found)


@dataclass(frozen=True)
class Draw(Pass[DrawnRows]):
    """Rows drawn one after another, without replacement, in proportion to weight times cost.

    Without centres every cost is 1.
    """

    count: int
    stream: int
    centers: np.ndarray | None = None
    distinct: bool = False

    merge = staticmethod(DrawnRows.merge)

    def visit(self, cache: RunCache, state: DrawnRows | None, block: Block) -> DrawnRows:
        # Exponential clocks: the first to ring is row i with a chance in proportion to its rate.
        clocks = uniform(self.stream, block.numbers())
        np.negative(np.log(clocks, out=clocks), out=clocks)
        clocks = keys_by_cost(clocks, block.weights, None)
        if self.centers is None:
            return self._pick(state, block, clocks)
        known = _known_costs(cache, self.centers)
        costs: Any = next(iter(known.costs.pop(block.number)), None)
        new = self.centers[0 if costs is None else known.counts[block.number] :]
        drawn = (
            None
            if costs is None or not len(new)
            else self._lazily(state, block, clocks, costs, new)
        )
        if drawn is None:
            costs = _lowered(block, costs, new) if len(new) else costs
            known.counts[block.number] = len(self.centers)
            drawn = self._pick(state, block, keys_by_cost(clocks, None, costs))
        known.costs.put(block.number, costs)
        return drawn

    def _pick(self, state: DrawnRows | None, block: Block, keys: np.ndarray) -> DrawnRows:
        return pick(state, block, keys, self.count, distinct=self.distinct)

    def _lazily(
        self,
        state: DrawnRows | None,
        block: Block,
        clocks: np.ndarray,
        costs: np.ndarray,
        new: np.ndarray,
    ) -> DrawnRows | None:
        """New centres only put a row's turn off, so only early rows meet them. None if many do."""
        if _FIRST_TRIED * self.count > _MOST_LAZY_SHARE * len(block) / 2:
            return None
        earliest, limit = keys_by_cost(clocks.copy(), None, costs), np.inf
        places = np.sort(smallest(earliest, _FIRST_TRIED * self.count))
        while len(places) <= _MOST_LAZY_SHARE * len(block):
            some = block.take(places)
            keys = keys_by_cost(clocks[places], None, _lowered(some, costs[places], new))
            drawn = self._pick(state, some, keys)
            if limit < np.inf:
                return drawn
            if len(drawn) < self.count:
                break
            limit = drawn.keys[-1]
            places = np.flatnonzero(earliest <= limit)
        return None


def chances(drawn: DrawnRows, rates: np.ndarray) -> np.ndarray:
    """The chance that a row with each of these weights times costs had of being in a `Draw`."""
    return -np.expm1(-drawn.keys[-1] * rates) if len(drawn) == drawn.count else 1.0 * (rates > 0)


def reproducible(weights: np.ndarray) -> np.ndarray:
    """Relative weights without the last bits of `chances`, which differ between CPUs."""
    fractions, exponents = np.frexp(weights / weights.max())
    return np.ldexp(np.round(fractions * 1024), exponents - 10).clip(1e-30)


@dataclass(frozen=True)
class Farthest(Pass[DrawnRows]):
    """The distinct rows that are farthest from their nearest centres."""

    count: int
    centers: np.ndarray

    merge = staticmethod(DrawnRows.merge)

    def visit(self, cache: RunCache, state: DrawnRows | None, block: Block) -> DrawnRows:
        keys = -block.costs(labels_under(cache, block, self.centers), self.centers)
        return pick(state, block, keys, self.count, distinct=True)


@dataclass(frozen=True)
class RandomPartition(Pass[PartialSums]):
    """The sums of k clusters to which the rows are assigned at random."""

    k: int
    stream: int
    rounders: np.ndarray

    merge = staticmethod(PartialSums.__add__)

    def visit(self, cache: RunCache, state: Accumulator | None, block: Block) -> Accumulator:
        labels = (uniform(self.stream, block.numbers()) * self.k).astype(np.int32)
        state = state or new_accumulator(self.rounders, self.k)
        apply_moves(block.rows, Moves(new=labels), state)
        return state

    def finish(self, state: Accumulator) -> PartialSums:
        return PartialSums(self.rounders, state.sums, state.counts)


@dataclass(frozen=True)
class CandidateWeights(BlockPass[np.ndarray]):
    """The weight of the rows nearest to each candidate centre, in exact pieces: (pieces, k)."""

    centers: np.ndarray
    rounders: np.ndarray

    merge = staticmethod(operator.add)

    def summarize(self, block: Block) -> np.ndarray:
        labels = block.nearest(Finder(self.centers))
        pieces = pieces_of(
            np.ones(len(block)) if block.weights is None else block.weights, self.rounders
        )
        return np.array([np.bincount(labels, piece, len(self.centers)) for piece in pieces])
