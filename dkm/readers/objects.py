"""Arrays that the caller holds, and row weights that come from outside the input."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np

from dkm.errors import InputError
from dkm.readers.arrays import (
    BFLOAT16,
    Array,
    Hdf5Array,
    MemoryArray,
    from_memmap,
    open_npy,
    widened,
)
from dkm.readers.options import ReadOptions
from dkm.readers.refusals import refuse_object
from dkm.readers.rows import ArraySource, ColumnGroup, check_numeric
from dkm.storage.location import absolute, open_filesystem, redact


class NotANumberError(InputError, TypeError):
    """scikit-learn's users expect a TypeError where a value is neither a number nor text."""


def is_instance(value: Any, module: str, *names: str) -> bool:
    """Without importing the module: if nobody has, the value cannot be of its types."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in names)


def _is_sparse(value: Any) -> bool:
    in_scipy = is_instance(value, "scipy.sparse", "sparray", "spmatrix")
    return in_scipy or is_instance(value, "sparse", "SparseArray")


def _from_tensor(tensor: Any, name: str) -> Any:
    """A view of a PyTorch tensor's values, in NumPy or SciPy."""
    import torch

    if tensor.device.type != "cpu":
        raise InputError(f"{name} is a tensor on the device {tensor.device}. Pass its .cpu().")
    if tensor.is_nested or (tensor.layout != torch.strided and tensor.sparse_dim() != 2):
        raise InputError(f"{name} is a nested or sparse N-D tensor. Pass a dense one.")
    tensor = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach()
    if tensor.layout != torch.strided:
        from scipy.sparse import coo_array

        entries = tensor.to_sparse_coo().coalesce()
        values = entries.values()
        values = values.float() if values.is_floating_point() and values.itemsize < 4 else values
        return coo_array((values.numpy(), tuple(entries.indices().numpy())), tuple(tensor.shape))
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BFLOAT16)
    is_float8 = tensor.is_floating_point() and tensor.itemsize == 1
    return (tensor.float() if is_float8 else tensor).numpy(force=True)


def as_array(array: Any, options: ReadOptions) -> Array:
    if is_instance(array, "torch", "Tensor"):
        array = _from_tensor(array, options.name)
    refuse_object(array, options.name)
    if isinstance(array, np.memmap) and array.nbytes > options.buffer_bytes:
        return from_memmap(array)
    if isinstance(array, np.memmap):
        array = np.array(array)  # its file could change, or end, under the kernels
    if _is_sparse(array):
        from dkm.readers.sparse import MemoryCsr

        return MemoryCsr(array)
    if is_instance(array, "anndata.abc", "CSRDataset", "CSCDataset"):  # still in its file
        from dkm.readers.single_cell import open_matrix

        return open_matrix(array.group, options)
    if is_instance(array, "dask.array", "Array"):
        from dkm.readers.dask_array import DaskArray, empty_chunk

        if not _is_sparse(empty_chunk(array)):
            return DaskArray(array)
        from dkm.readers.dask_array import DaskCsr

        return DaskCsr(array)
    if is_instance(array, "zarr", "Array"):
        from dkm.readers.zarr_array import ZarrArray

        return ZarrArray(array)
    if is_instance(array, "h5py", "Dataset"):
        return Hdf5Array(array)
    return MemoryArray(_as_numbers(array, options.name))


def _as_numbers(values: Any, name: str) -> np.ndarray:
    try:
        array = values if isinstance(values, np.ma.MaskedArray) else np.asarray(values)
        return array.astype(np.float64) if array.dtype.kind == "O" else array
    except (TypeError, ValueError) as error:
        kind = NotANumberError if isinstance(error, TypeError) else InputError
        raise kind(f"{name} is not an array of numbers: {error}") from None


def given_weights(weights: Any, source: ArraySource, options: ReadOptions) -> ColumnGroup:
    if is_instance(weights, "xarray", "DataArray"):
        weights = _on_grid(weights, source).data
    elif is_instance(weights, "dask.dataframe", "Series"):
        from dkm.readers.shuffles import shuffle_keys

        if shuffle_keys(weights.__dask_graph__()):
            raise InputError(
                "sample_weight comes from a shuffle, which may order its rows unlike the data's. "
                "Give the name of its column, or call persist() on the frame first."
            )
        weights = weights.to_dask_array(lengths=True)
    return _as_group(as_array(weights, replace(options, name="sample_weight")), source)


def _on_grid(weights: Any, source: ArraySource) -> Any:
    """As xarray would: by coordinate, and repeated along the dimensions that they lack."""
    dims, coordinates = source.description.dims, source.description.coordinates
    if len(dims) < 2 or not set(weights.dims) <= set(dims):
        return weights
    for dim in weights.indexes.keys() & weights.dims & coordinates.keys():
        steps, own = np.asarray(coordinates[dim].values[:]), weights.indexes[dim]
        if own.is_unique and set(steps.tolist()) == set(own):
            weights = weights.sel({dim: steps})
    lacking = {d: n for d, n in zip(dims, source.shape, strict=True) if d not in weights.dims}
    return weights.variable.set_dims({**lacking, **weights.sizes}).transpose(*dims)


def named_weights(name: str, source: ArraySource) -> ColumnGroup:
    """An array at a path, or beside the input in its group."""
    places = [absolute(name)]
    if (location := source.description.location) is not None:
        places.append(f"{location.rpartition('/')[0]}/{name}")
    for place in places:
        filesystem, path = open_filesystem(place)
        if ".zip/" in place or filesystem.exists(path):
            return _as_group(_open_array(place), source)
    raise InputError(
        f"The weights {redact(name)!r} are neither a column or variable of the input, nor a .npy "
        "file or Zarr array."
    )


def _open_array(location: str) -> Array:
    if redact(location).lower().endswith(".npy"):
        return open_npy(location)
    from dkm.readers.files import ZARR, kind_of
    from dkm.readers.zarr_array import ZarrArray
    from dkm.readers.zarr_store import find_node, why_not_zarr

    if (node := find_node(location)) is None:
        if kind_of(location) not in (None, ZARR):
            raise InputError(
                f"The weights {redact(location)} are neither a .npy file nor a Zarr array. Save "
                "them as one, or name a column or variable of the input."
            )
        raise InputError(why_not_zarr(location))
    if not is_instance(node, "zarr", "Array"):
        raise InputError(f"The weights {redact(location)} are a group, not an array.")
    return ZarrArray(node)  # type: ignore[arg-type]


def _as_group(array: Array, source: ArraySource) -> ColumnGroup:
    if isinstance(array, MemoryArray) and array.shape == (source.n_rows,):
        array = MemoryArray(np.reshape(array.array, source.shape))
    array = widened(array)
    check_numeric(array.dtype, "The array of weights")
    if array.shape not in ((), source.shape):
        raise InputError(
            f"The weights have shape {array.shape}, but one per row makes shape {source.shape}."
        )
    return ColumnGroup(array, tuple(range(len(array.shape))))
