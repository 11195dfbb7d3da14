"""Arrays that the caller holds."""

import sys
from typing import Any

import numpy as np

from dkm.errors import InputError
from dkm.readers.grids.grid import Grid, MemoryGrid
from dkm.readers.request import Request


class NotANumberError(InputError, TypeError):
    """scikit-learn's users expect a TypeError where a value is neither a number nor text."""


def is_instance(value: Any, module: str, *names: str) -> bool:
    """Without importing the module: if nobody has, the value cannot be of its types."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in names)


def _is_sparse(value: Any) -> bool:
    in_scipy = is_instance(value, "scipy.sparse", "sparray", "spmatrix")
    return in_scipy or is_instance(value, "sparse", "SparseArray")


def as_grid(array: Any, request: Request) -> Grid:
    if isinstance(array, np.memmap) and array.nbytes > request.allowance:
        from dkm.readers.grids.raw_file import from_memmap

        return from_memmap(array)
    if isinstance(array, np.memmap):
        array = np.array(array)  # its file could change, or end, under the kernels
    if _is_sparse(array):
        from dkm.readers.rows.sparse import MemoryCsr

        return MemoryCsr(array)
    if is_instance(array, "dask.array", "Array") and _is_sparse(array._meta):
        from dkm.readers.rows.sparse import DaskCsr

        return DaskCsr(array)
    if is_instance(array, "dask.array", "Array"):
        from dkm.readers.grids.dask_array import DaskGrid

        return DaskGrid(array)
    if is_instance(array, "zarr", "Array"):
        from dkm.readers.grids.zarr_array import ZarrGrid

        return ZarrGrid(array)
    if is_instance(array, "h5py", "Dataset"):
        from dkm.readers.grids.hdf5 import Hdf5Grid

        return Hdf5Grid(array)
    return MemoryGrid(_as_numbers(array, request.name))


def _as_numbers(values: Any, name: str) -> np.ndarray:
    try:
        array = values if isinstance(values, np.ma.MaskedArray) else np.asarray(values)
        return array.astype(np.float64) if array.dtype.kind == "O" else array
    except (TypeError, ValueError) as error:
        kind = NotANumberError if isinstance(error, TypeError) else InputError
        raise kind(f"{name} is not an array of numbers: {error}") from None
