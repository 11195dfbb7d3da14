"""Run the commands and the Python of each how-to page, on made-up files with its names."""

import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import rioxarray
import scipy.sparse
import xarray as xr
from command_line import dkm
from parts import write_tiff
from skipping import require

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def random(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return np.random.default_rng(0)


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


def follow(page):
    """Returns the variables that the page's Python leaves."""
    variables = {}
    for language, code in blocks(page):
        if language == "python":
            exec(code, variables)
        elif language == "console":
            for line in code.splitlines():
                dkm(*shlex.split(line)[1:])
    return variables


def test_satellite_cube(random):
    values = random.integers(1, 255, (3, 4, 20, 30)).astype(np.float32)
    values[0, 1, 2, 3] = values[0, 0, 5, 5] = np.nan
    grid = {"y": 4e6 - 30 * np.arange(20), "x": 5e5 + 30 * np.arange(30)}
    cube = xr.DataArray(
        values,
        {"band": ["red", "nir", "swir"], "time": pd.date_range("2024", periods=4), **grid},
        ("band", "time", "y", "x"),
    ).rio.write_crs(32633)
    cube.to_dataset("band").to_zarr("cube.zarr")
    cube[::-1].to_dataset("band").to_zarr("next-year.zarr")
    cube[:, 1].fillna(0).astype("u1").rio.write_nodata(0).rio.to_raster("scene.tif")

    variables = follow("how-to-satellite-cube.md")
    assert variables["seasons"].shape == (4, 4)
    ndvi = (values[1] - values[0]) / (values[1] + values[0])
    red = values[0].copy()
    for filled in (ndvi, red):
        filled[1, 2, 3], filled[0, 5, 5] = (filled[0, 2, 3] + filled[2, 2, 3]) / 2, filled[1, 5, 5]
    costs = np.square(np.moveaxis(ndvi, 0, -1)[:, :, None] - variables["seasons"]).sum(axis=3)
    assert np.array_equal(variables["model"].labels_, costs.argmin(axis=2))
    courses = np.moveaxis(np.concatenate([red, values[1]]), 0, -1)
    costs = np.square(courses[:, :, None] - xr.open_zarr("seasons.zarr").centers.values).sum(axis=3)
    assert np.array_equal(rioxarray.open_rasterio("seasons.tif")[0], costs.argmin(axis=2))
    classes = rioxarray.open_rasterio("classes.tif")
    assert (classes.rio.crs, classes.rio.transform()) == (cube.rio.crs, cube.rio.transform())
    assert np.argwhere(classes.values[0] == classes.rio.nodata).tolist() == [[2, 3]]
    labels = xr.open_zarr("cover.zarr").labels
    assert labels.dims == ("time", "y", "x")
    assert labels.equals(xr.open_zarr("next-cover.zarr").labels)
    assert labels.equals(xr.load_dataset("next-cover.nc", mask_and_scale=False).labels)


def test_weather_regimes(random):
    regimes, patterns = random.integers(4, size=200), random.normal(0, 50, (4, 7, 9))
    values = patterns[regimes] + random.normal(0, 10, (200, 7, 9))
    grid = {"lat": np.linspace(90, 30, 7, dtype="f4"), "lon": np.linspace(-80, 40, 9)}
    days = pd.date_range("2000-12-01", periods=200)
    xr.DataArray(values, {"time": days, **grid}, name="z500").to_netcdf("anomalies.nc")

    variables = follow("how-to-weather-regimes.md")
    table = pd.read_csv("days.csv", parse_dates=["time"])
    assert table.time.tolist() == days.tolist()
    for labels, maps in (
        (table.label, xr.open_zarr("regimes.zarr").centers),
        (variables["regime"], variables["composites"]),
    ):
        assert np.abs(maps.values[labels] - patterns[regimes]).max() < 8
    assert "Centres as maps" in Path("regimes.html").read_text("utf-8")


def test_anndata(random):
    counts = scipy.sparse.csr_matrix(random.poisson(0.5, (200, 60)).astype(np.float32))
    atlas = anndata.AnnData(counts, layers={"log1p": counts.log1p()})
    atlas.obs_names = [str(n) for n in range(200)]
    atlas.var_names = [f"G{n}" for n in range(60)]
    atlas.obsm["X_pca"] = random.normal(size=(200, 5))
    atlas.write_zarr("atlas.zarr")
    anndata.AnnData(counts, atlas.obs, atlas.var)[:, ::-1].copy().write_h5ad("query.h5ad")

    found = follow("how-to-anndata.md")["atlas"].obs["kmeans"]
    assert found.tolist() == xr.open_zarr("clusters.zarr").labels.values.tolist()
    query = pd.read_csv("query-clusters.csv")
    assert query.label.tolist() == found.tolist()
    logged = np.log1p(1e4 * counts.toarray().astype(float) / counts.toarray().sum(axis=1)[:, None])
    means = pd.DataFrame(logged).groupby(query.label).mean()
    np.testing.assert_allclose(xr.open_zarr("clusters.zarr").centers, means)


def test_embeddings(random):
    vectors = random.normal(size=(300, 16)).astype(np.float16)
    np.save("vectors.npy", vectors)
    ids = [f"{n:04}" for n in range(300)]
    frame = pd.DataFrame({"id": ids, "text": "words", "embedding": list(vectors.astype("f4"))})
    Path("passages").mkdir()
    for n in range(12):
        frame[25 * n : 25 * (n + 1)].to_parquet(f"passages/part.{n}.parquet")

    variables = follow("how-to-embeddings.md")
    assert variables["texts"].label.nunique() == 20
    labels = xr.open_zarr("vectors-labels.zarr").labels
    assert variables["topics"].label.tolist() == labels.values.tolist()
    assert np.load("labels.npy").tolist() == labels.values.tolist()
    assert pd.read_parquet("finer.parquet").id.tolist() == ids


def test_speech_units(random):
    frames = {f"{n % 2}/u{n}": random.normal(size=(60 * n, 8)).astype("f4") for n in range(8)}
    for name, values in frames.items():
        for path in (Path(f"features/{name}.npy"), Path(f"dev/{name[2:]}.npy")):
            path.parent.mkdir(parents=True, exist_ok=True)
            np.save(path, values)

    follow("how-to-speech-units.md")
    centers = np.load("units.npy")
    for name, values in frames.items():
        nearest = np.square(values[:, None] - centers).sum(axis=2).argmin(axis=1).tolist()
        assert np.load(f"units/{name}.npy").tolist() == nearest
        assert np.load(f"dev-units/{name[2:]}.npy").tolist() == nearest
    assert Path("units.txt").read_text().splitlines()[0] == "u0"


def test_tiles(random):
    region = random.integers(1, 255, (4, 20, 50), "u2")
    region[1, 2, 33] = 0
    for folder in ("tiles", "next-year", "scene"):
        Path(folder).mkdir()
    for left, right in ((0, 30), (30, 50)):
        for folder in ("tiles", "next-year"):
            write_tiff(f"{folder}/{left}.tif", region[:3, :, left:right], 10 * left, nodata=0)
    for name, band in zip(("B02", "B03", "B04", "QA"), region, strict=True):
        write_tiff(f"scene/{name}.tif", band[None], nodata=0)

    follow("how-to-tiles.md")
    rows = np.moveaxis(region[:3], 0, -1).astype(float)
    scale = rows[(rows > 0).all(axis=2)].std(axis=0)
    for image, result, unit in (("map.tif", "cover.zarr", scale), ("scene.tif", "scene.zarr", 1)):
        centers = xr.open_zarr(result).centers.values
        nearest = np.square((rows[:, :, None] - centers) / unit).sum(axis=3).argmin(axis=2)
        nearest[2, 33] = 255
        assert rioxarray.open_rasterio(image).values[0].tolist() == nearest.tolist()
    assert Path("next-classes/30.tif").read_bytes() == Path("classes/30.tif").read_bytes()


def test_faiss_index(random):
    require(find_spec("faiss"), "needs faiss")
    vectors = random.integers(0, 50, (3000, 16)).astype(np.uint8)
    queries = vectors[:100] + random.normal(size=(100, 16))
    np.save("vectors.npy", vectors)
    np.save("queries.npy", queries)

    variables = follow("how-to-faiss-index.md")
    index, labels = variables["index"], np.load("labels.npy")
    assert [index.invlists.list_size(j) for j in range(256)] == np.bincount(labels).tolist()
    assert variables["rows"][:, 0].tolist() == list(range(100))
    index.nprobe = 256
    exact = np.square(queries[:, None] - vectors).sum(axis=2)
    assert index.search(queries.astype("f4"), 10)[0] == pytest.approx(np.sort(exact)[:, :10], 1e-4)


def test_csv(random):
    shown = dict(blocks("how-to-csv.md"))["text"]
    rows = random.integers(1, 90, (50, 3))
    text = shown + "".join(f"{n + 9:03};Bonn;{a};{b},25;{c}\n" for n, (a, b, c) in enumerate(rows))
    Path("customers.csv").write_text(text, "utf-8")
    backwards = "\n".join(";".join(line.split(";")[::-1]) for line in text.splitlines())
    Path("new-customers.csv").write_text(backwards, "utf-8")

    model = follow("how-to-csv.md")["model"]
    table = pd.read_csv("segments.csv", dtype={"customer": str})
    assert (table.customer[0], table.label[1]) == ("007", -1)
    assert table.label.tolist() == np.asarray(model.labels_).tolist()
    assert Path("new-segments.csv").read_text() == Path("segments.csv").read_text()
    assert xr.open_zarr("two.zarr").labels.min() == 0


def test_deduplicate(random):
    vectors = random.normal(size=(300, 64)).astype("f4")
    frame = pd.DataFrame({"id": [f"{n:04}" for n in range(400)]})
    frame["text"] = [f"passage {n % 300}" for n in range(400)]
    frame["embedding"] = [*vectors, *(2 * vectors[:100])]
    Path("passages").mkdir()
    for n in range(4):
        frame[100 * n : 100 * (n + 1)].to_parquet(f"passages/{n}.parquet")

    subset = follow("how-to-deduplicate.md")["subset"]
    assert sorted(pd.read_parquet("distinct").text) == sorted(frame.text[:300])
    assert subset.text.is_unique
    sizes = [len(pd.read_parquet(f"distinct/{label}.parquet")) for label in range(20)]
    assert np.bincount(subset.label).tolist() == np.minimum(sizes, 5).tolist()
    assert subset.text.tolist() == frame.set_index("id").text[subset.id].tolist()
