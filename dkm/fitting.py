"""What fits in Python share: threads and progress, the fit with its checkpoint, and the result."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dkm import engine, values
from dkm.jobs import COMPILING, names_a_file, stages
from dkm.jobs.identity import identify, settings_record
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
    folder, job = _checkpoint_folder(estimator.checkpoint, X, given), {}
    if folder:
        job = identify(command, {"k": list(ks)} | settings_record(given), source)
        if estimator.random_state is None and (seed := folder.seed_of(job)) is not None:
            given = replace(given, seed=seed)
    settings = with_start(estimator.init, given, source, ks)
    given = settings if callable(estimator.init) else given
    opening = partial(engine.open_dataset, source, settings, ks, sample_rows=sample_rows)
    (monitor := current_monitor()).say(stages.reading(source, settings))
    if folder is None:
        with opening() as data:
            monitor.say(stages.clustering(data))
            fits = engine.fit(data, settings, ks, observe=monitor.advance)
            monitor.say(_LABELLING)
            yield Fitted(data, fits, given, settings.init)
        return
    job |= {"seed": settings.seed, "init": settings_record(settings)["init"]}
    with (
        opening(with_fingerprint=True, recall=partial(folder.recall, job)) as data,
        folder.claimed(job | {"values": data.fingerprint}) as workspace,
    ):
        monitor.say(stages.clustering(data))
        fits, resumed_from = resume_fit(workspace, data, settings, ks, monitor)
        monitor.say(_LABELLING)
        yield Fitted(data, fits, given, settings.init, resumed_from)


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
