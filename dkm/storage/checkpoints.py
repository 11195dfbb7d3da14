"""Checkpoints: the engine's arrays, saved while the fit goes on.

A large array has a file of its own, which is written once. One file holds the others and names
those files. It is replaced last, so that a kill leaves the earlier checkpoint whole.
"""

import mmap
import shutil
import tempfile
import threading
import weakref
import zipfile
from collections import deque
from typing import IO, Self

import numpy as np
from numpy.lib import format as npy

from dkm.errors import InputError
from dkm.model import Checkpoint, Progress
from dkm.storage.paths import StoragePath
from dkm.storage.workspace import Workspace

PAUSE_SECONDS = 0.25
PIECE_BYTES = 2**24  # a larger array, such as MacQueen's label for each row, is never held whole
OWN_FILE_BYTES = 2**20
_ITERATION, _FILES = "dkm.iteration", "dkm.files"  # not identifiers, so never the engine's keys


def load_checkpoint(workspace: Workspace) -> tuple[Checkpoint, int] | tuple[None, None]:
    """The last checkpoint and its iteration."""
    if not workspace.checkpoint.exists():
        return None, None
    try:
        arrays = _load(workspace.checkpoint)
        files = dict(arrays.pop(_FILES, np.empty(0)).tolist())
        loaded = {file: _load(workspace.folder / file)["array"] for file in set(files.values())}
        arrays |= {name: loaded[file] for name, file in files.items()}
        return arrays, int(arrays.pop(_ITERATION))
    except (zipfile.BadZipFile, EOFError, FileNotFoundError, KeyError, ValueError) as error:
        raise InputError(
            f"The checkpoint {workspace.checkpoint} is damaged. Delete it to start again."
        ) from error


def _load(path: StoragePath) -> Checkpoint:
    with path.open() as file, zipfile.ZipFile(file) as archive:
        return {name[: -len(".npy")]: _read(archive, name) for name in archive.namelist()}


def _store(path: StoragePath, arrays: Checkpoint) -> None:
    with path.replacing() as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _write(member, array)


def _read(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        if archive.getinfo(name).file_size <= PIECE_BYTES:
            return npy.read_array(member, allow_pickle=False)
        npy.read_magic(member)
        shape, _, dtype = npy.read_array_header_1_0(member)
        with tempfile.TemporaryFile() as spool:
            shutil.copyfileobj(member, spool)
            spool.flush()
            return np.frombuffer(mmap.mmap(spool.fileno(), 0), dtype).reshape(shape)


def _write(member: IO[bytes], array: np.ndarray) -> None:
    header = npy.header_data_from_array_1_0(array) | {"fortran_order": False}
    npy.write_array_header_1_0(member, header)
    rows = np.atleast_1d(array)
    for piece in np.array_split(rows, 1 + array.nbytes // PIECE_BYTES):
        member.write(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
        let_go(array)


def let_go(array: object) -> None:
    """The pages of a mapped file count as this process's memory until they are given back."""
    while (base := getattr(array, "base", getattr(array, "obj", None))) is not None:
        array = base
    if isinstance(array, mmap.mmap):
        array.madvise(mmap.MADV_DONTNEED)


class Checkpointer:
    """Saves the latest step from a thread of its own.

    A fit never waits for the disk, and a quick step is saved even if the next one takes an hour.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._unsaved: deque[Progress] = deque(maxlen=1)
        # By file. The engine never changes an array that it has saved.
        self._stored: weakref.WeakValueDictionary[str, np.ndarray] = weakref.WeakValueDictionary()
        self._files: set[str] | None = None  # that the stored checkpoint names
        self._failure: Exception | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_saving, daemon=True)

    def offer(self, progress: Progress) -> None:
        if self._failure is not None:
            raise self._failure
        self._unsaved.append(progress)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.set()
        self._thread.join()
        if self._failure is not None:
            raise self._failure

    def _keep_saving(self) -> None:
        try:
            while not self._closing.wait(PAUSE_SECONDS):
                self._save()
            self._save()
        except Exception as error:
            self._failure = error

    def _save(self) -> None:
        if not self._unsaved:
            return
        progress = self._unsaved.pop()
        arrays = progress.checkpoint() | {_ITERATION: np.array(progress.iteration)}
        self._workspace.lock.confirm()
        large = [name for name, array in arrays.items() if array.nbytes >= OWN_FILE_BYTES]
        files = {name: self._file_of(arrays.pop(name)) for name in large}
        if files:
            arrays[_FILES] = np.array(list(files.items()))
            self._workspace.lock.confirm()  # as those may have taken long
        _store(self._workspace.checkpoint, arrays)
        if self._files != (named := set(files.values())):
            self._workspace.remove_arrays(but=named)
            self._files = named
            for file in set(self._stored) - named:
                self._stored.pop(file, None)

    def _file_of(self, array: np.ndarray) -> str:
        for file, stored in self._stored.items():
            if stored is array:
                return file
        path = self._workspace.new_path("array")
        _store(path, {"array": array})
        self._stored[file := path.path.rpartition("/")[2]] = array
        return file
