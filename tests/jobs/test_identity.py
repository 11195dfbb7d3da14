"""A result holds the IDs and coordinates that its job was identified by."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr
from command_line import dkm, refusal

from dkm.jobs.outputs import JobOutputs
from dkm.source import Coordinate, InputDescription
from dkm.storage import coordinates
from dkm.storage.coordinates import digest_coordinates, write_coordinates

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


@pytest.mark.parametrize("name", ["x", "site", "latitude"])
@pytest.mark.parametrize("command", ["fit -k 2", "sweep -k 2:3", "predict model.zarr", "convert"])
def test_coordinates_that_change_before_they_are_stored_give_no_result(
    tmp_path, monkeypatch, command, name
):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    along = {
        "x": np.arange(5.0),
        "site": ("y", np.array(list("abcdef"), object)),
        "latitude": (("y", "x"), random.random((6, 5))),
    }
    cube = xr.Dataset({"v": (("y", "x", "band"), random.random((6, 5, 3)))}, along)
    cube.to_zarr("cube.zarr")
    dkm("fit", "cube.zarr/v", "-k", 2, "-o", "model.zarr")
    check = JobOutputs.check

    def check_and_change(*arguments):
        check(*arguments)
        array = zarr.open_array(f"cube.zarr/{name}")
        array[...] = array[...][::-1]

    monkeypatch.setattr(JobOutputs, "check", check_and_change)
    assert "The input changed" in refusal(*command.split(), "cube.zarr/v", "-o", "out.zarr")
    assert not Path("out.zarr").exists()


class Counting:
    def __init__(self, values):
        self.values, self.shape, self.dtype, self.read = values, values.shape, values.dtype, 0

    def __getitem__(self, box):
        part = self.values[*box, ...]
        self.read += part.size
        return part


@pytest.mark.parametrize("shape", [(), (0,), (1000,), (40, 25), (4, 10, 25)])
@pytest.mark.parametrize("dtype", [">f4", "<i8", "bool", "U4", "O"])
def test_one_read_gives_both_the_copy_and_the_digest(monkeypatch, shape, dtype):
    monkeypatch.setattr(coordinates, "_CELLS_PER_READ", 64)
    values = np.arange(int(np.prod(shape))).astype(str if dtype == "O" else dtype).astype(dtype)
    values, dims = values.reshape(shape), tuple("abc"[: len(shape)])
    counting = Counting(values)
    counting.cell_bytes = 4
    description = InputDescription(None, dims, {"labels": Coordinate(dims, counting)})
    expected = digest_coordinates(description)
    counting.read = 0
    write_coordinates(group := zarr.create_group({}), description, {"labels"}, expected)
    assert counting.read == values.size
    assert np.asarray(group["input_labels"][...]).tolist() == values.tolist()
