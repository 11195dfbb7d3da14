"""Plots, and reports as files. services/test_browser.py opens them."""

import io

import numpy as np
import pytest
import xarray
from command_line import dkm, refusal
from sklearn.datasets import load_digits
from sklearn.metrics import silhouette_score
from synthetic import three_groups

from dkm import InputError, KMeans, sweep
from dkm.report import plot, report_html
from dkm.report.data import ReportData, number, percent
from dkm.selection.colours import cluster_colours


def test_only_a_report_is_replaced_and_only_when_asked(tmp_path):
    for k in (2, 3):
        KMeans(k, random_state=0).fit(three_groups()).save(tmp_path / f"fit{k}")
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
    colours = np.vstack([cluster_colours(np.eye(2)), [1, 1, 1]])
    np.testing.assert_allclose(image.get_array() / 255, colours[labels], atol=0.01)


def test_plots_show_the_models_own_numbers():
    rows = three_groups()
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
    sample = ReportData(model.result_).plot_data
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


def test_numbers_keep_the_digits_that_tell_them_apart():
    assert number(1_000_000.25, resolution=0.5) == "1,000,000.2"
    assert [number(value) for value in (5076.2, 17.25, 2.5e-7, 0)] == [
        "5,076",
        "17.2",
        "2.5e-07",
        "0",
    ]
    assert percent(2e-6) == "<0.01%"
