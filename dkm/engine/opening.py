"""Plan a job, and make its first pass."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from dkm.errors import InputError
from dkm.model import Space
from dkm.passes.dataset import Dataset, demand_of, survey_source
from dkm.runtime.budget import local_budget, worker_budget
from dkm.runtime.executors import active_client, find_machines
from dkm.runtime.plan import Machines, Plan, make_plan
from dkm.seeding.request import sample_size
from dkm.seeding.search import LARGEST_SHARE
from dkm.settings import Settings
from dkm.storage.source import Source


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
    demand = demand_of(source, _runs(source, settings, ks), size)
    return make_plan(demand, machines)


def open_dataset(
    source: Source,
    settings: Settings,
    ks: Sequence[int],
    *,
    space: Space | None = None,
    sample_rows: int | None = None,
    with_fingerprint: bool = False,
) -> AbstractContextManager[Dataset]:
    """Check and survey the rows. Everything that workers keep is freed on leaving.

    `space` is that of an existing model, for which any number of rows will do. `sample_rows` is
    the most that `sample` will be asked for, if that is known.
    """
    runs = list(ks) if space else _runs(source, settings, ks)
    if space is not None:
        settings = replace(settings, init="forgy")  # nothing will be seeded
    stash = LARGEST_SHARE if searches(settings) and settings.sample is None else 0.0
    drawn = _drawn(source, settings, max(ks), sample_rows)
    return survey_source(source, settings, runs, drawn, space, stash, with_fingerprint)
