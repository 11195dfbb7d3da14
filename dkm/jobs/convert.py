"""Any input, rewritten as well-chunked Zarr."""

from typing import Any

from dkm.jobs.identity import identify, settings_record
from dkm.jobs.job import Job, Monitor
from dkm.jobs.output import Output
from dkm.jobs.summary import describe_input
from dkm.readers import open_source
from dkm.settings import DATA
from dkm.storage.convert import write_source


def run_convert(job: Job, monitor: Monitor) -> dict[str, Any]:
    output = Output(job, kinds=("data",))
    with (
        output.claimed() as scratch,
        open_source(job.input, job.settings, temporary=scratch) as source,
    ):
        identity = identify("convert", settings_record(job.settings, (DATA,)), source)
        output.check(identity, source)
        monitor.say(f"Converting {source.n_rows:,} rows of {source.n_features:,} features.")
        draft = output.workspace.temporary("draft")
        group = draft.open_group("w-")
        summary = describe_input(source) | write_source(source, group, job.settings)
        # Comparing takes a read of both, so it is left until there is an output to compare with.
        chunks = "as stored" if output.workspace.holds(draft) else "other"
        if output.is_done(identity | {"chunks": chunks}):
            monitor.say(f"{output.workspace.output} already holds this data.")
        else:
            group.attrs["job"] = identity | {"chunks": "as stored"}
            output.workspace.publish(draft, "data")
    return summary
