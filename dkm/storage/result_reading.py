"""Read a stored result, or say why it cannot be read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import zarr

from dkm.errors import InputError
from dkm.model import Clusters, Fit, Model, PlotData, Preparation, Prices, Sample, Space
from dkm.source import Coordinate, Field, InputDescription
from dkm.storage.arrays import (
    NEAREST_DIM,
    get_array,
    read_array,
)
from dkm.storage.attributes import decode_fill
from dkm.storage.paths import UNFINISHED, StoragePath
from dkm.storage.result import (
    DETAILS,
    FORMAT_VERSION,
    OWN_NAMES,
    Result,
    array_fields,
    subgroup_name,
)


def read_model(path: str | os.PathLike[str], k: int | None = None) -> Model:
    with _opened(path, k) as group:
        return _model(group)


def read_result(path: str | os.PathLike[str], k: int | None = None) -> Result:
    """Read a fit's result, or a sweep's for `k` (by default its best)."""
    with _opened(path, k) as group:
        attributes: dict[str, Any] = group.attrs.asdict()
        summary = attributes["summary"]
        sweep = summary if "best_k" in summary else None
        if sweep:
            summary = next(each for each in sweep["results"] if each["k"] == sweep["best_k"])
        stored = StoragePath.at(path) / group.path
        details = _group(group, DETAILS)
        history = read_array(details, "history")
        ids = _read_optional(group, "exemplar_ids")
        plot_data = _plot_data(details)
        result = Result(
            Fit(_model(group), summary["n_iter"], summary["stop_reason"], history),
            Clusters(summary["inertia"], **_read_fields(details, Clusters, "cluster")),
            summary,
            attributes["settings"],
            sample=None if plot_data else _sample(stored, group),
            plot_data=plot_data,
            exemplar_ids=None if ids is None else ids.astype(object),
            group=group,
            sweep=sweep,
            seen=_read_optional(details, "seen"),
            path=stored,
        )
        return _with_labels(result, get_array(group, "labels")) if "labels" in group else result


def _with_labels(result: Result, stored: zarr.Array) -> Result:
    import dask.array

    # Named afresh, or Dask would take a replaced result's labels for the old ones.
    labels = dask.array.from_array(stored, stored.chunks, name=False)
    return replace(result, labels=labels, dims=_dims(stored))


@contextmanager
def _opened(path: str | os.PathLike[str], k: int | None) -> Iterator[zarr.Group]:
    stored = StoragePath.at(path)
    _check_finished(stored)
    try:
        group = stored.open_group()
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{stored} is not a result of dkm fit or dkm sweep.") from error
    _check_format(stored, group)
    try:
        yield _choose(stored, group, k)
    except InputError:
        raise
    except (KeyError, ValueError, RuntimeError) as error:
        raise InputError(f"The result {stored} is damaged: {error}") from error


def _check_finished(stored: StoragePath) -> None:
    if (stored / "zarr.json").exists():
        return
    if stored.suffixed(UNFINISHED).exists() or stored.path.endswith(UNFINISHED):
        raise InputError(f"{stored} is not finished. Run its job again to resume it.")
    if not stored.exists():
        raise InputError(f"There is no result at {stored}.")


def _check_format(stored: StoragePath, group: zarr.Group) -> None:
    version = group.attrs.get("format_version")
    if version is None or "summary" not in group.attrs:
        raise InputError(f"{stored} is not a result of dkm fit or dkm sweep.")
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{stored} has result format {version}, but this dkm reads up to {FORMAT_VERSION}."
        )
    if group.attrs.get("kind") == "labels":
        raise InputError(f"{stored} holds only labels. Give the result that they came from.")


def _choose(stored: StoragePath, group: zarr.Group, k: int | None) -> zarr.Group:
    summary: Any = group.attrs["summary"]
    held = [result["k"] for result in summary.get("results", [summary])]
    if k is not None and k not in held:
        raise InputError(f"{stored} has no model for k={k}, only for {', '.join(map(str, held))}.")
    return _group(group, subgroup_name(k)) if k and "results" in summary else group


def _model(group: zarr.Group) -> Model:
    details = _group(group, DETAILS)
    offset, scale = _read_optional(details, "offset"), _read_optional(details, "scale")
    settings: Any = group.attrs["settings"]
    centers = read_array(details if "centers" in details else group, "centers")
    field = _field(group, details)
    named = details if field else group
    names = tuple(read_array(named, "feature").tolist()) if "feature" in named else None
    preparation = _preparation(details)
    means = None if preparation.components is None else read_array(details, "means")
    space = Space(settings["metric"], offset, scale)
    return Model(space, centers, names, preparation, means, field, _prices(details))


def _field(group: zarr.Group, details: zarr.Group) -> Field | None:
    stored: Any = details.attrs.get("field")
    if stored is None:
        return None
    centers = get_array(group, "centers")
    sizes = dict(zip(_dims(centers)[1:], centers.shape[1:], strict=True))
    coordinates = {name: _coordinate(get_array(group, name)) for name in stored["coordinates"]}
    return Field(sizes, coordinates, stored["grid_mapping"]).loaded()


def _preparation(details: zarr.Group) -> Preparation:
    listed: Any = details.attrs.get("preparation", {"numbers": {}, "arrays": []})
    arrays: Any = {name: read_array(details, f"prepare_{name}") for name in listed["arrays"]}
    return Preparation(**listed["numbers"], **arrays)


def _prices(details: zarr.Group) -> Prices | None:
    scalars: Any = details.attrs.get("prices")
    return scalars and Prices(**_read_fields(details, Prices, "prices"), **scalars)


def _plot_data(details: zarr.Group) -> PlotData | None:
    scalars: Any = details.attrs.get("plot")
    return scalars and PlotData(**_read_fields(details, PlotData, "plot"), **scalars)


def _sample(stored: StoragePath, group: zarr.Group) -> Sample | None:
    """Version 0.1.0 stored rows for the plots. The parts of a sweep share those in its root."""
    if group.attrs["kind"] == "part" and (stored.parent / DETAILS).exists():
        group = stored.parent.open_group()
    details = _group(group, DETAILS)
    return Sample(**_read_fields(details, Sample, "sample")) if "sample_rows" in details else None


def _read_fields(details: zarr.Group, record: type, prefix: str) -> dict[str, Any]:
    return {name: read_array(details, f"{prefix}_{name}") for name in array_fields(record)}


def _read_optional(group: zarr.Group, name: str) -> np.ndarray | None:
    return read_array(group, name) if name in group else None


def _group(parent: zarr.Group, name: str) -> zarr.Group:
    group = parent[name]
    if not isinstance(group, zarr.Group):
        raise KeyError(name)
    return group


def stored_ids(group: zarr.Group, rows: np.ndarray) -> np.ndarray | None:
    """The IDs of some rows as text, and empty for a row of -1."""
    keys: Any = group.attrs["row_keys"]
    if not keys["ids"]:
        return None
    ((_, name),) = keys["columns"]
    stored = get_array(group, name)
    ids = np.full(rows.shape, "", dtype=object)
    chunk_of = rows // stored.chunks[0]
    for chunk in np.unique(chunk_of[rows >= 0]):  # one at a time: text takes much memory
        here = chunk_of == chunk
        ids[here] = [str(value) for value in np.asarray(stored.oindex[rows[here]])]
    return ids


def stored_nearest(group: zarr.Group) -> int | None:
    """How many centres `nearest` has for a row. None for a coordinate of version 0.1.0."""
    if "nearest" not in group:
        return 0
    array = get_array(group, "nearest")
    return array.shape[-1] if _dims(array)[-1:] == (NEAREST_DIM,) else None


def stored_description(group: zarr.Group) -> InputDescription:
    """The labels' dimensions and coordinates, under the names that the result gave them."""
    labels = get_array(group, "labels")
    coordinates = {
        name: _coordinate(array)
        for name, array in group.arrays()
        if name not in OWN_NAMES - {"nearest"} and set(_dims(array)) <= set(_dims(labels))
    }
    grid_mapping: Any = labels.attrs.get("grid_mapping")
    return InputDescription(None, _dims(labels), coordinates, grid_mapping)


def _coordinate(array: zarr.Array) -> Coordinate:
    attrs: dict[str, Any] = array.attrs.asdict()
    attrs["_FillValue"] = decode_fill(attrs.get("_FillValue"))
    return Coordinate(_dims(array), array, attrs)


def _dims(array: zarr.Array) -> tuple[str, ...]:
    return tuple(getattr(array.metadata, "dimension_names", None) or ())
