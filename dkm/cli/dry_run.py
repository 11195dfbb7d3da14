"""`--dry-run`: how a job would run, from its input's metadata alone."""

from dask.utils import format_bytes

from dkm import engine
from dkm.cli.request import Request
from dkm.cli.summary import Summary, format_facts, input_facts, show
from dkm.jobs.fit import check_job
from dkm.jobs.job import Job
from dkm.jobs.summary import describe_input
from dkm.settings import Settings
from dkm.source import Source


def run(request: Request) -> None:
    job = request.job()
    with check_job(job, request.command) as (source, settings):
        plan = _plan(job, source, settings)
    show(job, plan, lambda: _describe(plan))


def _plan(job: Job, source: Source, settings: Settings) -> Summary:
    """For the job's cluster, which is not started, or else for this process."""
    cluster = job.cluster
    size = {}
    if cluster is not None:
        threads, memory = cluster.worker_size()
        size = {"workers": cluster.workers, "threads": threads, "worker_memory": memory}
    plan = engine.plan(source, settings, job.ks, **size)
    return describe_input(source) | {
        "n_rows": source.n_rows,
        "n_features": source.n_features,
        "data_bytes": round(source.n_rows * source.row_bytes),
        "k": list(job.ks),
        "cluster": cluster and cluster.type,
        "workers": plan.workers,
        "threads": plan.threads,
        "n_partitions": plan.n_partitions,
        "n_blocks": plan.n_blocks,
        "block_bytes": plan.block_bytes,
        "memory": plan.budget,
        "fits_in_memory": plan.resident,
    }


def _describe(plan: Summary) -> str:
    place = f"a {plan['cluster']} cluster" if plan["cluster"] else "this machine"
    keeping = "the rows stay in memory" if plan["fits_in_memory"] else "the rows are streamed"
    blocks = f"{plan['n_blocks']:,}, of up to {format_bytes(plan['block_bytes'])}"
    facts = [
        *input_facts(plan),
        ("Size", f"{format_bytes(plan['data_bytes'])} when decoded"),
        ("k", ", ".join(map(str, plan["k"]))),
        ("Plan for", f"{place}; processes: {plan['workers']}, threads in each: {plan['threads']}"),
        ("Partitions", f"{plan['n_partitions']:,}"),
        ("Blocks", blocks),
        ("Memory", f"{format_bytes(plan['memory'])} per process; {keeping}"),
    ]
    return f"{format_facts(facts)}\nDry run: nothing was clustered or written."
