"""Fits in Python that are killed, and called again."""

import os
import signal

import numpy as np
import pandas as pd
import pytest
from command_line import fork
from stores import snapshot, store
from synthetic import slow_rows

import dkm
from dkm import InputError, KMeans
from dkm.storage.checkpoints import Checkpointer
from dkm.storage.workspace import Workspace

ROWS = slow_rows(4_000)
SLOW = {"init": "forgy", "tol": 0, "max_iter": 12, "random_state": 0}


def fit(folder, rows=ROWS, weights=None, **parameters):
    return KMeans(20, checkpoint=folder, **SLOW | parameters).fit(rows, sample_weight=weights)


def sweep(folder, **parameters):
    return dkm.sweep(ROWS, [10, 20], checkpoint=folder, **SLOW | parameters).model(20)


def first_rows(X, k, random_state):
    return X[random_state.permutation(100)[:k]]


def _die_at_iteration_5(call, folder, parameters):
    def offer(self, progress):
        if progress.iteration == 5:
            self._unsaved.append(progress)
            self._save()
            os.kill(os.getpid(), signal.SIGKILL)

    Checkpointer.offer = offer
    call(folder, **parameters)


def killed(call, folder, **parameters):
    process = fork(_die_at_iteration_5, call, folder, parameters)
    process.join()
    assert process.exitcode == -signal.SIGKILL


def interrupted(folder, **parameters):
    offer = Checkpointer.offer

    def stop(self, progress):
        offer(self, progress)
        if progress.iteration == 5:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpointer, "offer", stop)
        fit(folder, **parameters)


def assert_same(found, expected, resumed_from):
    assert found.result_.summary["resumed_from"] == resumed_from
    for name in ("cluster_centers_", "labels_", "inertia_", "n_iter_"):
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name))


@pytest.mark.slow
@pytest.mark.parametrize("call", [fit, sweep])
@pytest.mark.parametrize("parameters", [{}, {"random_state": None, "init": first_rows}])
def test_the_same_call_resumes_after_a_kill(call, parameters, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    killed(call, tmp_path, **parameters)
    found = call(tmp_path, **parameters)
    seed = found.result_.settings["seed"]
    assert_same(found, call(None, **parameters | {"random_state": seed}), 5)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("parameters", [{"pca": 3}, {"scale": "standardize", "n_init": 2}])
def test_a_fit_resumes_from_other_storage(parameters, tmp_path):
    interrupted(folder := tmp_path / "new" / "checkpoints", **parameters)
    found = fit(folder, store(tmp_path / "rows.zarr", ROWS), memory="200MB", **parameters)
    assert_same(found, fit(None, **parameters), 5)


def test_fits_with_no_seed_each_find_their_own_run(tmp_path):
    seeds = [7, 8, 9]
    for shift in range(3):
        interrupted(tmp_path, rows=ROWS + shift, random_state=seeds[shift])
    for shift in (1, 0, 2):
        found = fit(tmp_path, ROWS + shift, random_state=None)
        assert_same(found, fit(None, ROWS + shift, random_state=seeds[shift]), 5)
    assert not list(tmp_path.iterdir())


def test_a_run_that_is_at_work_is_left_alone(tmp_path):
    interrupted(tmp_path, random_state=7)
    (folder,) = tmp_path.iterdir()
    with Workspace(folder.with_suffix(""), ()).claimed():
        other = fit(tmp_path, random_state=None).result_
        with pytest.raises(InputError, match="Another run"):
            fit(tmp_path, random_state=7)
    assert other.settings["seed"] != 7 and other.summary["resumed_from"] is None
    assert_same(fit(tmp_path, random_state=None), fit(None, random_state=7), 5)


def test_another_jobs_damaged_folder_is_no_obstacle(tmp_path):
    interrupted(tmp_path, metric="cosine")
    (next(tmp_path.iterdir()) / "job.json").write_text("{")
    before = snapshot(tmp_path)
    fit(tmp_path, random_state=None)
    assert snapshot(tmp_path) == before


def one_value_changed():
    rows = ROWS.copy()
    rows[-1, -1] += 1
    return rows


@pytest.mark.parametrize(
    "change",
    [
        {"rows": one_value_changed()},
        {"rows": ROWS[::-1]},
        {"rows": ROWS[:, ::-1]},
        {"rows": pd.DataFrame(ROWS).add_prefix("x")},
        {"weights": np.arange(4_000.0)[::-1]},
        {"weights": None},
        {"random_state": 1},
        {"init": ROWS[:20]},
        {"init": first_rows, "n_init": 1},
        {"metric": "cosine"},
        {"max_iter": 3},
    ],
)
def test_another_job_starts_afresh_and_leaves_the_checkpoint(change, tmp_path, caplog):
    first = {"weights": np.arange(4_000.0)}
    interrupted(tmp_path, **first)
    before = snapshot(tmp_path)
    assert_same(fit(tmp_path, **first | change), fit(None, **first | change), None)
    assert "starts afresh" in caplog.text and snapshot(tmp_path) == before
    assert "--" not in caplog.text


def test_a_folder_that_cannot_serve_is_refused(tmp_path):
    data = store(tmp_path / "rows.zarr", ROWS)
    (tmp_path / "file").write_text("mine")
    before = snapshot(tmp_path)
    for folder in (tmp_path / "rows.zarr" / "inside", tmp_path / "file", True):
        with pytest.raises(InputError, match=r"(?i)checkpoint|not a folder"):
            fit(folder, data)
    with pytest.raises(InputError, match="distinct"):
        fit(tmp_path, np.ones((30, 2)))
    assert snapshot(tmp_path) == before
