"""Jobs on a real Slurm."""

import os
from importlib.util import find_spec

import dask
import pytest
from conftest import require
from distributed import get_client
from shell_tools import AWKWARD, eventually
from slurm_cluster import cancel_every_job, queued_jobs, running_slurm

from dkm.errors import InputError, RunError
from dkm.runtime.cluster_spec import ClusterSpec
from dkm.runtime.clusters import connect


@pytest.fixture(scope="module")
def daemons():
    require(find_spec("dask_jobqueue"), "needs the jobqueue extra")
    with pytest.MonkeyPatch.context() as monkeypatch, running_slurm(monkeypatch):
        yield


@pytest.fixture
def folder(daemons, tmp_path):
    """A working folder with an awkward name. No test may run part of it as a command."""
    (tmp_path / AWKWARD).mkdir()
    yield tmp_path / AWKWARD
    cancel_every_job()
    assert not list(tmp_path.rglob("pwned"))


def workers(folder, **settings):
    small = {"workers": 1, "threads": 1, "memory": 10**9, "directory": str(folder)}
    return connect(cluster=ClusterSpec("slurm", **small | settings))


def job_of_worker():
    return get_client().submit(os.getenv, "SLURM_JOB_ID", pure=False).result()


def test_a_lost_worker_job_is_replaced(folder):
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "0.1s"}), workers(folder):
        first = job_of_worker()
        cancel_every_job()
        assert job_of_worker() != first
    eventually(lambda: not queued_jobs(), 20)
    assert not list(folder.iterdir())


def test_a_refused_job_fails_at_once_with_slurms_reason(folder):
    with pytest.raises(InputError, match="invalid partition"), workers(folder, queue="nowhere"):
        pass
    assert not list(folder.iterdir())


def test_jobs_that_never_start_are_explained_and_cancelled(folder):
    why = r"no worker for 2 s(.|\n)*PENDING \(PartitionDown\)"
    with pytest.raises(RunError, match=why), workers(folder, queue="closed", wait=2):
        pass
    assert not queued_jobs()


def test_workers_that_crash_are_explained_by_their_log_and_leave_no_key(folder):
    crash = ("echo no such module; exit 1",)
    with pytest.raises(RunError, match="no such module"), workers(folder, prologue=crash, wait=4):
        pass
    assert {file.suffix for file in folder.glob("*/*")} == {".log"}
