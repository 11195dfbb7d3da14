"""A result's subgroup `files`, which says which rows came from which file."""

from typing import Any

import numpy as np
import zarr

from dkm.files import Files, common_folder
from dkm.storage.arrays import create_array, get_array, read_array

FILES = "files"


def write_files(result: zarr.Group, files: Files) -> None:
    attributes: Any = {"folder": common_folder(files.paths), "axis": files.axis}
    group = result.create_group(FILES, attributes=attributes)
    rank = max(map(len, files.shapes))
    arrays = {
        "name": np.array(files.names, np.dtypes.StringDType()),
        "start": files.edges[:-1],
        "shape": np.array([shape + (0,) * (rank - len(shape)) for shape in files.shapes]),
    }
    for name, values in arrays.items():
        dims = ("file", "axis")[: values.ndim]
        create_array(group, name, values.shape, values.dtype, dimension_names=dims)[...] = values


def read_files(result: zarr.Group) -> Files | None:
    if not isinstance(group := result.get(FILES), zarr.Group):
        return None
    attrs: Any = group.attrs
    paths = [attrs["folder"] + name for name in read_array(group, "name").tolist()]
    shapes = [tuple(row) if all(row) else (0,) for row in read_array(group, "shape").tolist()]
    return Files(paths, shapes, get_array(result, "labels").shape, attrs["axis"])
