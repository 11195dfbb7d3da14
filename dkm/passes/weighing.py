"""Passes that weigh up groups of rows for a seeding."""

import operator
from dataclasses import dataclass

import numpy as np

from dkm.kernels.base.chance import uniform
from dkm.kernels.base.moves import Moves
from dkm.kernels.sums.totals import new_tally, transfer
from dkm.passes.base import BlockPass, label
from dkm.passes.blocks import Block
from dkm.passes.ledger import Totals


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
