"""Where the cells of an image lie: from its coordinates, and from its grid mapping."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from dkm.errors import InputError
from dkm.source import InputDescription
from dkm.storage.attributes import unpack

_UPWARDS = ("y", "lat", "latitude", "northing", "rlat")
_ACROSS = ("x", "lon", "longitude", "easting", "rlon")
_KILOMETRES = ("km", "kilometer", "kilometers", "kilometre", "kilometres")
_ANGLES = ("rad", "radian", "radians", "microradian")  # as a geostationary satellite scans
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_IDENTITY = (0, 1, 0, 0, 0, 1)  # what GDAL gives for an image with no position
_UNEVENNESS = 0.01  # of a cell


@dataclass(frozen=True)
class Grid:
    up: int  # the axes that span the image
    across: int
    height: int
    width: int
    # In GDAL's order: left, x by column, x by row, top, y by column, y by row.
    transform: tuple[float, ...] | None
    crs: Any  # pyproj's, or None
    mapping: dict[str, Any]  # the attributes of the grid mapping


def map_axes(dims: Sequence[str], shape: Sequence[int]) -> tuple[int, int]:
    """The axes that are named like a map's, or else the last two that have any length."""
    names = [dim.lower() for dim in dims]
    up = [axis for axis, name in enumerate(names) if name in _UPWARDS]
    across = [axis for axis, name in enumerate(names) if name in _ACROSS]
    if up and across:
        return up[0], across[0]
    axes = sorted(range(len(shape)), key=lambda axis: shape[axis] > 1)
    return min(axes[-2:]), max(axes[-2:])


def grid_of(description: InputDescription, shape: tuple[int, ...]) -> Grid:
    """Raises if the rows lie on no regular grid."""
    if len(shape) < 2:
        raise InputError("the rows form a list, not an image")
    up, across = map_axes(description.dims, shape)
    name = description.grid_mapping
    mapping = {} if name is None else description.coordinates[name].attrs
    crs = _crs_of(mapping)
    stated = tuple(map(float, _NUMBER.findall(str(mapping.get("GeoTransform")))))  # text, or a list
    transform = stated if len(stated) == 6 else None
    xs, ys = (_centers(description, axis, crs) for axis in (across, up))
    is_rotated = transform and (transform[2] or transform[4])
    if xs is not None and ys is not None and not is_rotated:
        left, dx = _edge_and_step(xs, transform and transform[0:2], description.dims[across])
        top, dy = _edge_and_step(ys, transform and transform[3::2], description.dims[up])
        transform = left, dx, 0.0, top, 0.0, dy
    transform = None if transform == _IDENTITY or "gcps" in mapping else transform
    return Grid(up, across, shape[up], shape[across], transform, crs, mapping)


def _crs_of(mapping: dict[str, Any]) -> Any:
    if wkt := mapping.get("crs_wkt") or mapping.get("spatial_ref"):
        return _parsed(str(wkt))
    return _parsed(None, mapping) if "grid_mapping_name" in mapping else None


def _parsed(wkt: str | None, mapping: dict[str, Any] | None = None) -> Any:
    import pyproj

    try:
        return _from_text(wkt) if wkt else pyproj.CRS.from_cf(mapping or {})
    except (pyproj.exceptions.CRSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"its CRS cannot be read ({error})") from None


@lru_cache(16)  # tiles share theirs
def _from_text(wkt: str) -> Any:
    import pyproj

    return pyproj.CRS(wkt)


def _centers(description: InputDescription, axis: int, crs: Any) -> np.ndarray | None:
    """Of the cells along an axis, in the units of the CRS."""
    name = description.dims[axis]
    coordinate = description.coordinates.get(name)
    if (
        coordinate is None
        or coordinate.dims != (name,)
        or coordinate.values.dtype.kind not in "fiu"
    ):
        return None
    values = unpack(np.asarray(coordinate.values[0 : coordinate.values.shape[0]]), coordinate.attrs)
    units = str(coordinate.attrs.get("units")).lower()
    if crs is None or not crs.is_projected:
        return values
    if units in _ANGLES:
        raise InputError(f"{name!r} is an angle, not a length")
    return (
        values * (1000 / crs.axis_info[0].unit_conversion_factor)
        if units in _KILOMETRES
        else values
    )


def _edge_and_step(centers: np.ndarray, stated: Any, name: str) -> tuple[float, float]:
    """A stated transform has all its digits, but xarray keeps it when it crops or thins a cube."""
    rounding = 2 * float(np.spacing(np.abs(centers).max())) if centers.dtype.kind == "f" else 0.0
    first, last, places = float(centers[0]), float(centers[-1]), np.arange(len(centers)) + 0.5
    step = (last - first) / (len(centers) - 1) if len(centers) > 1 else stated and stated[1]
    if not step:
        raise InputError(f"{name!r} does not tell the size of a cell")
    found = (first - step / 2, step)
    for edge, step in (stated, found) if stated else (found,):
        if np.abs(edge + places * step - centers).max() <= _UNEVENNESS * abs(step) + rounding:
            return edge, step
    raise InputError(f"{name!r} is not evenly spaced")
