"""What a user meets who has installed no extras."""

import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from command_line import dkm, refusal
from synthetic import three_groups

from dkm import KMeans

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# PyArrow looks for pandas once, so only a new process can be without it.
WITHOUT_PANDAS = """
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "pandas" else find(name, *rest)
import numpy as np, polars as pl, dkm
frame = pl.from_numpy(np.load("rows.npy"))
for name, table in {"polars": frame, "arrow": frame.to_arrow()}.items():
    np.save(name, np.asarray(dkm.KMeans(3, random_state=0).fit(table).labels_))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("output", ["--table=days.csv", "--grouped=days"])
def test_dates_that_need_xarray_are_refused_before_the_fit(output, tmp_path, monkeypatch):
    days = {"time": pd.date_range("2024", periods=20)}
    xr.DataArray(three_groups()[:20], days, ("time", "band"), "v").to_zarr("cube.zarr")
    monkeypatch.setitem(sys.modules, "xarray", None)
    words = ("fit", "cube.zarr", "-k", 2, "-o", "result.zarr")
    assert "install dkm[cubes]" in refusal(*words, output)
    assert [path.name for path in tmp_path.iterdir()] == ["cube.zarr"]
    dkm(*words)


@pytest.mark.parametrize(("file", "extra"), [("a.h5", "cubes"), ("a.h5ad", "anndata")])
def test_hdf5_names_its_own_extra(file, extra, monkeypatch):
    h5py.File(file, "w").close()
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.delitem(sys.modules, "dkm.readers.hdf5", raising=False)
    assert f"install dkm[{extra}]" in refusal("fit", file, "-k", 2, "-o", "result.zarr")


@pytest.mark.slow
def test_polars_and_arrow_need_no_pandas():
    np.save("rows.npy", rows := three_groups())
    subprocess.run([sys.executable, "-c", WITHOUT_PANDAS], check=True)
    for name in ("polars.npy", "arrow.npy"):
        np.testing.assert_array_equal(np.load(name), KMeans(3, random_state=0).fit(rows).labels_)
