"""Plan a job, and make its first pass."""

import errno
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from dkm.algorithms.size_bounds import size_bounds
from dkm.engine import components, gaps, memory
from dkm.errors import InputError
from dkm.model import Model, Preparation, Space
from dkm.passes.dataset import Dataset
from dkm.passes.partition import ScratchChoice
from dkm.passes.prepared import prepared
from dkm.passes.reading import Reading, by_survey, reading_for
from dkm.passes.runner import Runner, temporary_folder
from dkm.passes.scratch import open_file, room_in
from dkm.passes.statistics import Statistics, Survey
from dkm.runtime.machines import active_client, find_machines
from dkm.runtime.memory import local_budget, worker_budget
from dkm.runtime.plan import Demand, Machines, Plan, make_plan
from dkm.seeding.base import MANY_CLUSTERS, sample_size
from dkm.seeding.search import LARGEST_SHARE
from dkm.settings import Settings
from dkm.source import Source
from dkm.storage.location import absolute, is_url, redact

Recall = Callable[[str], Preparation | None]
_PROBES = 8


def _runs(source: Source, settings: Settings, ks: Sequence[int]) -> list[int]:
    if max(ks) > source.n_rows:
        raise InputError(
            f"k={max(ks)} is more than the {source.n_rows} rows of the data "
            f"(n_samples={source.n_rows} should be >= n_clusters). Ask for fewer clusters."
        )
    # Skipped rows may yet make room under an upper bound.
    _check_bounds(replace(settings, size_max=settings.size_max and "1x"), source.n_rows, ks)
    components.check_count(settings.pca or 0, source.n_rows, source.n_features)
    return list(ks) * restarts(settings)


def _check_bounds(settings: Settings, n_rows: int, ks: Sequence[int]) -> None:
    for k in ks if settings.bounds_sizes else ():
        size_bounds(settings, n_rows, k)


def restarts(settings: Settings) -> int:
    return 1 if isinstance(settings.init, np.ndarray) else settings.n_init


def searches(settings: Settings) -> bool:
    return isinstance(settings.init, str) and settings.init == "auto"


def _drawn(source: Source, settings: Settings, k: int, sample_rows: int | None) -> tuple[int, int]:
    """Rows to draw in the first pass, and how many of them to keep after the seeding."""
    seeding = sample_size(source, k, settings.init if isinstance(settings.init, str) else "forgy")
    if isinstance(settings.sample, int):  # one more shows where it ends
        seeding, sample_rows = min(seeding, settings.sample + 1), None
    usual = min(10_000, 8_000_000 // source.n_features) if sample_rows is None else sample_rows
    drawn = max(seeding, sample_size(source, k), usual)
    return drawn, drawn if k < MANY_CLUSTERS else max(usual, sample_size(source, 64))


def _demand(
    source: Source,
    preparation: Preparation,
    settings: Settings,
    runs: list[int],
    sample_rows: int | None,
    nearest: int,
    pieces: int | None = None,
) -> Demand:
    """Until the first pass has counted the `pieces` of each sum, they are the usual number."""
    rows = prepared(source, preparation, settings.pca)
    size = _drawn(rows, settings, max(runs), sample_rows)
    pieces = pieces or memory.usual_pieces(rows, settings)
    demand = memory.to_fit(rows, settings, runs, size, pieces)
    demand = components.with_room(demand, source, preparation, settings.pca, sum(runs))
    return memory.with_nearest(demand, nearest)


def plan(
    source: Source,
    settings: Settings,
    ks: Sequence[int],
    *,
    workers: int | None = None,
    threads: int | None = None,
    worker_memory: int | None = None,
    nearest: int = 0,
) -> Plan:
    """How a fit would run here, or on a cluster of the given size. Reads nothing."""
    if workers is None:
        machines = find_machines(active_client(), settings.memory)
    else:
        budget = worker_budget(worker_memory, settings.memory) if worker_memory else settings.memory
        machines = Machines(workers, threads or 1, budget or local_budget() // workers, remote=True)
    preparation = gaps.expected(source, settings, reading_for(source, settings).preparation)
    return make_plan(
        _demand(source, preparation, settings, _runs(source, settings, ks), None, nearest), machines
    )


def _scratch_choice(settings: Settings, temporary: str | None) -> ScratchChoice:
    asked = settings.scratch
    if asked is not None and is_url(asked):
        raise InputError(f"scratch must be a folder on a local disk, not {redact(asked)}.")
    if asked is not None:
        asked = "none" if asked.lower() == "none" else absolute(asked)
    return ScratchChoice(asked, temporary_folder(temporary))


def scratch_room(settings: Settings, temporary: str | None) -> tuple[str | None, int]:
    """The folder of this process's scratch space, if any, and the bytes that it may take."""
    folder = _scratch_choice(settings, temporary).folder()
    return folder, 0 if folder is None else room_in(folder)


def _usable_scratch(settings: Settings, temporary: str | None) -> ScratchChoice:
    """A folder that was asked for must work here. Workers just do without one that does not."""
    choice = _scratch_choice(settings, temporary)
    if choice.asked and (folder := choice.folder()) and active_client() is None:
        try:
            open_file(folder).close()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise InputError(f"Cannot use {folder} for scratch: {error.strerror}.") from None
    return choice


@contextmanager
def open_dataset(
    source: Source,
    settings: Settings,
    ks: Sequence[int],
    *,
    model: Model | None = None,
    sample_rows: int | None = None,
    with_fingerprint: bool = False,
    temporary: str | None = None,
    recall: Recall | None = None,
    nearest: int = 0,
) -> Iterator[Dataset]:
    """Check and survey the rows. Everything that workers keep is freed on leaving.

    `model` is an existing one, for which any number of rows will do. `sample_rows` is
    the most that `sample` will be asked for, if that is known. `temporary` is the job's own folder.
    `recall` gives the components that an earlier run found for rows with this fingerprint.
    `nearest` is how many centres will be written for each row.
    """
    runs = list(ks) if model else _runs(source, settings, ks)
    if model is not None:  # nothing is seeded, scaled or projected anew
        settings = replace(settings, init="forgy", scale=None, pca=None, whiten=False)
    reading = reading_for(source, settings, model)
    reading = replace(reading, again=True, seeding=True, counts_gaps=True)
    if searches(settings) and settings.sample is None:
        reading = replace(reading, stash=LARGEST_SHARE)
    demand = partial(
        _demand, source, settings=settings, runs=runs, sample_rows=sample_rows, nearest=nearest
    )
    expected = demand(gaps.expected(source, settings, reading.preparation))
    runner = Runner(source, expected, settings.memory, _usable_scratch(settings, temporary))
    with closing(runner):
        if model is None and gaps.are_learned(source, settings):
            reading = gaps.learn(runner, settings, reading)
        unprojected = None
        if settings.pca or reading.preparation.components is not None:
            reading, unprojected = _project(
                runner, settings, reading, 0 if model else max(ks), recall
            )
            settings = replace(settings, scale=None)  # which the projection has done
        rows = prepared(source, reading.preparation)
        drawn, lasting = _drawn(rows, settings, max(ks), sample_rows)
        reading, statistics = _survey(runner, settings, Survey(reading, drawn, with_fingerprint))
        gaps.check_skipped(runner, settings, reading, statistics.n_rows, 0 if model else max(ks))
        if model is None:
            _check_bounds(settings, statistics.n_rows, ks)
        usable = statistics.n_rows / source.n_rows
        reading = replace(reading, check=usable < 1, usable=usable, counts_gaps=False)
        data = Dataset(runner, reading, statistics, lasting, unprojected)
        if unprojected or len(data.rounders) != memory.usual_pieces(rows, settings):
            runner.replan(demand(reading.preparation, pieces=len(data.rounders)))
        yield data


def _project(
    runner: Runner, settings: Settings, reading: Reading, k: int, recall: Recall | None
) -> tuple[Reading, Dataset]:
    """Survey the rows before their projection, and find the components unless a model has them."""
    preparation, fitting = reading.preparation, bool(settings.pca)
    wide = replace(reading, space=Space(), needs_direction=False, stash=0.0)
    wide = replace(wide, preparation=preparation.unprojected, from_input=not fitting)
    statistics = _first_pass(runner, wide, Survey(wide, _PROBES, recall is not None, fitting))
    gaps.check_skipped(runner, settings, wide, statistics.n_rows, k)
    usable = statistics.n_rows / runner.source.n_rows
    wide = replace(wide, check=usable < 1, usable=usable, counts_gaps=False)
    data = Dataset(runner, wide, statistics, _PROBES)
    if settings.pca:
        earlier = recall(data.fingerprint) if recall else None
        preparation = earlier or components.with_components(data, settings, settings.pca)
    return replace(reading, preparation=preparation), data


def _survey(runner: Runner, settings: Settings, survey: Survey) -> tuple[Reading, Statistics]:
    """Also returns how to read the rows from now on, which depends on their scaling."""
    reading = survey.reading
    if settings.scale is None:
        return reading, _first_pass(runner, reading, survey)
    unscaled = replace(reading, needs_direction=False)
    statistics = _first_pass(runner, unscaled, replace(survey, with_moments=True))
    reading = replace(reading, space=_scaled_space(statistics, settings))
    if reading.needs_direction:  # which rows have none shows only in the scaled space
        statistics = _first_pass(runner, reading, survey)
    return reading, statistics


def _first_pass(runner: Runner, reading: Reading, survey: Survey) -> Statistics:
    statistics: Statistics | None = runner.run(
        replace(reading, is_ordinary=by_survey), {0: survey}
    )[0]
    if statistics is None:
        lack = " or no direction" if reading.needs_direction else ""
        cause = gaps.blame(runner.source, reading.preparation, runner.gaps)
        raise InputError(f"All {runner.source.n_rows:,} rows have a missing value{lack}.{cause}")
    if not len(statistics.sample):
        raise InputError("All weights are zero. At least one must be positive.")
    return statistics


def _scaled_space(statistics: Statistics, settings: Settings) -> Space:
    mean, deviation = statistics.mean_and_deviation(len(statistics.ranges.minimum))
    scale = np.where(deviation > 0, deviation, 1.0) if settings.scale == "standardize" else None
    return Space(settings.metric, mean, scale)
