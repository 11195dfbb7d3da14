"""A pass maps each partition to a summary, and merges the summaries.

It is a pure function of the rows and its own fields. Whatever it leaves in a `Memo` is a cache.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from dkm.kernels.base.rows import Rows
from dkm.kernels.direct import nearest_by_manhattan
from dkm.kernels.nearest.labels import nearest
from dkm.kernels.sums.measures import costs_of
from dkm.model import Space
from dkm.passes.blocks import Block

Summary = TypeVar("Summary")
Result = TypeVar("Result")


@dataclass
class Memo:
    """What one run may keep on one partition from pass to pass."""

    allowance: int  # bytes
    n_rows: int  # in the partition, at most
    blocks: list[Block] | None  # the partition's rows, if they are in memory anyway
    kept: Any = None
    kept_bytes: int = 0

    def keep(self, kept: Any, size: float) -> None:
        self.kept, self.kept_bytes = kept, int(size)


class Pass(ABC, Generic[Summary]):
    reads = True  # or may have to
    visits_empty_blocks = False

    @staticmethod
    @abstractmethod
    def merge(left: Summary, right: Summary, /) -> Summary:
        """Join the summaries of neighbouring rows, without changing either."""

    def recall(self, memo: Memo) -> Summary | None:
        """The partition's summary, if it can be had without reading."""
        return None

    def span(self) -> range | None:
        """The row numbers that matter, if not all."""
        return None

    @abstractmethod
    def visit(self, memo: Memo, state: Any, block: Block) -> Any:
        """Fold in a block. The state is None for the first."""

    def finish(self, memo: Memo, state: Any) -> Summary:
        return state  # type: ignore[no-any-return]


class BlockPass(Pass[Summary]):
    """A pass that looks at each block on its own."""

    @abstractmethod
    def summarize(self, block: Block) -> Summary: ...

    def visit(self, memo: Memo, state: Summary | None, block: Block) -> Summary:
        summary = self.summarize(block)
        return summary if state is None else self.merge(state, summary)


# An algorithm yields passes and is sent their summaries, so that many can share each read.
# The caller holds a summary until the next yield: yielding None frees it before a long step.
Run = Generator[Pass[Any] | None, Any, Result]


def nearest_in(space: Space, rows: Rows, centers: np.ndarray) -> np.ndarray:
    """Each row's nearest centre. Here and in all passes, centres are padded to whole vectors."""
    return (nearest_by_manhattan if space.metric == "manhattan" else nearest)(rows, centers)


def label(block: Block, centers: np.ndarray) -> np.ndarray:
    return nearest_in(block.space, block.rows, centers)


def costs(block: Block, labels: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Each row's squared distance to its centre, or its Manhattan distance."""
    return costs_of(block.rows, labels, centers, block.space.metric == "manhattan")


def label_type(k: int) -> np.dtype:
    return np.min_scalar_type(k - 1)
