"""An output, and the folder beside it where its next version is made.

    RESULT.zarr            absent, or finished
    RESULT.zarr.partial/   lock, job.json, checkpoint.npz and its arrays, and drafts of the result

A draft moves into place only when it is whole, and a move that a kill cut short is completed by
the next run.
"""

import json
import os
import re
import uuid
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import zarr

from dkm.errors import BusyError, InputError
from dkm.storage.location import reaching
from dkm.storage.lock import lock_for
from dkm.storage.paths import DRAFT_FILE, MARKER_FILES, UNFINISHED, StoragePath

ROOT = "zarr.json"
MANIFEST = "dkm"  # the attribute of a finished output that gives its kind and its members
_ZARR_SUFFIX = r"\.[0-9a-f]{32}\.partial"  # ends the name of a file that zarr-python was writing
_ZARR_DRAFT = re.compile(f"zarr{_ZARR_SUFFIX}")
# A path in a Zarr group: that of an array or group, then its metadata or a chunk.
_METADATA = re.compile(rf"(?:(.+)/)?(?:zarr\.json|{_ZARR_DRAFT.pattern})")
_CHUNK = re.compile(rf"(.+)/c(/\d+)*({_ZARR_SUFFIX})?")
# Manifests of version 0.1.0 list only the top level. These are the arrays that then lay below it.
_UNLISTED = re.compile(
    r"details/(history|seen|offset|scale|centers|(cluster|sample)_\w+)|X_*/(data|indices|indptr)"
)
# Version 0.1.0 called the temporary folder "scratch".
_LEFTOVER = re.compile(
    r"(draft|old|temporary|scratch)-[0-9a-f]{32}|(job\.json|ready\.json|checkpoint\.npz)\.partial|"
    + DRAFT_FILE.pattern
)
_ARRAY = re.compile(r"array-[0-9a-f]{32}")
_KEPT = {"lock", "job.json", "ready.json", "checkpoint.npz"}


class Workspace:
    def __init__(
        self,
        output: str | os.PathLike[str],
        kinds: tuple[str, ...],
        advice: Mapping[str, str] | None = None,
    ) -> None:
        """`kinds`: what the output may hold now. Anything else is never touched.

        `advice`: how to get other formats, by their suffix.
        """
        self.output = StoragePath.at(output)
        self.folder = self.output.suffixed(UNFINISHED)
        self.checkpoint = self.folder / "checkpoint.npz"
        self.lock = lock_for(self.folder / "lock")
        self._kinds = kinds
        self._job = self.folder / "job.json"
        self._ready = self.folder / "ready.json"
        with reaching(f"Cannot write {self.output}"):
            self._check_paths(advice or {})

    def finished(self) -> dict[str, Any] | None:
        """The attributes of the finished output, or None if the path is free."""
        with reaching(f"Cannot write {self.output}"):
            attributes = _attributes(self.output)
            if attributes.get(MANIFEST, {}).get("kind") in self._kinds:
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
        if (attributes := self.finished()) and (added := self._foreign(attributes[MANIFEST])):
            names = ", ".join(added[:5]) + (" and more" if added[5:] else "")
            raise InputError(
                f"{self.output} also holds {names}, which replacing it would delete. Move that "
                "away, or choose another output."
            )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the lock. On leaving, keep only what a later run needs."""
        with reaching(f"Cannot write {self.output}"):
            self.folder.make_folder()
            acquired = self.lock.acquire()
        if not acquired:
            raise BusyError(f"Another run of dkm is writing {self.output}. Wait, or stop it.")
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
        self.remove_arrays()
        self._job.remove()

    def remove_arrays(self, but: Collection[str] = ()) -> None:
        """Those that checkpoints have in files of their own, at `new_path("array")`."""
        for name in self.folder.entries():
            if _ARRAY.fullmatch(name) and name not in but:
                (self.folder / name).remove()

    def new_path(self, purpose: str) -> StoragePath:
        """A new name in the folder, out of reach of tasks that an earlier run left running."""
        return self.folder / f"{purpose}-{uuid.uuid4().hex}"

    def publish(self, draft: StoragePath, kind: str) -> None:
        """Make a whole draft the output."""
        nodes = {found[1] for found in map(_METADATA.fullmatch, draft.contents()) if found}
        manifest = {
            "kind": kind,
            "members": sorted(draft.entries() - {ROOT}),
            "nested": sorted(node for node in nodes if node and "/" in node),
        }
        draft.open_group("r+").attrs[MANIFEST] = manifest
        _consolidate(draft)
        self.lock.confirm()
        self.check_replaceable()
        names = sorted(self.output.entries() | draft.entries())
        ready = {"draft": draft.path.rpartition("/")[2], "names": names}
        self._ready.write(json.dumps(ready).encode())
        self._move(draft)

    def holds(self, draft: StoragePath) -> bool:
        """Whether the output has each member of a draft, byte for byte."""
        names = draft.entries() - {ROOT}
        return names <= self.output.entries() and all(
            (self.output / name).digest() == (draft / name).digest() for name in names
        )

    def attach(self, draft: StoragePath, arrays: list[str]) -> None:
        """Add arrays of a draft to the finished output. Readers see them at the last step."""
        manifest = _attributes(self.output)[MANIFEST]
        for path in self._foreign(manifest):
            if any(f"{path}/".startswith(f"{array}/") for array in arrays):
                raise InputError(f"{self.output / path} is in the way, and dkm did not make it.")
        self.lock.confirm()
        # Claim the names first, so that what a kill leaves is known to be dkm's.
        manifest["members"] = sorted(
            {*manifest["members"], *(path for path in arrays if "/" not in path)}
        )
        if "nested" in manifest:
            manifest["nested"] = sorted(
                {*manifest["nested"], *(path for path in arrays if "/" in path)}
            )
        root = self.output.open_group("r+")
        for path in arrays:  # one that is being replaced must not be seen half gone
            _unlist(root.metadata, path)
        root.attrs[MANIFEST] = manifest
        for path in arrays:
            (self.output / path).remove()
            (draft / path).move(self.output / path)
        _consolidate(self.output)

    def _foreign(self, manifest: dict[str, Any]) -> list[str]:
        """The paths in the output, at any depth, that dkm did not write."""
        listed = {*manifest["members"], *manifest.get("nested", ())}

        def is_ours(node: str | None) -> bool:
            if node is None or node in listed or "nested" in manifest:
                return node is None or node in listed
            part, _, rest = node.partition("/")
            inside = rest if re.fullmatch(r"k\d+", part) else node  # a sweep's parts are alike
            return part in listed and (inside in listed or bool(_UNLISTED.fullmatch(inside)))

        def is_foreign(path: str) -> bool:
            if found := _METADATA.fullmatch(path) or _CHUNK.fullmatch(path):
                return not is_ours(found[1])
            if path.rpartition("/")[2] in MARKER_FILES or not path:
                return False
            # The folder of an array may have lost its files, but a link there is the user's.
            return not is_ours(path) or Path((self.output / path).path).is_symlink()

        return sorted(filter(is_foreign, self.output.contents()))

    def _move(self, draft: StoragePath) -> None:
        if self.output.local:
            draft.sync()
            if self.output.exists():
                Path(self.output.path).rename(self.new_path("old").path)
            Path(draft.path).rename(self.output.path)
        else:
            # There is no rename. The root object makes it a group, so it goes first, comes last.
            (self.output / ROOT).remove()
            self.output.remove()
            for name in (*(draft.entries() - {ROOT}), ROOT):
                (draft / name).copy(self.output / name)
        self._ready.remove()

    def _interrupted_move(self) -> StoragePath | None:
        """The whole draft that was on its way into place when its run was killed."""
        ready = _read_json(self._ready)
        if ready is None or self.output.is_file():
            return None
        draft = self.folder / ready["draft"]
        present = self.output.entries()
        moving = ROOT not in present and present <= set(ready["names"])
        if not moving or not (draft / ROOT).exists():
            return None
        paths = (path for path in self.output.contents() if path.split("/")[-1] not in MARKER_FILES)
        is_zarr = all(not p or _METADATA.fullmatch(p) or _CHUNK.fullmatch(p) for p in paths)
        return draft if is_zarr else None

    def _recover(self) -> None:
        if draft := self._interrupted_move():
            self._move(draft)
        self._ready.remove()
        for name in self.folder.entries():
            if _LEFTOVER.fullmatch(name):
                (self.folder / name).remove()
        if self.output.local and MANIFEST in _attributes(self.output):
            for name in filter(_ZARR_DRAFT.fullmatch, self.output.entries()):
                (self.output / name).remove()

    def _check_paths(self, advice: Mapping[str, str]) -> None:
        path = self.output.path
        pinned = self.output.local and (os.path.ismount(path) or Path(path) == Path.cwd())
        if pinned or "/" not in path:
            raise InputError(
                f"The output cannot be {self.output} itself. Name a new folder in it, such as "
                f"{self.output / 'result.zarr'}."
            )
        self.output.check_destination()
        if (suffix := self.output.file_format) and MANIFEST not in _attributes(self.output):
            raise InputError(
                f"{self.output} would be a Zarr folder, not a {suffix} file. Choose another "
                f"output, such as result.zarr. {advice.get(suffix, '')}".strip()
            )
        if self.folder.is_file() or not self._owns_folder():
            raise InputError(
                f"dkm needs {self.folder} for work in progress, but it holds something else. "
                "Choose another output."
            )

    def _owns_folder(self) -> bool:
        names = {n for n in self.folder.entries() if n[0] != "." and not _LEFTOVER.fullmatch(n)}
        names = {name for name in names if not _ARRAY.fullmatch(name)}
        # A user's files may have these names too.
        records = {"job.json": "command", "ready.json": "draft"}
        for name in names & records.keys():
            record = _read_json(self.folder / name)
            if not isinstance(record, dict) or records[name] not in record:
                return False
        return names <= _KEPT and ("checkpoint.npz" not in names or "job.json" in names)


def _read_json(file: StoragePath) -> Any:
    try:
        return json.loads(file.read() or "null")
    except (ValueError, IsADirectoryError, NotADirectoryError):
        return None


def _attributes(group: StoragePath) -> dict[str, Any]:
    metadata = _read_json(group / ROOT)
    return metadata.get("attributes", {}) if isinstance(metadata, dict) else {}


def _unlist(metadata: Any, path: str) -> None:
    """Take an array out of a group's consolidated metadata."""
    listed = metadata.consolidated_metadata.metadata if metadata.consolidated_metadata else {}
    name, _, rest = path.partition("/")
    if not rest:
        listed.pop(name, None)
    elif name in listed:
        _unlist(listed[name], rest)


def _consolidate(stored: StoragePath) -> None:
    """List a group's arrays in its root object, where xarray looks first."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
        zarr.consolidate_metadata(stored.open_group("r+").store)
