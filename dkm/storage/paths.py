"""A file or folder that dkm writes, on a local disk or in an object store."""

import hashlib
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import zarr

from dkm.errors import InputError
from dkm.storage.location import (
    absolute,
    is_url,
    open_filesystem,
    open_store,
    reaching,
    redact,
    service_answer,
)

UNFINISHED = ".partial"  # the suffix of anything that is still being written
# A file on its way into place, under a name that no user would choose.
DRAFT_FILE = re.compile(r"\.(.*)\.dkm-[0-9a-f]{32}\.partial", re.DOTALL)
MARKER_FILES = {".DS_Store", ".snakemake_timestamp"}  # other programs leave them in any folder
_FILE_FORMATS = re.compile(
    r"(?i)\.(csv|tsv|txt|parquet|parq|pq|feather|arrow|xlsx?|json|np[yz]|pkl|pickle|joblib|"
    r"tiff?|vrt|jp2|nc4?|cdf|h5|hdf5|h5ad|html?|pdf|png|jpe?g|svg|zip|gz|bz2|xz)$"
)


@dataclass(frozen=True)
class StoragePath:
    filesystem: Any
    path: str  # as the filesystem names it
    url: str  # as any process would: workers have other working directories
    name: str  # as the user typed it, for messages

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> "StoragePath":
        typed = os.fspath(location)
        url = absolute(typed) if is_url(typed) else os.path.realpath(absolute(typed))
        filesystem, path = open_filesystem(url)
        return cls(filesystem, path, url, redact(typed.rstrip("/") or typed))

    def __str__(self) -> str:
        return self.name

    def __truediv__(self, child: str) -> "StoragePath":
        return self.suffixed(f"/{child}") if child else self

    def suffixed(self, suffix: str) -> "StoragePath":
        return StoragePath(
            self.filesystem, self.path + suffix, self.url + suffix, self.name + suffix
        )

    @property
    def parent(self) -> "StoragePath":
        return StoragePath.at(self.url.rpartition("/")[0] or "/")

    @property
    def local(self) -> bool:
        return "local" in self.filesystem.protocol

    @property
    def file_format(self) -> str:
        """The suffix, if it promises a file of some well-known format."""
        found = _FILE_FORMATS.search(self.name)
        return found[0].lower() if found else ""

    def check_destination(self) -> None:
        """Refuse a path where nothing can be made, as far as that shows without writing."""
        with reaching(f"Cannot write {self}"):
            if self.local:
                if not (above := self._nearest_parent()).is_dir():
                    raise InputError(f"Cannot write {self}: {above} is not a folder.")
            elif "http" in self.filesystem.protocol:
                raise InputError(f"Cannot write {self}: a web server can only be read.")
            else:  # a HEAD request would not tell a missing bucket from a missing key
                self.suffixed(f".{uuid.uuid4().hex}").read()

    def probe(self) -> None:
        """Refuse a path that may not be written, by trying one beside it."""
        with reaching(f"Cannot write {self}"):
            if self.local:
                tempfile.TemporaryFile(dir=self._nearest_parent()).close()
            else:
                self.filesystem.pipe_file(draft := self._new_draft().path, b"")
                self.filesystem.rm_file(draft)

    def _nearest_parent(self) -> Path:
        return next(folder for folder in Path(self.path).parents if folder.exists())

    def make_folder(self) -> None:
        """An object store has no folders to make."""
        if self.local:
            Path(self.path).mkdir(parents=True, exist_ok=True)

    def exists(self) -> bool:
        return bool(self.filesystem.exists(self.path))

    def is_file(self) -> bool:
        return self.exists() and not self.filesystem.isdir(self.path)

    def entries(self) -> set[str]:
        """The names in this folder, or none if it is absent."""
        paths = self.filesystem.ls(self.path, detail=False) if self.exists() else []
        return {path.removeprefix(self.path).strip("/") for path in paths} - {""}

    def files(self) -> list[str]:
        """The paths of all files at or below this path."""
        return list(self.filesystem.find(self.path))

    def contents(self) -> list[str]:
        """The files, links and empty folders below this folder, as relative paths."""
        if not self.local:
            return [path.removeprefix(self.path).strip("/") for path in self.files()]
        found = []
        for folder, folders, files in os.walk(self.path, onerror=_raise):
            links = [name for name in folders if Path(folder, name).is_symlink()]
            found += [f"{folder}/{name}" for name in (*files, *links)]
            found += [] if folders or files else [folder]
        return [path.removeprefix(self.path).strip("/") for path in found]

    def read(self) -> bytes | None:
        try:
            return bytes(self.filesystem.cat_file(self.path))
        except FileNotFoundError as error:
            if service_answer(error)[1] == "NoSuchBucket":
                raise
            return None

    def write(self, content: bytes) -> None:
        with self.replacing() as file:
            file.write(content)

    @contextmanager
    def replacing(self) -> Iterator[IO[bytes]]:
        """A file that replaces this one whole, or not at all."""
        with self.drafting() as draft:
            with Path(draft.path).open("xb") as file:
                yield file
            self.replace_with(draft)

    @contextmanager
    def drafting(self, folder: bool = False) -> Iterator["StoragePath"]:
        """A free local path for a file, or an empty folder beside this path. See `replace_with`."""
        if not self.local and not folder:
            with tempfile.TemporaryDirectory() as spool:
                yield StoragePath.at(f"{spool}/draft")
            return
        parent = self.parent
        with suppress(PermissionError):  # a folder may allow writing but not listing
            for name in os.listdir(parent.path) if self.local else parent.entries():  # noqa: PTH208
                if (found := DRAFT_FILE.fullmatch(name)) and found[1] == self._stem:
                    (parent / name).remove()  # what a kill left
        draft = self._new_draft()
        try:
            if folder:
                draft.make_folder()
            yield draft
        finally:
            draft.remove()

    def replace_with(self, draft: "StoragePath") -> None:
        """In one step, but for a folder in an object store. An old folder is briefly absent."""
        if not self.local and draft.local:
            self.filesystem.put_file(draft.path, self.path)
        elif not self.local:
            self.remove()
            draft.copy(self)
        elif draft.is_file():
            _sync(draft.path)
            Path(draft.path).replace(self.path)
        else:
            draft.sync()
            old = self._new_draft()
            if self.exists():
                Path(self.path).rename(old.path)
            Path(draft.path).rename(self.path)
            old.remove()

    @property
    def _stem(self) -> str:
        return self.path.rpartition("/")[2][:50]  # a draft's name must fit in 255 bytes

    def _new_draft(self) -> "StoragePath":
        return self.parent / f".{self._stem}.dkm-{uuid.uuid4().hex}{UNFINISHED}"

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

    def move(self, target: "StoragePath") -> None:
        """On a local disk this is one step. An object store has no rename."""
        if self.local:
            self.sync()
            Path(self.path).replace(target.path)
        else:
            self.copy(target)
            self.remove()

    def copy(self, target: "StoragePath") -> None:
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


def _raise(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
