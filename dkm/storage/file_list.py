"""A result's subgroup `files`, which says which rows came from which file."""

from typing import Any

import numpy as np
import zarr

from dkm.files import Files, common_folder
from dkm.storage.arrays import create_array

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
