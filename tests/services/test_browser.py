"""Reports, opened in a real browser."""

import shutil

import numpy as np
import pandas as pd
import pytest
import xarray
from command_line import dkm, refusal
from playwright.sync_api import sync_playwright
from skipping import require
from stores import store
from synthetic import three_groups

from dkm import KMeans, sweep

SCRIPT = "<script>alert(1)</script>"
NAMES = [SCRIPT, r"$\bad{$ & 温度", '"><img src=x onerror=alert(2)>']
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    require(program, "Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def opened(browser):
    """Open a file, and check that it is small, whole and silent."""

    def open_file(path):
        page, trouble = browser.new_page(offline=True), []
        for event in ("console", "pageerror", "dialog", "requestfailed"):
            page.on(event, lambda happening: trouble.append(happening))
        page.on("request", lambda sent: sent.url == path.as_uri() or trouble.append(sent.url))
        page.goto(path.as_uri())
        assert trouble == []
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert page.locator("script").count() == 0
        assert path.stat().st_size < 5e6
        return page

    return open_file


def titles(page):
    return page.locator("figure h3").all_inner_texts()


def test_users_text_stays_text_in_a_report_made_from_the_result_alone(tmp_path, opened):
    frame = pd.DataFrame(three_groups(), columns=NAMES).assign(
        id=[f"<b>{i}</b>" for i in range(600)]
    )
    frame.to_parquet(data := tmp_path / "<i>.parquet")
    dkm("fit", data, "-k", 3, "--id-column", "id", "-o", tmp_path / "fit.zarr")
    data.unlink()
    dkm("report", tmp_path / "fit.zarr", "-o", tmp_path / "new/report.html")

    page = opened(tmp_path / "new/report.html")
    assert titles(page) == ["Projection", "Silhouettes", "Centres", "Sizes", "Convergence"]
    text = page.inner_text("body")
    assert all(name in text for name in (*NAMES, "<b>", "<i>.parquet"))
    assert f"High {SCRIPT} (20 vs" in text or f"High {SCRIPT} (19.9 vs" in text
    page.goto(page.get_attribute("img[alt=Centres]", "src"))
    assert set(NAMES[:2]) <= set(page.locator("text").all_text_contents())


def test_a_sweeps_report_shows_the_vote_and_any_k_has_its_own(tmp_path, opened):
    dkm("sweep", store(tmp_path / "rows", three_groups()), "-k", "2:5", "-o", tmp_path / "sweep")
    dkm("report", tmp_path / "sweep", "-o", tmp_path / "all.html")
    page = opened(tmp_path / "all.html")
    assert page.inner_text("h1") == "Best k: 3"
    assert titles(page)[:4] == ["The vote", "Elbow", "Silhouette", "Gap statistic"]
    assert "Calinski-Harabasz\t3\t" in page.inner_text("body")

    dkm("report", tmp_path / "sweep", "-k", 5, "-o", tmp_path / "five.html")
    assert opened(tmp_path / "five.html").inner_text("h1") == "5 clusters"
    assert "k=9" in refusal("report", tmp_path / "sweep", "-k", 9, "-o", tmp_path / "nine.html")


def test_kept_text_stays_text_among_many_clusters(tmp_path, opened):
    rows = np.random.default_rng(0).normal(size=(600, 8))
    kinds = [f"{NAMES[n % 3]}{n % 20}" for n in range(600)]
    texts = [f"{SCRIPT}{n}" + '"' * 500 for n in range(600)]
    frame = pd.DataFrame({"emb": list(rows), "<u>text": texts, "<u>kind": kinds})
    frame.to_parquet(data := tmp_path / "in.parquet")
    words = ("--keep", "<u>text,<u>kind", "--report", report := tmp_path / "report.html")
    dkm("fit", data, "-k", 50, "-o", tmp_path / "fit", *words)
    page = opened(report)
    assert titles(page)[:2] == ["Sizes", "Spread"] and "Centres" not in titles(page)
    assert page.inner_text(".cross h2") == "Clusters by <u>kind"
    assert page.inner_text(".extremes .text").startswith(SCRIPT)


def test_noise_is_not_given_a_best_k(tmp_path, opened):
    sweep(np.random.default_rng(0).random((400, 2)), "2:5").report(tmp_path / "noise.html")
    page = opened(tmp_path / "noise.html")
    assert page.inner_text("h1") == "No clusters found" and "Best k" not in page.inner_text("body")


@pytest.mark.parametrize("k", [20, 1_200])
def test_the_worst_case_stays_under_five_megabytes(tmp_path, opened, k):
    """A map of noise does not compress, and every listed cluster has long names to show."""
    noise = np.random.default_rng(0).random((3, 1_548, 1_548), dtype=np.float32)
    names = ['"' * 300 + letter for letter in "abc"]
    cube = xarray.DataArray(noise, {"band": names}, ("band", "y", "x"))
    model = KMeans(k, init="forgy", max_iter=1, random_state=0, feature_dim="band").fit(cube)
    model.report(tmp_path / "big.html")
    page = opened(tmp_path / "big.html")
    assert "Map" in titles(page) and "before it settled" in page.inner_text("body")
    assert page.locator(".clusters tbody tr").count() == min(k, 1_000)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (three_groups()[:, :1], {"n_clusters": 25}),
        (three_groups()[:, :2], {"n_clusters": 1}),
        (np.ones((1, 3)), {"n_clusters": 1}),
        (np.eye(3), {"n_clusters": 3}),
        (three_groups(), {"n_clusters": 3, "metric": "cosine", "scale": "standardize"}),
        (three_groups(), {"n_clusters": 3, "metric": "manhattan"}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_odd_models_have_reports(tmp_path, opened, rows, options):
    KMeans(**options, random_state=0).fit(rows).report(tmp_path / "odd.html")
    text = opened(tmp_path / "odd.html").inner_text("body")
    assert text.startswith(f"{options['n_clusters']} cluster") and "nan" not in text.split()


def test_a_notebook_shows_a_model_and_a_sweep(tmp_path, opened):
    frame = pd.DataFrame(three_groups(), columns=NAMES)
    model = KMeans(3, random_state=0).fit(frame)._repr_mimebundle_()["text/html"]
    cells = f"<!doctype html><meta charset=utf-8>{model}{sweep(frame, '2:4')._repr_html_()}"
    (tmp_path / "cells.html").write_text(cells, encoding="utf-8")
    page = opened(tmp_path / "cells.html")
    assert titles(page) == ["Projection", "Sizes", "The vote", "Elbow"]
    assert SCRIPT in page.inner_text("body")
