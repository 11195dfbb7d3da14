"""A stored fit or sweep: claim the output, resume or start, label, publish."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import zarr

from dkm import engine
from dkm.jobs import summary
from dkm.jobs.identity import Identity, identify, settings_record
from dkm.jobs.job import COMPILING, Job, Monitor
from dkm.jobs.output import Output, check_written
from dkm.jobs.starts import drift, load_start, starts_from_result
from dkm.model import Clusters, Fit, Progress
from dkm.runtime.clusters import connect
from dkm.selection import sample_size
from dkm.settings import Settings
from dkm.storage.checkpoints import Checkpointer, load_checkpoint
from dkm.storage.labels import LabelSink
from dkm.storage.place import Place
from dkm.storage.result import Result, read_model, subgroup_name
from dkm.storage.result_writer import create_sink, stored_ids, write_result
from dkm.storage.source import Source
from dkm.storage.sources import open_source

# Picks k for a sweep. Returns it, with what the summary should say about the choice.
Choose = Callable[[engine.Dataset, list[Fit], list[Clusters]], tuple[int, dict]]


def run_job(job: Job, monitor: Monitor, choose: Choose | None = None) -> dict[str, Any]:
    """Run a fit, or a sweep if there is a way to `choose` k. Returns the result's summary."""
    started = time.perf_counter()
    output = Output(job)
    with (
        output.claimed() as scratch,
        open_source(job.input, job.settings, scratch=scratch) as source,
    ):
        settings, identity = _prepare(output, source, "fit" if choose is None else "sweep")
        with (
            output.begun(identity),
            running(job, monitor),
            engine.open_dataset(source, settings, job.ks, with_fingerprint=True) as data,
        ):
            identity = identity | {"values": data.fingerprint}
            run = _Run(output, data, settings, identity, monitor, started)
            if not output.is_done(identity):
                run.publish(choose)
            elif output.lacks_distances():
                run.add_distances(sweep=choose is not None)
            else:
                monitor.say(f"{output.workspace.output} already holds this job's result.")
        return output.finish(identity)


@contextmanager
def check_job(job: Job, command: str = "fit") -> Iterator[tuple[Source, Settings]]:
    """Check what can be checked without a pass over the data, and write nothing."""
    output = Output(job)
    with open_source(job.input, job.settings) as source:
        yield source, _prepare(output, source, command)[0]


@contextmanager
def running(job: Job, monitor: Monitor) -> Iterator[None]:
    """On the job's cluster if it has one, with a word to the user if kernels must be compiled."""
    options = job.options
    compiling: AbstractContextManager = engine.on_compile(lambda: monitor.say(COMPILING))
    with (
        connect(options.scheduler, options.scheduler_file, job.cluster, say=monitor.say),
        compiling,
    ):
        yield


def _prepare(output: Output, source: Source, command: str) -> tuple[Settings, Identity]:
    job = output.job
    settings = load_start(job.settings, source, job.ks)
    identity = identify(command, {"k": list(job.ks)} | settings_record(settings), source)
    output.check(identity, source)
    return settings, identity


@dataclasses.dataclass
class _Run:
    output: Output
    data: engine.Dataset
    settings: Settings
    identity: Identity
    monitor: Monitor
    started: float

    def publish(self, choose: Choose | None) -> None:
        fits, resumed_from = self._fit()
        draft = self.output.workspace.temporary("draft")
        root = draft.open_group("w-")
        groups = [root]
        if choose is not None:
            groups = [root.create_group(subgroup_name(k)) for k in self.output.job.ks]
        clusters = self._label(draft, groups, [fit.model for fit in fits], ids=choose is None)
        best, choice = (0, {}) if choose is None else choose(self.data, fits, clusters)
        results = self._results(fits, clusters, resumed_from)
        if choose is not None:
            chosen = self.output.job.ks.index(best)
            self._copy_labels(draft, groups[chosen], root)
            for group, result in zip(groups, results, strict=True):
                part = dataclasses.replace(result, sample=None)  # the root holds it for all
                self._write(group, part, root, {"kind": "part"})
            run = summary.describe_run(self._seconds(), self.data.store_reads, resumed_from)
            whole = {"best_k": best, "results": [r.summary for r in results]} | run | choice
            results = [dataclasses.replace(results[chosen], summary=whole)]
        kind = self.identity["command"]
        self._write(root, results[0], root, {"kind": kind, "job": self.identity})
        self.output.workspace.publish(draft, kind)

    def add_distances(self, sweep: bool) -> None:
        """A finished result gains distances. Its root gets them last: that marks them as done."""
        workspace = self.output.workspace
        self.monitor.say(f"Adding distances to {workspace.output}.")
        draft = workspace.temporary("draft")
        root = draft.open_group("w-")
        best = len(read_model(workspace.output.url).centers)
        ks = {f"{subgroup_name(k)}/": k for k in self.output.job.ks if sweep} | {"": best}
        groups = [root.create_group(prefix.rstrip("/")) if prefix else root for prefix in ks]
        models = [read_model(workspace.output.url, k) for k in ks.values()]
        self._label(draft, groups, models, ids=not sweep)
        workspace.attach(draft, [f"{prefix}distances" for prefix in ks])

    def _fit(self) -> tuple[list[Fit], int | None]:
        self.output.adopt(self.identity)
        checkpoint, resumed_from = load_checkpoint(self.output.workspace)
        data = self.data
        self.monitor.say(f"Clustering {data.n_rows:,} rows of {data.source.n_features:,} features.")
        if resumed_from is not None:
            self.monitor.say(f"Resuming from iteration {resumed_from}.")
        with Checkpointer(self.output.workspace) as checkpointer:

            def observe(progress: Progress) -> None:
                checkpointer.offer(progress)
                self.monitor.advance(progress)

            ks = self.output.job.ks
            fits = engine.fit(data, self.settings, ks, resume=checkpoint, observe=observe)
        return fits, resumed_from

    def _label(self, draft: Place, groups: list, models: list, ids: bool) -> list[Clusters]:
        self.monitor.say("Writing labels.")
        sinks = [self._sink(group, ids) for group in groups]
        clusters = engine.describe(self.data, models, sinks)
        for group in groups:
            check_written(draft, group)
        return clusters

    def _sink(self, group: zarr.Group, ids: bool) -> LabelSink:
        source = self.data.source
        description = source.description
        if not ids:  # a sweep stores them once, in its root
            kept = {n: c for n, c in description.coordinates.items() if n != description.id_name}
            description = dataclasses.replace(description, coordinates=kept, id_name=None)
        distances = self.output.job.options.distances
        return create_sink(group, description, source.shape, self.data.block_shape, distances)

    def _copy_labels(self, draft: Place, group: zarr.Group, root: zarr.Group) -> None:
        for array in self._sink(root, ids=True).arrays:
            (draft / group.path / array.path / "c").copy(draft / array.path / "c")

    def _results(self, fits: list, clusters: list, resumed_from: int | None) -> list[Result]:
        data, job = self.data, self.output.job
        sample = engine.sample(data, sample_size(max(job.ks), data.source.n_features))
        shared = summary.describe_input(data.source)
        shared |= summary.describe_run(self._seconds(), data.store_reads, resumed_from)
        results = []
        for fit, found in zip(fits, clusters, strict=True):
            figures = summary.describe_fit(fit, found, data.n_skipped) | shared
            if starts_from_result(job.settings.init):
                figures["drift"] = drift(self.settings.init, fit.model)
            results.append(Result(fit, found, figures, settings_record(job.settings), sample))
        return results

    def _write(self, group: zarr.Group, result: Result, root: zarr.Group, attributes: dict) -> None:
        ids = stored_ids(root, result.clusters.exemplars)
        write_result(group, dataclasses.replace(result, exemplar_ids=ids), attributes)

    def _seconds(self) -> float:
        return time.perf_counter() - self.started
