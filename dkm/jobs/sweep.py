"""A stored sweep: a fit for each k, and the choice among them."""

from typing import Any

from dkm.engine import Dataset
from dkm.jobs.fit import run_job
from dkm.jobs.job import Job, Monitor
from dkm.model import Clusters, Fit
from dkm.selection.choice import choose_k


def run_sweep(job: Job, monitor: Monitor) -> dict[str, Any]:
    def choose(
        data: Dataset, fits: list[Fit], clusters: list[Clusters]
    ) -> tuple[int, dict[str, Any]]:
        monitor.say("Comparing the values of k.")
        outcome = choose_k(data, fits, clusters, job.settings.seed)
        return outcome["best_k"], outcome

    return run_job(job, monitor, choose)
