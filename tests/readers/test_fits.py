"""Each kind of input gives the bits that its values give as a NumPy array."""

import anndata
import dask.config
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import rioxarray  # noqa: F401
import scipy.sparse
import xarray as xr
from distributed import Client

from dkm import KMeans

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RANDOM = np.random.default_rng(0)
X = (RANDOM.normal(size=(600, 5)) * (RANDOM.random((600, 5)) < 0.6)).astype(np.float32)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    frame = pd.DataFrame(X, columns=list("abcde"))
    cube = xr.DataArray(
        X.T.reshape(5, 20, 30), {"y": range(20), "x": range(30)}, ("band", "y", "x")
    )
    np.save(folder / "x.npy", X)
    frame.astype(float).to_csv(folder / "x.csv", sep=";", decimal=",", index=False)
    frame.to_parquet(folder / "columns.parquet", row_group_size=70)
    pd.DataFrame({"e": list(X)}).to_parquet(folder / "lists.parquet", row_group_size=70)
    cube.chunk(band=1, y=7, x=8).to_dataset(name="v").to_zarr(folder / "cube.zarr")
    cube.rio.to_raster(folder / "cube.tif")
    cube.assign_coords(band=list("abcde")).to_dataset("band").to_netcdf(folder / "cube.nc")
    anndata.AnnData(scipy.sparse.csc_matrix(X)).write_zarr(folder / "cells.zarr")
    anndata.AnnData(scipy.sparse.csr_matrix(X)).write_h5ad(folder / "cells.h5ad")
    objects = [frame, dd.from_pandas(frame, 7), cube, cube.chunk(y=3), scipy.sparse.csr_array(X)]
    return [*sorted(folder.iterdir()), *objects]


def bits(data):
    model = KMeans(4, init="forgy", max_iter=3, random_state=0).fit(data)
    return (
        model.cluster_centers_.tobytes(),
        model.inertia_,
        np.asarray(model.labels_).ravel().tolist(),
    )


def test_on_threads(inputs):
    expected = bits(X)
    with dask.config.set({"dkm.block-rows": 100}):
        for data in inputs:
            assert bits(data) == expected, data


def test_on_worker_processes(inputs, cluster):
    expected = bits(X)
    with Client(cluster):
        for data in inputs:
            assert bits(data) == expected, data
