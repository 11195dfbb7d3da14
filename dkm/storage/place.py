"""A file or folder that dkm writes, on a local disk or in an object store."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import zarr

from dkm.storage.location import absolute, is_url, open_filesystem, open_store, redact

UNFINISHED = ".partial"  # the suffix of anything that is still being written


@dataclass(frozen=True)
class Place:
    filesystem: Any
    path: str  # as the filesystem names it
    url: str  # as any process would: workers have other working directories
    name: str  # as the user typed it, for messages

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> "Place":
        typed = os.fspath(location)
        url = absolute(typed) if is_url(typed) else os.path.realpath(absolute(typed))
        filesystem, path = open_filesystem(url)
        return cls(filesystem, path, url, redact(typed.rstrip("/") or typed))

    def __str__(self) -> str:
        return self.name

    def __truediv__(self, child: str) -> "Place":
        return self.suffixed(f"/{child}") if child else self

    def suffixed(self, suffix: str) -> "Place":
        return Place(self.filesystem, self.path + suffix, self.url + suffix, self.name + suffix)

    @property
    def parent(self) -> "Place":
        return Place.at(self.url.rpartition("/")[0] or "/")

    @property
    def local(self) -> bool:
        return "local" in self.filesystem.protocol

    def exists(self) -> bool:
        return bool(self.filesystem.exists(self.path))

    def is_file(self) -> bool:
        return self.exists() and not self.filesystem.isdir(self.path)

    def entries(self) -> set[str]:
        """The names in this folder, or none if it is absent."""
        paths = self.filesystem.ls(self.path, detail=False) if self.exists() else []
        return {path.removeprefix(self.path).strip("/") for path in paths} - {""}

    def files(self) -> list[str]:
        """The paths of all files at or below this place."""
        return list(self.filesystem.find(self.path))

    def read(self) -> bytes | None:
        try:
            return bytes(self.filesystem.cat_file(self.path))
        except FileNotFoundError:
            return None

    def write(self, content: bytes) -> None:
        with self.replacing() as file:
            file.write(content)

    @contextmanager
    def replacing(self) -> Iterator[IO[bytes]]:
        """A file that replaces this one whole, or not at all."""
        if self.local:
            draft = self.suffixed(UNFINISHED)
            with Path(draft.path).open("wb") as file:
                yield file
            draft.move(self)
        else:
            with tempfile.NamedTemporaryFile() as spool:
                yield spool
                spool.flush()
                self.filesystem.put_file(spool.name, self.path)

    def open(self, mode: str = "rb") -> Any:
        return self.filesystem.open(self.path, mode)

    def digest(self) -> bytes:
        """A hash of the contents of this file, or of the files below this folder."""
        hashed = hashlib.sha256()
        for path in sorted(self.files()):
            with self.filesystem.open(path, "rb") as file:
                hashed.update(path.removeprefix(self.path).encode())
                hashed.update(hashlib.file_digest(file, "sha256").digest())
        return hashed.digest()

    def sync(self) -> None:
        """Make local files safe from a power cut, as they must be before a rename."""
        with ThreadPoolExecutor() as pool:  # a journal commits concurrent syncs together
            list(pool.map(_sync, self.files()))

    def move(self, target: "Place") -> None:
        """On a local disk this is one step. An object store has no rename."""
        if self.local:
            self.sync()
            Path(self.path).replace(target.path)
        else:
            self.copy(target)
            self.remove()

    def copy(self, target: "Place") -> None:
        # Whole lists of files, since fsspec would read a * or [ in one path as a pattern.
        sources = self.files()
        targets = [target.path + source.removeprefix(self.path) for source in sources]
        if self.local:
            for folder in {Path(path).parent for path in targets}:
                folder.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(self.filesystem.cp_file, sources, targets))

    def remove(self) -> None:
        if not self.local:
            with ThreadPoolExecutor(32) as pool:
                list(pool.map(self.filesystem.rm_file, self.files()))
        elif self.exists():
            self.filesystem.rm(self.path, recursive=True)

    def open_group(self, mode: Any = "r") -> zarr.Group:
        store = open_store(self.url, read_only=mode == "r")
        return zarr.open_group(store, mode=mode, zarr_format=3)


def _sync(path: str) -> None:
    with Path(path).open("rb+") as file:
        os.fsync(file.fileno())
