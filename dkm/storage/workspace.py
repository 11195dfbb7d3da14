"""An output, and the folder beside it where its next version is made.

    RESULT.zarr            absent, or finished
    RESULT.zarr.partial/   lock, job.json, checkpoint.npz, and drafts of the result

A draft moves into place only when it is whole, and a move that a kill cut short is completed by
the next run.
"""

import json
import os
import re
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import zarr

from dkm.errors import InputError
from dkm.storage.location import reaching
from dkm.storage.lock import lock_for
from dkm.storage.place import UNFINISHED, Place

ROOT = "zarr.json"
SEAL = "dkm"  # the attribute that marks a finished output: its kind and its members
_LITTER = {".DS_Store", ".snakemake_timestamp"}
_ZARR_DRAFT = re.compile(r"zarr\.[0-9a-f]{32}\.partial")  # zarr-python's, after a kill
_DRAFT = re.compile(r"(draft|old|scratch)-[0-9a-f]{32}")
_OWN = re.compile(rf"(lock|job\.json|ready\.json|checkpoint\.npz)({UNFINISHED})?|{_DRAFT.pattern}")


class Workspace:
    def __init__(self, output: str | os.PathLike[str], kinds: tuple[str, ...]) -> None:
        """`kinds`: what the output may hold now. Anything else is never touched."""
        self.output = Place.at(output)
        self.folder = self.output.suffixed(UNFINISHED)
        self.checkpoint = self.folder / "checkpoint.npz"
        self.lock = lock_for(self.folder / "lock")
        self._kinds = kinds
        self._job = self.folder / "job.json"
        self._ready = self.folder / "ready.json"
        with reaching(f"Cannot write {self.output}"):
            self._check_paths()

    def finished(self) -> dict[str, Any] | None:
        """The attributes of the finished output, or None if the path is free."""
        with reaching(f"Cannot write {self.output}"):
            attributes = _attributes(self.output)
            if attributes.get(SEAL, {}).get("kind") in self._kinds:
                return attributes
            is_empty = not self.output.is_file() and not self.output.entries()
            if is_empty or self._interrupted_move():
                return None
        raise InputError(
            f"{self.output} already holds something that this command did not make, and that is "
            "never replaced. Choose another output."
        )

    def unfinished(self) -> dict[str, Any] | None:
        """The job that an earlier run began here."""
        return _read_json(self._job)

    def check_replaceable(self) -> None:
        """Refuse to replace an output if the user has put files of their own in it."""
        if attributes := self.finished():
            others = self.output.entries() - {ROOT, *attributes[SEAL]["members"]} - _LITTER
            if added := [name for name in others if not _ZARR_DRAFT.fullmatch(name)]:
                raise InputError(
                    f"{self.output} also holds {', '.join(sorted(added))}, which replacing it "
                    "would delete. Move that away, or choose another output."
                )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the lock. On leaving, keep only what a later run needs."""
        with reaching(f"Cannot write {self.output}"):
            if self.folder.local:
                Path(self.folder.path).mkdir(parents=True, exist_ok=True)
            acquired = self.lock.acquire()
        if not acquired:
            raise InputError(f"Another run of dkm is writing {self.output}. Wait, or stop it.")
        try:
            self._recover()
            yield
        finally:
            # A failure to tidy must not hide the run's own outcome.
            with suppress(Exception):
                self.lock.confirm()
                self._recover()
            with suppress(Exception):
                self.lock.release()
                if self.folder.local:
                    Path(self.folder.path).rmdir()

    def record(self, job: dict[str, Any]) -> None:
        self._job.write(json.dumps(job).encode())

    def forget(self) -> None:
        """Drop the unfinished job. A checkpoint must never outlive the record of its job."""
        self.checkpoint.remove()
        self._job.remove()

    def temporary(self, purpose: str) -> Place:
        """A new name in the folder, out of reach of tasks that an earlier run left running."""
        return self.folder / f"{purpose}-{uuid.uuid4().hex}"

    def publish(self, draft: Place, kind: str) -> None:
        """Make a whole draft the output."""
        seal = {"kind": kind, "members": sorted(draft.entries() - {ROOT})}
        draft.open_group("r+").attrs[SEAL] = seal
        _consolidate(draft)
        self.lock.confirm()
        self.check_replaceable()
        names = sorted(self.output.entries() | draft.entries())
        ready = {"draft": draft.path.rpartition("/")[2], "names": names}
        self._ready.write(json.dumps(ready).encode())
        self._move(draft)

    def holds(self, draft: Place) -> bool:
        """Whether the output has each member of a draft, byte for byte."""
        names = draft.entries() - {ROOT}
        return names <= self.output.entries() and all(
            (self.output / name).digest() == (draft / name).digest() for name in names
        )

    def attach(self, draft: Place, arrays: list[str]) -> None:
        """Add arrays of a draft to the finished output. Readers see them at the last step."""
        seal = _attributes(self.output)[SEAL]
        added = {path.partition("/")[0] for path in arrays} - set(seal["members"])
        if taken := added & self.output.entries():
            raise InputError(f"{self.output / min(taken)} is in the way, and dkm did not make it.")
        self.lock.confirm()
        # Claim the names first, so that what a kill leaves is known to be dkm's.
        seal["members"] = sorted({*seal["members"], *added})
        self.output.open_group("r+").attrs[SEAL] = seal
        for path in arrays:
            (self.output / path).remove()
            (draft / path).move(self.output / path)
        _consolidate(self.output)

    def _move(self, draft: Place) -> None:
        if self.output.local:
            draft.sync()
            if self.output.exists():
                Path(self.output.path).rename(self.temporary("old").path)
            Path(draft.path).rename(self.output.path)
        else:
            # There is no rename. The root object makes it a group, so it goes first, comes last.
            (self.output / ROOT).remove()
            self.output.remove()
            for name in (*(draft.entries() - {ROOT}), ROOT):
                (draft / name).copy(self.output / name)
        self._ready.remove()

    def _interrupted_move(self) -> Place | None:
        """The whole draft that was on its way into place when its run was killed."""
        ready = _read_json(self._ready)
        if ready is None or self.output.is_file():
            return None
        draft = self.folder / ready["draft"]
        present = self.output.entries()
        moving = ROOT not in present and present <= set(ready["names"])
        return draft if moving and (draft / ROOT).exists() else None

    def _recover(self) -> None:
        if draft := self._interrupted_move():
            self._move(draft)
        self._ready.remove()
        for name in self.folder.entries():
            if _DRAFT.fullmatch(name) or name.endswith(UNFINISHED):
                (self.folder / name).remove()

    def _check_paths(self) -> None:
        path = self.output.path
        pinned = self.output.local and (os.path.ismount(path) or Path(path) == Path.cwd())
        if pinned or "/" not in path:
            raise InputError(
                f"The output cannot be {self.output} itself. Name a new folder in it, such as "
                f"{self.output / 'result.zarr'}."
            )
        names = self.folder.entries()
        if self.folder.is_file() or not all(_OWN.fullmatch(n) or n[0] == "." for n in names):
            raise InputError(
                f"dkm needs {self.folder} for work in progress, but it holds something else. "
                "Choose another output."
            )


def _read_json(file: Place) -> Any:
    try:
        return json.loads(file.read() or "null")
    except (ValueError, IsADirectoryError, NotADirectoryError):
        return None


def _attributes(group: Place) -> dict[str, Any]:
    metadata = _read_json(group / ROOT)
    return metadata.get("attributes", {}) if isinstance(metadata, dict) else {}


def _consolidate(place: Place) -> None:
    """List a group's arrays in its root object, where xarray looks first."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
        zarr.consolidate_metadata(place.open_group("r+").store)
