"""`dkm fit`."""

from dkm.cli.progress import Display
from dkm.cli.request import Request
from dkm.cli.summary import describe_fit, show
from dkm.jobs.fit import run_job
from dkm.jobs.job import Job
from dkm.storage.result import read_model


def run(request: Request) -> None:
    fit(request.job())


def fit(job: Job) -> None:
    with Display() as display:
        summary = run_job(job, display)
    show(job, summary, lambda: describe_fit(job, summary, read_model(job.output).cluster_centers))
