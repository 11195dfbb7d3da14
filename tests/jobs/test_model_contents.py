"""A model that is pickled or stored holds no input rows, IDs or credentials, and still works."""

import copy
import io
import pickle
import tarfile
from pathlib import Path

import cloudpickle
import dask.array
import dask.dataframe
import joblib
import numpy as np
import pandas as pd
import pytest
import rioxarray  # noqa: F401
import xarray as xr
import zarr
from command_line import dkm
from released.make_archive import ARCHIVE
from sklearn.metrics import silhouette_samples
from stores import store
from synthetic import three_groups

from dkm import KMeans, load_model, sweep
from dkm.jobs import saving
from dkm.report import plot, report_html
from dkm.report.data import ReportData

ROWS = three_groups()
FRAME = pd.DataFrame(ROWS, columns=list("abc")).assign(
    name=[f"patient-{number}" for number in range(600)], remark="confidential"
)
TABLE = {"columns": list("abc"), "id_column": "name"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def joblib_dumps(model):
    joblib.dump(model, file := io.BytesIO())
    return file.getvalue()


def assert_clean(content, rows=ROWS):
    assert not any(value.tobytes() in content for value in rows.ravel())
    for text in ("patient-", "confidential"):
        assert text.encode() not in content


def stored_numbers(path):
    members = zarr.open_group(path, mode="r").members(max_depth=None)
    arrays = [node for _, node in members if isinstance(node, zarr.Array)]
    return b"".join(array[...].tobytes() for array in arrays if array.dtype.kind == "f")


def drawn(figure):
    return np.asarray(figure.axes[0].collections[0].get_offsets())


def written(write, path):
    write(path)
    return path


INPUTS = {
    "array": lambda: (ROWS, {}),
    "frame": lambda: (FRAME, TABLE),
    "csv": lambda: (written(FRAME.to_csv, "rows.csv"), TABLE),
    "parquet": lambda: (written(FRAME.to_parquet, "rows.parquet"), TABLE),
    "dask array": lambda: (dask.array.from_array(ROWS, chunks=(170, 3)), {}),
    "dask frame": lambda: (dask.dataframe.from_pandas(FRAME, npartitions=2), TABLE),
    "xarray": lambda: (xr.DataArray(ROWS, {"row": FRAME["name"].values}, ("row", "feature")), {}),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_a_pickle_keeps_the_labels_and_plots_but_no_rows(kind):
    data, options = INPUTS[kind]()
    model = KMeans(3, random_state=0, **options).fit(data)
    labels, kind_of_labels = np.asarray(model.labels_), type(model.labels_)
    points = ReportData(model.result_).plot_data.points
    assert_clean(cloudpickle.dumps(model.result_))
    for dumps in (pickle.dumps, cloudpickle.dumps, joblib_dumps):
        assert_clean(dumps(copy.deepcopy(model)))
    unpickled = pickle.loads(pickle.dumps(model))
    assert type(unpickled.labels_) is kind_of_labels and unpickled.labels_.dtype == np.int32
    np.testing.assert_array_equal(unpickled.labels_, labels)
    np.testing.assert_array_equal(unpickled.predict(data), labels)
    unpickled.save("unpickled.zarr")
    np.testing.assert_array_equal(load_model("unpickled.zarr").labels_, labels)
    np.testing.assert_array_equal(
        ReportData(load_model("unpickled.zarr").result_).plot_data.points, points
    )
    model.save("model.zarr")  # being pickled took nothing from it
    assert ("name" in zarr.open_group("model.zarr")) == bool(options)
    assert_clean(pickle.dumps(load_model("model.zarr")))


@pytest.mark.parametrize("kind", ["frame", "csv", "dask array"])
def test_a_pickled_sweep_and_its_models_hold_no_rows(kind):
    data, options = INPUTS[kind]()
    found = sweep(data, "2:4", **options)
    labels, points = np.asarray(found.model(4).labels_), drawn(found.plot("projection", k=4))
    assert_clean(cloudpickle.dumps(found.model(2)))
    assert_clean(content := cloudpickle.dumps(found))
    unpickled = pickle.loads(pickle.dumps(pickle.loads(content)))
    assert unpickled.best_k == 3 and unpickled.model(4).labels_.dtype == np.int32
    np.testing.assert_array_equal(unpickled.model(4).labels_, labels)
    np.testing.assert_array_equal(drawn(unpickled.plot("projection", k=4)), points)


def test_no_password_reaches_a_pickle():
    assert_clean(pickle.dumps(KMeans(init="https://me:confidential@127.0.0.1/start.npy")))


@pytest.mark.parametrize("reason", ["gone", "large", "deleted"])
def test_a_model_whose_labels_cannot_be_had_is_pickled_without_them(reason, monkeypatch, caplog):
    np.save("rows.npy", ROWS)
    model, found = KMeans(3, random_state=0).fit("rows.npy"), sweep("rows.npy", "2:3")
    if reason == "gone":
        Path("rows.npy").write_bytes(b"")
    elif reason == "large":
        monkeypatch.setattr(saving, "MOST_VALUES", ROWS.size - 1)
    else:
        del model.labels_
    unpickled = pickle.loads(pickle.dumps(model))
    assert ("left out of the pickle" in caplog.text) == (reason != "deleted")
    unpickled.save("first.zarr")
    load_model("first.zarr").save("second.zarr")
    loaded = pickle.loads(pickle.dumps(load_model("second.zarr")))
    assert not hasattr(unpickled, "labels_") and not hasattr(loaded, "labels_")
    np.testing.assert_array_equal(loaded.predict(ROWS), model.predict(ROWS))
    assert "Projection" in report_html("second.zarr")
    assert hasattr(pickle.loads(pickle.dumps(found)).model(), "labels_") == (reason == "deleted")


def test_a_copy_reads_nothing_and_keeps_the_ids(monkeypatch):
    model = KMeans(3, **TABLE).fit(written(FRAME.to_parquet, "rows.parquet"))
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed")):
        copied = copy.deepcopy(copy.copy(model))
    assert copied.cluster_centers_ is not model.cluster_centers_
    copied.save("model.zarr")
    assert xr.open_zarr("model.zarr")["name"][599] == "patient-599"


def test_a_model_travels_to_workers(client):
    rows = dask.array.from_array(ROWS, chunks=(300, 3))
    for data in (rows, rows.persist()):
        model = KMeans(3, random_state=0).fit(data)
        labels = model.labels_.compute()
        scattered = client.scatter(copy.copy(model))
        np.testing.assert_array_equal(
            client.submit(KMeans.predict, scattered, ROWS).result(), labels
        )
        np.testing.assert_array_equal(client.submit(model.predict, ROWS).result(), labels)
        if data is not rows:  # only the cluster can label these
            model.labels_ = labels
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).labels_, labels)


def test_a_pickle_keeps_a_cubes_axes_and_crs():
    axes = {"y": np.arange(20.0)[::-1], "x": np.arange(30.0)}
    cube = xr.DataArray(ROWS.reshape(20, 30, 3), axes, ("y", "x", "band")).rio.write_crs(32633)
    model = KMeans(3, feature_dim="band").fit(cube.chunk(y=7))
    model.save("model.zarr")
    expected = xr.open_zarr("model.zarr", decode_coords="all")["labels"]
    for one in (model, load_model("model.zarr")):
        assert_clean(content := pickle.dumps(one))
        pickle.loads(content).save("again.zarr", overwrite=True)
        labels = xr.open_zarr("again.zarr", decode_coords="all")["labels"]
        assert labels.identical(expected) and labels.rio.crs == "EPSG:32633"


@pytest.mark.parametrize("n_features", [1, 2, 3])
def test_a_stored_result_holds_no_rows_even_where_the_plots_axes_are_the_features(n_features):
    rows = ROWS[:, :n_features].copy()
    store("rows.zarr", rows)
    dkm("fit", "rows.zarr", "-k", 3, "-o", "fit.zarr")
    dkm("sweep", "rows.zarr", "-k", "2:3", "-o", "sweep.zarr")
    model = KMeans(3, random_state=0).fit(rows)
    model.save("saved.zarr")
    assert_clean(pickle.dumps(model), rows)
    for result in ("fit.zarr", "sweep.zarr", "saved.zarr"):
        assert_clean(stored_numbers(result), rows)
    points = drawn(plot("sweep.zarr", "projection", k=3))
    np.testing.assert_array_equal(points, drawn(plot("fit.zarr", "projection")))
    if n_features <= 2:
        half_a_cell = np.ptp(rows[:, 0]) / 512
        np.testing.assert_allclose(np.sort(points[:, 0]), np.sort(rows[:, 0]), atol=half_a_cell)
    assert len(np.unique(points[:, 0])) <= 257


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_each_k_of_a_stored_sweep_has_its_own_silhouettes(metric):
    dkm("sweep", store("rows.zarr", ROWS), "-k", "2:4", "--metric", metric, "-o", "sweep.zarr")
    for k in (2, 4):
        model = load_model("sweep.zarr", k)
        expected = silhouette_samples(ROWS, np.asarray(model.labels_), metric=metric)
        found = model.result_.plot_data.silhouettes
        np.testing.assert_allclose(np.sort(found), np.sort(expected), atol=1e-9)


@pytest.mark.parametrize(("name", "k"), [("saved.zarr", None), ("sweep.zarr", 4)])
def test_an_old_result_loses_its_rows_when_it_is_saved_or_pickled(name, k):
    with tarfile.open(ARCHIVE) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall()
    rows = zarr.open_array(f"{name}/details/sample_rows")[...]
    load_model(name, k).save("new.zarr")
    assert_clean(stored_numbers("new.zarr"), rows)
    assert_clean(pickle.dumps(load_model(name, k)), rows)
    np.testing.assert_array_equal(
        drawn(plot("new.zarr", "projection")), drawn(plot(name, "projection", k=k))
    )
