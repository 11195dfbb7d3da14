"""`dkm convert`."""

from dkm.cli.progress import Display
from dkm.cli.request import Request
from dkm.cli.summary import format_facts, input_facts, show
from dkm.jobs.convert import run_convert
from dkm.storage.location import redact


def run(request: Request) -> None:
    job = request.job()
    with Display() as display:
        summary = run_convert(job, display)
    facts = [*input_facts(summary), ("Output", redact(job.output))]
    show(job, summary, lambda: format_facts(facts))
