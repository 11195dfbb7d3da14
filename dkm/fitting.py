"""What `KMeans.fit` and `dkm.sweep` share: start, fit, and resume from a checkpoint."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dkm import engine, values
from dkm.jobs import names_a_file, stages
from dkm.jobs.identity import identify, settings_record
from dkm.jobs.resuming import CheckpointFolder, resume_fit
from dkm.model import Fit
from dkm.monitor import current_monitor
from dkm.parameters import with_start
from dkm.readers import as_paths
from dkm.settings import Settings, checked
from dkm.source import Source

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
