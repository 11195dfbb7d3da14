"""Centres out with `--centers`, and in with `predict`, `--init` and `KMeans.from_centers`."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from command_line import dkm, refusal, summary_of
from scipy.spatial.distance import cdist
from synthetic import three_groups

from dkm import KMeans, load_model

ROWS = three_groups()
CENTERS = np.array([[0.5, 1, 2], [9, 3.25, -1], [-4, 7, 0.125], [1, 2, 30]])
NEAREST = cdist(ROWS, CENTERS).argmin(axis=1)
NAMES = ["a", "=b", 'c, "d"']


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", ROWS)
    pd.DataFrame(ROWS, columns=list("abc"))[list("cab")].to_parquet("rows.parquet")


def predicted(*words):
    dkm("predict", *words, "-o", "p.zarr", "--overwrite")
    return zarr.open_array("p.zarr/labels")[...]


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "correlation", "manhattan"])
@pytest.mark.parametrize("name", ["C.npy", "C.csv"])
def test_centres_that_went_out_label_as_their_fit_did(name, metric):
    dkm("fit", "rows.npy", "-k", 5, "--metric", metric, "-o", "out.zarr", "--centers", name)
    model = load_model("out.zarr")
    written = np.load(name) if name == "C.npy" else np.loadtxt(name, delimiter=",", skiprows=1)
    np.testing.assert_array_equal(written, model.cluster_centers_)
    for data in ("rows.npy", "rows.parquet"):
        columns = ("--columns", "a,b,c") if data == "rows.parquet" else ()
        labels = predicted(name, data, "--metric", metric, *columns)
        np.testing.assert_array_equal(labels, model.labels_)
    np.testing.assert_array_equal(zarr.open_array("p.zarr/centers")[...], written)


@pytest.mark.parametrize("names", [NAMES, ["3", "1", "2"]])
def test_a_csv_has_the_names_as_text_and_is_matched_by_them(names):
    frame = pd.DataFrame(ROWS, columns=names)
    frame.to_parquet("named.parquet")
    frame[names[::-1]].to_parquet("other.parquet")
    dkm("sweep", "named.parquet", "-k", "2:4", "-o", "out.zarr", "--centers", "C.csv")
    assert list(pd.read_csv("C.csv")) == [name.replace("=", "'=") for name in names]
    model = load_model("out.zarr")
    np.testing.assert_array_equal(predicted("C.csv", "other.parquet"), model.labels_)
    k = model.n_clusters
    dkm("fit", "other.parquet", "-k", k, "--init", "C.csv", "-o", "refit.zarr")
    np.testing.assert_array_equal(load_model("refit.zarr").labels_, model.labels_)


@pytest.mark.parametrize(
    ("save", "data"),
    [
        (lambda frame: frame.to_csv("C.csv"), "rows.parquet"),
        (lambda frame: frame.rename_axis("cluster").to_csv("C.csv"), "rows.parquet"),
        (
            lambda frame: frame.set_index(frame.index + 1).to_csv("C.csv", index_label="cluster"),
            "rows.parquet",
        ),
        (lambda frame: frame.to_csv("C.csv", index=False, encoding="utf-8-sig"), "rows.parquet"),
        (lambda frame: frame.to_csv("C.csv", index=False, sep=";", decimal=","), "rows.parquet"),
        (lambda frame: frame.rename(index=str).to_csv("C.csv", quoting=2), "rows.parquet"),
        (lambda frame: frame.to_csv("C.csv", index=False, quoting=1), "rows.parquet"),
        (lambda frame: pd.DataFrame(CENTERS).to_csv("C.csv", index=False), "rows.npy"),
        (lambda frame: pd.DataFrame(CENTERS).to_csv("C.csv"), "rows.npy"),
        (
            lambda frame: Path("C.csv").write_text(frame.to_csv(index=False) + ",,\n"),
            "rows.parquet",
        ),
        (lambda frame: np.savetxt("C.csv", CENTERS, delimiter=","), "rows.npy"),
    ],
)
def test_a_csv_as_other_programs_save_it(save, data):
    save(pd.DataFrame(CENTERS, columns=list("abc")))
    np.testing.assert_array_equal(predicted("C.csv", data), NEAREST)


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("a,b,c\n1.5,,3\n4,,6\n", "b"),
        ('"a","b","c"\n1.5,2,\n4,5,\n', "c"),
        ("a;b;c\n ;1,5;3\n ;4;6\n", "a"),
        ("a,,c\n1.5,,3\n4,,6\n", "column 2"),
        ("a,b,c\n1.5,NA,3\n4,NA,6\n", "b"),
        ("1.5,nan,3\n4,nan,6\n", "1"),
        (",1.5,3\n,4,6\n", "0"),
    ],
)
def test_a_blank_column_is_refused(text, column):
    Path("C.csv").write_text(text)
    message = refusal("predict", "C.csv", "rows.parquet", "-o", "p.zarr")
    assert f"Column {column!r}" in message and "no values" in message


@pytest.mark.parametrize("header", [False, True])
def test_trailing_separators_are_no_columns(header):
    text = pd.DataFrame(CENTERS, columns=list("abc")).to_csv(index=False, header=header)
    Path("C.csv").write_text(text.replace("\n", ",,\n"))
    np.testing.assert_array_equal(predicted("C.csv", "rows.npy"), NEAREST)


def test_bad_centres_are_refused_by_name():
    np.save("flat.npy", np.ones(3))
    np.save("none.npy", np.ones((0, 3)))
    np.save("nan.npy", CENTERS * np.nan)
    np.save("wide.npy", np.ones((2, 4)))
    np.save("zero.npy", np.zeros((2, 3)))
    Path("gap.csv").write_text("a,b,c\n1.5,,2\n3,4,5\n")
    Path("bands.csv").write_text("1,2,3\n1.5,2.5,3.5\n4.5,5,6\n")
    dkm("fit", "rows.npy", "-k", 2, "-o", "out.zarr")
    for words, reason in [
        (["flat.npy"], "flat.npy must be a k x d array"),
        (["none.npy"], "none.npy must be a k x d array"),
        (["nan.npy"], "NaN"),
        (["gap.csv"], "NaN or infinity, as centre 0 does in feature 1"),
        (["bands.csv"], "could be a centre"),
        (["absent.npy"], "no file of centres"),
        (["wide.npy"], "has 3 features, but the model has 4"),
        (["zero.npy", "--metric", "cosine"], "no direction"),
        (["zero.npy", "-k", 3], "has 2 centres"),
        (["zero.npy", "--centers", "zero.npy"], "would change"),
        (["out.zarr", "--metric", "cosine"], "fitted with the euclidean"),
        (["out.zarr", "--centers", "C.txt"], "must end in"),
        (["out.zarr", "--scratch", "."], "does not take"),
    ]:
        assert reason in refusal("predict", words[0], "rows.npy", *words[1:], "-o", "p.zarr")
    assert not list(Path().glob("p.zarr*"))


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "correlation", "manhattan"])
def test_from_centers_is_a_model_like_any_other(metric):
    model = KMeans.from_centers(CENTERS, metric=metric)
    distances = cdist(ROWS, CENTERS, metric.replace("manhattan", "cityblock"))
    np.testing.assert_allclose(model.transform(ROWS), distances, rtol=1e-6, atol=1e-6)
    model.save("model.zarr")
    for same in (model, pickle.loads(pickle.dumps(model)), load_model("model.zarr")):
        np.testing.assert_array_equal(same.predict(ROWS), distances.argmin(axis=1))
    np.testing.assert_array_equal(predicted("model.zarr", "rows.npy"), distances.argmin(axis=1))
    assert model.n_clusters == 4 and not hasattr(model, "labels_") and model._repr_html_()
    assert "no rows" in refusal("report", "model.zarr", "-o", "r.html")


def test_from_centers_keeps_names_and_its_own_copy():
    np.save("C.npy", CENTERS)
    frame = pd.DataFrame(CENTERS, columns=list("abc"))
    labelled = xr.DataArray(CENTERS, {"feature": list("abc")}, ("cluster", "feature"))
    for named in (frame, labelled, labelled.T):
        np.testing.assert_array_equal(KMeans.from_centers(named).predict("rows.parquet"), NEAREST)
    given = CENTERS.copy()
    models = [KMeans.from_centers(each) for each in (given, given.tolist(), Path("C.npy"))]
    given[:] = 0
    for model in models:
        np.testing.assert_array_equal(model.predict(ROWS), NEAREST)
    refit = models[0].fit(ROWS).cluster_centers_
    np.testing.assert_array_equal(refit, KMeans(4, init=CENTERS).fit(ROWS).cluster_centers_)
    with pytest.raises(ValueError, match="scale"):
        KMeans.from_centers(CENTERS, scale="standardize")


def test_match_position_takes_features_in_order_whatever_their_names():
    pd.DataFrame(CENTERS, columns=list("abc")).to_csv("C.csv", index=False)
    frame = pd.DataFrame(ROWS, columns=list("cbz"))
    frame.to_parquet("renamed.parquet")
    message = refusal("predict", "C.csv", "renamed.parquet", "-o", "p.zarr")
    assert "no column 'a'" in message and "--match position" in message
    by_position = ("--match", "position")
    np.testing.assert_array_equal(predicted("C.csv", "renamed.parquet", *by_position), NEAREST)
    dkm("predict", "C.csv", "rows.parquet", "-o", "named.zarr")
    assert "different job" in refusal(
        "predict", "C.csv", "rows.parquet", "-o", "named.zarr", *by_position
    )
    model = KMeans.from_centers("C.csv", match="position")
    np.testing.assert_array_equal(model.predict(frame), NEAREST)
    with pytest.raises(ValueError, match="has 2 features"):
        model.predict(frame[["c", "b"]])
    fits = [KMeans(4, init=init, match="position").fit(frame) for init in ("C.csv", CENTERS)]
    np.testing.assert_array_equal(*(fit.cluster_centers_ for fit in fits))


@pytest.mark.parametrize(
    "command", [("fit", "-k", 3), ("sweep", "-k", "2:3"), ("predict", "C.npy")]
)
def test_max_skipped(command):
    rows = ROWS[:100].copy()
    rows[:29, 1] = np.nan
    np.save("gaps.npy", rows)
    np.save("C.npy", CENTERS)
    words = (*command, "gaps.npy", "-o", "out.zarr", "--max-skipped")
    for limit in (0, 28, "28.9%", 0.1):
        assert "29 of 100 rows (29%)" in refusal(*words, limit)
        assert not list(Path().glob("out.zarr*"))
    for limit in (29, "29%", 0.29, "100%"):  # the limit is no part of the job
        summary = summary_of(*words, limit)
        assert summary.get("results", [summary])[0]["n_skipped"] == 29
    assert "29 of 100" in refusal(*words, 5)
    assert "must be a count" in refusal(*words, -1)
    limited = {"missing": "skip", "max_skipped": "1%"}
    with pytest.raises(ValueError, match="29 of 100"):
        KMeans(3, **limited).fit(rows)
    with pytest.raises(ValueError, match="29 of 100"):
        KMeans.from_centers(CENTERS, **limited).predict("gaps.npy")


def test_a_sweep_that_cannot_end_leaves_nothing_in_the_way():
    np.save("few.npy", np.tile(ROWS[:5], (200, 1)))
    for init in ("auto", "forgy", "k-means++", "k-means||", "random-partition"):
        sweep = ("sweep", "few.npy", "-o", f"{init[-2:]}.zarr", "--init", init, "-k")
        assert "5 distinct" in refusal(*sweep, "2:8")
        assert not list(Path().glob("*.partial"))
        dkm(*sweep, "2:4")
