"""Plan the work on a source, and run passes over it."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import dask.config
import numpy as np

from dkm.errors import InputError, RowError
from dkm.passes.base import Pass
from dkm.passes.gaps import Gaps
from dkm.passes.partition import Partition, ScratchChoice
from dkm.passes.reading import Reading, SharedChunks
from dkm.passes.rounds import Answers, Round
from dkm.passes.scratch import BYTES_PER_MEMORY_BYTE
from dkm.runtime.cluster_executor import Cluster
from dkm.runtime.executors import MapReduce, Threads
from dkm.runtime.machines import active_client, find_machines
from dkm.runtime.memory import return_free_memory
from dkm.runtime.plan import Demand, Plan, make_plan
from dkm.source import Source

_UNTIDY_BYTES = 64_000_000  # a smaller model leaves too little behind to be worth handing back
_LEAST_INDEX_BYTES = 16_000_000  # of memory, for what is known about the contents of scratch space


@dataclass(frozen=True)
class _Merge:
    """Sent to the tasks that merge, without the passes' centres."""

    by_run: dict[int, Callable[[Any, Any], Any]]

    def __call__(self, left: Answers, right: Answers) -> Answers:
        summaries = left.summaries | right.summaries
        for run in left.summaries.keys() & right.summaries.keys():
            summaries[run] = self.by_run[run](left.summaries[run], right.summaries[run])
        reads = left.rows_read + right.rows_read, left.scratch_bytes + right.scratch_bytes
        return Answers(summaries, *reads, left.checksums | right.checksums, left.gaps + right.gaps)


def temporary_folder(beside_output: str | None = None) -> str:
    return str(
        dask.config.get("temporary-directory", None) or beside_output or tempfile.gettempdir()
    )


def by_blocks(source: Source, plan: Plan) -> Source:
    """The source, as the plan's blocks read it."""
    edges = [*plan.shared_chunks, source.n_rows]
    return cast(Source, SharedChunks(source, edges)) if plan.shared_chunks else source


class Runner:
    """Runs passes over a source."""

    def __init__(
        self,
        source: Source,
        demand: Demand,
        memory: int | None,
        scratch: ScratchChoice = ScratchChoice("none", ""),  # noqa: B008
        *,
        local: bool = False,
    ) -> None:
        self.source, self._scratch = source, scratch
        self._client = None if local else active_client()
        self._machines = find_machines(self._client, memory)
        self.checksums: np.ndarray | None = None  # of each block, from the first pass
        self.gaps = Gaps()  # from the last pass that counted them
        self._rows_read = self._scratch_bytes = 0
        self.plan = make_plan(demand, self._machines)
        self._is_large = demand.model_bytes(1) > self.plan.budget / 4 + _UNTIDY_BYTES
        self._start()

    def _start(self) -> None:
        plan, client = self.plan, self._client
        most = BYTES_PER_MEMORY_BYTE * (plan.budget / 4 + _LEAST_INDEX_BYTES)
        scratch = replace(self._scratch, most_bytes=most / plan.partitions_per_worker)
        part = partial(
            Partition,
            by_blocks(self.source, plan),
            plan.blocks,
            read_ahead=plan.read_ahead,
            scratch=scratch,
        )
        self._executor = Threads(plan, part) if client is None else Cluster(plan, part, client)
        if self.checksums is not None:
            self._executor.remember(self.checksums)

    def replan(self, demand: Demand) -> None:
        """For a job that turns out larger or smaller. Its partitions allow no more threads."""
        machines = replace(self._machines, threads=self.plan.threads)
        old, self.plan = self.plan, make_plan(demand, machines, self.plan)
        self._is_large = demand.model_bytes(1) > self.plan.budget / 4 + _UNTIDY_BYTES
        if self.plan.threads < old.threads:  # each partition holds sums, so there must be fewer
            self.close()
            self._start()

    @property
    def store_reads(self) -> float:
        """Blocks are whole stored chunks, so rows read stand for bytes read."""
        return self._rows_read / self.source.n_rows

    @property
    def scratch_reads(self) -> float:
        return self._scratch_bytes / (self.source.n_rows * self.source.row_bytes)

    def run(
        self, reading: Reading, passes: dict[int, Pass[Any]], waiting: tuple[int, ...] = ()
    ) -> dict[int, Any]:
        merge = _Merge({number: each.merge for number, each in passes.items()})
        limits = self.plan.seeding if reading.seeding else self.plan.iterating
        try:
            job = MapReduce(Round(reading, passes, waiting), merge, limits)
            answers = self._executor.map_reduce(job, self.source.n_rows)
        except RowError as error:
            raise InputError(f"{error}{self.source.locate(error.row)}") from None
        if self.checksums is None and reading.again:
            self.checksums = np.zeros(self.plan.n_blocks, np.int64)
            self.checksums[list(answers.checksums)] = list(answers.checksums.values())
            self._executor.remember(self.checksums)
        # Later passes reuse the same few buffers, unless the budget has nothing to spare for them.
        if (self._is_large and reading.seeding) or not limits.cache_bytes:
            return_free_memory()
        if reading.counts_gaps:
            self.gaps = answers.gaps
        self._rows_read += answers.rows_read
        self._scratch_bytes += answers.scratch_bytes
        return {number: answers.summaries.get(number) for number in passes}

    def close(self) -> None:
        self._executor.close()
