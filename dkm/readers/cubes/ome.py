"""OME-Zarr images: the channels of one level are the features."""

from typing import Any

import numpy as np
import zarr

from dkm.errors import InputError
from dkm.readers.cubes import cube, dataset
from dkm.readers.cubes.cube import Variable
from dkm.readers.grids import zarr_nodes
from dkm.readers.grids.grid import MemoryGrid
from dkm.readers.grids.zarr_array import ZarrGrid
from dkm.readers.request import Request
from dkm.readers.rows.layered import LayeredSource


def levels(group: zarr.Group) -> list[str]:
    """The paths of an image's levels, full resolution first; none if the group is no image."""
    scales = _metadata(group).get("multiscales")
    is_image = isinstance(scales, list) and scales and "datasets" in scales[0]
    return [level["path"] for level in scales[0]["datasets"]] if is_image else []  # type: ignore[index]


def open_image(group: zarr.Group, path: str, request: Request) -> LayeredSource:
    metadata = _metadata(group)
    scales = metadata["multiscales"][0]
    array = zarr_nodes.child(group, path)
    if not isinstance(array, zarr.Array):
        raise InputError(f"{request.name} lacks its level {path!r}.")
    # Version 0.3 gives bare names, and earlier versions always have these five axes.
    axes = [{"name": a} if isinstance(a, str) else a for a in scales.get("axes", "tczyx")]
    if len(axes) != array.ndim:
        raise InputError(f"{request.name} names {len(axes)} axes for an array of {array.shape}.")
    dims = tuple("c" if axis.get("type") == "channel" else axis["name"] for axis in axes)
    steps = [
        step
        for owner in (scales["datasets"][levels(group).index(path)], scales)
        for step in owner.get("coordinateTransformations", [])
    ]
    coordinates = {
        dim: _positions(dim, n, array.shape[n], steps, axes[n].get("unit"))
        for n, dim in enumerate(dims)
        if dim != "c"
    }
    image = Variable(ZarrGrid(array), dims)
    if "c" not in dims and request.settings.feature_dim is None:
        return dataset.open_stack({"intensity": image}, request, coordinates)
    labels = [channel.get("label") for channel in metadata.get("omero", {}).get("channels", [])]
    if all(labels) and len(labels) == image.sizes.get("c"):
        coordinates["c"] = Variable(MemoryGrid(np.array(labels, object)), ("c",))
    return cube.open_array(image, request, coordinates)


def _positions(dim: str, axis: int, size: int, steps: list[Any], unit: str | None) -> Variable:
    values = np.arange(size, dtype=np.float64)
    for step in steps:
        values = values * step["scale"][axis] if "scale" in step else values
        values = values + step["translation"][axis] if "translation" in step else values
    return Variable(MemoryGrid(values), (dim,), {"unit": unit} if unit else {})


def _metadata(group: zarr.Group) -> dict[str, Any]:
    attrs: Any = dict(group.attrs)
    return attrs.get("ome", attrs)
