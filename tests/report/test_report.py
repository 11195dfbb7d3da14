"""Reports, opened in a real browser, and the same plots from Python."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
import xarray
from command_line import blobs, dkm, refusal, store
from conftest import require
from playwright.sync_api import sync_playwright
from sklearn.datasets import load_digits
from sklearn.metrics import silhouette_score

from dkm import InputError, KMeans, sweep
from dkm.report import plot, report_html, words
from dkm.report.drawing import cluster_colours
from dkm.report.portrait import Portrait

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
    frame = pd.DataFrame(blobs(), columns=NAMES).assign(id=[f"<b>{i}</b>" for i in range(600)])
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
    dkm("sweep", store(tmp_path / "rows", blobs()), "-k", "2:5", "-o", tmp_path / "sweep")
    dkm("report", tmp_path / "sweep", "-o", tmp_path / "all.html")
    page = opened(tmp_path / "all.html")
    assert page.inner_text("h1") == "Best k: 3"
    assert titles(page)[:4] == ["The vote", "Elbow", "Silhouette", "Gap statistic"]
    assert "Calinski-Harabasz\t3\t" in page.inner_text("body")

    dkm("report", tmp_path / "sweep", "-k", 5, "-o", tmp_path / "five.html")
    assert opened(tmp_path / "five.html").inner_text("h1") == "5 clusters"
    assert "k=9" in refusal("report", tmp_path / "sweep", "-k", 9, "-o", tmp_path / "nine.html")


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
    assert page.locator("tbody tr").count() == min(k, 1_000)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (blobs()[:, :1], {"n_clusters": 25}),
        (blobs()[:, :2], {"n_clusters": 1}),
        (np.ones((1, 3)), {"n_clusters": 1}),
        (np.eye(3), {"n_clusters": 3}),
        (blobs(), {"n_clusters": 3, "metric": "cosine", "scale": "standardize"}),
        (blobs(), {"n_clusters": 3, "metric": "manhattan"}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_odd_models_have_reports(tmp_path, opened, rows, options):
    KMeans(**options, random_state=0).fit(rows).report(tmp_path / "odd.html")
    text = opened(tmp_path / "odd.html").inner_text("body")
    assert text.startswith(f"{options['n_clusters']} cluster") and "nan" not in text.split()


def test_only_a_report_is_replaced_and_only_when_asked(tmp_path):
    for k in (2, 3):
        KMeans(k, random_state=0).fit(blobs()).save(tmp_path / f"fit{k}")
    report, other = tmp_path / "report.html", tmp_path / "thesis.html"
    other.write_text("<!doctype html>mine")
    for _ in range(2):  # the same report again is no loss
        dkm("report", tmp_path / "fit2", "-o", report)
    assert "--overwrite" in refusal("report", tmp_path / "fit3", "-o", report)
    dkm("report", tmp_path / "fit3", "-o", report, "--overwrite")
    assert "<h1>3 clusters" in report.read_text()
    for taken in (other, tmp_path, tmp_path / "fit2/inside.html"):
        assert "another path" in refusal("report", tmp_path / "fit2", "-o", taken, "--overwrite")
    assert other.read_text() == "<!doctype html>mine"
    assert "no result" in refusal("report", tmp_path / "absent", "-o", tmp_path / "new.html")


@pytest.mark.parametrize("rising", [True, False])
def test_a_map_has_north_up_and_the_labels_colours(tmp_path, rising):
    lat = np.linspace(40, 49, 10)[:: 1 if rising else -1]
    north = np.broadcast_to(lat > 46, (6, 10)).astype(float)
    north[0, 0] = np.nan
    cube = xarray.Dataset({"v": (("lon", "lat"), north)}, {"lat": lat, "lon": np.arange(6.0)})
    cube.to_zarr(tmp_path / "cube", consolidated=False)
    dkm("fit", tmp_path / "cube", "--columns", "v", "-k", 2, "-o", tmp_path / "fit")

    axes = plot(tmp_path / "fit", "map").axes[0]
    assert (axes.get_xlim(), axes.get_ylim()) == ((-0.5, 5.5), (39.5, 49.5))
    (image,) = axes.images
    assert image.get_extent()[3] == (39.5 if rising else 49.5)  # the edge of its first row
    labels = xarray.open_zarr(tmp_path / "fit")["labels"].transpose("lat", "lon").values
    colours = np.vstack([cluster_colours(Portrait(KMeans(2).fit(np.eye(2)).result_)), [1, 1, 1]])
    np.testing.assert_allclose(image.get_array() / 255, colours[labels], atol=0.01)


def test_plots_show_the_models_own_numbers():
    rows = blobs()
    model = KMeans(3, random_state=0).fit(rows)
    bars = model.plot("sizes").axes[0].patches
    assert [bar.get_height() for bar in bars] == np.bincount(model.labels_).tolist()
    (mean,) = model.plot("silhouette").axes[0].lines
    assert mean.get_xdata()[0] == pytest.approx(silhouette_score(rows, model.labels_))
    (cells,) = model.plot("centers").axes[0].collections
    expected = (model.cluster_centers_ - rows.mean(axis=0)) / rows.std(axis=0)
    np.testing.assert_allclose(cells.get_array(), expected.T)

    found = sweep(rows, "3:5")
    np.testing.assert_array_equal(
        found.plot("elbow").axes[0].lines[0].get_ydata(), found.indices["wcss"]
    )
    assert len(found.plot("sizes", k=5).axes[0].patches) == 5
    found.plot("vote").savefig(picture := io.BytesIO(), format="png")
    assert picture.getvalue().startswith(b"\x89PNG")
    with pytest.raises(InputError, match="Did you mean 'centers'"):
        model.plot("centres")
    with pytest.raises(InputError, match="does not apply"):
        model.plot("map")


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_many_clusters_get_the_silhouette_of_the_two_nearest_centres(metric):
    rows = np.random.default_rng(0).normal(size=(4_000, 10))
    model = KMeans(700, init="forgy", metric=metric, max_iter=1, random_state=0).fit(rows)
    drawn = rows[model.result_.sample.index]
    sample = Portrait(model.result_).sample
    own, other = np.sort(model.transform(drawn))[:, :2].T
    found = sorted(zip(sample.labels, sample.silhouettes, strict=True))
    expected = sorted(zip(model.predict(drawn), 1 - own / other, strict=True))
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-7)


def test_only_pixels_are_drawn_as_images():
    assert "Centres as images" in report_html(KMeans(4, random_state=0).fit(load_digits().data))
    embeddings = np.random.default_rng(0).normal(size=(200, 64))
    for rows in (embeddings, embeddings.cumsum(axis=1)):
        with pytest.raises(InputError, match="does not apply"):
            KMeans(4, random_state=0).fit(rows).plot("images")


def test_a_notebook_shows_a_model_and_a_sweep(tmp_path, opened):
    frame = pd.DataFrame(blobs(), columns=NAMES)
    model = KMeans(3, random_state=0).fit(frame)._repr_mimebundle_()["text/html"]
    cells = f"<!doctype html><meta charset=utf-8>{model}{sweep(frame, '2:4')._repr_html_()}"
    (tmp_path / "cells.html").write_text(cells, encoding="utf-8")
    page = opened(tmp_path / "cells.html")
    assert titles(page) == ["Projection", "Sizes", "The vote", "Elbow"]
    assert SCRIPT in page.inner_text("body")


def test_numbers_keep_the_digits_that_tell_them_apart():
    assert words.number(1_000_000.25, resolution=0.5) == "1,000,000.2"
    assert [words.number(value) for value in (5076.2, 17.25, 2.5e-7, 0)] == [
        "5,076",
        "17.2",
        "2.5e-07",
        "0",
    ]
    assert words.percent(2e-6) == "<0.01%"
