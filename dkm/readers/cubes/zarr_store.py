"""Zarr arrays and groups: find which convention a node follows, if any."""

from dataclasses import replace
from typing import Any

import zarr

from dkm.errors import InputError
from dkm.readers.cubes import cube, dataset, ome, single_cell
from dkm.readers.cubes.cube import Variable
from dkm.readers.grids.zarr_array import ZarrGrid
from dkm.readers.grids.zarr_nodes import Node, child, names_in, parent_of
from dkm.readers.request import Request, listing
from dkm.readers.rows.layered import LayeredSource
from dkm.storage.attributes import decode_fill


def open_zarr(node: Node, request: Request) -> LayeredSource:
    if isinstance(node, zarr.Group) and single_cell.is_anndata(node):
        return single_cell.open_element(node, "X", request)
    parent, name = parent_of(node)
    if parent is not None:
        # A level may be an array, or a group that holds one.
        if inside := [path for path in ome.levels(parent) if path.split("/")[0] == name]:
            return ome.open_image(parent, inside[0], request)
        if name in ("X", "layers", "obs", "obsm") and single_cell.is_anndata(parent):
            return single_cell.open_element(parent, name, request)
        root, kind = parent_of(parent)
        if root is not None and f"{kind}/{name}" in ome.levels(root):
            return ome.open_image(root, f"{kind}/{name}", request)
        if root is not None and kind in ("layers", "obsm", "raw") and single_cell.is_anndata(root):
            return single_cell.open_element(root, f"{kind}/{name}", request)
    if (array := _as_variable(node, request)) is not None:
        return _open_array(array, parent, request)
    assert isinstance(node, zarr.Group)
    if levels := ome.levels(node):
        return ome.open_image(node, levels[0], request)
    return _open_group(node, request)


def _open_array(array: Variable, parent: zarr.Group | None, request: Request) -> LayeredSource:
    if parent is None:
        return cube.open_array(array, request)
    roles = [name for name in (request.settings.weights, request.settings.id_column) if name]
    linked = [*(array.dims or ()), *dataset.linked_from(array)]
    members = {name: child(parent, name) for name in {*linked, *roles} if "/" not in name}
    beside = {n: v for n, m in members.items() if (v := _as_variable(m, request))}
    beside = {name: variable for name, variable in beside.items() if variable.dims is not None}
    coordinates = {name: beside[name] for name in linked if name in beside}
    return cube.open_array(array, request, coordinates, beside=beside)


def _open_group(group: zarr.Group, request: Request) -> LayeredSource:
    members = {name: child(group, name) for name in names_in(group)}
    arrays = {n: v for n, m in members.items() if (v := _as_variable(m, request))}
    labelled = {name: array for name, array in arrays.items() if array.dims is not None}
    if labelled:
        coordinates = set(str(group.attrs.get("coordinates", "")).split())
        return dataset.open_dataset(labelled, coordinates, request)
    if arrays and request.wanted:
        return dataset.open_dataset({n: _numbered(a) for n, a in arrays.items()}, set(), request)
    inside = [name for name, member in members.items() if member is not None]
    if not inside:
        raise InputError(f"{request.name} is an empty group.")
    raise InputError(
        f"{request.name} is a group. Add one of its members to the path: {listing(inside)}."
    )


def _numbered(array: Variable) -> Variable:
    rank = len(array.grid.shape)
    return replace(array, dims=("row",) if rank == 1 else tuple(f"dim_{n}" for n in range(rank)))


def _as_variable(node: Node | None, request: Request) -> Variable | None:
    if isinstance(node, zarr.Array):
        return _labelled(node)
    if node is None or node.attrs.get("encoding-type") not in single_cell.SPARSE_ENCODINGS:
        return None
    attrs: dict[str, Any] = dict(node.attrs)
    dims = tuple(attrs["dims"]) if "dims" in attrs else None
    return Variable(single_cell.open_matrix(node, request), dims, attrs)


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
    return Variable(ZarrGrid(array), tuple(dims) if named else None, attrs, origin)
