"""--nearest and `KMeans.nearest`, against the naive order."""

import os
import signal
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import oracle
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr
from command_line import dkm, refusal, start
from fitting import blobs

from dkm import KMeans, load_model
from dkm.errors import InputError
from dkm.storage.paths import StoragePath

FIT = ["fit", "rows.npy", "-k", "12", "-o", "out.zarr"]


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = blobs(600, 6, 4).round()  # with ties
    values[[0, 301, 599], 2] = np.nan
    np.save("rows.npy", values)
    return values


def in_order(rows, centers, count, metric="euclidean"):
    usable = ~np.isnan(rows).any(axis=1)
    costs = oracle.costs(oracle.embed(rows[usable], metric), centers, metric)
    order = np.full((len(rows), count), -1)
    order[usable, : len(centers)] = np.argsort(costs, kind="stable")[:, :count]
    return order


def assert_stored(path, rows, count, metric="euclidean", group=None):
    result = xr.open_zarr(path, group=group)
    assert result.nearest.dims == (*result.labels.dims, "nearest_rank")
    found = result.nearest.values.reshape(-1, count)
    assert found.dtype == np.int32
    assert np.array_equal(found, in_order(rows, result.centers.values, count, metric))
    assert np.array_equal(found[:, 0], result.labels.values.ravel())


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "correlation", "manhattan"])
def test_every_metric_and_kind_of_rows(rows, metric):
    dkm(*FIT, "--metric", metric, "--nearest", 5)
    assert_stored("out.zarr", rows, 5, metric)
    model = load_model("out.zarr")
    for count in (1, 2, 12):
        expected = in_order(rows, model.cluster_centers_, count, metric)
        assert np.array_equal(model.nearest(rows, count), expected)
    model.set_params(feature_dim=2)
    lazy = model.nearest(da.from_array(rows.reshape(20, 30, 6), (7, 11, 6)), 12)
    assert np.array_equal(lazy.compute(), expected.reshape(20, 30, 12))

    wide = scipy.sparse.random_array((300, 400), density=0.04, rng=0, format="csr")
    model = KMeans(20, metric=metric, random_state=0, max_iter=2).fit(wide)
    expected = in_order(wide.toarray(), model.cluster_centers_, 8, metric)
    assert np.array_equal(model.nearest(wide, 8), expected)


def test_prepared_rows(rows):
    rows = np.abs(rows)
    options = {"missing": "mean", "log1p": True, "scale": "standardize", "pca": 3}
    model = KMeans(9, random_state=0, **options).fit(rows)
    expected = np.argsort(model.transform(rows), kind="stable")[:, :4]
    assert np.array_equal(model.nearest(rows, 4), expected)
    np.save("rows.npy", rows)
    steps = "--missing", "mean", "--log1p", "--scale", "standardize", "--pca", 3
    dkm("fit", "rows.npy", "-k", 9, "-o", "out.zarr", *steps, "--nearest", 4)
    assert np.array_equal(xr.open_zarr("out.zarr").nearest, expected)


def test_it_is_added_and_changed_without_a_refit(rows, monkeypatch):
    dkm(*FIT)
    monkeypatch.delattr("dkm.engine.fit")
    assert "Adding nearest" in dkm(*FIT, "--nearest", 3)[1]
    assert "already holds" in dkm(*FIT, "--nearest", 3)[1] + dkm(*FIT)[1]
    assert_stored("out.zarr", rows, 3)
    assert "Adding distances and nearest" in dkm(*FIT, "--nearest", 8, "--distances")[1]
    assert_stored("out.zarr", rows, 8)
    load_model("out.zarr").save("copy.zarr")
    assert_stored("copy.zarr", rows, 8)
    for more in ([], ["--nearest", 4], ["--nearest", 2, "--table", "labels.csv"]):
        dkm("predict", "out.zarr", "rows.npy", "-o", "new.zarr", *more)
    assert_stored("new.zarr", rows, 2)
    assert list(pd.read_csv("labels.csv")) == ["row", "label"]


def die_before_a_move():
    StoragePath.move = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def test_a_kill_while_it_is_replaced_costs_no_refit(rows):
    sweep = "sweep", "rows.npy", "-k", "2,5", "-o", "out.zarr"
    dkm(*sweep, "--nearest", 2)
    process = start([*sweep, "--nearest", 4], "log", die_before_a_move)
    process.join()
    assert process.exitcode == -signal.SIGKILL and "nearest" not in xr.open_zarr("out.zarr")
    assert "Adding nearest" in dkm(*sweep, "--nearest", 4)[1]
    for group in (None, "k2", "k5"):
        assert_stored("out.zarr", rows, 4, group=group)


def test_many_files_and_a_cube_on_workers(rows, client, monkeypatch):
    Path("parts").mkdir()
    for number, part in enumerate(np.split(rows, [7, 7, 150, 433])):
        np.save(f"parts/{number}.npy", part)
    zarr.create_array("cube.zarr", data=rows.reshape(20, 30, 6), chunks=(7, 11, 6))
    monkeypatch.setattr("dkm.storage.arrays._NEAREST_CHUNK", 200)
    for name, *more in (("parts",), ("cube.zarr", "--feature-dim", 2)):
        job = "fit", Path(name).resolve(), "-k", 7, "-o", Path(f"{name}.out").resolve()
        with dask.config.set({"dkm.block-rows": 80}):
            dkm(*job, *more, "--nearest", 5, "--distances", "--scheduler", client.scheduler.address)
        assert_stored(f"{name}.out", rows, 5)
    dkm("sweep", "parts", "-k", "2:4", "-o", "sweep.zarr", "--nearest", 3)
    assert_stored("sweep.zarr", rows, 3)


def test_an_id_called_nearest_gets_another_name(rows):
    frame = pd.DataFrame(rows, columns=list("abcdef")).assign(nearest=list(map(hex, range(600))))
    frame.to_csv("rows.csv", index=False)
    dkm("fit", "rows.csv", "-k", 4, "-o", "out.zarr", "--id-column", "nearest", "--nearest", 2)
    assert_stored("out.zarr", rows, 2)
    assert xr.open_zarr("out.zarr").input_nearest.values.tolist() == frame.nearest.tolist()


def test_refusals(rows):
    assert "only 12" in refusal(*FIT, "--nearest", 13)
    assert "--nearest must be" in refusal(*FIT, "--nearest", 0)
    assert list(Path().iterdir()) == [Path("rows.npy")]
    model = KMeans.from_centers(rows[1:5])
    for count in (0, 5, 2.0, None):
        with pytest.raises(InputError, match="nearest centres"):
            model.nearest(rows[1:9], count)
    with pytest.raises(InputError, match="301"):
        model.nearest(np.vstack([rows[1:2], rows[1:590]]), 2)
