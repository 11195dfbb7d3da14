"""The rows with the smallest keys. Every sample is of this kind, so chunking cannot change it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dkm.kernels.base.rows import Rows, as_rows, embed
from dkm.kernels.hashes import hash_rows
from dkm.kernels.sums.measures import costs_of
from dkm.model import Space
from dkm.passes.base import nearest_in
from dkm.passes.blocks import Block, stack, take_rows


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


def first_distinct(rows: Rows) -> np.ndarray:
    """Positions of the rows whose values have not come before."""
    return np.sort(np.unique(hash_rows(rows), return_index=True)[1])


def _interleave(left: Any, right: Any, order: np.ndarray) -> Any:
    """`stack([left, right])[order]`, for an order that takes the first rows of each in turn."""
    from_left = order < left.shape[0]
    count = np.count_nonzero(from_left)
    both = stack([left[:count], right[: len(order) - count]])
    return take_rows(both, np.where(from_left, order, order - left.shape[0] + count))


@dataclass(frozen=True)
class Picks:
    """Up to `count` rows, as stored, in the order of their keys and then of their numbers."""

    count: int
    space: Space | None  # if given, rows that are equal in this space are picked once
    keys: np.ndarray
    index: np.ndarray
    values: Any
    weights: np.ndarray

    def __len__(self) -> int:
        return len(self.keys)

    def take(self, chosen: np.ndarray | slice) -> "Picks":
        keys, index, weights = self.keys[chosen], self.index[chosen], self.weights[chosen]
        return Picks(self.count, self.space, keys, index, take_rows(self.values, chosen), weights)

    def rows(self, space: Space) -> Rows:
        return as_rows(self.values, None, space)

    def as_centers(self, space: Space) -> np.ndarray:
        return embed(self.rows(space))

    def costs(self, centers: np.ndarray, space: Space) -> np.ndarray:
        """Each row's cost at its nearest centre."""
        rows = self.rows(space)
        return costs_of(
            rows, nearest_in(space, rows, centers), centers, space.metric == "manhattan"
        )

    def followed_by(self, other: "Picks", weights: np.ndarray) -> "Picks":
        """The rows of both with new weights, no longer in the order of their keys."""
        keys, index = np.append(self.keys, other.keys), np.append(self.index, other.index)
        return Picks(len(keys), None, keys, index, stack([self.values, other.values]), weights)

    def merge(self, other: "Picks") -> "Picks":
        keys, index, weights = (
            np.concatenate([getattr(self, name), getattr(other, name)])
            for name in ("keys", "index", "weights")
        )
        order = np.argsort(keys, kind="stable")
        if _has_ties(keys[order]):
            order = np.lexsort((index, keys))
        if self.space is None:
            order = order[: self.count]
        values = _interleave(self.values, other.values, order)
        both = Picks(self.count, self.space, keys[order], index[order], values, weights[order])
        if self.space is None:
            return both
        return both.take(first_distinct(both.rows(self.space))[: self.count])


def pick(
    so_far: Picks | None, block: Block, keys: np.ndarray, count: int, *, distinct: bool = False
) -> Picks:
    """Add a block's rows to the picks. A row with an infinite key or no weight is never picked."""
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
    space = block.space if distinct else None
    picks = Picks(count, space, keys[places], chosen.index(), chosen.values, weights)
    if so_far is None:
        return picks
    return so_far.merge(picks) if len(picks) else so_far
