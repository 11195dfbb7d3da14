"""Any input, rewritten as well-chunked Zarr."""

from typing import Any

from dkm.errors import InputError
from dkm.jobs.job import Job, Monitor
from dkm.jobs.output import Output
from dkm.storage.convert import write_source
from dkm.storage.sources import open_source


def run_convert(job: Job, monitor: Monitor) -> dict[str, Any]:
    output = Output(job, kinds=("data",))
    workspace = output.workspace
    with output.claimed() as scratch:
        if workspace.finished() and not job.options.overwrite:
            raise InputError(f"{workspace.output} exists. Add --overwrite to replace it.")
        workspace.check_replaceable()
        with open_source(job.input, job.settings, scratch=scratch) as source:
            monitor.say(f"Converting {source.n_rows:,} rows of {source.n_features:,} features.")
            draft = workspace.temporary("draft")
            summary = write_source(source, draft.open_group("w-"), job.settings)
        workspace.publish(draft, "data")
    return summary
