"""A fitted model with all that is known about its clusters, and how to read one from a store."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import zarr

from dkm.errors import InputError
from dkm.model import Clusters, Fit, Model, PlotData, Sample, Space
from dkm.storage.arrays import get_array, read_array
from dkm.storage.paths import UNFINISHED, StoragePath

FORMAT_VERSION = 1
DETAILS = "details"  # the subgroup that holds the model's own units, which only dkm needs


@dataclass(frozen=True)
class Result:
    fit: Fit
    clusters: Clusters
    summary: dict[str, Any]  # what `--json` prints
    settings: dict[str, Any]  # the Method and Data options, as JSON
    sample: Sample | None = None  # never stored or pickled: `with_plot_data` replaces it
    exemplar_ids: np.ndarray | None = None  # (k, m) text, empty where `exemplars` is -1
    labels: Any = None  # a NumPy or Dask array
    dims: tuple[str, ...] = ("row",)  # of `labels`
    group: zarr.Group | None = None  # holds the coordinates
    sweep: dict[str, Any] | None = None  # a sweep's summary, if no single k was asked for
    seen: np.ndarray | None = None  # (k,) the weight of all batches so far, after `partial_fit`
    path: StoragePath | None = None  # where `group` is
    plot_data: PlotData | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Without all that holds rows, IDs or credentials, or leads to them."""
        return vars(self) | dict.fromkeys(("sample", "exemplar_ids", "labels", "group", "path"))


def subgroup_name(k: int) -> str:
    """Where a sweep keeps the result for one k."""
    return f"k{k}"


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
    dims = getattr(stored.metadata, "dimension_names", None) or ()
    return replace(result, labels=labels, dims=tuple(dims))


def array_fields(record: Any) -> list[str]:
    return [field.name for field in fields(record) if field.type is np.ndarray]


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
    if version != FORMAT_VERSION:
        raise InputError(
            f"{stored} has result format {version}, but this dkm reads format {FORMAT_VERSION}."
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
    names = tuple(read_array(group, "feature").tolist()) if "feature" in group else None
    return Model(Space(settings["metric"], offset, scale), centers, names)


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
