"""Read a job from a TOML file, for `--config`."""

import math
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dkm import values
from dkm.errors import InputError, suggestion
from dkm.runtime.cluster_spec import BATCH_SYSTEMS, ClusterSpec
from dkm.settings import OPTIONS, SEEDINGS, checked
from dkm.storage.location import is_url


class HeaderWord(values.Kind):
    """Goes into a job script's header. Batch systems differ on quotes, so it must need none."""

    def check(self, value: Any) -> str:
        if not re.fullmatch(r"[\w.,:@/+=-]+", super().check(value)):
            raise InputError(f"may hold only letters, digits and _.,:@/+=- but is {value!r}.")
        return value


class Lines(values.Kind):
    def check(self, value: Any) -> tuple[str, ...]:
        if isinstance(value, list) and all(isinstance(v, str) and "\n" not in v for v in value):
            return tuple(value)
        raise InputError(f"must be a list of lines of text, not {value!r}.")


class Duration(values.Kind):
    def check(self, value: Any) -> float:
        from dask.utils import parse_timedelta

        try:
            if type(value) in (str, int, float) and 0 < parse_timedelta(value) < math.inf:
                return float(parse_timedelta(value))
        except (ValueError, LookupError):
            pass
        raise InputError(f"must be a time such as '90s' or '30m', not {value!r}.")


class TomlTable(values.Kind):
    def check(self, value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise InputError(f"must be a table, written [cluster], not {value!r}.")
        return value


JOB_KEYS: dict[str, values.Kind] = {
    "input": values.Paths(),
    "output": values.File(),
    "k": values.Counts(),
    **{option.key: option.kind for option in OPTIONS.values()},
    "dry-run": values.Flag(),
    "cluster": TomlTable(),
}
CLUSTER_KEYS: dict[str, values.Kind] = {
    "type": values.Choice(("local", *BATCH_SYSTEMS)),
    **dict.fromkeys(("workers", "max-workers", "threads"), values.Count()),
    "memory": values.Size(),
    "wait": Duration(),
    **dict.fromkeys(("queue", "account", "walltime", "interface"), HeaderWord()),
    **dict.fromkeys(("directives", "prologue"), Lines()),
    "directory": values.File(),
    "tls": values.Flag(),
}


def load_config(path: str) -> dict[str, Any]:
    """The file's checked values by field name (`n_init`), with paths made absolute."""
    file = Path(path).expanduser()
    try:
        # Notepad's byte order mark is not TOML.
        table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    try:
        return _job(table, file.absolute().parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _job(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    job = _checked(table, JOB_KEYS, folder)
    if "k" in job:
        job["k"] = table["k"]  # whether one k or several will do is for the command to say
    if "init" in job:
        job["init"] = _start(job["init"], folder)
    if "weights" in job and _names_a_file(job["weights"], folder):
        job["weights"] = _beside(job["weights"], folder)
    if "cluster" in job:
        if "scheduler" in job or "scheduler_file" in job:
            raise InputError("a scheduler and [cluster] each name a cluster: give only one.")
        cluster = _checked({"directory": ".", **job["cluster"]}, CLUSTER_KEYS, folder, "cluster.")
        job["cluster"] = ClusterSpec(**cluster)
    return job


def _checked(
    table: dict[str, Any], kinds: Mapping[str, values.Kind], folder: Path, prefix: str = ""
) -> dict[str, Any]:
    found = {}
    for key, value in table.items():
        if key not in kinds:
            raise InputError(f"unknown key {prefix + key!r}.{_hint(key, value, kinds)}")
        value = checked(kinds[key], value, prefix + key)
        is_none = isinstance(kinds[key], values.FolderOrNone) and value.lower() == "none"
        is_path = isinstance(kinds[key], values.File) and not is_none
        found[key.replace("-", "_")] = _beside(value, folder) if is_path else value
    return found


def _hint(key: str, value: Any, kinds: Mapping[str, values.Kind]) -> str:
    if key in JOB_KEYS:
        return " It belongs above the [cluster] line."
    if key in CLUSTER_KEYS:
        return " It belongs in the [cluster] table."
    if isinstance(value, dict):
        return suggestion(key, ["cluster"]) or " The only table is [cluster]."
    estimator_names = {"n_clusters": "k", "n-clusters": "k", "random_state": "seed"}
    return suggestion(estimator_names.get(key, key), kinds)


def _start(init: Any, folder: Path) -> Any:
    if not isinstance(init, str) or init in SEEDINGS:
        return init
    if not _names_a_file(init, folder) and "/" not in init:
        checked(values.Choice(SEEDINGS), init, "init, unless it is a file,")
    return _beside(init, folder)


def _names_a_file(name: str, folder: Path) -> bool:
    """Tell a path from the name of a column or a seeding."""
    suffixes = {Path(part).suffix for part in Path(name).parts}
    return bool(suffixes & {".npy", ".zarr"}) or os.path.lexists(_beside(name, folder))


def _beside(path: Any, folder: Path) -> Any:
    if isinstance(path, tuple):
        return tuple(_beside(each, folder) for each in path)
    return path if is_url(path) else str(folder / os.path.expanduser(path))  # noqa: PTH111 (Path raises on "~name.csv")
