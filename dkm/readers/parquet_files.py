"""The files that make up a Parquet table, and what their paths say about them."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from dkm.errors import InputError
from dkm.readers import delta
from dkm.storage.location import is_url, open_filesystem, pattern_root, redact

_PARQUET = re.compile(r"(?i)\.(parquet|parq|pq)$")
# Hive, Trino and Spark give their parts no extension, or only a codec's.
_MAYBE_PARQUET = re.compile(r"(?i)(/[^./]*|\.(\d[^./]*|c\d+|snappy|gz|gzip|zstd?|lz4))$")
_LOG = re.compile(r"(.*?)/(_delta_log/|\.hoodie/|metadata/[^/]*\.metadata\.json)")
_PARTITIONS = re.compile(r"(/[^/]+=[^/]*)+$")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def parquet_parts(filesystem: Any, files: list[str]) -> list[str]:
    def has_magic(file: str) -> bool:
        return not filesystem.isdir(file) and filesystem.cat_file(file, 0, 4) == b"PAR1"

    parts = set(filter(_PARQUET.search, files))
    unsure = [file for file in files if _MAYBE_PARQUET.search(file)]
    if parts or any(map(has_magic, unsure[:10])):  # spares a folder of many other files
        with ThreadPoolExecutor(16) as pool:
            parts.update(f for f, ok in zip(unsure, pool.map(has_magic, unsure), strict=True) if ok)
    return [file for file in files if file in parts]


def _logs_above(filesystem: Any, root: str, files: list[str]) -> Iterator[str]:
    """Those of a table of which a pattern or a subfolder names only a part."""
    folders = (root, files[0].rpartition("/")[0], files[-1].rpartition("/")[0])
    for folder in {_PARTITIONS.sub("", folder) for folder in folders}:
        with suppress(PermissionError):
            logs = (f"{folder}/{name}/" for name in ("_delta_log", ".hoodie"))
            yield from filter(filesystem.isdir, logs)
            if folder.endswith("/data"):
                yield from filesystem.glob(f"{folder[:-5]}/metadata/*.metadata.json")


def live_files(location: str, root: str, files: list[str], listed: list[str]) -> list[str]:
    """A table with a log keeps the files of deleted rows, and only the log tells which they are."""
    filesystem, _ = open_filesystem(location)
    found = {*listed, *_logs_above(filesystem, root, files)}
    for folder, log in sorted({match.groups() for match in map(_LOG.match, found) if match}):
        url = filesystem.unstrip_protocol(folder) if is_url(location) else folder
        if log != "_delta_log/":
            raise InputError(
                f"{redact(url)} is an Apache {'Hudi' if log == '.hoodie/' else 'Iceberg'} table, "
                "whose files may hold deleted rows. Export it to plain Parquet."
            )
        live = delta.live_paths(url)
        files = [f for f in files if not f.startswith(f"{folder}/") or f[len(folder) + 1 :] in live]
        if not files:
            raise InputError(f"{redact(location)} has no rows that its Delta Lake log still lists.")
        lost = live - {file[len(folder) + 1 :] for file in files}
        if lost and f"{url}/".startswith(f"{location}/"):
            raise InputError(f"The Delta Lake table {redact(url)} lacks its file {min(lost)}.")
    return files


def partition_keys(root: str, files: list[str]) -> list[dict[str, Any]]:
    """Each file's `key=value` folders. As in PyArrow, a key is of integers or else of text."""
    depth = open_filesystem(pattern_root(root) or root)[1].count("/")
    keys: list[dict[str, Any]] = []
    for file in files:
        folders = open_filesystem(file)[1].split("/")[depth + 1 : -1] if "=" in file else []
        pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder)
        keys.append({key: None if value == _HIVE_NULL else value for key, value in pairs})
    for name in {name for found in keys for name in found}:
        having = [found for found in keys if found.get(name) is not None]
        if all(re.fullmatch(r"-?\d{1,18}", found[name]) for found in having):
            for found in having:
                found[name] = int(found[name])
    return keys
