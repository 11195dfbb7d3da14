"""A pass maps each partition to a summary, and merges the summaries.

It is a pure function of the rows and its own fields. Whatever it leaves in a `RunCache` is a cache.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from dkm.kernels.base.arrays import NO_INT32, as_centers
from dkm.kernels.nearest.finder import Choice, Finder
from dkm.passes.blocks import Block, SpilledBlock
from dkm.passes.scratch import ArrayCache, Scratch
from dkm.runtime.executors import TaskContext

Summary = TypeVar("Summary")
T = TypeVar("T")
_SLACK_BYTES = 100_000  # a cache is not dropped because its room has shrunk a little


def laid_out(centers: np.ndarray) -> np.ndarray:
    """The same centres, in memory that kernels read as it is. Others are copied for each block."""
    whole = as_centers(centers)
    return centers if centers.base is whole else whole[:, : centers.shape[1]]


class Hints(NamedTuple):
    """Labels under earlier centres, which speed up the next search among as many."""

    k: int
    by_block: ArrayCache
    exact_for: np.ndarray | None = None  # the centres, if the labels are known to be right

    def pop(self, block: Block, k: int) -> np.ndarray:
        known = self.by_block.pop(block.number) if k == self.k else []
        return known[0].astype(np.int32) if known else NO_INT32


NO_HINTS = Hints(0, ArrayCache(0, None))


@dataclass
class RunCache:
    """What one run may keep on one partition from pass to pass, and how the rows are held."""

    room: int  # bytes of memory
    n_rows: int  # in the partition's share, roughly
    n_blocks: int
    n_runs: int  # that share the partition
    resident: list[Block] | None  # the partition's rows, if they are in memory
    spilled: Mapping[int, SpilledBlock]  # blocks in scratch space, by number
    scratch: Scratch | None  # if it has room for more
    is_local: bool  # the rows can be read again without going back to the input
    context: TaskContext
    _kept: object = None
    hints: Hints = NO_HINTS
    _choice: Choice | None = None
    nbytes: float = 0

    def get(self, kind: type[T]) -> T | None:
        return self._kept if isinstance(self._kept, kind) else None

    def keep(self, kept: object, nbytes: float) -> None:
        self._kept, self.nbytes = kept, nbytes

    def finder(self, centers: np.ndarray, count: int = 1) -> Finder:
        """For some of the pass's centres. The process's partitions share it."""
        if count > 1:  # what was best for one centre says little
            return self.context.shared.setdefault((id(centers), count), Finder(centers, count))  # type: ignore[no-any-return]
        finder = self.context.shared.setdefault(id(centers), Finder(centers, 1, self._choice))
        self._choice = finder.choice
        return finder  # type: ignore[no-any-return]

    def inherit(self, last: "RunCache") -> None:
        self._choice = last._choice
        if last.nbytes <= 1.05 * self.room + _SLACK_BYTES and last.resident is self.resident:
            self.keep(last._kept, last.nbytes)
            self.hints = last.hints

    def has_scratch_room(self, size: float) -> bool:
        return self.scratch is not None and self.scratch.has_room(size)

    def new_arrays(self, size: float) -> tuple[ArrayCache, float]:
        """A place for arrays of this size in all, and the memory that it will take."""
        nbytes = min(self.room, size)
        return ArrayCache(nbytes, self.scratch), nbytes


class Pass(ABC, Generic[Summary]):
    reads = True  # or may have to
    visits_empty_blocks = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if state.get("centers") is not None:
            vars(self)["centers"] = laid_out(state["centers"])

    @staticmethod
    @abstractmethod
    def merge(left: Summary, right: Summary, /) -> Summary:
        """Join the summaries of neighbouring rows, without changing either."""

    def from_cache(self, cache: RunCache) -> Summary | None:
        """The partition's summary, if it can be had without visiting its blocks."""
        return None

    def span(self) -> range | None:
        """The row numbers that matter, if not all."""
        return None

    @abstractmethod
    def visit(self, cache: RunCache, state: Any, block: Block) -> Any:
        """Fold in a block. The state is None for the first."""

    def finish(self, state: Any) -> Summary:
        return state  # type: ignore[no-any-return]


class BlockPass(Pass[Summary]):
    """A pass that looks at each block on its own."""

    @abstractmethod
    def summarize(self, block: Block) -> Summary: ...

    def visit(self, cache: RunCache, state: Summary | None, block: Block) -> Summary:
        summary = self.summarize(block)
        return summary if state is None else self.merge(state, summary)


# An algorithm yields passes and is sent their summaries, so that many runs can share each read.
# The caller holds a summary until the next yield: yielding None frees it before a long step.
Run = Generator[Pass[Any] | None, Any, T]
