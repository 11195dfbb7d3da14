"""Zarr stores: find what a path points at, and which convention it follows."""

import base64
import struct
import warnings
import zipfile
from dataclasses import replace
from typing import Any

import zarr
from zarr.errors import NodeNotFoundError
from zarr.storage import FsspecStore, StorePath, ZipStore

from dkm.errors import InputError
from dkm.storage.location import is_url, open_filesystem, open_store, redact
from dkm.storage.sources import cube
from dkm.storage.sources.cube import Variable, Variables
from dkm.storage.sources.layered import LayeredSource
from dkm.storage.sources.request import Request, listing
from dkm.storage.sources.zarr_array import ZarrGrid

Node = zarr.Array | zarr.Group

_METADATA = ("zarr.json", ".zarray", ".zgroup")


def open_node(location: str) -> Node:
    """The array or group at a location, which may lie inside a zip file."""
    place = _place(location)
    node = _node_at(place)
    if node is None:
        raise InputError(_why_not_zarr(location, place))
    return node


def open_zarr(node: Node, request: Request) -> LayeredSource:
    if isinstance(node, zarr.Group):
        return _open_group(node, request)
    array = as_variable(node)
    parent = parent_of(node) if array.dims or request.settings.weights else None
    if parent is None:
        return cube.open_array(array, request)
    settings = request.settings
    names = [*(array.dims or ()), *_linked(array), settings.weights, settings.id_column]
    members = {name: child(parent, name) for name in names if name and "/" not in name}
    beside = {n: as_variable(m) for n, m in members.items() if isinstance(m, zarr.Array)}
    return cube.open_array(array, request, {n: v for n, v in beside.items() if v.dims is not None})


def _open_group(group: zarr.Group, request: Request) -> LayeredSource:
    members = {name: child(group, name) for name in _names_in(group.store_path)}
    arrays = {n: as_variable(m) for n, m in members.items() if isinstance(m, zarr.Array)}
    labelled = {name: array for name, array in arrays.items() if array.dims is not None}
    if not labelled and request.settings.columns:
        return cube.open_variables({n: _numbered(a) for n, a in arrays.items()}, request, {})
    if not labelled:
        inside = [name for name, member in members.items() if member is not None]
        raise InputError(
            f"{request.name} is a group. Add one of its members to the path: {listing(inside)}."
            if inside
            else f"{request.name} is an empty group."
        )
    linked = {name for array in labelled.values() for name in (*array.axes, *_linked(array))}
    linked.update(str(group.attrs.get("coordinates", "")).split())
    coordinates: Variables = {name: array for name, array in labelled.items() if name in linked}
    variables = {name: array for name, array in labelled.items() if name not in linked}
    return cube.open_variables(variables, request, coordinates)


def _numbered(array: Variable) -> Variable:
    rank = len(array.grid.shape)
    return replace(array, dims=("row",) if rank == 1 else tuple(f"dim_{n}" for n in range(rank)))


def _linked(array: Variable) -> list[str]:
    """The names of the variables that describe an array."""
    links = (str(array.attrs.get(key, "")) for key in ("coordinates", "bounds", "grid_mapping"))
    return [*" ".join(links).replace(":", " ").split(), "spatial_ref"]


def as_variable(array: zarr.Array) -> Variable:
    """An array with the dimension names and fill value that xarray would find."""
    attrs: dict[str, Any] = dict(array.attrs)
    dims = attrs.pop("_ARRAY_DIMENSIONS", None)
    if array.metadata.zarr_format == 3:
        dims = array.metadata.dimension_names or dims or (None if array.ndim else ())
        if isinstance(fill := attrs.get("_FillValue"), str) and fill.endswith("="):
            attrs["_FillValue"] = struct.unpack("<d", base64.b64decode(fill))[0]
    elif dims is not None and array.fill_value is not None and array.dtype.kind in "iuf":
        attrs["_FillValue"] = array.fill_value
    named = dims is not None and None not in dims and len(set(dims)) == array.ndim
    return Variable(ZarrGrid(array), tuple(dims) if named else None, attrs)


def child(group: zarr.Group, name: str) -> Node | None:
    return _node_at(group.store_path / name, group.metadata.zarr_format)


def parent_of(node: Node) -> zarr.Group | None:
    place: Any = node.store_path
    if place.path:
        above = StorePath(place.store, place.path.rpartition("/")[0])
    elif hasattr(place.store, "root"):
        above = _place(str(place.store.root.absolute().parent))
    elif isinstance(place.store, FsspecStore) and "/" in place.store.path:
        path = place.store.path.rpartition("/")[0]
        above = StorePath(FsspecStore(place.store.fs, read_only=True, path=path))
    else:
        return None
    try:
        found = _node_at(above, node.metadata.zarr_format)
    except PermissionError:  # access may end at the array
        return None
    return found if isinstance(found, zarr.Group) else None


def _node_at(place: StorePath, zarr_format: Any = None) -> Node | None:
    if not place.store.read_only and not isinstance(place.store, ZipStore):
        place = StorePath(place.store.with_read_only(True), place.path)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter(
                "ignore"
            )  # about the writer's choices, which a reader cannot mend
            return zarr.open(place, mode="r", zarr_format=zarr_format)
    except (NodeNotFoundError, FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(redact(f"Cannot read the Zarr metadata of {place}: {error}")) from None


def _place(location: str) -> StorePath:
    archive, zipped, inside = f"{location}/".partition(".zip/")
    if not zipped or (not is_url(location) and not zipfile.is_zipfile(f"{archive}.zip")):
        return StorePath(open_store(location))
    if is_url(location):
        raise InputError(f"{redact(archive)}.zip is a zip file: download it, or store it unzipped.")
    store = ZipStore(f"{archive}.zip", mode="r")
    tops = [name for name in _names_in(StorePath(store)) if name != "__MACOSX"]
    # Zipping a folder, rather than its contents, puts the store one level down.
    if len(tops) == 1 and tops[0] not in _METADATA and inside.split("/")[0] != tops[0]:
        inside = f"{tops[0]}/{inside}"
    return StorePath(store, inside.strip("/"))


def _names_in(place: StorePath) -> list[str]:
    async def collect() -> list[str]:
        await place.store._ensure_open()
        return sorted({name async for name in place.store.list_dir(place.path)} - {""})

    return zarr.core.sync.sync(collect())


def _why_not_zarr(location: str, place: StorePath) -> str:
    name = redact(location)
    filesystem, path = open_filesystem(location)
    if isinstance(place.store, ZipStore) or filesystem.isdir(path):
        if inside := _names_in(place):
            return f"{name} has no Zarr metadata. It holds {listing(inside)}."
        return f"{name} does not exist." if place.path else f"{name} is an empty folder."
    if filesystem.exists(path):
        return f"{name} is a damaged zip file." if path.endswith(".zip") else f"{name} is not Zarr."
    return f"{name} does not exist."
