"""A stored fit or sweep: claim the output, open the data, and do whatever is still to do."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import zarr

from dkm import engine
from dkm.jobs import COMPILING, Job, Monitor, stages
from dkm.jobs.identity import Identity, identify, settings_record
from dkm.jobs.matching import load_start
from dkm.jobs.outputs import JobOutputs, check_written
from dkm.jobs.results import build_results, describe_input, describe_sweep
from dkm.jobs.resuming import resume_fit, saved_preparation
from dkm.model import Clusters, Fit, Model, Preparation
from dkm.readers import open_source
from dkm.runtime.clusters import connect
from dkm.selection import plot_rows, sample_size
from dkm.selection.plot_data import with_plot_data
from dkm.settings import Settings
from dkm.source import Source
from dkm.storage.arrays import LabelSink
from dkm.storage.paths import StoragePath
from dkm.storage.result import Result, subgroup_name
from dkm.storage.result_reading import read_model, stored_ids
from dkm.storage.result_writing import create_sink, write_result


def run_fit(job: Job, monitor: Monitor, command: str = "fit") -> dict[str, Any]:
    """`command` is "fit" or "sweep". Returns the result's summary."""
    started = time.perf_counter()
    engine.check_nearest(job.options.nearest, max(job.ks))
    outputs = JobOutputs(job)
    with (
        outputs.claimed() as temporary,
        open_source(job.input, job.settings, temporary=temporary, keep=job.options.keep) as source,
        ExitStack() as workers,
    ):
        settings, identity = _prepare(outputs, source, command)
        outputs.compare_extras(identity, source)
        with outputs.begun(identity):
            workers.enter_context(running(job, monitor))
            monitor.say(stages.reading(source, settings))
            recall = partial(_earlier_preparation, outputs, identity)
            with engine.open_dataset(
                source,
                settings,
                job.ks,
                with_fingerprint=True,
                temporary=temporary,
                recall=recall,
                nearest=job.options.nearest or 0,
            ) as data:
                identity = identity | {"values": data.fingerprint}
                StoredFit(outputs, data, settings, identity, monitor).complete(started)
        release_unless_grouping(workers, job, monitor)
        if source.kept:
            from dkm.jobs.kept_summary import add_kept_summary

            add_kept_summary(outputs.workspace, source)
        return outputs.finish(identity, source)


def plan_fit(job: Job, command: str) -> dict[str, Any]:
    """Check a job and say how it would run, with no pass over the data and no cluster started."""
    engine.check_nearest(job.options.nearest, max(job.ks))
    outputs, cluster, size = JobOutputs(job), job.cluster, {}
    with open_source(job.input, job.settings, keep=job.options.keep) as source:
        settings, _ = _prepare(outputs, source, command)
        if cluster is not None:
            threads, memory = cluster.worker_size()
            size = {"workers": cluster.workers, "threads": threads, "worker_memory": memory}
        plan = engine.plan(source, settings, job.ks, nearest=job.options.nearest or 0, **size)
        output = outputs.workspace.output
        folder, room = engine.scratch_room(settings, output.parent.path if output.local else None)
        on_workers = cluster or job.options.scheduler or job.options.scheduler_file
        size_of_rows = round(source.n_rows * source.row_bytes)
        if folder and on_workers:
            folder, room = (
                folder if settings.scratch else "each worker's local folder",
                size_of_rows,
            )
        return describe_input(source) | {
            "n_rows": source.n_rows,
            "data_bytes": size_of_rows,
            "k": list(job.ks),
            "cluster": cluster and cluster.type,
            "workers": plan.workers,
            "threads": plan.threads,
            "n_partitions": plan.n_partitions,
            "n_blocks": plan.n_blocks,
            "block_bytes": plan.block_bytes,
            "memory": plan.budget,
            "fits_in_memory": plan.resident,
            "scratch": folder,
            "scratch_bytes": 0 if plan.resident else min(room, size_of_rows),
        }


@contextmanager
def running(job: Job, monitor: Monitor) -> Iterator[None]:
    """On the job's cluster if it has one, with a word to the user if kernels must be compiled."""
    options = job.options
    with (
        connect(options.scheduler, options.scheduler_file, job.cluster, say=monitor.say),
        engine.on_compile(lambda: monitor.note(COMPILING)),
    ):
        yield


def release_unless_grouping(workers: ExitStack, job: Job, monitor: Monitor) -> None:
    """The other extra outputs are written by this process alone."""
    if job.options.grouped:
        monitor.say("Grouping the rows.")
    else:
        workers.close()


def _prepare(outputs: JobOutputs, source: Source, command: str) -> tuple[Settings, Identity]:
    job = outputs.job
    settings = load_start(job.settings, source, job.ks)
    identity = identify(command, {"k": list(job.ks)} | settings_record(settings), source)
    outputs.check(identity, source)
    return settings, identity


def _earlier_preparation(
    outputs: JobOutputs, identity: Identity, fingerprint: str
) -> Preparation | None:
    identity, workspace = identity | {"values": fingerprint}, outputs.workspace
    if outputs.is_done(identity):
        return read_model(workspace.output.url).preparation
    return saved_preparation(workspace, identity)


@dataclass
class StoredFit:
    """Resume or start, label, and write a draft of the result.

    A sweep has a result for each k in a subgroup, its parts, and a copy of the best in the root.
    """

    outputs: JobOutputs
    data: engine.Dataset
    settings: Settings
    identity: Identity
    monitor: Monitor

    def complete(self, started: float) -> None:
        """Do what the output still lacks."""
        outputs = self.outputs
        if not outputs.is_done(self.identity):
            outputs.check_extras(done=False)
            self.publish(started)
        elif names := outputs.lacking_arrays():
            self.add_arrays(names)
        else:
            self.monitor.say(f"{outputs.workspace.output} already holds this job's result.")

    def publish(self, started: float) -> None:
        data, job, command = self.data, self.outputs.job, self.identity["command"]
        fits, resumed_from = self._fit()
        parts = self._create_parts()
        clusters = self._label([*parts.values()] or [self._root], [fit.model for fit in fits])
        count = (sample_size if parts else plot_rows)(max(job.ks), data.source.n_features)
        sample = engine.sample(data, count)
        if parts:
            from dkm.selection.choice import gather

            self.monitor.say("Comparing the values of k.")
            choice = gather(data, fits, clusters, sample, self.settings.seed).choose()
            self._copy_labels_to_root(parts[choice["best_k"]])
        origin = {"start": self.settings.init, "resumed_from": resumed_from}
        built = build_results(data, fits, clusters, sample, job.settings, started, **origin)
        results = with_plot_data(*built)
        root = results[0]
        if parts:
            for part, result in zip(parts.values(), results, strict=True):
                self._write(part, result, {"kind": "part"})
            best = results[job.ks.index(choice["best_k"])]
            root = replace(best, summary=describe_sweep(choice, results))
        self._write(self._root, root, {"kind": command, "job": self.identity})
        self.outputs.publish(self._draft, command)

    def add_arrays(self, names: list[str]) -> None:
        """A finished result gains arrays. Its root gets them last: that marks them as done."""
        workspace = self.outputs.workspace
        self.monitor.say(f"Adding {' and '.join(names)} to {workspace.output}.")
        parts = self._create_parts()
        groups = [*parts.values(), self._root]
        self._label(groups, [read_model(workspace.output.url, k) for k in (*parts, None)])
        workspace.attach(self._draft, [group[name].path for group in groups for name in names])

    @cached_property
    def _draft(self) -> StoragePath:
        return self.outputs.workspace.new_path("draft")

    @cached_property
    def _root(self) -> zarr.Group:
        return self._draft.open_group("w-")

    def _create_parts(self) -> dict[int, zarr.Group]:
        ks = self.outputs.job.ks if self.identity["command"] == "sweep" else ()
        return {k: self._root.create_group(subgroup_name(k)) for k in ks}

    def _fit(self) -> tuple[list[Fit], int | None]:
        """Also returns the iteration that it resumed from."""
        data, outputs = self.data, self.outputs
        outputs.adopt(self.identity)
        self.monitor.say(stages.clustering(data))
        return resume_fit(outputs.workspace, data, self.settings, outputs.job.ks, self.monitor)

    def _label(self, groups: list[zarr.Group], models: list[Model]) -> list[Clusters]:
        self.monitor.say("Writing labels.")
        clusters = engine.describe(
            self.data.from_input(), models, [self._sink(group) for group in groups]
        )
        for group in groups:
            check_written(self._draft, group)
        return clusters

    def _sink(self, group: zarr.Group) -> LabelSink:
        source = self.data.input
        description, digest = source.description, self.identity["coordinates"]
        if group is not self._root:  # the IDs are stored and checked once, in the root, last of all
            kept = {n: c for n, c in description.coordinates.items() if n != description.id_name}
            description, digest = replace(description, coordinates=kept, id_name=None), None
        shapes, options = (source.shape, self.data.block_shape), self.outputs.job.options
        return create_sink(
            group, description, *shapes, options.distances, digest, options.nearest or 0
        )

    def _copy_labels_to_root(self, part: zarr.Group) -> None:
        for array in self._sink(self._root).arrays:
            chunks = f"{array.path}/c"
            (self._draft / part.path / chunks).copy(self._draft / chunks)

    def _write(self, group: zarr.Group, result: Result, attributes: dict[str, Any]) -> None:
        ids = stored_ids(self._root, result.clusters.exemplars)
        write_result(group, replace(result, exemplar_ids=ids), attributes)
