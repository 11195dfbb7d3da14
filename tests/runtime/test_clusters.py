"""Starting and reaching clusters."""

import json
import shlex
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import dask
import psutil
import pytest
from distributed import Event, get_client
from shell_tools import AWKWARD, eventually
from skipping import require

from dkm.errors import InputError, RunError
from dkm.runtime import batch_systems, scaling
from dkm.runtime.cluster_spec import BATCH_SYSTEMS, ClusterSpec
from dkm.runtime.clusters import connect


@pytest.fixture
def impatient():
    with dask.config.set({"distributed.comm.timeouts.connect": "0.3s"}):
        yield


def listeners(processes):
    sockets = [one for process in processes for one in process.net_connections()]
    return {one.laddr for one in sockets if one.status == psutil.CONN_LISTEN}


def test_without_a_cluster_distributed_is_not_even_imported():
    code = "import sys, dkm.runtime.clusters as c\nwith c.connect(): print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "dkm.runtime.clusters" in modules
    assert "distributed" not in modules


def test_a_local_cluster_listens_on_loopback_only_and_ends_with_the_block():
    this = psutil.Process()
    before = listeners([this])
    with connect(cluster=ClusterSpec(workers=2, threads=3, memory=10**9)):
        client = get_client()
        assert list(client.nthreads().values()) == [3, 3]
        assert {w["memory_limit"] for w in client.scheduler_info()["workers"].values()} == {10**9}
        workers = list(map(psutil.Process, client.run(lambda: psutil.Process().pid).values()))
        opened = listeners([this, *workers]) - before
        assert len(opened) == 8  # the scheduler and each worker with their HTTP, and two nannies
        assert {address.ip for address in opened} == {"127.0.0.1"}
    eventually(lambda: not any(worker.is_running() for worker in workers), 10)
    assert listeners([this]) <= before


@pytest.mark.slow
def test_an_adaptive_cluster_grows_while_its_workers_are_busy_and_shrinks_after(monkeypatch):
    monkeypatch.setattr(scaling, "WINDOW_SECONDS", 2)
    monkeypatch.setattr(scaling, "IDLE_SECONDS", 1)
    with connect(cluster=ClusterSpec(workers=1, max_workers=2, threads=1)):
        client, done = get_client(), Event()
        assert len(client.nthreads()) == 1
        only_task = client.submit(done.wait)  # as in a fit, no task waits for a thread
        eventually(lambda: len(client.nthreads()) == 2, 60)
        done.set()
        assert only_task.result()
        eventually(lambda: len(client.nthreads()) == 1, 60)


def test_an_existing_cluster_is_reached_by_address_or_file_and_left_running(cluster, tmp_path):
    file = tmp_path / AWKWARD
    file.write_text(json.dumps({"address": cluster.scheduler_address}))
    for named in ({"scheduler": cluster.scheduler_address}, {"scheduler_file": file}) * 2:
        with connect(**named):
            assert get_client().scheduler.address == cluster.scheduler_address
            assert get_client().submit(sum, [1, 2]).result() == 3


def test_a_job_that_loses_every_worker_ends_with_the_reason():
    with (
        pytest.raises(RunError, match="has had no worker for 1 s"),
        connect(cluster=ClusterSpec(workers=1, wait=1)),
    ):
        get_client().cluster.scale(0)
        eventually(lambda: not get_client().nthreads())
        get_client().submit(int).result()


def test_a_closed_port_is_bad_input(impatient):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(InputError, match=f"Cannot connect .* {address}"), connect(address):
            pass


@pytest.mark.parametrize(("content", "cause"), [(None, "No such file"), ("[]", "no address")])
def test_a_bad_scheduler_file_is_bad_input(impatient, tmp_path, content, cause):
    file = tmp_path / "scheduler.json"
    if content:
        file.write_text(content)
    with pytest.raises(InputError, match=cause), connect(scheduler_file=file):
        pass


def test_two_clusters_are_refused():
    with pytest.raises(InputError, match="give only one"), connect("tcp://127.0.0.1:1", "file"):
        pass


@pytest.mark.parametrize("system", BATCH_SYSTEMS)
def test_each_batch_system_gets_a_job_script_with_paths_as_text(system, tmp_path):
    require(find_spec("dask_jobqueue"), "needs the jobqueue extra")
    import dask_jobqueue

    folder = tmp_path / AWKWARD
    folder.mkdir()
    spec = ClusterSpec(
        system, threads=4, memory=2**33, queue="long", account="a1", walltime="02:00"
    )
    with batch_systems.tls_settings(folder):
        options = batch_systems.job_options(spec, folder)
        assert (folder / "key.pem").stat().st_mode & 0o077 == 0
    job = getattr(dask_jobqueue, batch_systems.SYSTEMS[system].cluster_class).job_cls
    script = job("tls://127.0.0.1:1", name="0", **options).job_script()
    assert all(word in script for word in (" long\n", "a1", "02:00"))
    words = shlex.split(script.splitlines()[-1])
    assert Path(words[words.index("--tls-key") + 1]) == folder / "key.pem"
    assert words[words.index("--nthreads") + 1] == "4"
    assert words[words.index("--memory-limit") + 1] == "8.00GiB"
    assert not list(folder.iterdir())


def test_a_batch_cluster_leaves_ctrl_c_as_it_was():
    require(find_spec("dask_jobqueue"), "needs dask-jobqueue")
    script = (
        "import signal; from dkm.runtime.batch_systems import _cluster_class; "
        "signal.signal(signal.SIGINT, print); _cluster_class('slurm'); "
        "assert signal.getsignal(signal.SIGINT) is print"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
