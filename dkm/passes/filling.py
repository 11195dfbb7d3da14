"""Put answers straight into an array of this process. Not for clusters."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dkm.passes.base import BlockPass
from dkm.passes.blocks import Block
from dkm.source import Box


@dataclass(frozen=True)
class ArraySink:
    labels: np.ndarray
    wants_distances: bool = False

    def write(self, box: Box, labels: np.ndarray, distances: np.ndarray | None) -> None:
        self.labels[box] = labels.reshape(self.labels[box].shape)

    def merge(self, left: None, right: None) -> None:
        pass


@dataclass(frozen=True)
class Fill(BlockPass[bool]):
    """Call `compute(block, out)` with the block's own part of `out`, a row for each row."""

    compute: Callable[[Block, np.ndarray], None]
    out: np.ndarray

    visits_empty_blocks = True
    merge = staticmethod(bool.__and__)

    def summarize(self, block: Block) -> bool:
        part = self.out[block.box]
        flat = part.reshape(-1, *part.shape[len(block.box) :])
        self.compute(block, flat)
        if not np.may_share_memory(flat, part):  # a tile of a cube cannot be flattened in place
            part[:] = flat.reshape(part.shape)
        return True
