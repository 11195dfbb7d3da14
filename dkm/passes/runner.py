"""Plan the work on a source, and run passes over it."""

from dataclasses import replace
from typing import Any

import numpy as np

from dkm.errors import InputError, RowError
from dkm.passes.base import Pass
from dkm.passes.partition import Merger, Round, answer
from dkm.passes.reader import Partition
from dkm.passes.reading import Reading
from dkm.runtime.allocator import return_free_memory
from dkm.runtime.executors import Cluster, Threads, active_client, find_machines
from dkm.runtime.plan import Demand, Plan, make_plan
from dkm.source import Source

_UNTIDY_BYTES = 64_000_000  # a smaller model leaves too little behind to be worth handing back


class Runner:
    """Runs passes over a source."""

    def __init__(
        self, source: Source, demand: Demand, memory: int | None, *, local: bool = False
    ) -> None:
        self.source, self._client = source, None if local else active_client()
        self._machines = find_machines(self._client, memory)
        self._start(make_plan(demand, self._machines), demand)
        self._rows_read = 0
        self.checksums: np.ndarray | None = None  # of each block, from the first pass

    def _start(self, plan: Plan, demand: Demand) -> None:
        self.plan, self._is_large = plan, demand.model_bytes(1) > plan.budget / 4 + _UNTIDY_BYTES
        plan = plan if demand.passes_again else replace(plan, cache_bytes=0)
        client = self._client
        self._executor = (
            Threads(plan, self._split) if client is None else Cluster(plan, self._split, client)
        )

    def replan(self, demand: Demand) -> None:
        """Make room for a job that turns out larger, at the cost of what has been cached."""
        plan = make_plan(demand, self._machines, self.plan)
        if plan.threads < self.plan.threads or plan.cache_bytes < 0.95 * self.plan.cache_bytes:
            self.close()
            self._start(plan, demand)

    def _split(self, count: int) -> list[Partition]:
        blocks = self.plan.blocks
        return [
            Partition(self.source, blocks, run, self.plan.read_ahead) for run in blocks.runs(count)
        ]

    @property
    def store_reads(self) -> float:
        """Blocks are whole stored chunks, so rows read stand for bytes read."""
        return self._rows_read / self.source.n_rows

    def run(
        self, reading: Reading, passes: dict[int, Pass[Any]], waiting: tuple[int, ...] = ()
    ) -> dict[int, Any]:
        merger = Merger({number: each.merge for number, each in passes.items()})
        request = Round(reading, passes, waiting, self.checksums)
        try:
            answers = self._executor.map_reduce(answer, request, merger)
        except RowError as error:
            raise InputError(f"{error}{self.source.locate(error.row)}") from None
        if self.checksums is None:
            self.checksums = np.zeros(self.plan.n_blocks, np.int64)
            self.checksums[list(answers.checksums)] = list(answers.checksums.values())
        if self._is_large:
            return_free_memory()
        self._rows_read += answers.rows_read
        return {number: answers.summaries.get(number) for number in passes}

    def close(self) -> None:
        self._executor.close()
