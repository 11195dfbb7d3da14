"""The report on embeddings, kept columns, many clusters and a refit."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from command_line import dkm, summary_of

from dkm import KMeans
from dkm.report import plot, report_html
from dkm.report.data import ReportData
from dkm.storage.kept_summary import read_kept
from dkm.storage.result_reading import read_result

FIT = ("in.parquet", "--columns", "embedding", "--missing", "skip", "-o", "fit.zarr")


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    topics = rng.integers(3, size=500)
    rows = 4 * np.eye(40)[topics] + rng.normal(size=(500, 40))
    rows[7] = np.nan
    kinds = np.array(["cat", "dog", None], object)[(topics + (rng.random(500) < 0.1)) % 3]
    texts = [f"passage {n} <i>" + "long " * 60 * (n % 2) for n in range(500)]
    made = pd.DataFrame({"embedding": list(rows), "text": texts, "kind": kinds, "n": range(500)})
    made.to_parquet("in.parquet", row_group_size=130)
    return made


@pytest.mark.parametrize(
    ("command", "k", "parts"), [("fit", 3, [""]), ("sweep", "2:3", ["", "k2"])]
)
def test_kept_columns_are_summed_up_by_cluster_with_no_refit(frame, command, k, parts):
    dkm(command, *FIT, "-k", k, "--report", "report.html")
    before = Path("report.html").read_text()
    assert "embedding[0]</b>" not in before and "passage" not in before
    _, log = dkm(command, *FIT, "-k", k, "--keep", "text,kind,n", "--report", "report.html")
    assert "already holds" in log
    for part in parts:
        group = zarr.open_group(f"fit.zarr/{part}", mode="r")
        kept, labels = read_kept(group), group["labels"][...]
        assert (list(kept.texts), list(kept.categories)) == (["text"], ["kind"])
        values, counts = kept.categories["kind"]
        expected = Counter(zip(labels, frame["kind"].fillna("(missing)"), strict=True))
        assert counts == [[expected[c, value] for value in values] for c in kept.clusters]
        typical = [frame["text"][rows[:3]].str[:200].tolist() for rows in group["exemplars"][...]]
        assert [[text[:200] for text in texts] for texts in kept.texts["text"]] == typical
    assert Path("report.html").read_text() == (page := report_html("fit.zarr"))
    assert "Clusters by kind" in page and "&lt;i&gt;" in page and "<i>" not in page

    frame.assign(kind="same").to_parquet("in.parquet", row_group_size=130)
    dkm(command, *FIT, "-k", k, "--keep", "kind", "--report", "report.html")
    assert read_kept(zarr.open_group("fit.zarr")).categories["kind"].values == ["same"]
    dkm(command, *FIT, "-k", k, "--seed", 1, "--overwrite")  # all that it holds is dkm's


def test_many_clusters_get_distributions_and_extremes():
    rows = np.random.default_rng(0).lognormal(size=(3_000, 3))
    model = KMeans(120, random_state=0).fit(rows)
    sizes = np.bincount(model.labels_)
    squares = np.square(rows - model.cluster_centers_[model.labels_]).sum(axis=1)
    spreads = np.sqrt(np.bincount(model.labels_, squares) / sizes)
    for name, values in (("sizes", sizes), ("spread", spreads[sizes > 1])):
        heights, edges, _ = model.plot(name).axes[0].patches[0].get_data()
        edges[[0, -1]] += -1e-9, 1e-9
        assert heights.tolist() == np.histogram(values, edges)[0].tolist()
        assert heights.sum() == len(values)
    found = ReportData(model.result_).extremes
    assert sizes[found["largest"]].tolist() == sorted(sizes)[::-1][:8]
    assert sizes[found["smallest"]].tolist() == sorted(sizes)[:8]
    np.testing.assert_allclose(spreads[found["tightest"]], np.sort(spreads[sizes >= 10])[:8])
    assert re.findall("<h2>The (\\w+) clusters", report_html(model)) == list(found)


def test_a_refit_shows_its_drift(frame):
    dkm("fit", *FIT, "-k", 3)
    assert "Drift" not in report_html("fit.zarr")
    frame.assign(embedding=frame["embedding"] + 0.1).to_parquet("in.parquet")
    summary = summary_of("fit", *FIT[:-1], "again.zarr", "-k", 3, "--init", "fit.zarr")
    old, new = (read_result(path).fit.model.centers for path in ("fit.zarr", "again.zarr"))
    bars = plot("again.zarr", "drift").axes[0].patches
    np.testing.assert_allclose([b.get_height() for b in bars], np.linalg.norm(new - old, axis=1))
    assert f"<b>{summary['drift']['mean']:.3g}</b>mean drift" in report_html("again.zarr")
