"""Passes that choose rows: at random, by their distance from centres, or the farthest."""

from dataclasses import dataclass

import numpy as np

from dkm.kernels.base.chance import uniform
from dkm.passes.base import Memo, Pass, costs
from dkm.passes.blocks import Block
from dkm.passes.costs import least_costs
from dkm.passes.ledger import labels_under
from dkm.passes.picks import Picks, pick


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
        keys = -costs(block, labels_under(memo, block, self.centers), self.centers)
        return pick(state, block, keys, self.count, distinct=True)
