"""scikit-learn's and dask-ml's own k-means tests, on dkm. as_peer.py lists the exceptions."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import sklearn.cluster

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent


def passed(peer, tests, folder):
    options = ["-p", "as_peer", f"--peer={peer}", "-p", "no:cacheprovider", "-q", "-c", os.devnull]
    paths = [HERE, HERE.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", *options, f"--confcutdir={tests.parents[2]}", tests],
        cwd=folder,
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "SKLEARN_RUN_FLOAT32_TESTS": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    print(run.stdout.splitlines()[-1])
    return int(re.findall(r"(\d+) passed", run.stdout)[-1])


def test_scikit_learns_tests(tmp_path):
    tests = Path(sklearn.cluster.__file__).parent / "tests" / "test_k_means.py"
    assert passed("sklearn", tests, tmp_path) >= 130


@pytest.mark.skipif(
    "DASK_ML_CHECKOUT" not in os.environ,
    reason="dask-ml's packages hold no tests: install it, and set DASK_ML_CHECKOUT to a clone",
)
def test_dask_mls_tests(tmp_path):
    tests = Path(os.environ["DASK_ML_CHECKOUT"]).resolve() / "tests" / "test_kmeans.py"
    assert passed("dask_ml", tests, tmp_path) >= 10
