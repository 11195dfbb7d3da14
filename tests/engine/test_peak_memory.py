"""The command's real peak memory, which is at most its budget and the interpreter's own."""

import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from distributed import Client
from fitting import blobs

from dkm import KMeans
from dkm.errors import RunError
from dkm.runtime import cluster_executor
from dkm.runtime.clusters import local_cluster

INTERPRETER_MB = 400
# A child's own count would include its parent's memory at the fork.
MEASURED = """
import atexit, pathlib, re, sys
from dkm.cli import main
status = pathlib.Path("/proc/self/status")
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1]))
sys.exit(main(sys.argv[1:]))
"""

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


def run(*words, limit=""):
    command = [sys.executable, "-c", MEASURED, *map(str, words)]
    done = subprocess.run(
        ["bash", "-c", f'{limit}\nexec "$@"', "bash", *command], capture_output=True, text=True
    )
    if "Compiling" in done.stderr:  # the compiler's memory is not the job's
        subprocess.run(["rm", "-rf", words[words.index("-o") + 1]])
        return run(*words, limit=limit)
    return done, int(done.stdout.split()[-1]) / 1000


def budget_that_suffices(folder, rows, command, *options):
    """Asks with little memory, follows each refusal's figure, and checks the peak each time."""
    np.save(folder / "rows.npy", rows)
    job, budget = (command, folder / "rows.npy", "--max-iter", 2, "-o", folder / "r.zarr"), 20
    for _ in range(3):
        done, peak = run(*job, *options, "--memory", f"{budget}MB")
        assert peak < budget + INTERPRETER_MB
        if done.returncode == 0:
            return budget
        budget = int(re.search(r"(\d+)MB would do", done.stderr)[1])
    pytest.fail(done.stderr)


def noise(n, d, dtype="f4"):
    return np.random.default_rng(0).standard_normal((n, d), dtype)


def test_very_wide_rows(tmp_path):
    assert budget_that_suffices(tmp_path, noise(30, 600_000), "fit", "-k", 3) > 20


@pytest.mark.parametrize(("init", "k"), [("auto", 400), ("forgy", 400), ("forgy", 1100)])
def test_large_k(tmp_path, init, k):
    rows = noise(3000, 4096)
    budget = budget_that_suffices(tmp_path, rows, "fit", "-k", k, "--init", init)
    assert (budget == 20) == ((init, k) == ("forgy", 400))


def test_one_tiny_value_that_lengthens_every_sum(tmp_path):
    rows = noise(2500, 1024, "f8")
    rows[7, 7] = 1e-100
    assert budget_that_suffices(tmp_path, rows, "fit", "-k", 2000, "--init", "forgy") > 200


@pytest.mark.parametrize(("n", "d"), [(40_000, 1024), (300, 100_000)])
def test_principal_components(tmp_path, n, d):
    rows = blobs(n, 4, 4).astype("f4") @ noise(4, d)
    budget = budget_that_suffices(tmp_path, rows, "fit", "-k", 20, "--pca", 4)
    assert (budget == 20) == (d == 1024)


def test_a_sweep(tmp_path):
    rows = blobs(10_000, 1024, 30).astype("f4")
    assert budget_that_suffices(tmp_path, rows, "sweep", "-k", "20:160:35") >= 20


def test_many_threads_with_rows_in_scratch_space(tmp_path, monkeypatch):
    monkeypatch.setenv("DASK_NUM_WORKERS", "32")
    np.save(tmp_path / "rows.npy", noise(2_000_000, 32))
    job = "fit", tmp_path / "rows.npy", "-k", 256, "--init", "forgy", "--max-iter", 6
    done, peak = run(*job, "--memory", "32MB", "-o", tmp_path / "r.zarr")
    assert done.returncode == 0 and peak < 32 + INTERPRETER_MB


def test_grouping_one_huge_cluster_with_long_text(tmp_path):
    rows = noise(400_000, 64)
    text = pa.array([f"{n} " * 40 for n in range(len(rows))])
    vectors = pa.FixedSizeListArray.from_arrays(rows.ravel(), 64)
    table = pa.table({"text": text, "vector": vectors})
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=8_000)
    job = "fit", tmp_path / "rows.parquet", "-k", 1, "--init", "forgy", "-o", tmp_path / "r.zarr"
    done, peak = run(*job, "--memory", "24MB", "--keep", "text", "--grouped", tmp_path / "g")
    assert done.returncode == 0 and peak < 24 + INTERPRETER_MB
    assert pq.read_table(tmp_path / "g", columns=["row"]).num_rows == len(rows)


@pytest.mark.parametrize("limit", ["ulimit -v 2500000", "ulimit -d 1500000"])
def test_the_default_budget_heeds_ulimit(tmp_path, limit):
    store = zarr.create_array(
        tmp_path / "rows.zarr", shape=(5_000_000, 64), chunks=(50_000, 64), dtype="f8"
    )
    store[:50_000] = noise(50_000, 64)
    job = "fit", tmp_path / "rows.zarr", "-k", 2, "--init", "forgy", "--max-iter", 1
    done, _ = run(*job, "-o", tmp_path / "r.zarr", limit=limit)
    assert done.returncode == 0, done.stderr


def test_workers_with_too_little_memory_end_the_fit(monkeypatch):
    monkeypatch.setattr(cluster_executor, "_PAUSE_SECONDS", 2.0)
    refused = pytest.raises(RunError, match="more memory")
    with local_cluster(1, memory=200_000_000) as cluster, Client(cluster), refused:
        KMeans(8, tol=0).fit(noise(300_000, 16))
