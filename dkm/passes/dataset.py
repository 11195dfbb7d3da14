"""A source together with the machines that work on it, and what is known about its rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from dkm.errors import InputError
from dkm.kernels.arrays import padded_width
from dkm.kernels.lattice import MAX_FEATURES
from dkm.model import Space
from dkm.passes.base import Pass, Run
from dkm.passes.blocks import Reading
from dkm.passes.grids import sum_grid
from dkm.passes.partition import Merger, Round, answer
from dkm.passes.picks import Picks
from dkm.passes.reader import Partition
from dkm.passes.statistics import Facts, Statistics
from dkm.runtime.executors import Cluster, Threads, active_client, find_machines
from dkm.runtime.plan import Demand, make_plan
from dkm.settings import Settings
from dkm.storage.source import Source

Result = TypeVar("Result")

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
    cycles = sum(10 + d / 8 + k * (d + 8) / 64 for k in ks)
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


@dataclass(frozen=True)
class Dataset:
    """The usable rows of a source, or a random share of them."""

    runner: Runner
    reading: Reading
    facts: Facts

    @property
    def source(self) -> Source:
        return self.runner.source

    @property
    def space(self) -> Space:
        return self.reading.space

    @property
    def n_rows(self) -> int:
        """Exact for all rows, and the expected number for a share."""
        return round(self.facts.n_rows * self.reading.share)

    @property
    def n_skipped(self) -> int:
        return self.source.n_rows - self.facts.n_rows

    @property
    def fingerprint(self) -> str:
        return format_fingerprint(self.source, self.facts.fingerprint)

    @property
    def minimum(self) -> np.ndarray:
        return self.facts.ranges.minimum[: self.source.n_features]

    @property
    def maximum(self) -> np.ndarray:
        return self.facts.ranges.maximum[: self.source.n_features]

    @property
    def store_reads(self) -> float:
        return self.runner.store_reads

    @property
    def block_shape(self) -> tuple[int, ...]:
        return self.runner.plan.block_shape

    @cached_property
    def grid(self) -> np.ndarray:
        return sum_grid(self.facts, self.space, self.source.weighted)

    @cached_property
    def sample(self) -> Picks:
        """Rows of positive weight, drawn uniformly in the first pass. So is any prefix."""
        drawn = self.facts.sample
        return drawn.take(slice(int(np.searchsorted(drawn.keys, self.reading.share))))

    def is_all(self, prefix: Picks, asked: int) -> bool:
        """Whether so many rows of the sample were asked for that the prefix has all that count."""
        return len(prefix) < asked or len(prefix) == self.facts.n_rows

    @cached_property
    def values_per_row(self) -> float:
        """How many are not zero, in a few rows. The same for dense and sparse storage."""
        some = self.facts.sample.take(slice(6))
        return np.count_nonzero(some.as_centers(Space())) / len(some)

    def share(self, share: float) -> "Dataset":
        return replace(self, reading=replace(self.reading, share=self.reading.share * share))

    def without_stash(self) -> "Dataset":
        return replace(self, reading=replace(self.reading, stash=0.0))

    def run_passes(self, passes: Sequence[Pass[Any]]) -> list[Any]:
        return list(self.runner.run(self.reading, dict(enumerate(passes))).values())

    def run_together(
        self, runs: Sequence[Run[Result]], after_round: Callable[[], None] = lambda: None
    ) -> list[Result]:
        """Drive algorithms in step, so that each read of the rows serves them all."""
        results: dict[int, Result] = {}
        summaries: dict[int, Any] = dict.fromkeys(range(len(runs)))
        asked: dict[int, Pass[Any]] = {}
        while summaries:
            for number in list(summaries):
                try:
                    asked[number] = runs[number].send(summaries.pop(number))
                except StopIteration as end:
                    results[number] = end.value
            after_round()
            # A run that needs a read waits until all do.
            ready = [number for number, each in asked.items() if not each.reads] or list(asked)
            passes = {number: asked.pop(number) for number in ready}
            summaries = self.runner.run(self.reading, passes, tuple(asked)) if passes else {}
        return [results[number] for number in range(len(runs))]


def format_fingerprint(source: Source, total: int) -> str:
    return f"{source.n_rows}x{source.n_features}-{total % 2**64:016x}"


def reading_for(source: Source, settings: Settings, space: Space) -> Reading:
    skip = settings.missing == "skip" or source.declares_nodata
    return Reading(space, settings.seed, skip, space.spherical)


def _first_pass(runner: Runner, reading: Reading, statistics: Statistics) -> Facts:
    facts: Facts | None = runner.run(reading, {0: statistics})[0]
    if facts is None:
        lack = " or no direction" if reading.needs_direction else ""
        raise InputError(f"All {runner.source.n_rows:,} rows have a missing value{lack}.")
    if not len(facts.sample):
        raise InputError("All weights are zero. At least one must be positive.")
    return facts


def _scaled_space(facts: Facts, settings: Settings, d: int) -> Space:
    mean, deviation = facts.mean_and_deviation(d)
    scale = np.where(deviation > 0, deviation, 1.0) if settings.scale == "standardize" else None
    return Space(settings.metric, mean, scale)


@contextmanager
def survey_source(
    source: Source,
    settings: Settings,
    ks: Sequence[int],
    sample_size: int,
    space: Space | None,
    stash: float,
    with_fingerprint: bool,
) -> Iterator[Dataset]:
    """Make the first pass, which yields the space unless it is given."""
    reading = replace(reading_for(source, settings, space or Space(settings.metric)), stash=stash)
    statistics = Statistics(reading, sample_size, with_fingerprint)
    with closing(Runner(source, demand_of(source, ks, sample_size), settings.memory)) as runner:
        if space is None and settings.scale is not None:
            unscaled = replace(reading, needs_direction=False)
            facts = _first_pass(runner, unscaled, replace(statistics, with_moments=True))
            reading = replace(reading, space=_scaled_space(facts, settings, source.n_features))
            if reading.needs_direction:  # which rows have none shows only in the scaled space
                facts = _first_pass(runner, reading, statistics)
        else:
            facts = _first_pass(runner, reading, statistics)
        usable = facts.n_rows / source.n_rows
        yield Dataset(runner, replace(reading, check=usable < 1, usable=usable), facts)
