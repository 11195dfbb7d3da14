"""bfloat16, wherever it is held, and PyTorch's tensors."""

import json

import dask.array as da
import h5py
import ml_dtypes
import numpy as np
import pytest
import xarray as xr
from reading import assert_reads

from dkm.errors import InputError
from dkm.readers import open_source
from dkm.values import Start

NARROW = (np.random.default_rng(0).normal(size=(60, 5)) * 1e20).astype(ml_dtypes.bfloat16)
X = NARROW.astype(np.float64)


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="needs PyTorch, which is too large for CI")


@pytest.mark.parametrize(
    "hold",
    [
        np.asarray,
        np.asfortranarray,
        lambda a: da.from_array(a, chunks=(7, 2)),
        lambda a: xr.DataArray(a.T, dims=("band", "row")),
        lambda a: xr.Dataset({f"v{j}": ("row", a[:, j]) for j in range(5)}),
    ],
)
def test_objects(hold):
    source = open_source(hold(NARROW), weights=abs(NARROW[:, 0]))
    assert source.dtype == np.float32
    assert_reads(source, X, abs(X[:, 0]))


@np.errstate(invalid="ignore")
def test_every_value_is_widened_exactly(tmp_path):
    every = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16).reshape(-1, 1)
    np.save(tmp_path / "a.npy", every)
    source = open_source(tmp_path / "a.npy")
    assert_reads(source, every.astype(np.float32))
    assert any("read as bfloat16" in note for note in source.notes())


def test_many_files(tmp_path):
    for n in range(3):
        np.save(tmp_path / f"{n}.npy", NARROW[20 * n :][:20])
    assert_reads(open_source(tmp_path), X)


def test_float8():
    small = (X / 1e20).astype(ml_dtypes.float8_e4m3fn)
    assert_reads(open_source(small), small.astype(np.float64))


def test_an_hdf5_dataset(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        assert_reads(open_source(file.create_dataset("x", data=NARROW.view("V2"))), X)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(("fill", "value"), [(1.5, 1.5), ("NaN", np.nan), ("0xc000", -2.0)])
def test_zarr_as_tensorstore_writes_it(tmp_path, version, fill, value):
    metadata = {"zarr_format": version, "shape": [80, 5], "fill_value": fill}
    if version == 2:
        metadata |= {"chunks": [20, 5], "dtype": "bfloat16", "order": "C"}
        metadata |= {"compressor": None, "filters": None}
    else:
        metadata |= {
            "node_type": "array",
            "data_type": "bfloat16",
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [20, 5]}},
            "chunk_key_encoding": {"name": "v2"},
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
        }
    (tmp_path / ("zarr.json" if version == 3 else ".zarray")).write_text(json.dumps(metadata))
    for n in range(3):
        (tmp_path / f"{n}.0").write_bytes(NARROW[20 * n :][:20].tobytes())
    source = open_source(tmp_path)
    assert_reads(source, np.vstack([X, np.full((20, 5), value)]))
    assert source.notes()[0].endswith(f"fill value, {value}.")


def test_tensors(torch):
    tensor = torch.tensor(X)
    for held in (
        tensor,
        tensor.float().requires_grad_(),
        tensor.bfloat16(),
        tensor.bfloat16().T.contiguous().T,
        tensor.bfloat16().to_sparse(),
        torch.nn.Parameter(tensor.bfloat16()),
    ):
        source = open_source(held, weights=tensor[:, 0].abs().bfloat16().requires_grad_())
        assert source.in_memory
        assert_reads(source, X, abs(X[:, 0]))
    assert np.shares_memory(open_source(tensor).read((slice(0, 9),)).rows, tensor.numpy())


def test_a_tensor_as_init(torch):
    start = torch.tensor(X[:3]).bfloat16().requires_grad_()
    assert np.array_equal(Start().check(start), X[:3])


def test_a_tensor_on_another_device_is_refused(torch):
    with pytest.raises(InputError, match=r"on the device meta. Pass its \.cpu\(\)"):
        open_source(torch.empty((4, 2), device="meta"))
