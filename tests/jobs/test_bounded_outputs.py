"""Every output of a job with size bounds has the same labels, which keep the bounds."""

import pickle

import numpy as np
import pandas as pd
import pytest
import zarr
from command_line import dkm, refusal, summary_of
from fitting import blobs

from dkm import KMeans, load_model, sweep

N, USED = 1210, 1200


@pytest.fixture
def rows(tmp_path):
    """Half are equal, and ten are skipped."""
    rows = blobs(N, 4, 3)
    rows[::2], rows[1:20:2] = rows[0], np.nan
    np.save(tmp_path / "rows.npy", rows)
    return rows


def sizes_of(labels):
    labels = np.asarray(labels)
    return np.bincount(labels[labels >= 0]).tolist()


@pytest.mark.parametrize("steps", [(), ("--pca", 2)])
def test_outputs_that_are_added_later(rows, tmp_path, steps):
    result = tmp_path / "r.zarr"
    job = "fit", tmp_path / "rows.npy", "-k", 6, "--size-max", USED // 6, *steps, "-o", result
    assert "Sizes       200 to 200 rows; the bounds change the inertia by +" in dkm(*job)[0]
    files = {"--labels": "l.npy", "--table": "t.parquet", "--grouped": "g", "--report": "r.html"}
    extras = [word for option, name in files.items() for word in (option, tmp_path / name)]
    summary = summary_of(*job, "--distances", "--nearest", 2, *extras)

    stored = zarr.open_group(result)
    labels, used = stored["labels"][:], ~np.isnan(rows[:, 0])
    assert stored.attrs["format_version"] == 2  # which 0.1.0 refuses
    assert sizes_of(labels) == summary["counts"] == stored["counts"][:].tolist() == [200] * 6
    assert np.array_equal(np.load(tmp_path / "l.npy"), labels)
    assert np.array_equal(pd.read_parquet(tmp_path / "t.parquet")["label"], labels)
    grouped = pd.read_parquet(tmp_path / "g").sort_values("row")
    assert np.array_equal(grouped["label"].astype(int), labels[used])
    assert np.square(stored["distances"][:][used]).sum() == pytest.approx(summary["inertia"])
    assert sizes_of(stored["details/plot_labels"][:]) == [200] * 6
    if steps:
        means = [rows[labels == j].mean(axis=0) for j in range(6)]
        assert np.allclose(stored["centers"][:], means)


def test_a_stored_model_predicts_by_its_prices(rows, tmp_path):
    model = KMeans(6, size_min="1x", missing="skip", random_state=0).fit(rows)
    new = blobs(500, 4, 3)
    np.save(tmp_path / "new.npy", new)
    model.save(tmp_path / "r.zarr")
    dkm("predict", tmp_path / "r.zarr", tmp_path / "new.npy", "-o", tmp_path / "p.zarr")
    expected = model.predict(new)
    assert (expected != model.transform(new).argmin(axis=1)).any()
    assert np.array_equal(zarr.open_group(tmp_path / "p.zarr")["labels"][:], expected)
    for other in (load_model(tmp_path / "r.zarr"), pickle.loads(pickle.dumps(model))):
        assert other.size_min == "1x" and sizes_of(other.labels_) == [200] * 6
        assert np.array_equal(other.predict(new), expected)


def test_sweeps(rows, tmp_path):
    result = tmp_path / "r.zarr"
    summary = summary_of(
        "sweep", tmp_path / "rows.npy", "-k", "1:4", "--size-max", "1x", "-o", result
    )
    in_python = sweep(rows, "1:4", size_max="1x", missing="skip")
    for k, each in enumerate(summary["results"], 1):
        assert each["counts"] == sizes_of(load_model(result, k).labels_) == [USED // k] * k
        assert np.array_equal(in_python.model(k).labels_, np.asarray(load_model(result, k).labels_))


@pytest.mark.usefixtures("rows")
def test_bounds_are_part_of_the_job_and_a_refusal_leaves_nothing(tmp_path):
    job = "fit", tmp_path / "rows.npy", "-k", 6, "-o", tmp_path / "r.zarr"
    assert "there are 1,200" in refusal(*job, "--size-min", 201)
    assert [path.name for path in tmp_path.iterdir()] == ["rows.npy"]
    dkm(*job)
    assert "--size-max was unset, and is now 1.5x" in refusal(*job, "--size-max", "1.50X")
