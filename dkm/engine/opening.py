"""Plan a job, and make its first pass."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from dkm.engine import memory
from dkm.errors import InputError
from dkm.model import Space
from dkm.passes.dataset import Dataset
from dkm.passes.reading import Reading, by_survey, reading_for
from dkm.passes.runner import Runner
from dkm.passes.statistics import Facts, Statistics
from dkm.runtime.budget import local_budget, worker_budget
from dkm.runtime.executors import active_client, find_machines
from dkm.runtime.plan import Machines, Plan, make_plan
from dkm.seeding.request import sample_size
from dkm.seeding.search import LARGEST_SHARE
from dkm.settings import Settings
from dkm.source import Source


def _runs(source: Source, settings: Settings, ks: Sequence[int]) -> list[int]:
    if max(ks) > source.n_rows:
        raise InputError(
            f"k={max(ks)} is more than the {source.n_rows} rows of the data "
            f"(n_samples={source.n_rows}). Ask for fewer clusters."
        )
    return list(ks) * restarts(settings)


def restarts(settings: Settings) -> int:
    return settings.n_init if isinstance(settings.init, str) else 1


def searches(settings: Settings) -> bool:
    return isinstance(settings.init, str) and settings.init == "auto"


def _drawn(source: Source, settings: Settings, k: int, sample_rows: int | None) -> int:
    """Rows to draw in the first pass. Of a counted sample, one more shows where it ends."""
    usual = max(sample_size(source, k), min(10_000, 8_000_000 // source.n_features))
    seeding = sample_size(source, k, settings.init if isinstance(settings.init, str) else "forgy")
    if isinstance(settings.sample, int):
        return max(min(seeding, settings.sample + 1), usual)
    return max(seeding, sample_size(source, k), usual if sample_rows is None else sample_rows)


def plan(
    source: Source,
    settings: Settings,
    ks: Sequence[int],
    *,
    workers: int | None = None,
    threads: int | None = None,
    worker_memory: int | None = None,
) -> Plan:
    """How a fit would run here, or on a cluster of the given size. Reads nothing."""
    if workers is None:
        machines = find_machines(active_client(), settings.memory)
    else:
        budget = worker_budget(worker_memory, settings.memory) if worker_memory else settings.memory
        machines = Machines(workers, threads or 1, budget or local_budget() // workers, remote=True)
    size = _drawn(source, settings, max(ks), None)
    runs, pieces = _runs(source, settings, ks), memory.usual_pieces(source, settings)
    return make_plan(memory.to_fit(source, settings, runs, size, pieces), machines)


@contextmanager
def open_dataset(
    source: Source,
    settings: Settings,
    ks: Sequence[int],
    *,
    space: Space | None = None,
    sample_rows: int | None = None,
    with_fingerprint: bool = False,
) -> Iterator[Dataset]:
    """Check and survey the rows. Everything that workers keep is freed on leaving.

    `space` is that of an existing model, for which any number of rows will do. `sample_rows` is
    the most that `sample` will be asked for, if that is known.
    """
    runs = list(ks) if space else _runs(source, settings, ks)
    if space is not None:
        settings = replace(settings, init="forgy", scale=None)  # nothing is seeded or scaled anew
    reading = reading_for(source, settings, space or Space(settings.metric))
    if searches(settings) and settings.sample is None:
        reading = replace(reading, stash=LARGEST_SHARE)
    drawn = _drawn(source, settings, max(ks), sample_rows)
    demand = partial(memory.to_fit, source, settings, runs, drawn)
    pieces = memory.usual_pieces(source, settings)
    with closing(Runner(source, demand(pieces), settings.memory)) as runner:
        reading, facts = _survey(runner, settings, Statistics(reading, drawn, with_fingerprint))
        usable = facts.n_rows / source.n_rows
        data = Dataset(runner, replace(reading, check=usable < 1, usable=usable), facts)
        if len(data.grid) > pieces:
            runner.replan(demand(len(data.grid)))
        yield data


def _survey(runner: Runner, settings: Settings, statistics: Statistics) -> tuple[Reading, Facts]:
    """Also returns how to read the rows from now on, which depends on their scaling."""
    reading = statistics.reading
    if settings.scale is None:
        return reading, _first_pass(runner, reading, statistics)
    unscaled = replace(reading, needs_direction=False)
    facts = _first_pass(runner, unscaled, replace(statistics, with_moments=True))
    reading = replace(reading, space=_scaled_space(facts, settings, runner.source.n_features))
    if reading.needs_direction:  # which rows have none shows only in the scaled space
        facts = _first_pass(runner, reading, statistics)
    return reading, facts


def _first_pass(runner: Runner, reading: Reading, statistics: Statistics) -> Facts:
    facts: Facts | None = runner.run(replace(reading, is_ordinary=by_survey), {0: statistics})[0]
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
