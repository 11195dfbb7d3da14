"""A stored sweep: a result for each k in a subgroup, and a copy of the best in the root."""

from dataclasses import replace
from typing import Any

import zarr

from dkm.jobs.fit import run_job
from dkm.jobs.job import Job, Monitor
from dkm.jobs.run import Run
from dkm.jobs.summary import describe_sweep
from dkm.model import Fit
from dkm.selection import sample_size
from dkm.selection.choice import gather
from dkm.storage.result import Result, subgroup_name


def run_sweep(job: Job, monitor: Monitor) -> dict[str, Any]:
    return run_job(job, monitor, SweepRun)


class SweepRun(Run):
    command = "sweep"

    def _sample_rows(self, k: int, n_features: int) -> int:
        return sample_size(k, n_features)

    def _create_parts(self) -> dict[int, zarr.Group]:
        return {k: self._root.create_group(subgroup_name(k)) for k in self.output.job.ks}

    def _label_and_describe(self, fits: list[Fit]) -> Result:
        parts = self._create_parts()
        clusters = self._label(list(parts.values()), [fit.model for fit in fits])
        self.monitor.say("Comparing the values of k.")
        choice = gather(self.data, fits, clusters, self._sample, self.settings.seed).choose()
        self._copy_labels_to_root(parts[choice["best_k"]])
        results = dict(zip(parts, self._results(fits, clusters), strict=True))
        for k, result in results.items():
            self._write(parts[k], result, {"kind": "part"})
        whole = describe_sweep(choice, [result.summary for result in results.values()])
        return replace(results[choice["best_k"]], summary=whole)

    def _copy_labels_to_root(self, part: zarr.Group) -> None:
        for array in self._sink(self._root).arrays:
            chunks = f"{array.path}/c"
            (self._draft / part.path / chunks).copy(self._draft / chunks)
