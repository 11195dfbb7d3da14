"""Workers as jobs of Slurm, PBS, SGE or LSF, through dask-jobqueue, over TLS."""

import logging
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask

from dkm.errors import InputError
from dkm.runtime.cluster_spec import ANY_LOOPBACK_PORT, ClusterSpec
from dkm.runtime.clusters import Workers

LOG_LINES = 8  # of a worker's log, in a message
TLS = "distributed.comm.tls"


@dataclass(frozen=True)
class System:
    cluster_class: str
    account_option: str
    status_command: tuple[str, ...]  # followed by a job's ID


SYSTEMS = {
    "slurm": System(
        "SLURMCluster", "account", ("squeue", "-h", "-t", "all", "-o", "%T (%r)", "-j")
    ),
    "pbs": System("PBSCluster", "account", ("qstat", "-s")),
    "sge": System("SGECluster", "project", ("qstat", "-j")),
    "lsf": System("LSFCluster", "project", ("bjobs", "-l")),
}


class BatchWorkers(Workers):
    def __init__(self, spec: ClusterSpec, cluster: Any, folder: Path, refusals: list[str]) -> None:
        super().__init__(spec.workers, spec.wait, cluster)
        self.system = spec.type
        self.folder = folder
        self.refusals = refusals

    def tend(self) -> None:
        super().tend()
        if len(self.refusals) >= self.expected and not self._job_ids():
            raise InputError(f"{self.system} refused the workers' jobs: {self.refusals[-1]}")

    def explain(self) -> str:
        lines = [f"{self.system} refused a job: {refusal}" for refusal in self.refusals[-1:]]
        lines += [f"Job {job_id}: {self._status(job_id)}" for job_id in self._job_ids()[:3]]
        logs = [log for log in self.folder.glob("*.log") if log.stat().st_size]
        if logs:
            latest = max(logs, key=lambda log: log.stat().st_mtime)
            tail = latest.read_text(errors="replace").splitlines()[-LOG_LINES:]
            lines += [f"{latest} ends with:", *(f"  {line}" for line in tail)]
        else:
            lines.append(
                "No worker has written a log. If the jobs are still queued, raise `wait` under "
                f"[cluster]; if they ran, check that the nodes see {self.folder.parent}."
            )
        return "\n".join(["", *lines])

    def _job_ids(self) -> list[str]:
        return [job.job_id for job in self.cluster.workers.copy().values() if job.job_id]

    def _status(self, job_id: str) -> str:
        command = [*SYSTEMS[self.system].status_command, job_id]
        try:
            answer = subprocess.run(command, capture_output=True, text=True, timeout=30)
        except (OSError, subprocess.TimeoutExpired) as error:
            return str(error)
        return (answer.stdout + answer.stderr).strip()


@contextmanager
def batch_cluster(spec: ClusterSpec) -> Iterator[tuple[Any, Workers]]:
    """Submit the workers' jobs, and cancel them all at the end."""
    cluster_class = _cluster_class(spec.type)
    refusals: list[str] = []
    with ExitStack() as stack:
        folder = stack.enter_context(_private_folder(Path(spec.directory)))
        if spec.tls:
            stack.enter_context(tls_settings(folder))
        listener = {} if spec.interface else {"host": socket.gethostname()}
        try:
            cluster = cluster_class(
                job_cls=_reporting(cluster_class.job_cls, refusals),
                scheduler_options={
                    **listener,
                    "dashboard": False,
                    "dashboard_address": ANY_LOOPBACK_PORT,
                },
                silence_logs=logging.ERROR,
                **job_options(spec, folder),
            )
        except RuntimeError as error:
            raise InputError(f"Cannot start the scheduler: {error}") from error
        stack.enter_context(cluster)
        cluster.scale(spec.workers)
        yield cluster, BatchWorkers(spec, cluster, folder, refusals)


def job_options(spec: ClusterSpec, folder: Path) -> dict[str, Any]:
    """dask-jobqueue joins words into a script as they are, so each path is quoted here."""
    threads, memory = spec.worker_size()
    arguments = ["--no-dashboard", "--dashboard-address", ANY_LOOPBACK_PORT]
    if spec.tls:
        for flag, key in (("ca-file", "ca-file"), ("cert", "worker.cert"), ("key", "worker.key")):
            arguments += [f"--tls-{flag}", str(dask.config.get(f"{TLS}.{key}"))]
    log = f'exec >>{shlex.quote(str(folder))}/"worker-$(hostname)-$$.log" 2>&1'
    return {
        "job_name": "dkm-worker",
        "processes": 1,
        "cores": threads,
        "memory": memory,
        "queue": spec.queue,
        SYSTEMS[spec.type].account_option: spec.account,
        "walltime": spec.walltime,
        "interface": spec.interface,
        "protocol": "tls://" if spec.tls else "tcp://",
        "python": shlex.quote(sys.executable),
        "job_extra_directives": ["-o /dev/null", "-e /dev/null", *spec.directives],
        "job_script_prologue": [log, *spec.prologue],
        "worker_extra_args": [shlex.quote(argument) for argument in arguments],
    }


def _cluster_class(system: str) -> Any:
    try:
        import cryptography  # noqa: F401 (Dask makes the certificate with it)

        on_ctrl_c = signal.getsignal(signal.SIGINT)
        import dask_jobqueue

        if signal.getsignal(signal.SIGINT) is not on_ctrl_c:  # the import makes it exit with 0
            signal.signal(signal.SIGINT, on_ctrl_c)
    except ImportError as error:
        raise InputError(
            f"A {system} cluster needs {error.name}: install dkm with its `jobqueue` extra."
        ) from error
    return getattr(dask_jobqueue, SYSTEMS[system].cluster_class)


def _reporting(job_class: Any, refusals: list[str]) -> type:
    """Jobs are submitted in the background, where a refusal would only be logged."""
    from distributed.core import Status

    class ReportingJob(job_class):
        async def start(self) -> None:
            try:
                await super().start()
            except (RuntimeError, OSError, ValueError) as error:
                refusals.append(" ".join(str(error).rpartition("stderr:")[2].split()))
                self.status = Status.running  # not to be submitted again and again

        async def close(self) -> None:
            await super().close()
            self.status = Status.closed

    return ReportingJob


@contextmanager
def _private_folder(parent: Path) -> Iterator[Path]:
    """A folder that only this user can read. It stays if its logs may explain a failure."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="dkm-workers-", dir=parent.absolute()))
    except OSError as error:
        raise InputError(
            f"Cannot write in cluster.directory, {parent}: {error.strerror}"
        ) from error
    failed = False
    try:
        yield folder
    except Exception as error:
        failed = not isinstance(error, InputError)
        raise
    finally:
        if not (failed and any(folder.iterdir())):
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def tls_settings(folder: Path) -> Iterator[None]:
    """Use the certificates in Dask's configuration, or else one made for this job alone."""
    from distributed import Security

    settings: dict[str, Any] = {"distributed.comm.require-encryption": True}
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    try:
        if not dask.config.get(f"{TLS}.worker.cert"):
            made = Security.temporary()
            certificate.write_text(made.tls_worker_cert)
            key.touch(mode=0o600)
            key.write_text(made.tls_worker_key)
            settings[f"{TLS}.ca-file"] = str(certificate)
            for role in ("client", "scheduler", "worker"):
                settings[f"{TLS}.{role}"] = {"cert": str(certificate), "key": str(key)}
        with dask.config.set(settings):
            yield
    finally:
        certificate.unlink(missing_ok=True)
        key.unlink(missing_ok=True)
