"""What makes two commands the same job: the data, k, and the Method and Data options."""

import math
from typing import Any

import numpy as np

from dkm.settings import DATA, DEFAULT_TOL, LARGE_K, METHOD, OPTIONS, Settings
from dkm.source import Source
from dkm.storage.coordinates import digest, digest_coordinates
from dkm.storage.location import redact
from dkm.values import Starts

Identity = dict[str, Any]

# Options that are younger than some stored jobs, whose records must stay as they are.
_WHEN_SET = (
    *("stack", "exclude", "normalize", "log1p", "pca", "whiten"),
    *("size_min", "size_max", "oversampling_factor", "init_max_iter"),
)
_CONTENTS = {
    "model": "the model differs",
    "features": "the input has other features",
    "coordinates": "the input has other IDs or coordinates",
    "files": "the input has other files",
    "values": "the input has other values",
    "chunks": "the input has other values, or --memory gives other chunks",
}


def settings_record(settings: Settings, groups: tuple[str, ...] = (METHOD, DATA)) -> dict[str, Any]:
    """The options that decide a result, as strict JSON."""
    options = (name for name in Settings.names() if OPTIONS[name].group in groups)
    record = {name: _plain(getattr(settings, name)) for name in options if OPTIONS[name].recorded}
    unset = [name for name in _WHEN_SET if record.get(name) is OPTIONS[name].default]
    return {name: value for name, value in record.items() if name not in unset}


def restored(record: dict[str, Any]) -> dict[str, Any]:
    """A `settings_record` with what JSON cannot hold: a nodata value such as NaN, or a tuple."""
    return record | {n: OPTIONS[n].check(record[n], n) for n in ("nodata", "feature_dim")}


def identify(command: str, record: dict[str, Any], source: Source) -> Identity:
    """All but "values", which takes a read. Folders are left out: data may move."""
    if files := source.description.files:
        names = np.array([*files.names, files.grids], dtype=object)
        record = record | {"files": digest(names, files.edges)}
    if record.get("tol", 0) is None and not _may_stop_early(record):
        record = record | {"tol": DEFAULT_TOL}
    return record | {
        "command": command,
        "weights": source.weighted,
        "shape": [*source.shape, source.n_features],
        "features": digest(np.array(source.feature_names or (), dtype=object)),
        "coordinates": digest_coordinates(source.description),
    }


def _may_stop_early(record: dict[str, Any]) -> bool:
    in_levels = record["init"] == "auto" and max(record["k"]) >= LARGE_K
    return in_levels or "size_min" in record or "size_max" in record


def differences(earlier: Identity, now: Identity) -> list[str]:
    """How two jobs differ, as far as both are known."""
    if "command" in earlier and "command" in now:
        earlier, now = (dict.fromkeys(_WHEN_SET) | each for each in (earlier, now))
    keys = [key for key in now if key in earlier and earlier[key] != now[key]]
    if "tol" in keys and (earlier["tol"], now["tol"]) == (DEFAULT_TOL, None):
        keys.remove("tol")  # it went at least as far as the default would
    if "command" in keys:
        return [f"it came from {earlier['command']}"]
    # An option such as --columns changes the contents too, and is the better explanation.
    keys = [key for key in keys if key not in _CONTENTS] or keys
    return [_CONTENTS.get(key) or _change(key, earlier[key], now[key]) for key in keys]


def _plain(value: Any) -> Any:
    if isinstance(value, Starts):
        return f"centres {digest(*(each for starts in value.values() for each in starts))[:16]}"
    if isinstance(value, np.ndarray):
        return f"centres {digest(value)[:16]}"
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, tuple):
        return list(value)
    return redact(value) if isinstance(value, str) else value


def _change(key: str, earlier: Any, now: Any) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, list):
            return (" x " if key == "shape" else ",").join(map(str, value))
        if value is None or isinstance(value, bool):
            return "set" if value else "unset"
        return str(value)

    name = {"k": "k", "shape": "the input's shape"}.get(key) or OPTIONS[key].flag
    return f"{name} was {shown(earlier)}, and is now {shown(now)}"
