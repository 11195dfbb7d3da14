"""A Zarr store: find its groups and arrays, and fetch the bytes of their chunks."""

import asyncio
import os
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.errors import NodeNotFoundError
from zarr.storage import FsspecStore, LocalStore, StorePath, ZipStore

from dkm.errors import InputError
from dkm.readers.options import listing
from dkm.readers.refusals import HEAD_BYTES, why_not_folder, why_not_read
from dkm.readers.zarr_bfloat16 import register_bfloat16
from dkm.storage.arrays import sync
from dkm.storage.location import (
    is_folder,
    is_url,
    open_filesystem,
    open_store,
    redact,
    service_answer,
)

Node = zarr.Array | zarr.Group
_CONCURRENT_REQUESTS = 32
_CHUNK_KEY = re.compile(r"(c[./]?)?(\d+([./]\d+)*)?")
_METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")


def find_node(location: str) -> Node | None:
    return _node_at(_store_path(location))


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
    elif isinstance(store, FsspecStore) and "/" in store.path.rstrip("/"):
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
    where = _store_path(location)
    filesystem, path = open_filesystem(location)
    if isinstance(where.store, ZipStore) or is_folder(location):
        if inside := _list(where):
            return why_not_folder(name, inside) or (
                f"{name} has no Zarr metadata and no Parquet files. It holds {listing(inside)}."
            )
        return f"{name} does not exist." if where.path else f"{name} is an empty folder."
    if not filesystem.exists(path):
        return f"{name} does not exist."
    if path.endswith(".zip"):
        return f"{name} is a damaged zip file."
    return why_not_read(name, filesystem.cat_file(path, 0, HEAD_BYTES))


def _node_at(where: StorePath, zarr_format: Any = None, consolidated: bool = False) -> Node | None:
    if not where.store.read_only and not isinstance(where.store, ZipStore):
        where = StorePath(where.store.with_read_only(True), where.path)
    # Consolidated metadata may be stale, or fail on an array that nobody asked for. But a web
    # server has no other list of a group's members.
    on_web = isinstance(where.store, FsspecStore) and "http" in where.store.fs.protocol
    index = None if on_web or consolidated else False
    register_bfloat16()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the writer's choices, which no reader can mend
            return zarr.open(
                _for_reading(where), mode="r", zarr_format=zarr_format, use_consolidated=index
            )
    except (NodeNotFoundError, FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(redact(f"Cannot read the Zarr metadata of {where}: {error}")) from None


def _store_path(location: str) -> StorePath:
    archive, zipped, inside = f"{location}/".partition(".zip/")
    if not zipped or (not is_url(location) and not zipfile.is_zipfile(f"{archive}.zip")):
        return StorePath(open_store(location))
    if is_url(location):
        raise InputError(f"{redact(archive)}.zip is a zip file: download it, or store it unzipped.")
    store = ZipStore(f"{archive}.zip", mode="r")
    tops = [name for name in _list(StorePath(store)) if name != "__MACOSX"]
    # Zipping a folder, rather than its contents, puts the store one level down.
    if len(tops) == 1 and tops[0] not in _METADATA and inside.split("/")[0] != tops[0]:
        inside = f"{tops[0]}/{inside}"
    return StorePath(store, inside.strip("/"))


def _list(where: StorePath) -> list[str]:
    async def collect() -> list[str]:
        await where.store._ensure_open()
        return sorted({name async for name in where.store.list_dir(where.path)} - {""})

    return sync(collect())


class _UnlistedStore(FsspecStore):
    """To a reader with no right to list a bucket, S3 says "forbidden" for a key that is absent."""

    _may_list: bool | None = None

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        try:
            if isinstance(byte_range, SuffixByteRequest) and "s3" not in self.fs.protocol:
                size = await self.getsize(key)  # Azure and some web servers cannot count back
                byte_range = OffsetByteRequest(max(0, size - byte_range.suffix))
            return await super().get(key, prototype, byte_range)
        except FileNotFoundError:
            return None
        except Exception as error:
            status, code = service_answer(error)
            if status != 403 or code not in ("", "403", "AccessDenied"):
                raise
            # A web server may have other reasons, so there a forbidden chunk stays an error.
            is_absent = not await self._lists(key) if code else key.endswith(_METADATA)
            if not is_absent:
                raise
            return None

    async def _lists(self, key: str) -> bool:
        if self._may_list is None:
            bucket, prefix, _ = self.fs.split_path(f"{self.path}/{key}")
            try:
                await self.fs._call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1)
                self._may_list = True
            except PermissionError:
                self._may_list = False
        return self._may_list


def _for_reading(where: StorePath) -> StorePath:
    if type(store := where.store) is FsspecStore:
        return StorePath(_UnlistedStore(store.fs, read_only=True, path=store.path), where.path)
    return where


class ByteRange(NamedTuple):
    key: str
    start: int = 0  # from the end, if negative
    size: int | None = None  # None reads to the end


class ChunkStore:
    """An array's stored bytes. What is absent comes back as None; what is cut short, as it is."""

    def __init__(self, where: StorePath) -> None:
        self.where = _for_reading(where)
        store = where.store
        # Unless it is given a range, s3fs asks for an object's size before it reads it.
        on_s3 = isinstance(store, FsspecStore) and "s3" in store.fs.protocol
        self._whole = OffsetByteRequest(0) if on_s3 else None
        self.folder = (store.root / where.path).absolute() if type(store) is LocalStore else None

    def fetch(self, spans: Iterable[ByteRange]) -> Iterator[np.ndarray | None]:
        if self.folder is not None:
            yield from map(self.read_file, spans)
            return
        remaining = iter(spans)
        while batch := list(islice(remaining, _CONCURRENT_REQUESTS)):
            yield from sync(self._get_all(batch))

    def read_file(self, span: ByteRange, out: np.ndarray | None = None) -> np.ndarray | None:
        """Read from a local store, into `out` if the span has just its size."""
        try:
            with open(f"{self.folder}/{span.key}", "rb") as file:  # noqa: PTH123
                length = os.fstat(file.fileno()).st_size
                start = max(0, length + span.start) if span.start < 0 else min(span.start, length)
                size = length - start if span.size is None else min(span.size, length - start)
                data = out if out is not None and out.size == size else np.empty(size, np.uint8)
                file.seek(start)
                return data if file.readinto(data.data) == size else data[:0]
        except FileNotFoundError:
            return None

    def count_chunks(self) -> int:
        if self.folder is None:
            return sync(self._count_remote_chunks())
        count = 0
        for folder, _, names in os.walk(self.folder, followlinks=True):
            prefix = f"{Path(folder).relative_to(self.folder).as_posix()}/".removeprefix("./")
            count += sum(1 for name in names if _CHUNK_KEY.fullmatch(prefix + name))
        return count

    async def _count_remote_chunks(self) -> int:
        count, prefix = 0, f"{self.where.path}/" if self.where.path else ""
        async for key in self.where.store.list_prefix(prefix):
            count += bool(_CHUNK_KEY.fullmatch(key.lstrip("/").removeprefix(prefix)))
        return count

    async def _get_all(self, spans: list[ByteRange]) -> list[np.ndarray | None]:
        return await asyncio.gather(*map(self._get, spans))

    async def _get(self, span: ByteRange) -> np.ndarray | None:
        wanted: Any = self._whole
        if span.start < 0:
            wanted = SuffixByteRequest(-span.start)
        elif span.size is not None:
            wanted = RangeByteRequest(span.start, span.start + span.size)
        try:
            data = await (self.where / span.key).get(byte_range=wanted)
        except Exception as error:
            if service_answer(error)[0] != 416:
                raise
            return np.empty(0, np.uint8)  # S3's answer to a range past the end of an object
        return None if data is None else data.as_numpy_array().view(np.uint8)
