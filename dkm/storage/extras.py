"""Files and folders that are made from a finished result, such as `--table`.

Each is whole or absent, and replaces only what dkm wrote. Its form shows nothing about that, as
other programs write the same formats. So dkm keeps a receipt for the digest of its content: in an
extended attribute, or where files have none, in the result.
"""

import hashlib
import json
import os
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import zarr

from dkm.errors import InputError
from dkm.model import Model
from dkm.monitor import current_monitor
from dkm.settings import RunOptions, Settings
from dkm.source import Source
from dkm.storage.paths import MARKER_FILES, StoragePath

RECEIPTS = "receipts"  # an attribute of a result
_ATTRIBUTE = "user.dkm.receipt"

Receipt = dict[str, str]  # digests of the "content", the "job" and the "recipe"


@dataclass(frozen=True)
class Finished:
    """A finished job. Its input is open, and has the values that were labelled."""

    path: StoragePath
    result: zarr.Group
    model: Model
    source: Source
    settings: Settings
    options: RunOptions


class Extra(ABC):
    """A subclass says what to write, in `fill`. It loads its libraries no sooner."""

    option: str  # as it is typed
    other = "other labels"  # what an earlier job's output holds, for a message
    suffixes: tuple[str, ...] = ()  # of the files in it, if it is a folder
    recognised_by_result = True  # what `recognises` accepts was made from that very result
    reads_input = True  # to be written

    def __init__(self, location: str) -> None:
        self.location = location
        self.path = StoragePath.at(location)

    @property
    def is_folder(self) -> bool:
        return bool(self.suffixes)

    @abstractmethod
    def fill(self, draft: StoragePath, job: Finished) -> None:
        """Write a new local file, or the files of an empty folder in the output's own store."""

    def recipe(self, job: Finished) -> Any:
        """What decides the content apart from the result, as JSON. A change rewrites it."""
        return None

    def check_input(self, source: Source) -> None:  # noqa: B027 (most suit any input)
        """Refuse, before any work, an input that this output cannot describe."""

    def recognises(self, result: zarr.Group | None) -> bool | None:
        """Whether content that has no receipt is dkm's. None if only a new draft can tell."""
        return None

    def suffices(self, job: Finished) -> bool:
        """Whether the content needs no rewriting, whatever its receipt says."""
        return False

    def is_taken(self) -> bool:
        return self.path.is_file() or bool(self.path.entries() - MARKER_FILES)

    def check_replaceable(self, result: zarr.Group | None, done: bool) -> None:
        """Refuse what is not dkm's. If the job is `done`, `write` may yet find it to be."""
        if self.path.exists() and self.path.is_file() == self.is_folder:
            raise self._foreign()
        if self.is_taken() and self._receipt(result) is None:
            recognised = self.recognises(result)
            if not (done if recognised is None else recognised):
                raise self._foreign()

    def needs_comparing(self, result: zarr.Group) -> bool:
        """Whether only a draft, which takes no read of the input, can tell whose it is."""
        unsure = not self.reads_input and self.is_taken() and self._receipt(result) is None
        return unsure and self.recognises(result) is None

    def compare(self, job: Finished) -> None:
        """Refuse content that `write` would, and change nothing."""
        with self.path.drafting(self.is_folder) as draft:
            self.fill(draft, job)
            self._needs_replacing(job, _file_digests(draft), "")

    def receipts_to_keep(self, result: zarr.Group) -> dict[str, Receipt]:
        """For content that only this result, which is about to be replaced, shows to be dkm's."""
        if not self.is_taken() or self._receipt(result) or not self.recognises(result):
            return {}
        content = _digest(_file_digests(self.path))
        return {content: {"content": content, "job": "", "recipe": ""}}

    def write(self, job: Finished) -> None:
        """Write it, unless it is already there."""
        attributes = job.result.attrs
        wanted = {
            "job": _digest([attributes.get("job"), attributes.get("versions")]),
            "recipe": _digest([self.option, self.path.file_format, self.recipe(job)]),
        }
        if self.is_taken() and (
            wanted.items() <= (self._receipt(job.result) or {}).items() or self.suffices(job)
        ):
            return
        current_monitor().say(f"Writing {self.path}.")
        self.path.parent.make_folder()
        with self.path.drafting(self.is_folder) as draft:
            self.fill(draft, job)
            files = _file_digests(draft)
            if self.is_taken() and not self._needs_replacing(job, files, wanted["job"]):
                return
            _keep_receipt(wanted | {"content": _digest(files)}, draft, self.path, job)
            self.path.replace_with(draft)

    def _needs_replacing(self, job: Finished, new: dict[str, str], job_digest: str) -> bool:
        """Raises if it may not be replaced."""
        old = _file_digests(self.path)
        receipt = self._receipt(job.result, old)
        if old == new or (receipt is None and old.items() >= new.items()):
            return False
        if old.items() <= new.items():  # a part of the draft, so nothing is lost
            return True
        if receipt is None and not self.recognises(job.result):
            raise self._foreign()
        is_this_jobs = receipt["job"] == job_digest if receipt else self.recognised_by_result
        if not is_this_jobs and not job.options.overwrite:
            raise InputError(f"{self.path} holds {self.other}. Add --overwrite to replace it.")
        return True

    def _receipt(
        self, result: zarr.Group | None, files: dict[str, str] | None = None
    ) -> Receipt | None:
        """The receipt for the content as it is now."""
        kept: Any = {} if result is None else result.attrs.get(RECEIPTS, {})
        if self.path.local and hasattr(os, "getxattr"):
            with suppress(OSError, ValueError, KeyError):
                attached = json.loads(os.getxattr(self.path.path, _ATTRIBUTE))
                kept = kept | {attached["content"]: attached}
        return kept.get(_digest(files or _file_digests(self.path))) if kept else None

    def _foreign(self) -> InputError:
        return InputError(
            f"{self.path} holds something that dkm did not write, or that has changed since, and "
            f"that is never replaced. Choose another {self.option}."
        )


def _keep_receipt(receipt: Receipt, draft: StoragePath, target: StoragePath, job: Finished) -> None:
    """Before the draft moves, so that no kill leaves it in place without one."""
    if target.local and hasattr(os, "setxattr"):
        with suppress(OSError):
            return os.setxattr(draft.path, _ATTRIBUTE, json.dumps(receipt).encode())
    attributes: Any = job.path.open_group("r+").attrs
    attributes[RECEIPTS] = attributes.get(RECEIPTS, {}) | {receipt["content"]: receipt}
    return None


def _file_digests(stored: StoragePath) -> dict[str, str]:
    """By the path below a folder, or by "" for a file. A link or an empty folder has none."""

    def digest(name: str) -> str:
        path = stored / name
        if path.local and (os.path.islink(path.path) or not os.path.isfile(path.path)):  # noqa: PTH113, PTH114
            return ""
        with path.open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    names = [""] if stored.is_file() else [n for n in stored.contents() if n not in MARKER_FILES]
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(names, pool.map(digest, names), strict=True))


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
