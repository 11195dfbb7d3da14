"""`dkm fit`."""

from dkm.cli.progress import Display
from dkm.cli.request import Request
from dkm.cli.summary import describe_fit, show
from dkm.jobs.fit import check_job, run_job
from dkm.jobs.job import Job
from dkm.storage.result import read_model


def run(request: Request) -> None:
    if request.values.get("dry_run"):
        show_plan(request)
    else:
        fit(request.job())


def fit(job: Job) -> None:
    with Display() as display:
        summary = run_job(job, display)
    show(job, summary, lambda: describe_fit(job, summary, read_model(job.output).cluster_centers))


def show_plan(request: Request) -> None:
    from dkm.cli.dry_run import describe_plan, dry_run

    job = request.job()
    with check_job(job, request.command) as (source, settings):
        plan = dry_run(source, settings, job.ks, job.cluster)
    show(job, plan, lambda: describe_plan(plan))
