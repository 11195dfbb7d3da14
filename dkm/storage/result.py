"""A result, and its stored form: a Zarr group that xarray opens too. See docs/results.md."""

import os
import platform
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from importlib import import_module
from typing import Any

import numpy as np
import zarr

import dkm
from dkm.errors import InputError
from dkm.model import Clusters, Fit, Model, PlotData, Preparation, Prices, Sample, Space
from dkm.source import Coordinate, Field, InputDescription
from dkm.storage.arrays import (
    NEAREST_DIM,
    ROW_ARRAYS,
    LabelSink,
    create_array,
    get_array,
    read_array,
)
from dkm.storage.attributes import decode_fill
from dkm.storage.coordinates import (
    array_name,
    distinct_names,
    links_to,
    write_coordinate,
    write_coordinates,
)
from dkm.storage.file_list import FILES, write_files
from dkm.storage.paths import UNFINISHED, StoragePath

_LIBRARIES = "dask", "numba", "numpy", "zarr"  # whose versions a result records
FORMAT_VERSION = 2  # a result with no preparation, field or prices has 1, which older versions read
DETAILS = "details"  # the subgroup that holds the model's own units, which only dkm needs

# Each array's dimensions and values, by name.
Arrays = dict[str, tuple[tuple[str, ...], np.ndarray]]

_CLUSTER = ("cluster",)
_CLUSTER_FEATURE = ("cluster", "feature")
_CLUSTER_INPUT = ("cluster", "unprojected")
_CLUSTER_RANK = ("cluster", "rank")
_PLOT_DIMS = {
    "labels": ("drawn",),
    "points": ("drawn", "axis"),
    "centers": ("cluster", "axis"),
    "shares": ("axis",),
    "silhouettes": ("drawn",),
}
_PRICE_DIMS = {"values": _CLUSTER, "rows": ("exception",), "labels": ("exception",)}
OWN_NAMES = {
    *(*ROW_ARRAYS, "centers", "counts", "wcss", "spread", "exemplars", "exemplar_ids"),
    *("cluster", "feature", "rank", NEAREST_DIM, DETAILS, FILES),
}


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
    return replace(result, labels=labels, dims=_dims(stored))


def _array_fields(record: Any) -> list[str]:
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
    return {name: read_array(details, f"{prefix}_{name}") for name in _array_fields(record)}


def _read_optional(group: zarr.Group, name: str) -> np.ndarray | None:
    return read_array(group, name) if name in group else None


def _group(parent: zarr.Group, name: str) -> zarr.Group:
    group = parent[name]
    if not isinstance(group, zarr.Group):
        raise KeyError(name)
    return group


def create_sink(
    group: zarr.Group,
    description: InputDescription,
    shape: tuple[int, ...],
    block_shape: tuple[int, ...],
    distances: bool,
    expected: str | None = None,
    nearest: int = 0,
) -> LabelSink:
    """Write the input's coordinates, whose digest is `expected`, and make room for labels."""
    stored = distinct_names(description, OWN_NAMES)  # an input may have a column `cluster`
    arrays = [array_name(n) if n in stored.coordinates else None for n in _key_names(stored)]
    keys = dict(zip(_key_names(description), arrays, strict=True))
    group.attrs["row_keys"] = {"ids": stored.id_name is not None, "columns": list(keys.items())}
    if description.files:
        write_files(group, description.files)
    links = write_coordinates(group, description, OWN_NAMES, expected)
    return LabelSink.create(group, shape, block_shape, stored.dims, links, distances, nearest)


def _key_names(description: InputDescription) -> tuple[str, ...]:
    """What tells rows apart: their ID, or else their position along each dimension."""
    return description.dims if description.id_name is None else (description.id_name,)


def write_result(group: zarr.Group, result: Result, attributes: dict[str, Any]) -> None:
    """Write everything but the labels and their coordinates."""
    model, clusters = result.fit.model, result.clusters
    arrays = _model_arrays(model, clusters.counts) | {
        "wcss": (_CLUSTER, clusters.scatter.sum(axis=1)),
        "spread": _spread(model, clusters),
        "exemplars": (_CLUSTER_RANK, clusters.exemplars),
    }
    if result.exemplar_ids is not None:
        arrays["exemplar_ids"] = (_CLUSTER_RANK, result.exemplar_ids)
    _write_details(group, result, _write_on_grid(group, arrays, model))
    if model.preparation or model.field or model.prices:
        attributes = attributes | {"format_version": FORMAT_VERSION}
    write_attributes(group, {"settings": result.settings, "summary": result.summary} | attributes)


def write_counts(group: zarr.Group, model: Model, counts: np.ndarray) -> None:
    """What predicted labels have beside them."""
    _write_on_grid(group, _model_arrays(model, counts), model)


def _write_on_grid(group: zarr.Group, arrays: Arrays, model: Model) -> dict[str, Any] | None:
    """With the features on their field's grid, if they have one. Returns what `_field` needs."""
    if (field := model.field) is None:
        _write_arrays(group, arrays)
        return None
    grid = InputDescription(None, tuple(field.sizes), field.coordinates, field.grid_mapping)
    grid = distinct_names(grid, OWN_NAMES)
    for name, coordinate in grid.coordinates.items():
        if array_name(name) not in group:  # the labels share the CRS
            write_coordinate(group, name, coordinate)
    fields = {
        name: ((*_CLUSTER, *grid.dims), values.reshape(-1, *field.sizes.values()))
        for name, (dims, values) in arrays.items()
        if dims == _CLUSTER_FEATURE
    }
    _write_arrays(group, arrays | fields)
    if links := links_to(grid):
        for name in fields:
            group[name].attrs.update(links)
    return {
        "coordinates": list(map(array_name, grid.coordinates)),
        "grid_mapping": grid.grid_mapping,
    }


def write_attributes(group: zarr.Group, attributes: dict[str, Any]) -> None:
    versions = {name: import_module(name).__version__ for name in _LIBRARIES}
    versions |= {"dkm": dkm.__version__, "python": platform.python_version()}
    group.update_attributes({"format_version": 1, "versions": versions} | attributes)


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


def _spread(model: Model, clusters: Clusters) -> tuple[tuple[str, ...], np.ndarray]:
    """Each cluster's standard deviations: in the units of the centres, or along the components."""
    weights = np.where(clusters.weights > 0, clusters.weights, np.nan)
    deviations = np.sqrt(clusters.scatter / weights[:, None])
    space = model.space
    if model.preparation.components is not None:
        return ("cluster", "component"), deviations
    if not space.spherical and space.scale is not None:
        deviations = deviations * space.scale
    return _CLUSTER_FEATURE, model.preparation.for_input(deviations)


def _model_arrays(model: Model, counts: np.ndarray) -> Arrays:
    arrays: Arrays = {
        "centers": (_CLUSTER_FEATURE, model.cluster_centers),
        "counts": (_CLUSTER, counts),
    }
    return arrays if model.field else arrays | _names(model)


def _names(model: Model) -> Arrays:
    names = model.feature_names
    return {} if names is None else {"feature": (("feature",), np.array(names, dtype=object))}


def _write_details(group: zarr.Group, result: Result, field: dict[str, Any] | None) -> None:
    model = result.fit.model
    arrays: Arrays = {"history": (("iteration",), result.fit.objectives)}
    if result.seen is not None:
        arrays["seen"] = (_CLUSTER, result.seen)
    for name in ("offset", "scale"):
        if (values := getattr(model.space, name)) is not None:
            arrays[name] = (("feature",), values)
    if field or not np.array_equal(model.centers, model.cluster_centers):
        arrays["centers"] = (_CLUSTER_FEATURE, model.centers)  # rescaling would round them
    for name in _array_fields(Clusters):
        values = getattr(result.clusters, name)
        dims = _CLUSTER_RANK if name.startswith("exemplar") else _CLUSTER_FEATURE
        arrays[f"cluster_{name}"] = (dims[: values.ndim], values)
    attributes: dict[str, Any] = {}
    if field:
        attributes["field"] = field
        arrays |= {name: (("cell",), names) for name, (_, names) in _names(model).items()}
    if model.means is not None:
        arrays["means"] = (_CLUSTER_INPUT, model.means)
    if given := model.preparation.given:
        listed = [name for name, value in given.items() if isinstance(value, np.ndarray)]
        for name in listed:
            values = given.pop(name)
            axes = tuple(f"{name}_{axis}" for axis in range(values.ndim))
            arrays[f"prepare_{name}"] = (axes, values)
        attributes["preparation"] = {"numbers": given, "arrays": listed}
    if model.prices:
        prices = attributes["prices"] = dict(vars(model.prices))
        arrays |= {f"prices_{name}": (dims, prices.pop(name)) for name, dims in _PRICE_DIMS.items()}
    if result.plot_data is not None:
        plot = attributes["plot"] = dict(vars(result.plot_data))
        arrays |= {f"plot_{name}": (dims, plot.pop(name)) for name, dims in _PLOT_DIMS.items()}
    _write_arrays(group.create_group(DETAILS, attributes=attributes), arrays)


def _write_arrays(group: zarr.Group, arrays: Arrays) -> None:
    def write(name: str) -> None:
        dims, values = arrays[name]
        create_array(group, name, values.shape, values.dtype, dimension_names=dims)[...] = values

    with ThreadPoolExecutor(len(arrays)) as pool:  # an object store answers slowly
        list(pool.map(write, arrays))
