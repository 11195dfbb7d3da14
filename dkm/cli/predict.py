"""`dkm predict`."""

from dkm.cli.progress import Display
from dkm.cli.request import Request
from dkm.cli.summary import describe_labels, show
from dkm.jobs.predict import run_predict


def run(request: Request) -> None:
    job = request.job()
    with Display() as display:
        summary = run_predict(job, request.values["result"], request.values.get("k"), display)
    show(job, summary, lambda: describe_labels(job, summary))
