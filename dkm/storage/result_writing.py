"""Write a result, in the form that docs/results.md describes."""

import platform
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any

import numpy as np
import zarr

import dkm
from dkm.model import Clusters, Model
from dkm.source import InputDescription
from dkm.storage.arrays import (
    LabelSink,
    create_array,
)
from dkm.storage.coordinates import (
    array_name,
    distinct_names,
    links_to,
    write_coordinate,
    write_coordinates,
)
from dkm.storage.file_list import write_files
from dkm.storage.result import (
    DETAILS,
    FORMAT_VERSION,
    OWN_NAMES,
    Result,
    array_fields,
)

_LIBRARIES = "dask", "numba", "numpy", "zarr"  # whose versions a result records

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
    arrays = [array_name(n) if n in stored.coordinates else None for n in stored.key_names]
    keys = dict(zip(description.key_names, arrays, strict=True))
    group.attrs["row_keys"] = {"ids": stored.id_name is not None, "columns": list(keys.items())}
    if description.files:
        write_files(group, description.files)
    links = write_coordinates(group, description, OWN_NAMES, expected)
    return LabelSink.create(group, shape, block_shape, stored.dims, links, distances, nearest)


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
    for name in array_fields(Clusters):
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
