"""A partition, and what it keeps between passes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dkm.passes.base import RunCache
from dkm.passes.blocks import Block, SpilledBlock, size_of
from dkm.passes.gaps import Gaps
from dkm.passes.reading import Reading
from dkm.passes.scratch import Scratch, ScratchError
from dkm.runtime.executors import TaskContext
from dkm.runtime.memory import return_free_memory
from dkm.runtime.plan import Blocks, cut_evenly
from dkm.source import Source

_MOST_DAMAGE = 3  # times, after which a partition does without scratch space


@dataclass(frozen=True)
class ScratchChoice:
    asked: str | None  # a folder, or "none"
    temporary: str  # the folder for a job that runs in one process
    most_bytes: float = np.inf  # for one partition

    def folder(self, worker_folder: str | None = None) -> str | None:
        return None if self.asked == "none" else self.asked or worker_folder or self.temporary


@dataclass(frozen=True)
class Partition:
    source: Source
    blocks: Blocks
    numbers: range  # of its blocks
    read_ahead: bool
    scratch: ScratchChoice

    def split(self, count: int) -> list["Partition"]:
        return [replace(self, numbers=run) for run in cut_evenly(self.numbers, count)]

    def to_send(self) -> tuple["Partition", dict[Any, Any]]:
        source = self.source.restrict(self.blocks.hull(self.numbers))
        return replace(self, source=source), source.dependencies()

    def arrived(self, results: dict[Any, Any]) -> "Partition":
        return replace(self, source=self.source.resolve(results)) if results else self


@dataclass(frozen=True)
class Resident:
    """Rows that stay in memory; `blocks` is None for a share that proved too large."""

    blocks: list[Block] | None
    nbytes: int = 0


class PartitionCache:
    """What a partition keeps between passes. Rows are kept by the share of them that was read."""

    def __init__(self, partition: Partition, context: TaskContext) -> None:
        self.partition = partition
        self.boxes = {number: partition.blocks.box(number) for number in partition.numbers}
        self.n_rows = sum(map(size_of, self.boxes.values()))
        self.reading: Reading | None = None
        self.resident: dict[float, Resident] = {}
        self.spilled: dict[float, dict[int, SpilledBlock]] = {}
        self.runs: dict[int, RunCache] = {}
        self.settled: tuple[list[int], int] | None = None  # resident rows' runs and allowance
        self.last: Block | None = None  # for passes that work along the rows
        self.checksums: dict[int, int] = {}  # kept, as Dask may run the first pass here again
        self.with_gaps: dict[int, Block | SpilledBlock] = {}  # kept as read, until next wanted
        self.gaps, self.counted = Gaps(), set[int]()  # and the blocks that they are of
        self._folder, self._damage = partition.scratch.folder(context.worker_folder), 0
        self.scratch = self._new_scratch()
        self._kept_bytes = 0.0

    def _new_scratch(self) -> Scratch | None:
        usable = self._folder is not None and self._damage < _MOST_DAMAGE
        return Scratch(str(self._folder), self.partition.scratch.most_bytes) if usable else None

    @property
    def held_bytes(self) -> int:
        return sum(resident.nbytes for resident in self.resident.values())

    def follow(self, reading: Reading) -> None:
        """Forget what is out of date. Rows outlive a change of space that leaves them usable."""
        before, self.reading = self.reading, reading
        if (
            before is None
            or before.keeps_gaps != reading.keeps_gaps
            or before.needs_direction != reading.needs_direction
            or before.preparation.digest != reading.preparation.digest
        ):
            self.with_gaps = self._all_blocks() if before and before.keeps_gaps else {}
            self.resident, self.spilled = {}, {}
            self.gaps, self.counted = Gaps(), set()
        elif (before.space.offset is None) != (reading.space.offset is None):
            for blocks in filter(None, (resident.blocks for resident in self.resident.values())):
                blocks[:] = [replace(block, space=reading.space) for block in blocks]
        elif before.share == reading.share:
            return
        self.runs, self.last = {}, None

    def _all_blocks(self) -> dict[int, Block | SpilledBlock]:
        resident = self.resident.get(1.0, Resident(None)).blocks or ()
        return {**self.spilled.get(1.0, {}), **{block.number: block for block in resident}}

    def tidy(self) -> None:
        """Out of core, hand back the memory of caches that have ended: it is in small pieces."""
        last = self._kept_bytes
        self._kept_bytes = self.held_bytes + sum(run.nbytes for run in self.runs.values())
        if self._kept_bytes < last and self.resident.get(1.0, Resident(None)).blocks is None:
            return_free_memory()

    def recover(self, error: ScratchError) -> None:
        """Runs may have been left half updated."""
        self.runs = {}
        if error.damaged:
            self._damage += 1
            self.spilled, self.with_gaps, self.scratch = {}, {}, self._new_scratch()
