"""Open a Zarr array or group by the convention that it follows: xarray, OME-Zarr or AnnData."""

from dataclasses import replace
from typing import Any

import numpy as np
import zarr

from dkm.errors import InputError
from dkm.readers import cube, single_cell
from dkm.readers.arrays import MemoryArray
from dkm.readers.cube_dataset import linked_from, open_dataset
from dkm.readers.options import ReadOptions, listing
from dkm.readers.rows import ArraySource
from dkm.readers.variables import Variable
from dkm.readers.zarr_array import ZarrArray
from dkm.readers.zarr_store import Node, child, names_in, parent_of
from dkm.storage.attributes import decode_fill


def open_zarr(node: Node, options: ReadOptions) -> ArraySource:
    if isinstance(node, zarr.Group) and single_cell.is_anndata(node):
        return single_cell.open_element(node, "X", options)
    parent, name = parent_of(node)
    if parent is not None:
        # A level may be an array, or a group that holds one.
        if inside := [path for path in _ome_levels(parent) if path.split("/")[0] == name]:
            return _open_ome(parent, inside[0], options)
        if name in ("X", "layers", "obs", "obsm") and single_cell.is_anndata(parent):
            return single_cell.open_element(parent, name, options)
        root, kind = parent_of(parent)
        if root is not None and f"{kind}/{name}" in _ome_levels(root):
            return _open_ome(root, f"{kind}/{name}", options)
        if root is not None and kind in ("layers", "obsm", "raw") and single_cell.is_anndata(root):
            return single_cell.open_element(root, f"{kind}/{name}", options)
    if (array := _as_variable(node, options)) is not None:
        return _open_array(array, parent, options)
    assert isinstance(node, zarr.Group)
    if levels := _ome_levels(node):
        return _open_ome(node, levels[0], options)
    return _open_group(node, options)


def _open_array(array: Variable, parent: zarr.Group | None, options: ReadOptions) -> ArraySource:
    if parent is None:
        return cube.open_array(array, options)
    linked = [*(array.dims or ()), *linked_from(array)]
    members = {n: child(parent, n) for n in {*linked, *options.named} if "/" not in n}
    beside = {n: v for n, m in members.items() if (v := _as_variable(m, options))}
    beside = {name: variable for name, variable in beside.items() if variable.dims is not None}
    coordinates = {name: beside[name] for name in linked if name in beside}
    return cube.open_array(array, options, coordinates, beside=beside)


def _open_group(group: zarr.Group, options: ReadOptions) -> ArraySource:
    members = {name: child(group, name) for name in names_in(group)}
    arrays = {n: v for n, m in members.items() if (v := _as_variable(m, options))}
    labelled = {name: array for name, array in arrays.items() if array.dims is not None}
    if labelled:
        coordinates = set(str(group.attrs.get("coordinates", "")).split())
        return open_dataset(labelled, coordinates, options)
    if arrays and options.wanted:
        return open_dataset({n: _numbered(a) for n, a in arrays.items()}, set(), options)
    inside = [name for name, member in members.items() if member is not None]
    if not inside:
        raise InputError(f"{options.name} is an empty group.")
    raise InputError(
        f"{options.name} is a group. Add one of its members to the path: {listing(inside)}."
    )


def _numbered(array: Variable) -> Variable:
    rank = len(array.data.shape)
    return replace(array, dims=("row",) if rank == 1 else tuple(f"dim_{n}" for n in range(rank)))


def _as_variable(node: Node | None, options: ReadOptions) -> Variable | None:
    if isinstance(node, zarr.Array):
        return _labelled(node)
    if node is None or node.attrs.get("encoding-type") not in single_cell.SPARSE_ENCODINGS:
        return None
    attrs: dict[str, Any] = dict(node.attrs)
    dims = tuple(attrs["dims"]) if "dims" in attrs else None
    return Variable(single_cell.open_matrix(node, options), dims, attrs)


def _labelled(array: zarr.Array) -> Variable:
    """An array with the dimension names and fill value that xarray would find."""
    attrs: dict[str, Any] = dict(array.attrs)
    dims, origin = attrs.pop("_ARRAY_DIMENSIONS", None), None
    if array.metadata.zarr_format == 3:
        dims = array.metadata.dimension_names or dims or (None if array.ndim else ())
        if "_FillValue" in attrs:
            attrs["_FillValue"] = decode_fill(attrs["_FillValue"])
    elif dims is not None and array.fill_value is not None and array.dtype.kind in "iuf":
        attrs["_FillValue"], origin = array.fill_value, "the fill_value of a Zarr v2 array"
    named = dims is not None and None not in dims and len(set(dims)) == array.ndim
    return Variable(ZarrArray(array), tuple(dims) if named else None, attrs, origin)


def _ome_levels(group: zarr.Group) -> list[str]:
    """The paths of an image's levels, full resolution first; none if the group is no image."""
    scales = _ome_metadata(group).get("multiscales")
    is_image = isinstance(scales, list) and scales and "datasets" in scales[0]
    return [level["path"] for level in scales[0]["datasets"]] if is_image else []  # type: ignore[index]


def _open_ome(group: zarr.Group, path: str, options: ReadOptions) -> ArraySource:
    """The channels of one level of an OME-Zarr image are the features."""
    metadata = _ome_metadata(group)
    scales = metadata["multiscales"][0]
    array = child(group, path)
    if not isinstance(array, zarr.Array):
        raise InputError(f"{options.name} lacks its level {path!r}.")
    # Version 0.3 gives bare names, and earlier versions always have these five axes.
    axes = [{"name": a} if isinstance(a, str) else a for a in scales.get("axes", "tczyx")]
    if len(axes) != array.ndim:
        raise InputError(f"{options.name} names {len(axes)} axes for an array of {array.shape}.")
    dims = tuple("c" if axis.get("type") == "channel" else axis["name"] for axis in axes)
    steps = [
        step
        for owner in (scales["datasets"][_ome_levels(group).index(path)], scales)
        for step in owner.get("coordinateTransformations", [])
    ]
    coordinates = {
        dim: _positions(dim, n, array.shape[n], steps, axes[n].get("unit"))
        for n, dim in enumerate(dims)
        if dim != "c"
    }
    image = Variable(ZarrArray(array), dims)
    if "c" not in dims and options.settings.feature_dim is None:
        return cube.open_stack({"intensity": image}, options, coordinates)
    labels = [channel.get("label") for channel in metadata.get("omero", {}).get("channels", [])]
    if all(labels) and len(labels) == image.sizes.get("c"):
        coordinates["c"] = Variable(MemoryArray(np.array(labels, object)), ("c",))
    return cube.open_array(image, options, coordinates)


def _positions(dim: str, axis: int, size: int, steps: list[Any], unit: str | None) -> Variable:
    values = np.arange(size, dtype=np.float64)
    for step in steps:
        values = values * step["scale"][axis] if "scale" in step else values
        values = values + step["translation"][axis] if "translation" in step else values
    return Variable(MemoryArray(values), (dim,), {"unit": unit} if unit else {})


def _ome_metadata(group: zarr.Group) -> dict[str, Any]:
    attrs: Any = dict(group.attrs)
    return attrs.get("ome", attrs)
