"""Whole sweeps, through Python and the command line."""

import json
import pickle

import dask.array
import naive_indices as naive
import numpy as np
import pandas as pd
import pytest
import xarray
import zarr
from command_line import dkm, refusal, summary_of
from oracle import nearest
from sklearn import metrics
from stores import store
from synthetic import three_groups

from dkm import InputError, KMeans, load_model, sweep
from dkm.jobs import Job, Monitor
from dkm.jobs.fit import run_fit
from dkm.settings import Settings

ORACLES = {
    "calinski_harabasz": metrics.calinski_harabasz_score,
    "davies_bouldin": metrics.davies_bouldin_score,
    "silhouette": metrics.silhouette_score,
} | {
    name: getattr(naive, name)
    for name in [
        "wcss",
        "explained_variance",
        "ball_hall",
        "pbm",
        "ray_turi",
        "xie_beni",
        "ratkowsky_lance",
        "bic",
        "separated",
    ]
}


def overlapping(n_rows, d=3, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(0, 3, (4, d))[rng.integers(4, size=n_rows)] + rng.normal(size=(n_rows, d))


def repeatable_part(summary):
    fits = [(one["k"], one["inertia"], one["n_iter"], one["counts"]) for one in summary["results"]]
    return json.dumps([fits, summary["best_k"], summary["support"], summary["indices"]])


@pytest.mark.parametrize(
    ("d", "options"),
    [
        (3, {}),
        (30, {"scale": "standardize"}),
        (2, {"init": "forgy", "max_iter": 1}),  # the centres are far from the means
        (3, {"sample": 40}),
        (3, {"algorithm": "hartigan-wong"}),
    ],
)
def test_every_index_matches_its_oracle(d, options):
    rows = overlapping(150, d)
    found = sweep(rows, "2:6", **options)
    if "scale" in options:
        rows = (rows - rows.mean(axis=0)) / rows.std(axis=0)
    labels = {k: found.model(k).labels_ for k in found.ks}
    w = {1: naive.squares(rows)} | {k: naive.wcss(rows, labels[k]) for k in found.ks}

    expected = {name: [one(rows, labels[k]) for k in found.ks] for name, one in ORACLES.items()}
    for index in (naive.dunn, naive.c_index, naive.point_biserial):
        pairs = (naive.pairs(rows, labels[k], "euclidean") for k in found.ks)
        expected[index.__name__] = [index(*pair) for pair in pairs]
    inner = found.ks[:-1]
    expected["elbow"] = [*(naive.elbow(w, k) for k in inner), np.nan]
    expected["hartigan"] = [*(naive.hartigan(w, k, len(rows)) for k in inner), np.nan]
    expected["krzanowski_lai"] = [*(naive.krzanowski_lai(w, k, d) for k in inner), np.nan]

    assert set(found.indices) == {*expected, "gap", "stability"}  # those two: test_indices.py
    for name, values in expected.items():
        np.testing.assert_allclose(found.indices[name], values, rtol=1e-9, atol=1e-12, err_msg=name)


def test_exact_indices_stay_exact_out_of_core_after_an_early_stop(tmp_path):
    rows = overlapping(300_000, 4)
    found = sweep(store(tmp_path / "rows", rows, 5_000), [3, 7], memory="8MB", tol=1e-2)
    labels = np.asarray(found.model(7).labels_)
    for name in ("calinski_harabasz", "davies_bouldin", "pbm"):
        assert found.indices[name][1] == pytest.approx(ORACLES[name](rows, labels), rel=1e-9)
    silhouette = found.summary["indices"]["silhouette"]
    assert silhouette["sample_size"] == 2_000
    larger = metrics.silhouette_score(rows, labels, sample_size=4_000, random_state=0)
    assert abs(silhouette["values"][1] - larger) < 4 * silhouette["standard_errors"][1]


@pytest.mark.parametrize("metric", ["cosine", "correlation", "manhattan"])
def test_other_metrics_get_only_valid_indices_in_their_own_distance(metric):
    rows = 10 * np.eye(6)[np.arange(200) % 4] + np.random.default_rng(0).normal(size=(200, 6))
    found = sweep(rows, "2:7", metric=metric)
    assert (found.best_k, found.has_clusters) == (4, True)
    assert not {"bic", "gap", "krzanowski_lai"} & set(found.indices)
    assert ("calinski_harabasz" in found.indices) == (metric != "manhattan")
    expected = metrics.silhouette_score(rows, found.model(5).labels_, metric=metric)
    assert found.indices["silhouette"][3] == pytest.approx(expected, rel=1e-9)
    alone = KMeans(1, metric=metric).fit(rows).inertia_
    assert found.summary["single_cluster_inertia"] == pytest.approx(alone, rel=1e-9)


def test_whole_weights_count_as_repeated_rows():
    rows, weights = three_groups(90), np.random.default_rng(0).integers(0, 5, 90)
    weighted = sweep(rows, "2:3", sample_weight=weights)
    repeated = sweep(np.repeat(rows, weights, axis=0), "2:3")
    for name in ("wcss", "calinski_harabasz", "davies_bouldin", "pbm", "bic", "ball_hall"):
        np.testing.assert_allclose(
            weighted.indices[name], repeated.indices[name], 1e-9, 0, True, name
        )


def test_a_larger_sample_gives_the_silhouette_of_all_rows():
    rows = overlapping(2_600)
    found = sweep(rows, [4], index_rows=2_600)
    expected = metrics.silhouette_score(rows, found.model().labels_)
    assert found.indices["silhouette"][0] == pytest.approx(expected, rel=1e-9)


@pytest.mark.slow
def test_same_bits_for_any_chunking_budget_front_and_workers(tmp_path, request):
    rows = overlapping(40_000, 30)
    expected = repeatable_part(sweep(rows, "2:5").summary)
    path = store(tmp_path / "rows", rows, 777)
    stored = summary_of("sweep", path, "-k", "2:5", "-o", tmp_path / "out", "--memory", "8MB")
    assert stored["scratch_reads"] > 1
    assert repeatable_part(stored) == expected
    request.getfixturevalue("client")
    chunked = dask.array.from_array(rows, chunks=(9_001, 30))
    assert repeatable_part(sweep(chunked, "2:5").summary) == expected


def test_each_model_is_the_one_that_a_fit_alone_gives():
    rows = overlapping(3_000)
    found = pickle.loads(pickle.dumps(sweep(rows, "2:10:4", random_state=3)))
    assert found.ks == (2, 6, 10)
    alone = KMeans(6, random_state=3, tol=1e-4).fit(rows)
    assert found.model(6).cluster_centers_.tobytes() == alone.cluster_centers_.tobytes()
    np.testing.assert_array_equal(found.model(6).labels_, alone.labels_)


def test_the_choice_needs_no_data_and_survives_a_pickle():
    rows = overlapping(500, 12)
    expected = repeatable_part(sweep(rows, "2:6").summary)
    found = sweep(rows, "2:6")
    rows[:] = np.nan
    assert repeatable_part(pickle.loads(pickle.dumps(found)).summary) == expected
    assert repeatable_part(found.summary) == expected


@pytest.mark.slow
def test_all_values_of_k_share_their_reads(tmp_path):
    path = store(tmp_path / "rows", overlapping(500_000, 16).astype(np.float32), 2_000)
    fit = (
        KMeans(10, memory="8MB", scratch="none", random_state=0)
        .fit(path)
        .result_.summary["store_reads"]
    )
    assert 2 < sweep(path, "2:20", memory="8MB", scratch="none").summary["store_reads"] <= 2 * fit


@pytest.mark.parametrize(
    ("rows", "k"),
    [
        (np.arange(5.0)[:, None] ** 2, "1:5"),  # up to a cluster for each row
        (np.repeat(np.eye(4), 30, axis=0), "2:4"),  # up to a perfect fit
        (np.ones((10, 2)), [1]),
        (np.array([[0.0], [1.0]]), [2]),
        (np.column_stack([three_groups(60), np.full(60, 0.1)]), "2:4"),
        (three_groups(60) + 1e12, "2:4"),
        (three_groups(60) * 1e-100, "2:4"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_degenerate_data_gives_strict_json(rows, k):
    found = sweep(rows, k)
    assert json.loads(json.dumps(found.summary, allow_nan=False))["best_k"] in found.ks
    if len(rows) >= 60:
        assert (found.best_k, found.has_clusters) == (3 if len(rows) == 60 else 4, True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"k": "5:2"}, "low to high"),
        ({"k": "2:700"}, "700.*600"),
        ({"init": np.eye(3)}, "seeding's name"),
        ({"n_clusters": 3}, "as k"),
        ({"index_rows": 10**6}, "at most 10,000"),
        ({"index_rows": 9_000, "memory": "100MB"}, "648 MB"),
    ],
)
def test_bad_input_is_refused_with_its_cause(options, cause):
    with pytest.raises(InputError, match=cause):
        sweep(three_groups(), **options)


def test_a_stored_sweep_serves_every_k(tmp_path):
    rows, out = three_groups(), tmp_path / "sweep.zarr"
    frame = pd.DataFrame(rows, columns=list("abc")).assign(name=[f"r{i}" for i in range(600)])
    frame.to_csv(data := tmp_path / "rows.csv", index=False)
    words = ["sweep", data, "-k", "2:5", "-o", out, "--id-column", "name"]
    text, _ = dkm(*words, "--table", tmp_path / "labels.csv")
    assert "Best k: 3" in text and "600 rows for the silhouette" in text

    summary = summary_of(*words)
    assert [one["k"] for one in summary["results"]] == [2, 3, 4, 5]
    assert summary["indices"]["silhouette"]["choice"] == summary["best_k"] == 3
    best = load_model(out).cluster_centers_
    np.testing.assert_array_equal(
        pd.read_csv(tmp_path / "labels.csv").iloc[:, 1], nearest(rows, best)
    )
    np.testing.assert_array_equal(xarray.open_zarr(out)["labels"], nearest(rows, best))

    dkm("predict", out, data, "-k", 5, "-o", tmp_path / "five.zarr")
    expected = nearest(rows, load_model(out, 5).cluster_centers_)
    for group in (tmp_path / "five.zarr", out / "k5"):
        np.testing.assert_array_equal(zarr.open_group(group, mode="r")["labels"], expected)
    assert "k=9" in refusal("predict", out, data, "-k", 9, "-o", tmp_path / "nine.zarr")
    assert "different job" in refusal("sweep", data, "-k", "2:6", "-o", out, "--id-column", "name")


def test_distances_added_later_are_those_written_at_once(tmp_path):
    frame = pd.DataFrame(three_groups(), columns=list("abc")).assign(
        name=[f"r{i}" for i in range(600)]
    )
    frame.to_parquet(data := tmp_path / "rows.parquet")
    words = ["sweep", data, "-k", "2:3", "--id-column", "name", "-o"]
    dkm(*words, tmp_path / "at-once", "--distances")
    dkm(*words, tmp_path / "later")
    dkm(*words, tmp_path / "later", "--distances")
    for path in ("distances", "k2/distances", "k3/distances"):
        at_once, later = (zarr.open_array(tmp_path / name / path) for name in ("at-once", "later"))
        assert later.attrs.asdict() == at_once.attrs.asdict()
        np.testing.assert_array_equal(later, at_once)


def test_an_interrupted_sweep_resumes_to_the_same_bits(tmp_path):
    class Interrupting(Monitor):
        def advance(self, progress):
            if progress.iteration == 5:
                raise KeyboardInterrupt

    rows = np.random.default_rng(0).random((5_000, 4))
    path, out = str(store(tmp_path / "rows", rows)), str(tmp_path / "out")
    job = Job(path, out, (2, 5, 9), Settings(init="forgy", tol=1e-4))
    with pytest.raises(KeyboardInterrupt):
        run_fit(job, Interrupting(), "sweep")
    resumed = run_fit(job, Monitor(), "sweep")
    assert resumed["resumed_from"] == 5
    assert repeatable_part(resumed) == repeatable_part(sweep(rows, job.ks, init="forgy").summary)
