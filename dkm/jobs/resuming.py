"""A fit that goes on from its checkpoint, and the checkpoints of fits in Python."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from dkm import engine
from dkm.errors import InputError, TooFewRowsError
from dkm.jobs import Monitor
from dkm.jobs.identity import Identity, differences
from dkm.model import Fit, Preparation, Progress
from dkm.settings import Settings, in_python
from dkm.storage.checkpoints import Checkpointer, load_checkpoint
from dkm.storage.location import overlaps, reaching, redact
from dkm.storage.paths import UNFINISHED, StoragePath
from dkm.storage.workspace import Workspace

_PREPARE = "prepare_"  # begins the names of its fields in a checkpoint
_JOB_FOLDER = re.compile(rf"(dkm-[0-9a-f]{{24}}){re.escape(UNFINISHED)}")


def resume_fit(
    workspace: Workspace,
    data: engine.Dataset,
    settings: Settings,
    ks: Sequence[int],
    monitor: Monitor,
) -> tuple[list[Fit], int | None]:
    """In a workspace that is this very job's. Also returns the iteration that it resumed from."""
    checkpoint, resumed_from = load_checkpoint(workspace)
    if data.unprojected:
        given = data.preparation.given.items()
        checkpoint = (checkpoint or {}) | {_PREPARE + name: np.asarray(x) for name, x in given}
    if resumed_from is not None:
        monitor.note(f"Resuming from iteration {resumed_from}.")
    with Checkpointer(workspace) as checkpointer:

        def observe(progress: Progress) -> None:
            checkpointer.offer(progress)
            monitor.advance(progress)

        return engine.fit(data, settings, ks, resume=checkpoint, observe=observe), resumed_from


def saved_preparation(workspace: Workspace, identity: Identity) -> Preparation | None:
    """Finding components again would take long, and might give other bits on another CPU."""
    checkpoint = load_checkpoint(workspace)[0] if workspace.unfinished() == identity else None
    saved: Any = {
        name.removeprefix(_PREPARE): np.array(value) if value.ndim else value.item()
        for name, value in (checkpoint or {}).items()
        if name.startswith(_PREPARE)
    }
    return Preparation(**saved) if saved else None


class CheckpointFolder:
    """Has a workspace for each unfinished job, named by its identity.

    So the fits of a loop or a grid search can share it, and none ever sees another's checkpoint.
    """

    def __init__(self, path: str | os.PathLike[str], inputs: Sequence[Any]) -> None:
        self._path = StoragePath.at(path)
        example = self._workspace({}).folder.url
        if inside := next((each for each in inputs if overlaps(example, each)), None):
            raise InputError(
                f"Checkpoints in {self._path} would change {redact(inside)}, which this fit "
                "needs. Choose another folder."
            )
        self._path.make_folder()
        (self._path / "dkm").probe()

    def but_for_seed(self, identity: Identity) -> list[Identity]:
        """The unfinished jobs that may be this one. A start can depend on the seed."""
        known = {key: value for key, value in identity.items() if key not in ("seed", "init")}
        return [job for job in self._jobs() if not differences(job, known)]

    def recall(self, identity: Identity, fingerprint: str) -> Preparation | None:
        identity = identity | {"values": fingerprint}
        return saved_preparation(self._workspace(identity), identity)

    @contextmanager
    def claimed(self, identity: Identity) -> Iterator[Workspace]:
        """A job that ends, or that never can, leaves nothing behind."""
        workspace = self._workspace(identity)
        with workspace.claimed():
            if workspace.unfinished() != identity:
                self._warn_of_others(identity)
                workspace.forget()
                workspace.record(identity)
            try:
                yield workspace
            except BaseException as error:
                if isinstance(error, TooFewRowsError) or not workspace.checkpoint.exists():
                    workspace.forget()
                raise
            workspace.forget()

    def _workspace(self, identity: Identity) -> Workspace:
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        return Workspace((self._path / f"dkm-{digest[:24]}").url, ())

    def _jobs(self) -> list[Identity]:
        jobs = []
        with reaching(f"Cannot read {self._path}"):
            for name in filter(None, map(_JOB_FOLDER.fullmatch, sorted(self._path.entries()))):
                with suppress(InputError):  # it is damaged, or its run is just removing it
                    jobs.append(Workspace((self._path / name[1]).url, ()).unfinished())
        return list(filter(None, jobs))

    def _warn_of_others(self, identity: Identity) -> None:
        if changes := min(
            map(partial(differences, now=identity), self._jobs()), key=len, default=[]
        ):
            logging.getLogger("dkm").warning(
                "This fit starts afresh. %s keeps an unfinished run of a different job: %s.",
                self._path,
                in_python("; ".join(changes)),
            )
