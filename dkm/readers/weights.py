"""Row weights that come from outside the input."""

from dataclasses import replace
from typing import Any

import numpy as np

from dkm.errors import InputError
from dkm.readers.grids.grid import Grid, MemoryGrid
from dkm.readers.objects import as_grid, is_instance
from dkm.readers.request import Request
from dkm.readers.rows.layer import Layer, check_numeric
from dkm.readers.rows.layered import LayeredSource
from dkm.storage.location import absolute, open_filesystem, redact


def given_weights(weights: Any, source: LayeredSource, request: Request) -> Layer:
    if is_instance(weights, "xarray", "DataArray"):
        dims = source.description.dims
        weights = (weights.transpose(*dims) if set(weights.dims) == set(dims) else weights).data
    elif is_instance(weights, "dask.dataframe", "Series"):
        weights = weights.to_dask_array(lengths=True)
    return _as_layer(as_grid(weights, replace(request, name="sample_weight")), source)


def named_weights(name: str, source: LayeredSource, request: Request) -> Layer:
    """An array at a path, or beside the input in its group."""
    places = [absolute(name)]
    if (location := source.description.location) is not None:
        places.append(f"{location.rpartition('/')[0]}/{name}")
    for place in places:
        filesystem, path = open_filesystem(place)
        if ".zip/" in place or filesystem.exists(path):
            return _as_layer(_open_grid(place), source)
    raise InputError(
        f"The weights {redact(name)!r} are neither a column or variable of the input, nor a .npy "
        "file or Zarr array."
    )


def _open_grid(location: str) -> Grid:
    from dkm.readers.grids.raw_file import open_npy
    from dkm.readers.grids.zarr_array import ZarrGrid
    from dkm.readers.grids.zarr_nodes import open_node

    if location.lower().endswith(".npy"):
        return open_npy(location)
    node = open_node(location)
    if not is_instance(node, "zarr", "Array"):
        raise InputError(f"The weights {redact(location)} are a group, not an array.")
    return ZarrGrid(node)  # type: ignore[arg-type]


def _as_layer(grid: Grid, source: LayeredSource) -> Layer:
    check_numeric(grid.dtype, "The array of weights")
    if isinstance(grid, MemoryGrid) and grid.shape == (source.n_rows,):
        grid = MemoryGrid(np.reshape(grid.array, source.shape))
    if grid.shape not in ((), source.shape):
        raise InputError(
            f"The weights have shape {grid.shape}, but one per row makes shape {source.shape}."
        )
    return Layer(grid, tuple(range(len(grid.shape))))
