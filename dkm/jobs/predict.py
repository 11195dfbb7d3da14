"""Stored labels for new data, from a fitted model, in one read."""

import time
from contextlib import ExitStack
from functools import partial
from typing import Any

from dkm import engine
from dkm.errors import InputError
from dkm.jobs import Job, Monitor
from dkm.jobs.areas import area_adder
from dkm.jobs.centers import names_centers, read_centers
from dkm.jobs.fit import release_unless_grouping, running
from dkm.jobs.identity import Identity, identify, settings_record
from dkm.jobs.matching import open_for_model
from dkm.jobs.outputs import JobOutputs, check_written
from dkm.jobs.results import describe_cost, describe_input, given_result
from dkm.model import Model
from dkm.settings import DATA, FILLINGS, Settings
from dkm.source import Source
from dkm.storage.coordinates import digest
from dkm.storage.location import absolute, reaching, redact
from dkm.storage.paths import StoragePath
from dkm.storage.result import Result
from dkm.storage.result_reading import read_result
from dkm.storage.result_writing import create_sink, write_attributes, write_counts


def run_predict(
    job: Job, model_path: str, k: int | None, monitor: Monitor, metric: str | None = None
) -> dict[str, Any]:
    """Label the job's input with a stored model, or a file of centres. Returns the summary."""
    started = time.perf_counter()
    with reaching(f"Cannot read {model_path}"):
        trained = _read_trained(model_path, k, metric)
    model = trained.fit.model
    engine.check_nearest(job.options.nearest, len(model.centers))
    outputs = JobOutputs(job, model_path)
    with (
        outputs.claimed() as temporary,
        open_for_model(
            job.input, job.settings, trained, temporary=temporary, keep=job.options.keep
        ) as source,
        ExitStack() as workers,
    ):
        identity = _identify(job, model, source)
        outputs.check(identity, source)
        outputs.compare_extras(identity, source, model)
        # Only the labelling pass tells whether the values are those of a finished result.
        draft = outputs.workspace.new_path("draft")
        workers.enter_context(running(job, monitor))
        labelled = _label(job, source, trained, draft, identity["coordinates"], monitor)
        identity |= {"values": labelled.fingerprint}
        if not outputs.is_done(identity):
            outputs.check_extras(done=False)
            group = draft.open_group("r+")
            write_counts(group, model, labelled.counts)
            figures = _describe(labelled, trained, source, time.perf_counter() - started)
            attributes = {
                "kind": "labels",
                "job": identity,
                "settings": _settings_used(job.settings, trained),
                "summary": area_adder(source)(figures) | {"model": redact(absolute(model_path))},
            }
            write_attributes(group, attributes)
            outputs.publish(draft, "labels")
        elif names := outputs.lacking_arrays():
            outputs.workspace.attach(draft, names)
        else:
            monitor.say(f"{outputs.workspace.output} already holds these labels.")
        release_unless_grouping(workers, job, monitor)
        return outputs.finish(identity, source, model)


def _read_trained(path: str, k: int | None, metric: str | None) -> Result:
    if names_centers(path):
        centers, names = read_centers(path)
        if k not in (None, len(centers)):
            raise InputError(f"{redact(path)} has {len(centers):,} centres, not {k:,}.")
        settings = Settings(metric=metric or Settings.metric)
        return given_result(engine.given_model(centers, settings.metric, names), settings)
    trained = read_result(path, k)
    if metric not in (None, own := trained.fit.model.space.metric):
        raise InputError(
            f"{redact(path)} was fitted with the {own} metric, and predicts with no other. "
            "Leave out --metric."
        )
    return trained


def _label(
    job: Job,
    source: Source,
    trained: Result,
    draft: StoragePath,
    coordinates: str,
    monitor: Monitor,
) -> engine.Labelled:
    group, nearest = draft.open_group("w-"), job.options.nearest or 0
    make_sink = partial(create_sink, group, source.description, source.shape)
    make_sink = partial(
        make_sink, distances=job.options.distances, expected=coordinates, nearest=nearest
    )
    monitor.say(f"Labelling {source.n_rows:,} rows.")
    labelled = engine.label(
        source, trained.fit.model, job.settings, make_sink, trained.clusters, nearest
    )
    check_written(draft, group)
    return labelled


def _settings_used(settings: Settings, trained: Result) -> dict[str, Any]:
    """A model that fills gaps does so unless another way of filling them is asked for."""
    record = settings_record(settings, (DATA,))
    if trained.fit.model.preparation.fills and settings.missing not in FILLINGS:
        del record["missing"]
    return trained.settings | record


def _identify(job: Job, model: Model, source: Source) -> Identity:
    space = model.space
    record = {"model": f"{space.metric} {digest(model.centers, space.offset, space.scale)}"}
    record["model"] += model.preparation.digest
    if prices := model.for_new_rows().prices:
        record["model"] += digest(prices.values)
    return identify("predict", record | settings_record(job.settings, (DATA,)), source)


def _describe(
    labelled: engine.Labelled, trained: Result, source: Source, seconds: float
) -> dict[str, Any]:
    return {
        **{key: trained.summary[key] for key in ("k", "n_iter", "converged", "stop_reason")},
        "n_rows": int(labelled.n_rows),
        "n_skipped": int(labelled.n_skipped),
        "inertia": float(labelled.inertia),
        "counts": labelled.counts.tolist(),
        "cautions": labelled.cautions,
        **describe_input(source, labelled.gaps),
        **describe_cost(seconds, labelled.store_reads, 0.0, None),
    }
