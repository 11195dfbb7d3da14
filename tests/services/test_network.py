"""A scheduler and two workers on hosts of their own (network namespaces), over TLS."""

import os
import shutil
import subprocess
from contextlib import ExitStack
from importlib.util import find_spec

import numpy as np
import pytest
from shell_tools import background, eventually, run, text_of
from skipping import require
from stores import stored_bits
from synthetic import slow_rows

from dkm.cli import main

# Only the namespaces are on this network: it has no route to this machine or beyond.
ADDRESSES = {"head": "10.77.0.1", "a": "10.77.0.2", "b": "10.77.0.3"}
SCHEDULER = f"tls://{ADDRESSES['head']}:8786"
QUIET = ["--no-dashboard", "--dashboard-address=127.0.0.1:0"]


def namespace(host):
    return f"dkm-test-{os.getpid()}-{host}"


def ip(host, command):
    run("ip", "-netns", namespace(host), *command.split())


def on(host, *words):
    return ["ip", "netns", "exec", namespace(host), *words]


@pytest.fixture
def hosts():
    require(shutil.which("ip"), "needs iproute2")
    with ExitStack() as stack:
        for host in ADDRESSES:
            added = subprocess.run(["ip", "netns", "add", namespace(host)], capture_output=True)
            require(added.returncode == 0, "needs the right to make network namespaces")
            stack.callback(run, "ip", "netns", "delete", namespace(host))
        ip("head", "link add eth0 type bridge")
        for host, address in ADDRESSES.items():
            if host != "head":
                ip("head", f"link add to-{host} type veth peer name eth0 netns {namespace(host)}")
                ip("head", f"link set to-{host} master eth0 up")
            ip(host, f"address add {address}/24 dev eth0")
            ip(host, "link set eth0 up")
            ip(host, "link set lo up")
        yield


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """Dask's own TLS settings, and the shortest TCP timeout that it accepts."""
    require(find_spec("cryptography"), "needs cryptography")
    from distributed import Security

    made = Security.temporary()
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    certificate.write_text(made.tls_ca_file)
    key.write_text(made.tls_client_key)
    settings = {"COMM__REQUIRE_ENCRYPTION": True, "COMM__TLS__CA_FILE": certificate}
    for role in ("CLIENT", "SCHEDULER", "WORKER"):
        settings |= {f"COMM__TLS__{role}__CERT": certificate, f"COMM__TLS__{role}__KEY": key}
    settings |= {"COMM__TIMEOUTS__TCP": "11s", "COMM__TIMEOUTS__CONNECT": "8s"}
    for name, value in settings.items():
        monkeypatch.setenv(f"DASK_DISTRIBUTED__{name}", str(value))


def test_a_fit_over_tls_survives_a_worker_that_is_cut_off(hosts, tls, tmp_path, monkeypatch):
    np.save(tmp_path / "rows.npy", slow_rows(200_000, 16))
    fit = ["fit", f"{tmp_path}/rows.npy", "-k300", "--init=forgy", "--tol=0", "--max-iter=40"]
    assert main([*fit, "-o", f"{tmp_path}/expected.zarr"]) == 0
    result, log, cluster_log = tmp_path / "result.zarr", tmp_path / "log", tmp_path / "cluster.log"

    with ExitStack() as stack:
        scheduler = on("head", "dask", "scheduler", f"--host={SCHEDULER}", *QUIET)
        stack.enter_context(background(scheduler, cluster_log))
        eventually(lambda: "Scheduler at" in text_of(cluster_log), log=cluster_log)
        for host in ("a", "b"):
            worker = ["dask", "worker", SCHEDULER, f"--host={ADDRESSES[host]}", "--nthreads=1"]
            stack.enter_context(background(on(host, *worker, "--no-nanny", *QUIET), cluster_log))
        eventually(lambda: text_of(cluster_log).count("Registered to") == 2, log=cluster_log)

        command = on("head", "dkm", *fit, "-o", result, "--scheduler", SCHEDULER)
        with background(command, log) as process:
            eventually((tmp_path / "result.zarr.partial" / "checkpoint.npz").exists, log=log)
            ip("head", "link set to-b down")  # no goodbye: its packets just stop
            assert not result.exists()
            assert process.wait(180) == 0, text_of(log)
        assert f"Remove worker addr: tls://{ADDRESSES['b']}" in text_of(cluster_log)
        assert stored_bits(result) == stored_bits(tmp_path / "expected.zarr")

        monkeypatch.delenv("DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT")
        refused = run(*command[:-4], "-o", tmp_path / "no.zarr", *command[-2:], status=2)
        assert "Cannot connect to the scheduler" in refused.stderr
