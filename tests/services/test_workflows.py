"""The Snakemake workflow on this machine, and the recurring job."""

import json
import os
import shutil
import signal

import numpy as np
import pandas as pd
import pytest
import zarr
from shell_tools import AWKWARD, REPOSITORY, background, eventually, run
from skipping import require
from synthetic import slow_rows
from workflow_runs import RESULTS, Workflow

SCRIPTS = [REPOSITORY / "workflows" / "refresh.sh", REPOSITORY / "cluster" / "dkm.sbatch"]
COLUMN = "rain; $(touch pwned) 'mm' {x}"


def snakemake(workflow, *flags, status=0):
    workflow.save()
    return run(*workflow.command, *flags, cwd=workflow.folder, status=status)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The example's `climate` as it stands, and a dataset that is awkward in every name."""
    root = tmp_path_factory.mktemp("workflow")
    workflow = Workflow(root / AWKWARD, "local")
    table = pd.DataFrame(slow_rows(60_000)).rename(columns=lambda j: f"{COLUMN}{j}")
    table.to_parquet(workflow.folder / f"{AWKWARD}.parquet")
    workflow.config["results"] = f"results of {AWKWARD}"
    del workflow.config["datasets"]["stations"]
    workflow.config["datasets"]["it's $a; b"] = {
        "input": f"{AWKWARD}.parquet",
        "k": [64, 65],
        "convert": {"columns": list(table.columns[1:])},
        "sweep": {"sample": 2000, "init": "forgy", "max-iter": 1},
        "fit": {"init": "forgy", "n-init": 1, "max-iter": 1},
    }
    snakemake(workflow)
    yield workflow
    assert not list(root.rglob("pwned"))


def test_the_workflow_fits_the_best_k_of_each_dataset(finished):
    for name, n_features in (("climate", 2), ("it_s_a_b", 7)):
        folder = finished.results / name
        assert {path.name for path in folder.iterdir()} == RESULTS
        sweep, fit = (json.loads((folder / f"{s}.json").read_text()) for s in ("sweep", "fit"))
        assert (fit["k"], fit["n_features"]) == (sweep["best_k"], n_features)
        fitted, labelled = (zarr.open_array(folder / f"{s}.zarr/labels") for s in ("fit", "labels"))
        np.testing.assert_array_equal(fitted[:], labelled[:])
    labels = pd.read_parquet(finished.results / "climate" / "labels.parquet")
    assert labels["station"][0] == "S001"


def test_a_second_run_does_nothing(finished):
    times = finished.times()
    assert "Nothing to be done" in snakemake(finished).stderr
    assert finished.times() == times


def test_a_changed_fit_reruns_only_what_follows_it_and_resumes_after_a_kill(finished, tmp_path):
    times, folder = finished.times(), finished.results / "it_s_a_b"
    finished.config["datasets"]["it's $a; b"]["fit"] |= {"max-iter": 300, "tol": 0, "n-init": 24}
    finished.save()
    with background(finished.command, tmp_path / "log", cwd=finished.folder) as process:
        eventually((folder / "fit.zarr.partial" / "checkpoint.npz").exists, log=tmp_path / "log")
        os.killpg(process.pid, signal.SIGKILL)
    assert not (folder / "fit.zarr").exists()
    snakemake(finished, "--unlock")
    snakemake(finished)
    assert json.loads((folder / "fit.json").read_text())["resumed_from"] is not None
    later = ("fit.zarr", "fit.json", "fit.html", "labels.zarr", "labels.parquet")
    assert finished.changed_since(times) == {f"it_s_a_b/{name}" for name in later}


def test_a_misspelt_key_in_the_workflows_config_is_named(tmp_path):
    workflow = Workflow(tmp_path, "local")
    workflow.config["datasets"]["stations"]["labels"] = {}
    done = snakemake(workflow, "--dry-run", status=1)
    assert "Did you mean 'label'?" in done.stdout + done.stderr


def test_the_recurring_job_keeps_cluster_numbers_and_reports_the_drift(tmp_path):
    folder = tmp_path / AWKWARD
    folder.mkdir()
    random = np.random.default_rng(0)
    rows = np.repeat(20 * np.eye(4), 50, axis=0) + random.standard_normal((200, 4))
    order = random.permutation(len(rows))
    np.save(folder / "first.npy", rows)
    np.save(folder / f"{AWKWARD}.npy", rows[order] + [0.5, 0, 0, 0])
    (folder / "job.toml").write_text('input = "first.npy"\nk = 4\n')
    history = folder / "history"
    refresh = [SCRIPTS[0], folder / "job.toml", history]
    first, second = history / f"day 1 {AWKWARD}", history / f"day 2 {AWKWARD}"

    run(*refresh, first.name, cwd=tmp_path)
    run(*refresh, second.name, folder / f"{AWKWARD}.npy", cwd=tmp_path)
    expected = zarr.open_array(first / "model.zarr/labels")[:][order]
    for name in ("labels", "model"):
        np.testing.assert_array_equal(zarr.open_array(second / f"{name}.zarr/labels")[:], expected)
    assert json.loads((second / "summary.json").read_text())["drift"]["max"] == pytest.approx(0.5)

    files = {file: file.stat().st_mtime_ns for file in history.rglob("*") if file.is_file()}
    assert second / "report.html" in files
    run(*refresh, second.name, folder / f"{AWKWARD}.npy", cwd=tmp_path)
    assert "would come before" in run(*refresh, "day 0", status=2, cwd=tmp_path).stderr
    assert files == {file: file.stat().st_mtime_ns for file in history.rglob("*") if file.is_file()}
    assert not list(tmp_path.rglob("pwned"))


def test_the_scripts_pass_shellcheck():
    require(shutil.which("shellcheck"), "needs shellcheck")
    assert run("shellcheck", *SCRIPTS).stdout == ""
