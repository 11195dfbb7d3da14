"""Passes that choose rows: at random, by their distance from centres, or the farthest."""

import operator
from dataclasses import dataclass

import numpy as np

from dkm.kernels.arrays import NO_FLOATS
from dkm.kernels.chance import uniform
from dkm.kernels.doubts import Moves
from dkm.kernels.totals import new_tally, transfer
from dkm.passes.assign import Totals
from dkm.passes.base import BlockPass, Memo, Pass, costs, label
from dkm.passes.blocks import Block, span_of
from dkm.passes.picks import Picks, pick

_ALL_BUT_LAST_BITS = -1 << 20


@dataclass
class _KnownCosts:
    """Each block's costs under the first so many of a growing list of centres."""

    centers: np.ndarray
    by_block: dict[int, tuple[int, np.ndarray]]


def least_costs(memo: Memo, block: Block, centers: np.ndarray) -> np.ndarray:
    """Each row's cost at its nearest centre. While centres are only added, only those are tried."""
    known = memo.kept
    if not isinstance(known, _KnownCosts) or not (
        known.centers is centers or np.array_equal(known.centers, centers[: len(known.centers)])
    ):
        known = _KnownCosts(centers, {})
    known.centers, key = centers, span_of(block.box, block.shape).start
    done, least = known.by_block.get(key, (0, NO_FLOATS))
    if done < len(centers):
        new = centers[done:]
        labels = label(block, new) if len(new) > 1 else np.zeros(len(block), np.int32)
        found = costs(block, labels, new)
        # The last bits may depend on which of two tied centres was tried first.
        found.view(np.int64)[:] &= _ALL_BUT_LAST_BITS
        least = np.minimum(least, found, out=found) if done else found
    if 8 * memo.n_rows <= memo.allowance:
        known.by_block[key] = len(centers), least
        memo.keep(known, 8 * memo.n_rows)
    return least


@dataclass(frozen=True)
class Draw(Pass[Picks]):
    """Rows drawn one after another, without replacement, in proportion to weight times cost.

    Without centres every cost is 1.
    """

    count: int
    stream: int
    centers: np.ndarray | None = None
    distinct: bool = False

    merge = staticmethod(Picks.merge)

    def visit(self, memo: Memo, state: Picks | None, block: Block) -> Picks:
        # Exponential clocks: the first to ring is row i with a chance in proportion to its rate.
        keys = uniform(self.stream, block.numbers())
        np.negative(np.log(keys, out=keys), out=keys)
        with np.errstate(divide="ignore", over="ignore"):
            if block.weights is not None:
                keys /= block.weights
            if self.centers is not None:
                keys /= least_costs(memo, block, self.centers)
        return pick(state, block, keys, self.count, distinct=self.distinct)


def chances(drawn: Picks, rates: np.ndarray) -> np.ndarray:
    """The chance that a row with each of these weights times costs had of being in a `Draw`."""
    return -np.expm1(-drawn.keys[-1] * rates) if len(drawn) == drawn.count else 1.0 * (rates > 0)


def reproducible(weights: np.ndarray) -> np.ndarray:
    """Relative weights without the last bits of `chances`, which differ between CPUs."""
    fractions, exponents = np.frexp(weights / weights.max())
    return np.ldexp(np.round(fractions * 1024), exponents - 10).clip(1e-30)


@dataclass(frozen=True)
class Farthest(Pass[Picks]):
    """The distinct rows that are farthest from their nearest centres."""

    count: int
    centers: np.ndarray

    merge = staticmethod(Picks.merge)

    def visit(self, memo: Memo, state: Picks | None, block: Block) -> Picks:
        keys = -costs(block, label(block, self.centers), self.centers)
        return pick(state, block, keys, self.count, distinct=True)


@dataclass(frozen=True)
class Deal(BlockPass[Totals]):
    """The totals of k clusters to which the rows are dealt at random."""

    k: int
    stream: int
    grid: np.ndarray

    merge = staticmethod(Totals.__add__)

    def summarize(self, block: Block) -> Totals:
        labels = (uniform(self.stream, block.numbers()) * self.k).astype(np.int32)
        tally = new_tally(self.grid, self.k)
        transfer(block.rows, Moves(new=labels), tally)
        return Totals(tally.sums, tally.counts, 0, None)


@dataclass(frozen=True)
class Shares(BlockPass[np.ndarray]):
    """The weight of the rows nearest to each centre, in exact pieces: (pieces, k)."""

    centers: np.ndarray
    weight_grid: np.ndarray

    merge = staticmethod(operator.add)

    def summarize(self, block: Block) -> np.ndarray:
        labels, pieces = label(block, self.centers), []
        rest = np.ones(len(block)) if block.weights is None else block.weights
        for rounder in self.weight_grid:
            piece = (rest + rounder) - rounder
            pieces.append(np.bincount(labels, piece, len(self.centers)))
            rest = rest - piece
        return np.array(pieces)
