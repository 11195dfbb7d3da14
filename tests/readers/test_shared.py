"""Stores that other tools wrote."""

import json

import numpy as np
import pytest
from reading import read_all

from dkm.errors import InputError
from dkm.readers import open_source
from dkm.settings import Settings


def test_values_match_the_record(shared):
    folder = shared / "data/zarr"
    for store, arrays in json.loads((folder / "arrays.json").read_text()).items():
        for inside, record in arrays.items():
            source = open_source(folder / store / inside, Settings(feature_dim=-1))
            if "error" in record:
                with pytest.raises(InputError, match="Not a gzipped file"):
                    read_all(source)
                continue
            rows = source.read(tuple(slice(0, n) for n in source.shape)).rows
            assert [*source.shape, source.n_features] == record["shape"]
            assert np.isnan(rows).sum() == record["n_nan"]
            assert np.nansum(rows, dtype=np.float64) == pytest.approx(record["nansum"], abs=1e-9)


@pytest.mark.parametrize(
    ("path", "columns", "shape", "n_features", "n_skipped"),
    [
        ("landsat_rgb.tif", None, (718, 791), 3, 185_533),
        ("penguins.csv.gz", None, (344,), 5, 2),
        ("zarr/xarray_ocean_cube_v2.zarr", "conc_chl,conc_tsm,kd489", (5, 250, 500), 3, 552_613),
        ("zarr/ome_v04_v2.zarr", None, (1, 8, 16, 16), 2, 0),
        ("zarr/ome_v05_v3.zarr", None, (1, 8, 16, 16), 2, 0),
        ("zarr/anndata_10x_10k_v2.zarr", None, (10_000,), 1000, 0),
        ("zarr/anndata_pbmc68k.zarr.zip", None, (700,), 765, 0),
        ("zarr/anndata_sparse_v0.7.8.zarr.zip", None, (30,), 20, 0),
    ],
)
def test_defaults(shared, path, columns, shape, n_features, n_skipped):
    source = open_source(shared / "data" / path, Settings(columns=columns))
    assert (source.shape, source.n_features) == (shape, n_features)
    assert np.isnan(read_all(source)[0]).any(axis=1).sum() == n_skipped
    if "anndata" in path:
        assert len(set(source.description.ids[:])) == shape[0]


def test_the_records_of_an_old_anndata_are_refused(shared):
    with pytest.raises(InputError, match="not numbers"):
        open_source(shared / "data/zarr/anndata_10x_10k_v2.zarr/obs")
