"""Jobs on many files: their bits, their identity, and what a result says about them."""

import json
import pickle
import signal

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from command_line import die_while_labelling, dkm, refusal, start, summary_of
from parts import WRITERS, X, write_parts, write_tiff

from dkm import KMeans, load_model, sweep
from dkm.runtime.clusters import local_cluster

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def expected():
    return KMeans(5, random_state=0).fit(X)


def assert_same(model, expected):
    assert model.cluster_centers_.tobytes() == expected.cluster_centers_.tobytes()
    assert model.inertia_ == expected.inertia_
    np.testing.assert_array_equal(np.ravel(model.labels_), expected.labels_)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "count"), [*((kind, 7) for kind in WRITERS), ("npy", 1), ("npy", 1000)]
)
def test_any_files_give_the_same_bits_and_resume(tmp_path, expected, kind, count):
    words = ("fit", write_parts(tmp_path / "p", kind, count), "-k", 5, "-o", tmp_path / "r.zarr")
    process = start(words, tmp_path / "log", die_while_labelling)
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert summary_of(*words)["resumed_from"] == expected.n_iter_
    assert_same(load_model("r.zarr"), expected)


def test_an_added_removed_or_changed_file_makes_another_job(tmp_path):
    write_parts(tmp_path / "first", "npy", 7)
    assert summary_of("fit", "first", "-k", 5, "-o", "r.zarr")["n_files"] == 7
    folder = (tmp_path / "first").rename(tmp_path / "p")
    words = ("fit", "p/*.npy", "-k", 5, "-o", "r.zarr")
    assert "already holds" in dkm(*words)[1]
    np.save("p/more.npy", X[:0])
    assert "other files" in refusal(*words)
    (folder / "more.npy").unlink()
    np.save("p/part6.npy", np.load("p/part6.npy") + 1)
    assert "other values" in refusal(*words)
    (folder / "part6.npy").unlink()
    assert "shape" in refusal(*words)
    assert "would change" in refusal(*words[:4], "-o", "s.zarr", "--centers", "p/c.npy")


def test_a_moved_tile_makes_another_job():
    for n in range(2):
        write_tiff(f"{n}.tif", X.T.reshape(3, 30, 40), 400 * n)
    dkm(*(words := ("fit", "0.tif", "1.tif", "-k", 2, "-o", "r.zarr")))
    write_tiff("1.tif", X.T.reshape(3, 30, 40), 800)
    assert "other files" in refusal(*words)


def test_a_checkpoint_that_names_no_files_resumes(tmp_path, expected):
    words = ("fit", write_parts(tmp_path / "p", "parquet", 7), "-k", 5, "-o", tmp_path / "r.zarr")
    start(words, tmp_path / "log", die_while_labelling).join()
    job = json.loads((path := tmp_path / "r.zarr.partial/job.json").read_text())
    path.write_text(json.dumps({key: job[key] for key in job.keys() - {"files"}}))
    assert summary_of(*words)["resumed_from"] == expected.n_iter_


def test_every_command_takes_many_files(tmp_path, expected):
    np.save("b.npy", X[:700])
    np.save("a.npy", X[700:])
    pd.DataFrame({"name": [f"n{n}" for n in range(len(X))]}).to_csv("meta.csv", index=False)
    (job := tmp_path / "jobs/job.toml").parent.mkdir()
    job.write_text('input = ["../b.npy", "../a.npy"]\nmetadata = "../meta.csv"\nid-column = "name"')
    dkm("fit", "--config", job, "-k", 5, "-o", "r.zarr", "--table", "t.csv")
    assert_same(load_model("r.zarr"), expected)
    assert pd.read_csv("t.csv").name[701] == "n701"
    assert "would change" in refusal(
        "fit", "--config", job, "-k", 5, "-o", "s", "--table", "meta.csv"
    )
    dkm("sweep", "b.npy", "a.npy", "-k", "4,5", "-o", "s.zarr")
    dkm("predict", "r.zarr", "b.npy", "a.npy", "-o", "l.zarr")
    load_model("r.zarr").save("copy.zarr")
    for result in ("r.zarr", "s.zarr", "l.zarr", "copy.zarr"):
        files = xr.open_zarr(result, group="files")
        assert files.name.values.tolist() == ["b.npy", "a.npy"]
        assert files.start.values.tolist() == [0, 700]
        assert files.attrs["folder"] == f"{tmp_path}/"
    assert zarr.open_array("l.zarr/labels")[:].tolist() == expected.labels_.tolist()
    dkm("convert", "--config", job, "--exclude", "1", "-o", "data.zarr")
    np.testing.assert_array_equal(xr.open_zarr("data.zarr").X, X[:, [0, 2]])


def test_python_takes_a_list(tmp_path, expected):
    paths = sorted(write_parts(tmp_path / "p", "csv", 7).iterdir())
    table = pd.DataFrame({"name": [f"secret{n}" for n in range(len(X))]})
    model = KMeans(5, random_state=0, metadata=table, id_column="name").fit(paths)
    assert_same(model, expected)
    assert b"secret" not in pickle.dumps(model)
    np.testing.assert_array_equal(model.predict(paths), expected.labels_)
    assert sweep(paths, [4, 5]).best_k == sweep(X, [4, 5]).best_k


def test_predict_stacks_and_excludes_as_the_fit_did(expected):
    for name, band in zip("abc", X.T, strict=True):
        write_tiff(f"{name}.tif", band.reshape(1, 30, 40))
    dkm("fit", "*.tif", "--stack", "-k", 5, "-o", "r.zarr")
    dkm("predict", "r.zarr", "c.tif", "a.tif", "b.tif", "-o", "l.zarr")
    labels = xr.open_zarr("l.zarr").labels
    assert labels.dims == ("y", "x") and labels.values.ravel().tolist() == expected.labels_.tolist()
    np.testing.assert_array_equal(load_model("r.zarr").predict(X), expected.labels_)
    wider = np.c_[np.arange(len(X)), X]
    model = KMeans(5, random_state=0, exclude="0").fit(wider)
    np.testing.assert_array_equal(model.predict(wider), expected.labels_)


@pytest.mark.slow
def test_workers_read_their_own_files(tmp_path, expected):
    from distributed import Client

    with local_cluster(2) as cluster, Client(cluster):
        for kind in ("npy", "csv", "tif"):
            folder = write_parts(tmp_path / kind, kind, 7)
            assert_same(KMeans(5, random_state=0).fit(folder), expected)
