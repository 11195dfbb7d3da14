"""Write a result as a Zarr group that xarray opens too. docs/results.md describes the layout."""

import platform
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Any

import numpy as np
import zarr

import dkm
from dkm.model import Clusters, Model
from dkm.source import InputDescription
from dkm.storage.arrays import LabelSink, create_array, get_array
from dkm.storage.coordinates import array_name, distinct_names, write_coordinates
from dkm.storage.result import DETAILS, FORMAT_VERSION, Result, array_fields

# Each array's dimensions and values, by name.
Arrays = dict[str, tuple[tuple[str, ...], np.ndarray]]

_CLUSTER = ("cluster",)
_CLUSTER_FEATURE = ("cluster", "feature")
_CLUSTER_RANK = ("cluster", "rank")
_PLOT_DIMS = {
    "labels": ("drawn",),
    "points": ("drawn", "axis"),
    "centers": ("cluster", "axis"),
    "shares": ("axis",),
    "silhouettes": ("drawn",),
}
OWN_NAMES = {
    *("labels", "distances", "centers", "counts", "wcss", "spread", "exemplars", "exemplar_ids"),
    *("cluster", "feature", "rank", DETAILS),
}


def create_sink(
    group: zarr.Group,
    description: InputDescription,
    shape: tuple[int, ...],
    block_shape: tuple[int, ...],
    distances: bool,
    expected: str | None = None,
) -> LabelSink:
    """Write the input's coordinates, whose digest is `expected`, and make room for labels."""
    stored = distinct_names(description, OWN_NAMES)  # an input may have a column `cluster`
    arrays = [array_name(n) if n in stored.coordinates else None for n in _key_names(stored)]
    keys = dict(zip(_key_names(description), arrays, strict=True))
    group.attrs["row_keys"] = {"ids": stored.id_name is not None, "columns": list(keys.items())}
    links = write_coordinates(group, description, OWN_NAMES, expected)
    return LabelSink.create(group, shape, block_shape, stored.dims, links, distances)


def _key_names(description: InputDescription) -> tuple[str, ...]:
    """What tells rows apart: their ID, or else their position along each dimension."""
    return description.dims if description.id_name is None else (description.id_name,)


def write_result(group: zarr.Group, result: Result, attributes: dict[str, Any]) -> None:
    """Write everything but the labels and their coordinates."""
    model, clusters = result.fit.model, result.clusters
    arrays = _model_arrays(model, clusters.counts) | {
        "wcss": (_CLUSTER, clusters.scatter.sum(axis=1)),
        "spread": (_CLUSTER_FEATURE, _spread(model, clusters)),
        "exemplars": (_CLUSTER_RANK, clusters.exemplars),
    }
    if result.exemplar_ids is not None:
        arrays["exemplar_ids"] = (_CLUSTER_RANK, result.exemplar_ids)
    _write_arrays(group, arrays)
    _write_details(group, result)
    write_attributes(group, {"settings": result.settings, "summary": result.summary} | attributes)


def write_counts(group: zarr.Group, model: Model, counts: np.ndarray) -> None:
    """What predicted labels have beside them."""
    _write_arrays(group, _model_arrays(model, counts))


def write_attributes(group: zarr.Group, attributes: dict[str, Any]) -> None:
    versions = {name: version(name) for name in ("dask", "numba", "numpy", "zarr")}
    versions |= {"dkm": dkm.__version__, "python": platform.python_version()}
    group.update_attributes({"format_version": FORMAT_VERSION, "versions": versions} | attributes)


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


def _spread(model: Model, clusters: Clusters) -> np.ndarray:
    """The standard deviation of each feature in each cluster, in the units of the centres."""
    weights = np.where(clusters.weights > 0, clusters.weights, np.nan)
    deviations = np.sqrt(clusters.scatter / weights[:, None])
    space = model.space
    return deviations if space.spherical or space.scale is None else deviations * space.scale


def _model_arrays(model: Model, counts: np.ndarray) -> Arrays:
    arrays: Arrays = {
        "centers": (_CLUSTER_FEATURE, model.cluster_centers),
        "counts": (_CLUSTER, counts),
    }
    if model.feature_names is not None:
        arrays["feature"] = (("feature",), np.array(model.feature_names, dtype=object))
    return arrays


def _write_details(group: zarr.Group, result: Result) -> None:
    model = result.fit.model
    arrays: Arrays = {"history": (("iteration",), result.fit.objectives)}
    if result.seen is not None:
        arrays["seen"] = (_CLUSTER, result.seen)
    for name in ("offset", "scale"):
        if (values := getattr(model.space, name)) is not None:
            arrays[name] = (("feature",), values)
    if not np.array_equal(model.centers, model.cluster_centers):
        arrays["centers"] = (_CLUSTER_FEATURE, model.centers)  # rescaling would round them
    for name in array_fields(Clusters):
        values = getattr(result.clusters, name)
        dims = _CLUSTER_RANK if name.startswith("exemplar") else _CLUSTER_FEATURE
        arrays[f"cluster_{name}"] = (dims[: values.ndim], values)
    attributes = {}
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
