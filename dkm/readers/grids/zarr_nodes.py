"""Find one's way in a Zarr store: by path, in a zip file, and from a node to its relatives."""

import warnings
import zipfile
from typing import Any

import zarr
from zarr.core.sync import sync
from zarr.errors import NodeNotFoundError
from zarr.storage import FsspecStore, LocalStore, StorePath, ZipStore

from dkm.errors import InputError
from dkm.readers.grids.zarr_objects import METADATA, for_reading
from dkm.readers.request import listing
from dkm.storage.location import is_folder, is_url, open_filesystem, open_store, redact

Node = zarr.Array | zarr.Group


def find_node(location: str) -> Node | None:
    return _node_at(_place(location))


def open_node(location: str) -> Node:
    node = find_node(location)
    if node is None:
        raise InputError(why_not_zarr(location))
    return node


def child(group: zarr.Group, path: str) -> Node | None:
    return _node_at(group.store_path / path, group.metadata.zarr_format)


def parent_of(node: Node) -> tuple[zarr.Group | None, str]:
    """The group that holds a node, if any, and the node's name in it."""
    store = node.store
    name = ""
    if node.path:
        path, _, name = node.path.rpartition("/")
        above = StorePath(store, path)
    elif isinstance(store, LocalStore):
        root = store.root.absolute()
        above = StorePath(LocalStore(root.parent, read_only=True))
        name = root.name
    elif isinstance(store, FsspecStore) and "/" in store.path.rstrip("/") and "?" not in store.path:
        path, _, name = store.path.rstrip("/").rpartition("/")
        above = StorePath(FsspecStore(store.fs, read_only=True, path=path))
    if not name:
        return None, ""
    try:
        found = _node_at(above, node.metadata.zarr_format)
    except (PermissionError, InputError):  # what lies above an input need not be ours to read
        return None, name
    return found if isinstance(found, zarr.Group) else None, name


def names_in(group: zarr.Group) -> list[str]:
    """What may be the members of a group."""
    if listed := group.metadata.consolidated_metadata:
        return sorted(listed.metadata)
    try:
        names = _list(group.store_path)
    except PermissionError:  # a bucket may allow reading but not listing
        indexed = _node_at(group.store_path, group.metadata.zarr_format, consolidated=True)
        if isinstance(indexed, zarr.Group) and indexed.metadata.consolidated_metadata:
            return names_in(indexed)
        raise
    return [name for name in names if name[0] != "." and name != "zarr.json"]


def why_not_zarr(location: str) -> str:
    name = redact(location)
    place = _place(location)
    filesystem, path = open_filesystem(location)
    if isinstance(place.store, ZipStore) or is_folder(location):
        if inside := _list(place):
            return f"{name} has no Zarr metadata and no Parquet files. It holds {listing(inside)}."
        return f"{name} does not exist." if place.path else f"{name} is an empty folder."
    if not filesystem.exists(path):
        return f"{name} does not exist."
    if path.endswith(".zip"):
        return f"{name} is a damaged zip file."
    return (
        f"{name} is not of a kind that dkm reads: Zarr, .npy, .csv, .tsv, .parquet, .tif, .nc or "
        ".h5ad."
    )


def _node_at(place: StorePath, zarr_format: Any = None, consolidated: bool = False) -> Node | None:
    if not place.store.read_only and not isinstance(place.store, ZipStore):
        place = StorePath(place.store.with_read_only(True), place.path)
    # Consolidated metadata may be stale, or fail on an array that nobody asked for. But a web
    # server has no other list of a group's members.
    on_web = isinstance(place.store, FsspecStore) and "http" in place.store.fs.protocol
    index = None if on_web or consolidated else False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the writer's choices, which no reader can mend
            return zarr.open(
                for_reading(place), mode="r", zarr_format=zarr_format, use_consolidated=index
            )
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
    tops = [name for name in _list(StorePath(store)) if name != "__MACOSX"]
    # Zipping a folder, rather than its contents, puts the store one level down.
    if len(tops) == 1 and tops[0] not in METADATA and inside.split("/")[0] != tops[0]:
        inside = f"{tops[0]}/{inside}"
    return StorePath(store, inside.strip("/"))


def _list(place: StorePath) -> list[str]:
    async def collect() -> list[str]:
        await place.store._ensure_open()
        return sorted({name async for name in place.store.list_dir(place.path)} - {""})

    return sync(collect())
