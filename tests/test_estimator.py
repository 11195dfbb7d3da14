import pickle

import dask.array
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from command_line import dkm
from oracle import nearest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from stores import snapshot, store
from synthetic import three_groups

from dkm import InputError, KMeans, load_model

ROWS = three_groups()
FRAME = pd.DataFrame(ROWS, columns=["a", "b", "c"])


# Not the default k=8: two checks fit four distinct rows, which dkm refuses to cut in eight.
@parametrize_with_checks([KMeans(3)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_in_a_pipeline_and_a_grid_search():
    pipeline = make_pipeline(StandardScaler(), KMeans(random_state=0))
    search = GridSearchCV(pipeline, {"kmeans__n_clusters": [2, 3]}, cv=2).fit(FRAME)
    assert search.best_params_ == {"kmeans__n_clusters": 3}
    distances = clone(search.best_estimator_).set_output(transform="pandas").fit_transform(FRAME)
    assert list(distances) == ["kmeans0", "kmeans1", "kmeans2"]
    np.testing.assert_array_equal(distances.to_numpy().argmin(axis=1), search.predict(FRAME))


def test_methods_agree_with_their_definitions():
    start, weights = ROWS[:3].copy(), np.arange(600) % 5
    model = KMeans(3, init=start).fit(ROWS, sample_weight=weights)
    distances = np.linalg.norm(ROWS[:, None] - model.cluster_centers_, axis=2)
    np.testing.assert_array_equal(start, ROWS[:3])
    np.testing.assert_array_equal(model.labels_, distances.argmin(axis=1))
    np.testing.assert_array_equal(model.predict(ROWS.tolist()), model.labels_)
    np.testing.assert_allclose(model.transform(ROWS), distances, atol=1e-6)
    assert model.inertia_ == pytest.approx(weights @ distances.min(axis=1) ** 2)
    assert model.score(ROWS, sample_weight=weights) == -model.inertia_
    named = clone(model).fit(FRAME.assign(w=weights), sample_weight="w")
    np.testing.assert_array_equal(named.cluster_centers_, model.cluster_centers_)


def test_labels_are_lazy_only_for_data_outside_memory(tmp_path):
    eager = KMeans(3, random_state=0).fit(ROWS)
    assert isinstance(eager.labels_, np.ndarray)
    for data in (store(tmp_path / "data.zarr", ROWS), dask.array.from_array(ROWS, chunks=170)):
        lazy = pickle.loads(pickle.dumps(clone(eager).fit(data)))
        assert isinstance(lazy.labels_, dask.array.Array) and lazy.inertia_ == eager.inertia_
        np.testing.assert_array_equal(lazy.labels_, eager.labels_)
        lazy.save(tmp_path / "model.zarr", overwrite=True)
        np.testing.assert_array_equal(load_model(tmp_path / "model.zarr").labels_, eager.labels_)


def test_a_datasets_variables_are_features():
    dataset = xr.Dataset(
        {name: (("y", "x"), FRAME[name].to_numpy().reshape(20, 30)) for name in FRAME}
    )
    model = KMeans(3, random_state=0).fit(dataset)
    np.testing.assert_array_equal(model.predict(FRAME).reshape(20, 30), model.labels_)


def test_missing_values_raise_unless_skipped_or_declared():
    rows = ROWS.copy()
    rows[7] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        KMeans(3).fit(rows)
    assert KMeans(3, missing="skip").fit_predict(rows)[7] == -1
    rows[7] = -1
    model = KMeans(3, nodata=-1).fit(rows)
    assert model.labels_[7] == model.predict(rows)[7] == -1


def test_columns_are_matched_by_name():
    model = KMeans(3, columns=["c", "a"]).fit(FRAME)
    assert model.feature_names_in_.tolist() == ["c", "a"]
    np.testing.assert_array_equal(model.predict(FRAME[["a", "b", "c"]]), model.labels_)
    with pytest.raises(ValueError, match="'c'"):
        model.predict(FRAME[["a", "b"]])
    assert not hasattr(model.set_params(columns=None).fit(ROWS), "feature_names_in_")


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_a_saved_model_is_the_same_model(tmp_path, metric):
    frame = FRAME.assign(name=[f"row {number}" for number in range(600)])
    model = KMeans(3, metric=metric, scale="standardize", id_column="name", random_state=1)
    model.fit(frame).save(tmp_path / "first.zarr")
    load_model(tmp_path / "first.zarr").save(tmp_path / "second.zarr")
    loaded = pickle.loads(pickle.dumps(load_model(tmp_path / "second.zarr")))
    assert loaded.get_params() == model.get_params()
    for name in ("cluster_centers_", "labels_", "inertia_", "n_iter_", "feature_names_in_"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(model, name))
    np.testing.assert_array_equal(loaded.transform(FRAME), model.transform(FRAME))
    assert xr.open_zarr(tmp_path / "second.zarr")["name"][599] == "row 599"
    np.save(tmp_path / "rows.npy", ROWS)
    dkm("predict", tmp_path / "second.zarr", tmp_path / "rows.npy", "-o", tmp_path / "labels.zarr")
    np.testing.assert_array_equal(xr.open_zarr(tmp_path / "labels.zarr")["labels"], model.labels_)


def test_save_replaces_only_a_result_and_only_when_told(tmp_path):
    with pytest.raises(NotFittedError):
        KMeans().save(tmp_path / "model.zarr")
    model = KMeans(3).fit(store(tmp_path / "data.zarr", ROWS))
    model.save(tmp_path / "model.zarr")
    store(tmp_path / "other.zarr", ROWS)
    before = snapshot(tmp_path)
    for name, overwrite in [("model.zarr", False), ("data.zarr", True), ("other.zarr", True)]:
        with pytest.raises(InputError):
            model.save(tmp_path / name, overwrite=overwrite)
    assert snapshot(tmp_path) == before


def test_batches_add_up_to_the_means_of_all_rows_across_a_save(tmp_path):
    model = KMeans(3, init=20 * np.eye(3)).partial_fit(ROWS[:200]).partial_fit(ROWS[200:202])
    assert len(model.labels_) == 2
    model.save(tmp_path / "model.zarr")
    model = load_model(tmp_path / "model.zarr").partial_fit(ROWS[202:])
    groups = nearest(ROWS, 20 * np.eye(3))
    means = [ROWS[groups == group].mean(axis=0) for group in range(3)]
    np.testing.assert_allclose(model.cluster_centers_, means, atol=1e-12)
    model.report(tmp_path / "report.html")
    assert "398" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("make", [int, np.random.RandomState, np.random.default_rng])
def test_any_random_state_repeats(make):
    def centers(seed):
        return KMeans(9, init="forgy", random_state=make(seed)).fit(ROWS).cluster_centers_

    assert np.array_equal(centers(1), centers(1)) and not np.array_equal(centers(1), centers(2))


def test_a_notebook_shows_the_clusters_once_fitted():
    unfitted = KMeans(3)._repr_mimebundle_()["text/html"]
    fitted = KMeans(3).fit(FRAME)._repr_mimebundle_()["text/html"]
    assert "KMeans" in unfitted and "600" in fitted


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_set_output_computes_the_distances_of_lazy_rows(library):
    model = KMeans(3, random_state=0).fit(ROWS)
    expected, lazy = model.transform(ROWS), dask.array.from_array(ROWS, chunks=(50, -1))
    frame = model.set_output(transform=library).transform(lazy)
    assert frame.to_numpy() == pytest.approx(expected)
