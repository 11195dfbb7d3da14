"""The files that some paths, folders and patterns name, and their kinds."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from dkm.errors import InputError
from dkm.readers.options import listing
from dkm.readers.parquet_files import live_files, parquet_parts
from dkm.readers.refusals import why_not_read
from dkm.storage.location import (
    is_folder,
    is_url,
    local_matches,
    open_filesystem,
    pattern_root,
    reaching,
    redact,
    split_container,
    split_query,
)

PARQUET, ARROW, ZARR, NETCDF, RASTER = "Parquet", "Arrow", "Zarr", "NetCDF", "a raster"
_PACKED = r"(\.(gz|bz2|xz|zst))?"
KINDS = {
    ".npy": r"npy",
    PARQUET: r"parquet|parq|pq",
    "text": r"(csv|tsv|tab|txt)(\.(gz|bz2|xz))?",
    RASTER: r"tiff?|vrt|jp2",
    ARROW: r"arrows?|feather|ipc",
    "JSON Lines": rf"(jsonl?|ndjson){_PACKED}",
    # A path may go on inside these.
    ZARR: r"(zarr|zarr\.zip)(/.*)?",
    NETCDF: r"(nc4?|cdf)(/.*)?",
    "AnnData": r"h5ad(/.*)?",
    "HDF5": r"(h5|hdf5?|he5)(/.*)?",
}
TABLES = PARQUET, ARROW, "text", "JSON Lines"
_KIND = re.compile(
    "(?i).*\\.(?:" + "|".join(f"(?P<_{n}>{s})" for n, s in enumerate(KINDS.values())) + ")"
)
_NAMES = {f"_{n}": name for n, name in enumerate(KINDS)}
_ARRAY = re.compile(r"(?i)\.(np[yz]|safetensors|pt|fvecs|fbin|h5|hdf5|h5ad|nc|tiff?|zarr)$")
# Beside other files, these are notes on them.
_NOTES = re.compile(r"(?i)\.(txt|json|vrt)$")
# A folder that holds one of these sets is one input: a Zarr store, or a Hugging Face dataset.
_STORES = (
    {"zarr.json"},
    {".zarray"},
    {".zgroup"},
    {"dataset_dict.json"},
    {"state.json", "dataset_info.json"},
)
_MARKERS = frozenset().union(*_STORES)
_HIDDEN = re.compile("/[._]")


def kind_of(path: str) -> str | None:
    found = _KIND.fullmatch(path.partition("?")[0] if "://" in path else path)
    return found and _NAMES[found.lastgroup or ""]


def is_pattern(location: str) -> bool:
    return pattern_root(location) is not None


def find_files(locations: Sequence[str]) -> tuple[list[str], str | None]:
    """The files of absolute paths, in order, and their one kind."""
    files: list[str] = []
    kinds: dict[str | None, str] = {}
    for location in locations:
        kind, found = kind_of(location), [location]
        if kind in (None, PARQUET) or is_pattern(location):
            with reaching(f"Cannot read {redact(location)}"):
                found, kind = list_files(location)
        files += found
        if found:
            kinds.setdefault(kind, found[0])
    if len(known := [item for item in kinds.items() if item[0]]) > 1:
        (kind, first), (other, odd) = known[:2]
        raise InputError(
            f"{redact(odd)} is {other}, but {redact(first)} is {kind}. The files of "
            "an input must be of one kind."
        )
    if len(set(files)) < len(files):
        twice = Counter(files).most_common(1)[0][0]
        raise InputError(f"{redact(twice)} is named twice, so its rows would count twice.")
    return files, known[0][0] if known else None


def list_files(location: str) -> tuple[list[str], str | None]:
    """The files in a folder or matching a pattern, with part.2 before part.10, and their kind."""
    filesystem, path = open_filesystem(location)
    matches = is_pattern(location)
    if not matches and not is_folder(location):
        return [location], kind_of(location)
    kind: str | None
    root, inside = path, ""
    if matches:
        above = location.removeprefix(pattern_root(location) or "")
        root, (path, inside) = path.removesuffix(above), split_container(path)
    if is_url(location):
        found = filesystem.glob(path) if matches else filesystem.find(path)
    else:  # fsspec does not follow links to folders
        found = local_matches(path) if matches else list(_walk(path))
    stores = _stores(found)
    if root in stores and not matches:
        return [location], None
    visible = sorted(_visible(found, stores, len(root)), key=_natural)
    if matches and not visible:
        raise InputError(f"No file matches {redact(location)}.")
    if files := parquet_parts(filesystem, visible):
        if arrays := [file for file in visible if _ARRAY.search(file)]:
            _refuse_mixed(location, root, {"arrays": arrays, "Parquet files": files})
        files, kind = live_files(location, root, files, found), PARQUET
    else:
        files, kind = _of_one_kind(location, root, visible, stores, filesystem)
    if is_url(location):
        files = list(map(filesystem.unstrip_protocol, files))
    return [file + inside for file in files] if inside else files, kind


def _stores(files: Iterable[str]) -> set[str]:
    markers: dict[str, set[str]] = {}
    for folder, _, name in (file.rpartition("/") for file in files):
        if name in _MARKERS:
            markers.setdefault(folder, set()).add(name)
    return {folder for folder, names in markers.items() if any(map(names.issuperset, _STORES))}


def _natural(file: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(30), file), file


def _visible(found: list[str], stores: set[str], start: int) -> set[str]:
    """With each store in place of what it holds."""

    def outermost(file: str) -> str:
        folders = (file[: slash.start()] for slash in re.finditer("/", file))
        return next((f for f in folders if f in stores and len(f) > start), file)

    paths = map(outermost, found) if stores else found
    return {path for path in paths if not _HIDDEN.search(path, start)}


def _walk(root: str) -> Iterator[str]:
    def fail(error: OSError) -> None:
        if not _HIDDEN.search(error.filename, len(root)):
            raise error

    seen: dict[str, str] = {}
    for folder, folders, names in os.walk(root, onerror=fail, followlinks=True):
        if (first := seen.setdefault(os.path.realpath(folder), folder)) != folder:
            raise InputError(f"{first} and {folder} are the same folder, which would count twice.")
        if _stores(markers := _MARKERS.intersection(names)):
            names, folders[:] = list(markers), []
        yield from (f"{folder}/{name}" for name in names)


def _of_one_kind(
    location: str, root: str, paths: list[str], stores: set[str], filesystem: Any
) -> tuple[list[str], str | None]:
    by_kind: dict[str, list[str]] = {}
    for path in [path for path in paths if not _NOTES.search(path) and kind_of(path)] or paths:
        kind = kind_of(path)
        if kind is None and (path in stores or _is_store(path, filesystem, location)):
            kind = ZARR
        if kind is not None:
            by_kind.setdefault(kind, []).append(path)
    if len(by_kind) > 1:
        _refuse_mixed(location, root, by_kind)
    if not by_kind:  # opening it says why
        return paths if is_pattern(location) else [root], None
    ((kind, files),) = by_kind.items()
    # What lies beside arrays that dkm cannot read is more likely about them than the data.
    unread = (path for path in paths if _ARRAY.search(path) and not kind_of(path))
    if kind in ("text", "JSON Lines") and (path := next(unread, "")):
        raise InputError(f"{why_not_read(redact(path), b'')} To read the tables, use a pattern.")
    return files, kind


def _is_store(path: str, filesystem: Any, location: str) -> bool:
    """A pattern matches a folder without showing what it holds."""
    is_match = is_pattern(location) and filesystem.isdir(path)
    return is_match and bool(_stores(n for n in _MARKERS if filesystem.exists(f"{path}/{n}")))


def _refuse_mixed(location: str, root: str, by_kind: dict[str, list[str]]) -> None:
    first, second, *_ = (
        f"{kind} ({listing([file[len(root) + 1 :] for file in files[:3]])})"
        for kind, files in by_kind.items()
    )
    raise InputError(
        f"{redact(location)} holds both {first} and {second}. Name the files of one kind by a "
        "pattern with *."
    )


def saved_dataset_files(folder: str, name: str) -> list[str] | None:
    """The files of a dataset that Hugging Face saved. Others beside them are its caches."""
    filesystem, path = open_filesystem(folder)
    root, query = split_query(folder)

    def listed(file: str, key: str) -> Any:
        try:
            found = json.loads(filesystem.cat_file(f"{path}/{file}"))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        return found.get(key) if isinstance(found, dict) else None

    if (splits := listed("dataset_dict.json", "splits")) is not None:
        if len(splits) != 1:
            raise InputError(
                f"{name} is a Hugging Face DatasetDict. Add one of its splits to the path: "
                f"{listing(splits)}."
            )
        return saved_dataset_files(f"{root}/{splits[0]}{query}", name)
    files = listed("state.json", "_data_files")
    return None if files is None else [f"{root}/{file['filename']}{query}" for file in files]
