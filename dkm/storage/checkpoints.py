"""Checkpoints: the engine's arrays in one file, saved while the fit goes on."""

import io
import threading
import zipfile
from typing import Self

import numpy as np

from dkm.errors import InputError
from dkm.model import Checkpoint, Progress
from dkm.storage.workspace import Workspace

PAUSE_SECONDS = 0.25
_ITERATION = "dkm.iteration"  # not an identifier, so never one of the engine's keys


def load_checkpoint(workspace: Workspace) -> tuple[Checkpoint, int] | tuple[None, None]:
    """The last checkpoint and its iteration."""
    content = workspace.checkpoint.read()
    if content is None:
        return None, None
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as file:
            arrays = dict(file)
        return arrays, int(arrays.pop(_ITERATION))
    except (zipfile.BadZipFile, EOFError, KeyError, OSError, ValueError) as error:
        raise InputError(
            f"The checkpoint {workspace.checkpoint} is damaged. Delete it to start again."
        ) from error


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
        content = io.BytesIO()
        arrays = progress.checkpoint() | {_ITERATION: np.array(progress.iteration)}
        np.savez(content, allow_pickle=False, **arrays)
        self._workspace.lock.confirm()
        self._workspace.checkpoint.write(content.getvalue())
        self._saved = progress
