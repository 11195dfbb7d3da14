"""`--labels`, read back by NumPy, GDAL and xarray, and each class's area."""

import re
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
import rioxarray  # noqa: F401 (it adds `.rio`)
import xarray as xr
import zarr
from command_line import dkm, refusal, summary_of
from hypothesis import given, settings
from hypothesis import strategies as st
from rasterio import Affine
from rasterio.control import GroundControlPoint
from stores import snapshot, store
from synthetic import three_groups

from dkm.source import InputDescription
from dkm.storage.geotiff import write_geotiff
from dkm.storage.label_arrays import Labels, write_npy
from dkm.storage.netcdf import write_netcdf

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NORTH_UP = Affine(30.1, 0, 500_000.7, 0, -20.3, 4_000_000.9)
QUICK = ("--init", "forgy", "--max-iter", 2)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scene(path="scene.tif", shape=(270, 300), crs="EPSG:32633", transform=NORTH_UP, **options):
    """Three bands, with a hole."""
    image = np.random.default_rng(shape).integers(1, 255, (3, *shape), np.uint8)
    image[:, 1:3, 2:5] = 0
    Path(path).parent.mkdir(exist_ok=True)
    layout = {"crs": crs, "transform": transform, "dtype": "uint8", "nodata": 0, **options}
    with rasterio.open(path, "w", "GTiff", *shape[::-1], 3, **layout) as file:
        file.write(image)
    return path


def cube(**coordinates):
    values = np.random.default_rng(0).normal(size=(2, 3, 20, 30))
    values[0, 1, 2, 3] = np.nan
    grid = {"y": 4e6 - 30 * np.arange(20), "x": 5e5 + 30 * np.arange(30)} | coordinates
    along = {"band": ["red", "nir"], "time": pd.date_range("2024", periods=3), **grid}
    return xr.DataArray(values, along, list(along)).rio.write_crs(32633).to_dataset("band")


def stored(result="out.zarr"):
    return zarr.open_array(f"{result}/labels")[...]


def through_gdal(path):
    with rasterio.open(path) as file:
        return file.read(masked=True).astype(int).filled(-1).squeeze()


def position(path):
    with rasterio.open(path) as file:
        return file.shape, file.crs, file.transform


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 7), st.integers(1, 7)), min_size=1, max_size=3), st.data())
def test_any_chunks_and_any_part_give_the_npy_that_numpy_would(tmp_path_factory, axes, data):
    shape, chunks = zip(*axes, strict=True)
    values = np.arange(np.prod(shape), dtype=np.int32).reshape(shape) - 1
    flat = data.draw(st.booleans())  # as a tile lies among others
    array = np.r_[7, 7, values.ravel(), 7].astype("i4") if flat else values
    labels = Labels.of(zarr.create_array({}, data=array, chunks=chunks[: array.ndim]), None)
    labels = labels.part((slice(2, 2 + values.size),), shape) if flat else labels
    object.__setattr__(labels, "cells", data.draw(st.integers(1, 60)))
    folder = tmp_path_factory.mktemp("npy")
    write_npy(folder / "ours.npy", labels)
    np.save(folder / "numpy.npy", values)
    assert (folder / "ours.npy").read_bytes() == (folder / "numpy.npy").read_bytes()


@pytest.mark.parametrize(("k", "dtype"), [(5, "uint8"), (255, "uint8"), (256, "uint16")])
def test_a_geotiff_has_the_grid_nodata_and_the_reports_colours(k, dtype):
    fit = ("fit", scene(), "-k", k, *QUICK, "-o", "out.zarr")
    dkm(*fit, "--labels", "L.tif", "--report", "r.html", "--scale", "standardize")
    assert position("L.tif") == position("scene.tif")
    np.testing.assert_array_equal(through_gdal("L.tif"), stored())
    assert (stored() == -1).sum() == 6 and stored().max() == k - 1
    with rasterio.open("L.tif") as file:
        assert (file.dtypes, file.nodata) == ((dtype,), np.iinfo(dtype).max)
        assert file.profile["tiled"] and file.compression
        colours = [f"#{bytes(file.colormap(1)[label][:3]).hex()}" for label in range(k)]
    # At large k the report lists only the extreme clusters.
    chips = re.findall(r'background:(#\w{6})"></span>(\d+)', Path("r.html").read_text())
    assert len(set(chips)) >= min(k, 10)
    assert all(colour == colours[int(label)] for colour, label in chips)
    dkm("predict", "out.zarr", "scene.tif", "-o", "again.zarr", "--labels", "again.tif")
    assert Path("again.tif").read_bytes() == Path("L.tif").read_bytes()
    assert not list(Path().glob("*.xml")) + list(Path().glob(".*"))


def test_more_classes_than_a_colour_table_holds():
    np.save("centers.npy", np.random.default_rng(0).uniform(0, 255, (65_536, 3)))
    words = ("predict", "centers.npy", scene(shape=(9, 9)), "-o", "out.zarr", "--labels")
    for name in ("L.tif", "L.nc"):
        dkm(*words, name)
        np.testing.assert_array_equal(through_gdal(name), stored())


@pytest.mark.parametrize(
    "options",
    [
        {"transform": Affine(28, 10, 5e5, 7, -19, 4e6)},
        {"transform": Affine(0.1, 0, 10, 0, 0.1, 40), "crs": "EPSG:4326"},
        {"transform": None, "crs": None},
        {"shape": (1, 40)},
    ],
)
def test_other_grids_come_back_as_they_were(options):
    dkm(
        "fit", scene(**{"shape": (9, 11)} | options), "-k", 2, "-o", "out.zarr", "--labels", "L.tif"
    )
    assert position("L.tif") == position("scene.tif")


def test_ground_control_points_are_kept():
    points = [GroundControlPoint(r, c, 10 + c, 50 - r, 0) for r, c in ((0, 0), (0, 9), (9, 0))]
    scene(shape=(9, 9), transform=None, gcps=points)
    assert "areas" not in summary_of(
        "fit", "scene.tif", "-k", 2, "-o", "o.zarr", "--labels", "L.tif"
    )
    with rasterio.open("L.tif") as file:
        found, crs = file.gcps
    assert crs == "EPSG:32633"
    assert [(p.row, p.col, p.x, p.y) for p in found] == [(p.row, p.col, p.x, p.y) for p in points]


def test_dates_become_bands_and_a_stale_transform_is_ignored():
    data = cube().rio.write_transform(cube().rio.transform()).isel(x=slice(3, None, 2))
    data.transpose("x", "time", "y").to_zarr("cube.zarr")
    summary = summary_of("fit", "cube.zarr", "-k", 3, "-o", "out.zarr", "--labels", "L.tif")
    np.testing.assert_array_equal(through_gdal("L.tif"), stored().transpose(1, 2, 0))
    with rasterio.open("L.tif") as file:
        assert file.xy(0, 0) == (data.x[0], data.y[0]) and file.res == (60, 30)
        assert file.descriptions[1] == "time=2024-01-02"
    assert "areas" not in summary


def test_coordinates_in_kilometres():
    data = cube().isel(time=0)
    data = data.assign_coords({n: (n, data[n].values / 1000, {"units": "km"}) for n in "xy"})
    data.to_netcdf("cube.nc")
    summary = summary_of("fit", "cube.nc", "-k", 3, "-o", "out.zarr", "--labels", "L.tif")
    assert position("L.tif")[2].almost_equals(cube().rio.transform())
    assert sum(summary["areas"]) == pytest.approx(600 * 900)


def test_what_a_geotiff_cannot_hold_is_refused_before_the_fit():
    cube(x=np.arange(30) ** 2).to_zarr("uneven.zarr")
    pole = {"grid_north_pole_latitude": 39.25, "grid_north_pole_longitude": -162.0}
    rotated = cube(y=np.arange(20.0), x=np.arange(30.0))
    rotated["spatial_ref"].attrs = {"grid_mapping_name": "rotated_latitude_longitude", **pole}
    rotated.to_zarr("pole.zarr")
    store("rows.zarr", three_groups())
    before = snapshot(".")
    for data, name, reason in [
        ("uneven.zarr", "L.tif", "'x' is not evenly spaced"),
        ("pole.zarr", "L.tif", "cannot describe their CRS"),
        ("rows.zarr", "L.tif", "not an image"),
        ("rows.zarr", "L.csv", "use --table"),
        ("rows.zarr", "L.zarr", "must end in"),
    ]:
        assert reason in refusal("fit", data, "-k", 3, "-o", "out.zarr", "--labels", name)
    assert snapshot(".") == before


def test_netcdf_has_the_coordinates_and_gdal_finds_the_grid():
    cube().to_zarr("cube.zarr")
    dkm("sweep", "cube.zarr", "-k", "2:3", "-o", "out.zarr", "--labels", "L.nc")
    with xr.open_dataset("L.nc") as found:
        xr.testing.assert_equal(found.labels.fillna(-1), xr.open_zarr("out.zarr").labels)
        assert found.labels.isnull().sum() == 1
    dkm("fit", scene(), "-k", 3, "-o", "scene.zarr", "--labels", "scene.nc")
    np.testing.assert_array_equal(through_gdal("scene.nc"), stored("scene.zarr"))
    shape, crs, transform = position("scene.nc")
    assert (shape, crs) == position("scene.tif")[:2] and transform.almost_equals(NORTH_UP)


@pytest.mark.parametrize(
    "ids", [[f"é{n}" for n in range(600)], pd.date_range("2024", periods=600), np.arange(600)]
)
def test_netcdf_keeps_the_ids_of_a_table(ids):
    frame = pd.DataFrame(three_groups(), columns=list("abc")).assign(**{"# id": ids})
    frame.to_parquet("rows.parquet")
    dkm("fit", "rows.parquet", "--id-column", "# id", "-k", 3, "-o", "out.zarr", "--labels", "L.nc")
    with xr.open_dataset("L.nc") as found:
        np.testing.assert_array_equal(found.labels, stored())
        np.testing.assert_array_equal(found["__id"], xr.open_zarr("out.zarr")["#_id"])


def test_one_input_file_gives_a_folder_of_one():
    dkm("fit", scene(shape=(9, 9)), "-k", 3, "-o", "out.zarr", "--labels", "a")
    dkm("fit", store("rows.zarr", three_groups()), "-k", 3, "-o", "rows-out.zarr", "--labels", "b/")
    assert sorted(map(str, Path().glob("[ab]/*"))) == ["a/scene.tif", "b/rows.npy"]
    np.testing.assert_array_equal(through_gdal("a/scene.tif"), stored())
    np.testing.assert_array_equal(np.load("b/rows.npy"), stored("rows-out.zarr"))


@pytest.mark.parametrize(
    ("crs", "left", "metres"), [("EPSG:32633", 5e5, 1), ("EPSG:2263", 1e6, 1200 / 3937)]
)
def test_a_projected_raster_has_each_classs_area(crs, left, metres):
    scene(shape=(30, 40), crs=crs, transform=Affine(30, 0, left, 0, -20, 2e5))
    fit = ("fit", "scene.tif", "-k", 3, "-o", "out.zarr")
    areas = summary_of(*fit)["areas"]
    assert areas == pytest.approx(np.bincount(stored()[stored() >= 0]) * 600 * metres**2)
    assert summary_of("predict", "out.zarr", "scene.tif", "-o", "again.zarr")["areas"] == areas
    assert "km²" in dkm(*fit)[0] and f"{areas[0] / 1e6:.4g}" in dkm(*fit)[0]


def test_degrees_and_a_distorted_map_have_no_areas():
    scene("a.tif", (9, 9), "EPSG:4326", Affine(0.1, 0, 10, 0, -0.1, 40))
    scene("b.tif", (9, 9), "EPSG:3857", Affine(30, 0, 0, 0, -30, 8.4e6))  # at 60 degrees north
    a, b = (summary_of("fit", f"{n}.tif", "-k", 2, "-o", f"{n}.zarr") for n in "ab")
    assert "areas" not in a | b and "distorts them by up to 300%" in b["notes"][-1]


@pytest.mark.parametrize(
    "mapping",
    [
        {"crs_wkt": "nonsense"},
        {"grid_mapping_name": "transverse_mercator", "false_easting": "far"},
        {"grid_mapping_name": "unheard_of"},
        {"crs_wkt": "EPSG:2218", "GeoTransform": "unknown"},
        {"spatial_ref": "EPSG:32633", "GeoTransform": [499_985, 30, 0, 4_000_015, 0, -30]},
    ],
)
def test_an_odd_grid_mapping_never_stops_a_fit(mapping):
    data = cube().isel(time=0)
    data["spatial_ref"].attrs = mapping
    data.to_zarr("cube.zarr")
    summary = summary_of("fit", "cube.zarr", "-k", 2, "-o", "out.zarr", "--labels", "L.nc")
    assert sum(summary.get("areas", [])) == (600 * 900 if "spatial_ref" in mapping else 0)


@pytest.mark.parametrize("chunks", [(8, 4096), (200, 200)])
def test_labels_of_eight_times_the_budget_are_written_within_it(chunks):
    values = np.random.default_rng(0).integers(-1, 9, (1024, 4096), np.int32)
    array, budget = zarr.create_array("labels.zarr", data=values, chunks=chunks), values.nbytes // 8
    image = InputDescription(dims=("y", "x"))
    writers = {
        "L.npy": write_npy,
        "L.tif": partial(write_geotiff, description=image, k=9, palette=None),
        "L.nc": partial(write_netcdf, description=image, k=9),
    }
    for name, write in writers.items():
        tracemalloc.start()
        write(name, Labels.of(array, budget))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < budget
    np.testing.assert_array_equal(np.load("L.npy"), values)
    np.testing.assert_array_equal(through_gdal("L.tif"), values)
    np.testing.assert_array_equal(xr.load_dataset("L.nc", mask_and_scale=False).labels, values)
