"""Files whose features agree, but whose variables, units, calendars or positions do not."""

import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray as xr
from command_line import dkm, refusal, summary_of
from rasterio.control import GroundControlPoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FIT = ("-k", 2, "-o", "out.zarr")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_days(path, year=2000, name="u", units="K", calendar="noleap"):
    time = xr.date_range(f"{year}-02-27", periods=4, calendar=calendar, use_cftime=True)
    values = np.random.default_rng(year).normal(size=(4, 2, 3))
    xr.Dataset({name: (("time", "y", "x"), values, {"units": units})}, {"time": time}).to_netcdf(
        path
    )


def write_band(path, **position):
    with rasterio.open(
        path, "w", "GTiff", 5, 5, 1, "EPSG:32633", dtype="uint8", **position
    ) as file:
        file.write(np.arange(25, dtype="u1").reshape(1, 5, 5))


@pytest.mark.parametrize("along", ["time", "y,x"])
@pytest.mark.parametrize("year", [2000, 2001])
def test_another_variable_is_refused_and_other_units_are_noted(along, year):
    words = ("--feature-dim", along, *FIT, "--overwrite")
    write_days("a.nc")
    write_days("b.nc", year, name="v")
    assert "b.nc holds 'v', but" in refusal("fit", "*.nc", *words)
    dkm("fit", "a.nc/u", "b.nc/v", *words)
    dkm("fit", "*.nc", "--stack", *words)
    write_days("b.nc", year, units="degC")
    assert "'u' in 'K', and some in 'degC'" in str(summary_of("fit", "*.nc", *words)["notes"])


def test_each_file_keeps_the_dates_of_its_calendar():
    write_days("a.nc")
    write_days("b.nc", 2001, calendar="360_day")
    dkm("fit", "*.nc", "--feature-dim", "y,x", *FIT, "--table", "t.csv", "--labels", "labels.nc4")
    days = ["02-27", "02-28", "03-01", "03-02", "02-27", "02-28", "02-29", "02-30"]
    for times in (pd.read_csv("t.csv").time, xr.load_dataset("labels.nc4").time.values):
        assert [time[5:10] for time in times] == days


def test_each_tile_keeps_its_ground_control_points():
    for left in (10, 20):
        corners = ((0, 0), (0, 5), (5, 0))
        write_band(f"{left}.tif", gcps=[GroundControlPoint(r, c, left + c, -r) for r, c in corners])
    assert "ground control points" in refusal("fit", "*.tif", "--stack", *FIT)
    dkm("fit", "*.tif", *FIT, "--labels", "classes")
    for left in (10, 20):
        with rasterio.open(f"classes/{left}.tif") as file:
            points, crs = file.gcps
        assert crs == "EPSG:32633" and [point.x for point in points] == [left, left + 5, left]


@pytest.mark.parametrize("shift", [0, 50])
def test_bands_that_are_read_as_tiles_get_a_note(shift):
    for name, left in (("a", 0), ("b", shift)):
        write_band(f"{name}.tif", transform=rasterio.Affine(10, 0, 5e5 + left, 0, -10, 4e6))
    assert ("--stack" in str(summary_of("fit", "*.tif", *FIT)["notes"])) == (not shift)
    assert "neither a .npy" in refusal("fit", "a.tif", "--weights", "b.tif", *FIT)


def north_up(left=0.0, size=10.0):
    return {"transform": rasterio.Affine(size, 0, 5e5 + left, 0, -10, 4e6)}


def test_bands_stack_in_spite_of_rounding():
    write_band("a.tif", **north_up())
    write_band("b.tif", **north_up(1e-4, 10.000001))
    dkm("fit", "*.tif", "--stack", *FIT)
    for other in (north_up(0.5), north_up(size=10.1)):
        write_band("b.tif", **other)
        assert "origin or pixel size" in refusal("fit", "*.tif", "--stack", *FIT)


def test_rasters_as_fields_have_their_coordinates():
    for name in "ab":
        write_band(f"{name}.tif", **north_up())
    words = ("fit", "*.tif", "--feature-dim", "y,x", "-k", 1, "-o", "out.zarr", "--overwrite")
    dkm(*words)
    assert xr.open_zarr("out.zarr").centers.x.values.tolist() == list(range(500_005, 500_050, 10))
    dkm("predict", "out.zarr", "a.tif", "-o", "new.zarr")
    write_band("b.tif", **north_up(10))
    assert "--match position" in refusal(*words)
    assert summary_of(*words, "--match", "position")["inertia"] == 0
