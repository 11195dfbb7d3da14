import anndata
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr
from command_line import dkm, refusal
from hypothesis import given, settings
from hypothesis import strategies as st
from reading import assert_reads, read_all
from stores import snapshot

from dkm.boxes import whole
from dkm.errors import InputError
from dkm.jobs.convert import write_source
from dkm.readers import open_source
from dkm.settings import Settings
from dkm.storage.arrays import create_array, write_chunks

X = np.random.default_rng(0).normal(size=(5000, 4))
SMALL = Settings(memory=2**20)


def converted(source, path, settings=SMALL):
    write_source(source, zarr.create_group(path, overwrite=True), settings)
    return open_source(path)


@settings(max_examples=12)
@given(st.integers(1, 50), st.integers(5, 100), st.sampled_from(["u1", "f4"]))
def test_a_band_first_cube_keeps_its_values_nodata_and_coordinates(tmp_path, height, width, dtype):
    image = (np.abs(X.T.reshape(4, 50, 100)) * 20).astype(dtype)
    coordinates = {"band": list("rgbn"), "y": np.arange(50) * 30.0}
    cube = xr.DataArray(da.from_array(image, (1, height, width)), coordinates, ("band", "y", "x"))
    source = open_source(cube, Settings(nodata=0))
    again = converted(source, tmp_path)
    assert (again.dtype, again.feature_names, again.declares_nodata) == (dtype, tuple("rgbn"), True)
    assert_reads(again, read_all(source)[0])
    stored = xr.open_zarr(tmp_path, consolidated=False).X
    assert stored.dims == ("y", "x", "feature")
    assert stored.y.equals(cube.y)


def test_a_table_keeps_its_ids_names_and_weights(tmp_path):
    frame = pd.DataFrame(X, columns=["a", "b", "c", "w"])
    frame["X"] = [f"{n:05}" for n in range(5000)]
    source = open_source(frame, Settings(id_column="X", weights="w"))
    again = converted(source, tmp_path)
    assert again.description.ids[7:8].tolist() == ["00007"]
    assert len(again.chunks[0]) > 1
    weighted = open_source(tmp_path, Settings(weights="weights", columns=("c", "a")))
    assert_reads(weighted, X[:, [2, 0]], X[:, 3])


def test_sparse_input_stays_sparse(tmp_path):
    matrix = scipy.sparse.random_array((900, 50), density=0.1, rng=0, format="csr")
    again = converted(open_source(anndata.AnnData(matrix)), tmp_path)
    assert again.sparse
    assert again.description.ids[3:4].tolist() == ["3"]
    assert_reads(again, matrix.toarray())
    assert (anndata.io.read_elem(zarr.open_group(tmp_path / "X")) != matrix).nnz == 0


@pytest.mark.parametrize("damage", ["flip", "delete"])
def test_a_damaged_output_is_not_taken_for_the_data(tmp_path, damage):
    np.save(tmp_path / "x.npy", X)
    convert = ("convert", tmp_path / "x.npy", "-o", tmp_path / "x.zarr")
    dkm(*convert)
    assert "already holds" in dkm(*convert)[1]
    chunk = tmp_path / "x.zarr/X/c/0/0"
    chunk.write_bytes(chunk.read_bytes()[::-1]) if damage == "flip" else chunk.unlink()
    assert "--overwrite" in refusal(*convert)
    dkm(*convert, "--overwrite")
    assert_reads(open_source(tmp_path / "x.zarr"), X)


@pytest.mark.parametrize("dtype", ["u1", "f2", "i4", "f8"])
def test_chunks_have_the_bytes_that_zarr_would_write(tmp_path, dtype):
    values, group = (np.abs(X) * 20).astype(dtype), zarr.create_group(tmp_path)
    for name in ("ours", "theirs"):
        create_array(group, name, X.shape, dtype, chunks=(1500, 3), fill_value=7)
    write_chunks(group["ours"], whole(X.shape), values)
    group["theirs"][...] = values
    ours, theirs = (sorted(snapshot(tmp_path / name).items()) for name in ("ours", "theirs"))
    assert [content for _, content in ours] == [content for _, content in theirs]


def test_a_budget_too_small_for_a_stored_chunk(tmp_path):
    with pytest.raises(InputError, match=r"\d+MB would do"):
        converted(open_source(da.ones((10**6, 4), chunks=-1)), tmp_path)


def test_no_two_names_differ_only_by_case(tmp_path):
    image = X.T.reshape(4, 50, 100)
    coordinates = {"x": np.arange(100), "Y": ("y", np.ones(50)), "y": np.arange(50), "Feature": 7}
    cube = xr.DataArray(image, coordinates | {"band": list("rgbn")}, ("band", "y", "x"))
    again = converted(open_source(cube), tmp_path)
    names = [path.name.casefold() for path in tmp_path.iterdir()]
    assert len(set(names)) == len(names) == 7
    assert again.feature_names == tuple("rgbn")
    assert_reads(again, X)
    assert xr.open_zarr(tmp_path, consolidated=False).x.values.tolist() == list(range(100))


def test_no_two_names_in_a_result_differ_only_by_case(tmp_path):
    coordinates = {"T": ("t", np.ones(50)), "t": np.arange(50), "Counts": ("t", np.ones(50))}
    cube = xr.DataArray(X.T.reshape(4, 50, 100), coordinates, ("band", "t", "x"), name="v")
    cube.to_netcdf(tmp_path / "a.nc")
    dkm("fit", tmp_path / "a.nc", "-k", 2, "-o", tmp_path / "out.zarr")
    names = [path.name.casefold() for path in (tmp_path / "out.zarr").iterdir()]
    assert len(set(names)) == len(names)
    assert {"t", "input_t", "counts", "input_counts"} <= set(names)
