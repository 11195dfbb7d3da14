"""scikit-learn's and dask-ml's parameters and functions."""

import pickle

import dask
import dask.array as da
import numpy as np
import pytest
from oracle import nearest
from stores import store
from synthetic import slow_rows, three_groups

import dkm
from dkm import InputError, KMeans
from dkm.passes.runner import Runner
from dkm.seeding import plusplus

ROWS = three_groups()


def centers(k=9, data=ROWS, **parameters):
    return KMeans(k, random_state=0, **parameters).fit(data).cluster_centers_


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"algorithm": "elkan", "copy_x": False, "n_jobs": -1}, {}),
        ({"algorithm": "full", "precompute_distances": "auto", "n_init": "auto"}, {"n_init": 1}),
        ({"algorithm": "auto"}, {}),
        ({"init": "random"}, {"init": "forgy", "n_init": 10}),
        ({"init": "random", "n_init": 2}, {"init": "forgy", "n_init": 2}),
        ({"init": "k-means||", "oversampling_factor": 2}, {"init": "k-means||"}),
    ],
)
def test_their_names_for_our_settings(theirs, ours):
    np.testing.assert_array_equal(centers(**theirs), centers(**ours))


@pytest.mark.parametrize(
    ("parameters", "draws"),
    [
        ({}, [18] * 5),
        ({"oversampling_factor": 40.5, "init_max_iter": 2}, [40] * 2),
        ({"init_max_iter": 0}, []),
    ],
)
def test_the_rounds_of_k_means_parallel(parameters, draws, monkeypatch):
    asked, draw = [], plusplus.Draw
    monkeypatch.setattr(plusplus, "Draw", lambda n, *a, **k: asked.append(n) or draw(n, *a, **k))
    assert len(np.unique(centers(init="k-means||", **parameters), axis=0)) == 9
    assert asked == draws


@pytest.mark.parametrize("lazy", [False, True])
def test_a_callable_is_called_for_each_start_and_the_best_is_kept(lazy):
    starts = []

    def pick(X, n_clusters, random_state):
        np.testing.assert_array_equal(X, ROWS)
        starts.append(X[random_state.choice(len(X), n_clusters, replace=False)])
        return starts[-1]

    data = da.from_array(ROWS, 170) if lazy else ROWS
    model = KMeans(9, init=pick, random_state=0, scale="standardize").fit(data)
    each = [KMeans(9, init=start, scale="standardize").fit(ROWS).inertia_ for start in starts]
    assert len(set(each)) == 10 and model.inertia_ == min(each)
    assert dkm.sweep(data, [2, 4], init=pick, n_init=1).ks == (2, 4)
    assert [len(start) for start in starts[10:]] == [2, 4]


def test_a_callable_cannot_change_the_rows():
    with pytest.raises(ValueError, match="read-only"):
        centers(init=lambda X, k, random_state: X.sort())


@pytest.mark.parametrize(("n_jobs", "threads"), [(None, 3), (1, 1), (2, 2), (-1, 3), (-2, 2)])
def test_n_jobs_limits_the_threads(n_jobs, threads, monkeypatch):
    planned, run = set(), Runner.run
    monkeypatch.setattr(Runner, "run", lambda r, *a: planned.add(r._machines.threads) or run(r, *a))
    with dask.config.set(num_workers=3):
        KMeans(3, n_jobs=n_jobs).fit(ROWS).predict(ROWS)
    assert planned == {threads}


@pytest.mark.parametrize(
    "bad", [{"n_jobs": 0}, {"n_init": "many"}, {"init_max_iter": -1}, {"oversampling_factor": "2"}]
)
def test_bad_values_are_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        centers(**bad)


def test_k_means_plusplus_gives_the_start_of_a_fit_and_its_rows(tmp_path):
    rows = slow_rows(5_000)
    start, numbers = dkm.kmeans_plusplus(store(tmp_path / "rows.zarr", rows), 9, random_state=0)
    np.testing.assert_array_equal(start, rows[numbers])
    found, labels, _, n_iter = dkm.k_means(rows, 9, init=start, max_iter=2, return_n_iter=True)
    np.testing.assert_array_equal(found, centers(9, rows, init="k-means++", max_iter=2))
    np.testing.assert_array_equal(labels, nearest(rows, found))
    assert n_iter == 2


@pytest.mark.parametrize("parameters", [{}, {"scale": "standardize"}, {"metric": "cosine"}])
def test_centres_that_were_assigned_are_used(parameters, tmp_path):
    model = KMeans(3, random_state=0, **parameters).fit(ROWS)
    distances, score = model.transform(ROWS), model.score(ROWS)
    model.cluster_centers_ = model.cluster_centers_[::-1]
    model = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(model.predict(ROWS), 2 - model.labels_)
    np.testing.assert_allclose(model.transform(ROWS), distances[:, ::-1])
    assert model.score(ROWS) == pytest.approx(score)
    with pytest.raises(InputError, match="fit again"):
        model.save(tmp_path / "model.zarr")
    model.cluster_centers_ = model.cluster_centers_[:, :2]
    with pytest.raises(InputError, match="cluster_centers_"):
        model.predict(ROWS)
