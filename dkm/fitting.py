"""What fits in Python share: threads and progress, the fit with its checkpoint, and the result."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dkm import engine, values
from dkm.errors import BusyError
from dkm.jobs import COMPILING, names_a_file, stages
from dkm.jobs.identity import Identity, identify, settings_record
from dkm.jobs.results import build_results
from dkm.jobs.resuming import CheckpointFolder, resume_fit
from dkm.model import Fit
from dkm.monitor import Monitor, current_monitor
from dkm.parameters import threads_of, with_start
from dkm.progress import Display
from dkm.readers import as_paths
from dkm.runtime.machines import limited_threads
from dkm.selection import plot_rows
from dkm.settings import Settings, checked
from dkm.source import Source
from dkm.storage.result import Result
from dkm.storage.workspace import Workspace

_SAMPLE_BYTES = 2**21  # kept in memory until the plots need it
_LABELLING = "Labelling the rows."


@dataclass(frozen=True)
class Fitted:
    data: engine.Dataset
    fits: list[Fit]
    given: Settings  # for the record
    start: Any  # the centres that `given.init` names
    resumed_from: int | None = None


@contextmanager
def fitting(
    estimator: Any,
    X: Any,
    source: Source,
    given: Settings,
    ks: Sequence[int],
    *,
    command: str = "fit",
    sample_rows: int | None = None,
) -> Iterator[Fitted]:
    """A checkpoint lasts until the block has ended, and so has the dataset."""
    folder, monitor = _checkpoint_folder(estimator.checkpoint, X, given), current_monitor()
    job = identify(command, {"k": list(ks)} | settings_record(given), source) if folder else {}
    opening = _opened(estimator, source, given, ks, sample_rows, folder, job)
    with opening as (data, settings, workspace):
        monitor.say(stages.clustering(data))
        if workspace:
            fits, resumed_from = resume_fit(workspace, data, settings, ks, monitor)
        else:
            fits, resumed_from = engine.fit(data, settings, ks, observe=monitor.advance), None
        monitor.say(_LABELLING)
        given = settings if callable(estimator.init) else replace(given, seed=settings.seed)
        yield Fitted(data, fits, given, settings.init, resumed_from)


@contextmanager
def _opened(
    estimator: Any,
    source: Source,
    given: Settings,
    ks: Sequence[int],
    sample_rows: int | None,
    folder: CheckpointFolder | None,
    job: Identity,
) -> Iterator[tuple[engine.Dataset, Settings, Workspace | None]]:
    """With no seed given, it takes that of an unfinished run on the same rows, if none is at work.

    The first read needs a seed, and only that read tells the rows, so a wrong guess costs another.
    """
    earlier = folder.but_for_seed(job) if folder and estimator.random_state is None else []
    while True:
        seeded = replace(given, seed=earlier[0]["seed"]) if earlier else given
        settings = with_start(estimator.init, seeded, source, ks)
        opening = partial(engine.open_dataset, source, settings, ks, sample_rows=sample_rows)
        current_monitor().say(stages.reading(source, settings))
        if folder is None:
            with opening() as data:
                yield data, settings, None
            return
        job = job | {"seed": settings.seed, "init": settings_record(settings)["init"]}
        recall = partial(folder.recall, job)
        with opening(with_fingerprint=True, recall=recall) as data, ExitStack() as stack:
            same_rows = [each for each in earlier if each["values"] == data.fingerprint]
            if same_rows and same_rows[0] is not earlier[0]:
                earlier = same_rows
                continue
            try:
                workspace = stack.enter_context(folder.claimed(job | {"values": data.fingerprint}))
            except BusyError:
                if not earlier:
                    raise
                earlier = same_rows[1:]
                continue
            yield data, settings, workspace
            return


def _checkpoint_folder(
    path: str | os.PathLike[str] | None, X: Any, given: Settings
) -> CheckpointFolder | None:
    if path is None:
        return None
    inputs = [*(as_paths(X) or ()), *(as_paths(given.metadata) or ())]
    inputs += [given.init] * names_a_file(given.init)
    return CheckpointFolder(checked(values.File(), path, "checkpoint"), inputs)


def labelled_result(
    data: engine.Dataset, fit: Fit, given: Settings, started: float, **origin: Any
) -> Result:
    clusters, labels = engine.describe_with_labels(data, fit.model)
    sample = engine.sample(data, rows_for_plots(data.source.n_features, len(clusters.counts)))
    (result,) = build_results(data, [fit], [clusters], sample, given, started, **origin)
    return replace(result, labels=labels, dims=data.source.description.dims)


def rows_for_plots(d: int, k: int) -> int:
    return plot_rows(k, d, _SAMPLE_BYTES)


@contextmanager
def running(estimator: Any, *, fits: bool = False) -> Iterator[None]:
    """On the estimator's threads. If it is verbose, a fit shows progress, as does any long call."""
    monitor = Monitor()
    if estimator.verbose:
        monitor = Display(stays=True) if fits else Display("Labelling the rows")
    with limited_threads(threads_of(estimator.n_jobs)), monitor, compile_notice():
        yield


def compile_notice() -> AbstractContextManager:
    monitor = current_monitor()
    say = monitor.note if monitor.listens else logging.getLogger("dkm").warning
    return engine.on_compile(lambda: say(COMPILING))
