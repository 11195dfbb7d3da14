"""Jobs on a real Slurm."""

import json
import os
import re
import time
from importlib.util import find_spec

import dask
import numpy as np
import pytest
import zarr
from distributed import get_client
from shell_tools import AWKWARD, REPOSITORY, background, eventually, run, text_of
from skipping import require
from slurm_cluster import cancel_every_job, job_state, queued_jobs, running_slurm
from stores import stored_bits
from synthetic import slow_rows
from workflow_runs import RESULTS, Workflow

from dkm.cli import main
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


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A fit that lasts a few seconds, and the bits that it gives when left alone."""
    place = tmp_path_factory.mktemp("job")
    np.save(place / "rows.npy", slow_rows(200_000, 16))
    text = f'input = "{place}/rows.npy"\noutput = "result.zarr"\nk = 300\n'
    text += 'init = "forgy"\ntol = 0\nmax-iter = 80\n'
    (place / "job.toml").write_text(text)
    assert main(["fit", "--config", str(place / "job.toml")]) == 0
    return text, stored_bits(place / "result.zarr")


def submit(folder, text):
    """Submit the script, and return once the job has saved a checkpoint."""
    (folder / "job.toml").write_text(text)
    script = [REPOSITORY / "cluster" / "dkm.sbatch", "fit", "--config", folder / "job.toml"]
    number = run("sbatch", "--parsable", *script, cwd=folder).stdout.strip()
    log = folder / f"dkm-{number}.log"
    eventually((folder / "result.zarr.partial" / "checkpoint.npz").exists, log=log)
    return number, log


def test_the_sbatch_script_is_signalled_requeued_and_ends_with_the_same_bits(folder, job):
    text, expected = job
    number, log = submit(folder, text)
    run("scancel", "--batch", "--signal=USR1", number)
    eventually(lambda: job_state(number) == "PENDING", 60, log)
    assert not (folder / "result.zarr").exists()
    time.sleep(2)  # the node rejects a restart within the second in which it revoked the job
    run("scontrol", "update", f"JobId={number}", "StartTime=now")  # or it is held two minutes
    eventually(lambda: not queued_jobs(), log=log)
    assert job_state(number) == "COMPLETED"
    assert stored_bits(folder / "result.zarr") == expected
    assert zarr.open_group(folder / "result.zarr").attrs["summary"]["resumed_from"] is not None
    assert re.search(r"^\d{4}-\d\d-\d\d.*requeueing", text_of(log), re.MULTILINE)


def test_a_cancelled_sbatch_job_is_not_requeued(folder, job):
    number, log = submit(folder, job[0])
    run("scancel", number)
    eventually(lambda: not queued_jobs(), 60, log)
    assert job_state(number) == "CANCELLED"
    assert "stopped by SIGTERM" in text_of(log)


def test_a_cluster_job_runs_over_tls_survives_scancel_and_leaves_the_queue_empty(folder, job):
    text, expected = job
    cluster = '[cluster]\ntype = "slurm"\nworkers = 2\nthreads = 1\nmemory = "2GB"\n'
    (folder / "job.toml").write_text(text + cluster)
    log = folder / "log"
    with background(["dkm", "fit", "--config", "job.toml"], log, cwd=folder) as process:
        eventually((folder / "result.zarr.partial" / "checkpoint.npz").exists, log=log)
        first, _ = queued_jobs()
        run("scancel", first)
        assert not (folder / "result.zarr").exists()
        assert process.wait(180) == 0, text_of(log)
    assert "Running on tls://" in text_of(log)
    assert stored_bits(folder / "result.zarr") == expected
    eventually(lambda: not queued_jobs(), 20)
    assert {path.name for path in folder.iterdir()} == {"job.toml", "log", "result.zarr"}


def test_a_stopped_cluster_job_leaves_no_worker_job_and_no_key(folder, job):
    cluster = '[cluster]\ntype = "slurm"\nworkers = 2\nthreads = 1\nmemory = "2GB"\n'
    (folder / "job.toml").write_text(job[0] + cluster)
    log = folder / "log"
    with background(["dkm", "fit", "--config", "job.toml"], log, cwd=folder) as process:
        eventually((folder / "result.zarr.partial" / "checkpoint.npz").exists, log=log)
        process.terminate()
        assert process.wait() == 75, text_of(log)
    eventually(lambda: not queued_jobs())
    assert not list(folder.rglob("*.pem"))


def test_the_workflow_runs_through_slurm_and_only_once(daemons, tmp_path):
    workflow = Workflow(tmp_path / "a b $HOME;touch pwned", "slurm")
    del workflow.config["datasets"]["climate"]
    stations = workflow.config["datasets"]["stations"]
    (workflow.folder / stations["input"]).rename(workflow.folder / f"{AWKWARD}.csv")
    stations["input"] = f"{AWKWARD}.csv"
    workflow.config["results"] = AWKWARD
    workflow.save()
    hurry = ["--slurm-init-seconds-before-status-checks=8", "--seconds-between-status-checks=1"]
    log = run(*workflow.command, *hurry, "--retries=0", cwd=workflow.folder).stderr
    assert log.count("has been submitted with SLURM jobid") == 6
    assert {path.name for path in (workflow.results / "stations").iterdir()} == RESULTS
    assert json.loads((workflow.results / "stations" / "fit.json").read_text())["k"] == 4
    assert "Nothing to be done" in run(*workflow.command, cwd=workflow.folder).stderr
    assert not list(tmp_path.rglob("pwned"))


def test_the_workflow_refuses_a_folder_that_snakemake_cannot_quote(folder):
    workflow = Workflow(folder, "slurm")
    done = run(*workflow.command, cwd=workflow.folder, status=1)
    assert "a quote in its path" in done.stderr
    assert not queued_jobs()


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
