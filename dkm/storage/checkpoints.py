"""Checkpoints: the engine's arrays in one file, saved while the fit goes on."""

import mmap
import shutil
import tempfile
import threading
import zipfile
from typing import IO, Self

import numpy as np
from numpy.lib import format as npy

from dkm.errors import InputError
from dkm.model import Checkpoint, Progress
from dkm.storage.workspace import Workspace

PAUSE_SECONDS = 0.25
PIECE_BYTES = 2**24  # a larger array, such as MacQueen's label for each row, is never held whole
_ITERATION = "dkm.iteration"  # not an identifier, so never one of the engine's keys


def load_checkpoint(workspace: Workspace) -> tuple[Checkpoint, int] | tuple[None, None]:
    """The last checkpoint and its iteration."""
    if not workspace.checkpoint.exists():
        return None, None
    try:
        with workspace.checkpoint.open() as file, zipfile.ZipFile(file) as archive:
            arrays = {name[: -len(".npy")]: _read(archive, name) for name in archive.namelist()}
        return arrays, int(arrays.pop(_ITERATION))
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
        raise InputError(
            f"The checkpoint {workspace.checkpoint} is damaged. Delete it to start again."
        ) from error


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
    array = np.asarray(array, order="C")
    npy.write_array_header_1_0(member, npy.header_data_from_array_1_0(array))
    content = array.reshape(-1).view(np.uint8)
    for start in range(0, len(content), PIECE_BYTES):
        member.write(content[start : start + PIECE_BYTES].data)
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
        self._latest: Progress | None = None
        self._saved: Progress | None = None
        self._failure: Exception | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_saving, daemon=True)

    def offer(self, progress: Progress) -> None:
        if self._failure is not None:
            raise self._failure
        self._latest = progress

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
        progress = self._latest
        if progress is None or progress is self._saved:
            return
        arrays = progress.checkpoint() | {_ITERATION: np.array(progress.iteration)}
        self._workspace.lock.confirm()
        with self._workspace.checkpoint.replacing() as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    _write(member, array)
        self._saved = progress
