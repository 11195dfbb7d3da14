"""The work of a stored fit: resume or start, label, write a draft, publish it."""

import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import zarr

from dkm import engine
from dkm.jobs import summary
from dkm.jobs.identity import Identity, settings_record
from dkm.jobs.job import Monitor
from dkm.jobs.output import Output, check_written
from dkm.jobs.starts import drift, starts_from_result
from dkm.model import Clusters, Fit, Model, Progress, Sample
from dkm.selection import plot_rows
from dkm.selection.plot_data import with_plot_data
from dkm.settings import Settings
from dkm.storage.checkpoints import Checkpointer, load_checkpoint
from dkm.storage.labels import LabelSink
from dkm.storage.place import Place
from dkm.storage.result import Result, read_model
from dkm.storage.result_writer import create_sink, stored_ids, write_result


@dataclass
class Run:
    command: ClassVar[str] = "fit"

    output: Output
    data: engine.Dataset
    settings: Settings
    identity: Identity
    monitor: Monitor
    started: float
    resumed_from: int | None = field(default=None, init=False)

    def publish(self) -> None:
        result = self._label_and_describe(self._fit())
        self._write(self._root, result, {"kind": self.command, "job": self.identity})
        self.output.workspace.publish(self._draft, self.command)

    def add_distances(self) -> None:
        """A finished result gains distances. Its root gets them last: that marks them as done."""
        workspace = self.output.workspace
        self.monitor.say(f"Adding distances to {workspace.output}.")
        parts = self._create_parts()
        groups = [*parts.values(), self._root]
        self._label(groups, [read_model(workspace.output.url, k) for k in (*parts, None)])
        workspace.attach(self._draft, [group["distances"].path for group in groups])

    def _create_parts(self) -> dict[int, zarr.Group]:
        """The subgroups that hold results of their own, by k."""
        return {}

    def _label_and_describe(self, fits: list[Fit]) -> Result:
        """Put the labels in the draft. Returns the result that belongs in its root."""
        (fit,) = fits
        (clusters,) = self._label([self._root], [fit.model])
        return self._results([fit], [clusters])[0]

    @cached_property
    def _draft(self) -> Place:
        return self.output.workspace.temporary("draft")

    @cached_property
    def _root(self) -> zarr.Group:
        return self._draft.open_group("w-")

    @cached_property
    def _sample(self) -> Sample:
        count = self._sample_rows(max(self.output.job.ks), self.data.source.n_features)
        return engine.sample(self.data, count)

    def _sample_rows(self, k: int, n_features: int) -> int:
        return plot_rows(k, n_features)

    def _fit(self) -> list[Fit]:
        self.output.adopt(self.identity)
        checkpoint, self.resumed_from = load_checkpoint(self.output.workspace)
        data = self.data
        self.monitor.say(f"Clustering {data.n_rows:,} rows of {data.source.n_features:,} features.")
        if self.resumed_from is not None:
            self.monitor.say(f"Resuming from iteration {self.resumed_from}.")
        with Checkpointer(self.output.workspace) as checkpointer:

            def observe(progress: Progress) -> None:
                checkpointer.offer(progress)
                self.monitor.advance(progress)

            ks = self.output.job.ks
            return engine.fit(data, self.settings, ks, resume=checkpoint, observe=observe)

    def _label(self, groups: list[zarr.Group], models: list[Model]) -> list[Clusters]:
        self.monitor.say("Writing labels.")
        clusters = engine.describe(self.data, models, [self._sink(group) for group in groups])
        for group in groups:
            check_written(self._draft, group)
        return clusters

    def _sink(self, group: zarr.Group) -> LabelSink:
        source = self.data.source
        description = source.description
        if group is not self._root:  # the IDs are stored once
            kept = {n: c for n, c in description.coordinates.items() if n != description.id_name}
            description = replace(description, coordinates=kept, id_name=None)
        distances = self.output.job.options.distances
        return create_sink(group, description, source.shape, self.data.block_shape, distances)

    def _results(self, fits: list[Fit], clusters: list[Clusters]) -> list[Result]:
        given = self.output.job.settings
        seconds = time.perf_counter() - self.started
        shared = summary.describe_input(self.data.source)
        shared |= summary.describe_run(seconds, self.data.store_reads, self.resumed_from)
        results = []
        for fit, found in zip(fits, clusters, strict=True):
            figures = summary.describe_fit(fit, found, self.data.n_skipped) | shared
            if starts_from_result(given.init):
                figures["drift"] = drift(self.settings.init, fit.model)
            results.append(Result(fit, found, figures, settings_record(given), self._sample))
        return with_plot_data(*results)

    def _write(self, group: zarr.Group, result: Result, attributes: dict[str, Any]) -> None:
        ids = stored_ids(self._root, result.clusters.exemplars)
        write_result(group, replace(result, exemplar_ids=ids), attributes)
