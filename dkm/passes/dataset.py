"""A source together with the machines that work on it, and what is known about its rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from dkm.kernels.sums.rounders import Summands
from dkm.model import Preparation, Space
from dkm.passes.base import Pass, Run
from dkm.passes.prepared import prepared
from dkm.passes.reading import Reading
from dkm.passes.runner import Runner
from dkm.passes.samples import DrawnRows
from dkm.passes.statistics import Statistics
from dkm.source import Source

T = TypeVar("T")
_SENT_BYTES = 100_000
_PROBES = 6  # every sample has so many rows, whatever k is


@dataclass(frozen=True)
class Dataset:
    """The usable rows of a source, or a random share of them."""

    runner: Runner
    reading: Reading
    statistics: Statistics
    lasting_rows: int  # of the sample: the others are only for the seeding
    unprojected: "Dataset | None" = None  # what is known of the rows before any projection

    @property
    def input(self) -> Source:
        return self.runner.source

    @cached_property
    def source(self) -> Source:
        """The input as it is prepared, which may have other features."""
        return prepared(self.input, self.preparation)

    @property
    def preparation(self) -> Preparation:
        return self.reading.preparation

    @property
    def space(self) -> Space:
        return self.reading.space

    @property
    def n_rows(self) -> int:
        """Exact for all rows, and the expected number for a share."""
        return round(self.statistics.n_rows * self.reading.share)

    @property
    def n_skipped(self) -> int:
        return self.source.n_rows - self.statistics.n_rows

    @property
    def fingerprint(self) -> str:
        return format_fingerprint(self.input, (self.unprojected or self).statistics.fingerprint)

    @property
    def minimum(self) -> np.ndarray:
        return self.statistics.ranges.minimum

    @property
    def maximum(self) -> np.ndarray:
        return self.statistics.ranges.maximum

    @property
    def store_reads(self) -> float:
        return self.runner.store_reads

    @property
    def scratch_reads(self) -> float:
        return self.runner.scratch_reads

    @property
    def block_shape(self) -> tuple[int, ...]:
        return self.runner.plan.block_shape

    @property
    def summands(self) -> Summands:
        found = self.statistics
        return Summands(found.n_rows, found.ranges, found.weight_ranges, self.space)

    @cached_property
    def rounders(self) -> np.ndarray:
        some = self.statistics.sample.take(slice(_PROBES)).rows(self.space)
        return self.summands.sum_rounders(self.source.weighted, some)

    @property
    def sample(self) -> DrawnRows:
        """Rows of positive weight, drawn uniformly in the first pass. So is any prefix."""
        drawn = self.statistics.sample
        count = int(np.searchsorted(drawn.keys, self.reading.share))
        return drawn if count == len(drawn) else drawn.take(slice(count))

    @cached_property
    def some_rows(self) -> np.ndarray | None:
        """A few that are small enough to send with a pass."""
        count = min(256, _SENT_BYTES // int(self.source.row_bytes))
        if self.source.sparse or count < 4:
            return None
        return self.statistics.sample.values[:count].copy()  # type: ignore[no-any-return]

    def is_all(self, prefix: DrawnRows, asked: int) -> bool:
        """Whether so many rows of the sample were asked for that the prefix has all that count."""
        return len(prefix) < asked or len(prefix) == self.statistics.n_rows

    @cached_property
    def values_per_row(self) -> float:
        """How many are not zero, in a few rows. The same for dense and sparse storage."""
        some = self.statistics.sample.take(slice(_PROBES))
        return np.count_nonzero(some.as_centers(Space())) / len(some)

    def share(self, share: float) -> "Dataset":
        return replace(self, reading=replace(self.reading, share=self.reading.share * share))

    def seeded(self) -> "Dataset":
        """The seeding's rows are let go for all shares, so a dataset is seeded only once."""
        self.statistics.shorten_sample(self.lasting_rows)
        return replace(self, reading=replace(self.reading, seeding=False, stash=0.0))

    def from_input(self) -> "Dataset":
        return replace(self, reading=replace(self.reading, from_input=True))

    def run_passes(self, passes: Sequence[Pass[Any]]) -> list[Any]:
        return list(self.runner.run(self.reading, dict(enumerate(passes))).values())

    def run_together(
        self, runs: Sequence[Run[T]], after_round: Callable[[], None] = lambda: None
    ) -> list[T]:
        """Drive algorithms in step, so that each read of the rows serves them all."""
        results: dict[int, T] = {}
        summaries: dict[int, Any] = dict.fromkeys(range(len(runs)))
        asked: dict[int, Pass[Any]] = {}
        while summaries:
            for number in list(summaries):
                try:
                    asked[number] = _next_pass(runs[number], summaries, number)
                except StopIteration as end:
                    results[number] = end.value
            after_round()
            # A run that needs a read waits until all do.
            ready = [number for number, each in asked.items() if not each.reads] or list(asked)
            passes = {number: asked.pop(number) for number in ready}
            summaries = self.runner.run(self.reading, passes, tuple(asked)) if passes else {}
            del passes
        return [results[number] for number in range(len(runs))]


def _next_pass(run: Run[Any], summaries: dict[int, Any], number: int) -> Pass[Any]:
    step = run.send(summaries.pop(number))
    while step is None:
        step = next(run)
    return step


def format_fingerprint(source: Source, total: int) -> str:
    return f"{source.n_rows}x{source.n_features}-{total % 2**64:016x}"
