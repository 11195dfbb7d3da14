"""Fetch the stored objects of a Zarr array, or ranges of them."""

import asyncio
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore, StorePath

from dkm.storage.location import service_answer

_CONCURRENT_REQUESTS = 32
METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")


class _UnlistedStore(FsspecStore):
    """To a reader with no right to list a bucket, S3 says "forbidden" for a key that is absent."""

    _may_list: bool | None = None

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        try:
            return await super().get(key, prototype, byte_range)
        except Exception as error:
            status, code = service_answer(error)
            if status != 403 or code not in ("", "403", "AccessDenied"):
                raise
            # A web server may have other reasons, so there a forbidden chunk stays an error.
            is_absent = not await self._lists(key) if code else key.endswith(METADATA)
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


def for_reading(place: StorePath) -> StorePath:
    if type(store := place.store) is FsspecStore:
        return StorePath(_UnlistedStore(store.fs, read_only=True, path=store.path), place.path)
    return place


class Span(NamedTuple):
    key: str
    start: int = 0  # from the end, if negative
    size: int | None = None  # None reads to the end


class Objects:
    """An absent object comes back as None; one that is cut short, as what there is of it."""

    def __init__(self, place: StorePath) -> None:
        self.place = for_reading(place)
        store = place.store
        # Unless it is given a range, s3fs asks for an object's size before it reads it.
        on_s3 = isinstance(store, FsspecStore) and "s3" in store.fs.protocol
        self._whole = OffsetByteRequest(0) if on_s3 else None
        self.folder = (store.root / place.path).absolute() if type(store) is LocalStore else None

    def fetch(self, spans: Iterable[Span]) -> Iterator[np.ndarray | None]:
        if self.folder is not None:
            yield from map(self.read_file, spans)
            return
        remaining = iter(spans)
        while batch := list(islice(remaining, _CONCURRENT_REQUESTS)):
            yield from sync(self._request(batch))

    def read_file(self, span: Span, out: np.ndarray | None = None) -> np.ndarray | None:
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

    def listed(self) -> Iterator[str]:
        if self.folder is not None:
            for folder, _, names in os.walk(self.folder, followlinks=True):
                prefix = Path(folder).relative_to(self.folder).as_posix() + "/"
                yield from (prefix.removeprefix("./") + name for name in names)
            return
        prefix = f"{self.place.path}/" if self.place.path else ""
        listing = aiter(self.place.store.list_prefix(prefix))
        while batch := sync(_take(listing, 10_000)):
            yield from (key.lstrip("/").removeprefix(prefix) for key in batch)

    async def _request(self, spans: list[Span]) -> list[np.ndarray | None]:
        return await asyncio.gather(*map(self._get, spans))

    async def _get(self, span: Span) -> np.ndarray | None:
        try:
            data = await (self.place / span.key).get(byte_range=_byte_range(span) or self._whole)
        except OSError as error:
            if service_answer(error)[0] != 416:
                raise
            return np.empty(0, np.uint8)  # S3's answer to a range past the end of an object
        return None if data is None else data.as_numpy_array().view(np.uint8)


def _byte_range(span: Span) -> Any:
    if span.start < 0:
        return SuffixByteRequest(-span.start)
    return None if span.size is None else RangeByteRequest(span.start, span.start + span.size)


async def _take(listing: Any, count: int) -> list[str]:
    keys: list[str] = []
    while len(keys) < count and (key := await anext(listing, None)) is not None:
        keys.append(key)
    return keys
