"""Each cluster's mean in the features that its rows were projected from."""

from dataclasses import dataclass

import numpy as np

from dkm.kernels.base.rows import Moves
from dkm.kernels.sums.accumulator import Accumulator, apply_moves, new_accumulator
from dkm.model import Prices
from dkm.passes.assign import labels_under
from dkm.passes.assigners import PartialSums
from dkm.passes.base import Pass, RunCache
from dkm.passes.blocks import Block
from dkm.passes.steps import ProjectedBlock


@dataclass(frozen=True)
class FeatureSums(Pass[PartialSums]):
    """Needs a reading `with_unprojected`."""

    centers: np.ndarray
    rounders: np.ndarray
    prices: Prices | None

    merge = staticmethod(PartialSums.beside)

    def visit(self, cache: RunCache, state: Accumulator | None, block: Block) -> Accumulator:
        assert isinstance(block, ProjectedBlock) and block.unprojected is not None
        state = state or new_accumulator(self.rounders, len(self.centers))
        labels = labels_under(cache, block, self.centers, self.prices)
        apply_moves(block.unprojected.rows, Moves(new=labels), state)
        return state

    def finish(self, state: Accumulator) -> PartialSums:
        return PartialSums(self.rounders, state.sums, state.counts)
