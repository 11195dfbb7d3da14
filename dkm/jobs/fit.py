"""A stored fit or sweep: claim the output, open the data, and do whatever is still to do."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dkm import engine
from dkm.jobs.identity import Identity, identify, settings_record
from dkm.jobs.job import COMPILING, Job, Monitor
from dkm.jobs.output import Output
from dkm.jobs.run import Run
from dkm.jobs.starts import load_start
from dkm.readers import open_source
from dkm.runtime.clusters import connect
from dkm.settings import Settings
from dkm.source import Source


def run_job(job: Job, monitor: Monitor, kind: type[Run] = Run) -> dict[str, Any]:
    """Returns the result's summary."""
    started = time.perf_counter()
    output = Output(job)
    with (
        output.claimed() as scratch,
        open_source(job.input, job.settings, temporary=scratch) as source,
    ):
        settings, identity = _prepare(output, source, kind.command)
        with (
            output.begun(identity),
            running(job, monitor),
            engine.open_dataset(source, settings, job.ks, with_fingerprint=True) as data,
        ):
            identity = identity | {"values": data.fingerprint}
            run = kind(output, data, settings, identity, monitor, started)
            if not output.is_done(identity):
                run.publish()
            elif output.lacks_distances():
                run.add_distances()
            else:
                monitor.say(f"{output.workspace.output} already holds this job's result.")
        return output.finish(identity)


@contextmanager
def check_job(job: Job, command: str) -> Iterator[tuple[Source, Settings]]:
    """Check what can be checked without a pass over the data, and write nothing."""
    output = Output(job)
    with open_source(job.input, job.settings) as source:
        settings, _ = _prepare(output, source, command)
        yield source, settings


@contextmanager
def running(job: Job, monitor: Monitor) -> Iterator[None]:
    """On the job's cluster if it has one, with a word to the user if kernels must be compiled."""
    options = job.options
    with (
        connect(options.scheduler, options.scheduler_file, job.cluster, say=monitor.say),
        engine.on_compile(lambda: monitor.say(COMPILING)),
    ):
        yield


def _prepare(output: Output, source: Source, command: str) -> tuple[Settings, Identity]:
    job = output.job
    settings = load_start(job.settings, source, job.ks)
    identity = identify(command, {"k": list(job.ks)} | settings_record(settings), source)
    output.check(identity, source)
    return settings, identity
