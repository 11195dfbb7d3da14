"""Plan the work on a source, and run passes over it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dkm.errors import InputError
from dkm.kernels.base.arrays import padded_width
from dkm.kernels.nearest.lattice import MAX_FEATURES
from dkm.passes.base import Pass
from dkm.passes.partition import Merger, Round, answer
from dkm.passes.reader import Partition
from dkm.passes.reading import Reading
from dkm.runtime.executors import Cluster, Threads, active_client, find_machines
from dkm.runtime.plan import Demand, make_plan
from dkm.storage.source import Source

MAX_CLUSTERS = 1 << 24
# Per centre and feature: sums in pieces and their merge, centres, anchors and lattice copies.
_MODEL_BYTES = 64


def demand_of(source: Source, ks: Sequence[int], sample_size: int) -> Demand:
    """The size of a fit; with no sample, of labelling alone."""
    d = source.n_features
    if d > MAX_FEATURES or max(ks) > MAX_CLUSTERS:
        raise InputError(
            f"dkm takes up to {MAX_FEATURES:,} features and {MAX_CLUSTERS:,} clusters, "
            f"not {d:,} and {max(ks):,}."
        )
    model_bytes = sum(ks) * padded_width(d) * (_MODEL_BYTES if sample_size else _MODEL_BYTES // 4)
    sample_bytes = min(sample_size, source.n_rows) * (source.row_bytes + 24)
    cycles = sum(10 + d / 2 + k * (d + 8) / 64 for k in ks)
    return Demand(
        source.shape,
        source.chunks,
        source.row_bytes,
        source.in_memory,
        int(max(model_bytes, sample_bytes)),
        cycles,
        passes_again=sample_size > 0,
    )


class Runner:
    """Runs passes over a source."""

    def __init__(
        self, source: Source, demand: Demand, memory: int | None, *, local: bool = False
    ) -> None:
        client = None if local else active_client()
        self.source, self.plan = source, make_plan(demand, find_machines(client, memory))
        plan = self.plan if demand.passes_again else replace(self.plan, cache_bytes=0)
        self._executor = (
            Threads(plan, self._split) if client is None else Cluster(plan, self._split, client)
        )
        self._rows_read = 0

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
        answers = self._executor.map_reduce(answer, Round(reading, passes, waiting), merger)
        self._rows_read += answers.rows_read
        return {number: answers.summaries.get(number) for number in passes}

    def close(self) -> None:
        self._executor.close()
