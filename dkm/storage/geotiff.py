"""Labels as a GeoTIFF: tiled, compressed, and of the smallest type that has room for nodata."""

import json
import math
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import rasterio
from rasterio.control import GroundControlPoint
from rasterio.windows import Window

from dkm.errors import InputError, RunError
from dkm.source import InputDescription
from dkm.storage.attributes import decode_times
from dkm.storage.grids import Grid, grid_of
from dkm.storage.label_arrays import Labels

TILE = 256
MOST_BANDS = MOST_COLOURS = 65_535
# GDAL would cache a twentieth of the machine's memory, and put some metadata in a second file.
_GDAL = {"GDAL_CACHEMAX": 2**22, "GDAL_PAM_ENABLED": False}
_LAYOUT = {
    "tiled": True,
    "blockxsize": TILE,
    "blockysize": TILE,
    "interleave": "band",
    "compress": "deflate",
    "zlevel": 1,
    "bigtiff": "if_safer",
}

Palette = dict[int, tuple[int, ...]]


def checked_grid(description: InputDescription, shape: tuple[int, ...]) -> Grid:
    """Raises, with a reason that completes a sentence, if a GeoTIFF cannot hold such labels."""
    grid = grid_of(description, shape)
    if (bands := math.prod(shape) // (grid.height * grid.width)) > MOST_BANDS:
        raise InputError(f"they would be {bands:,} bands, and {MOST_BANDS:,} is the most")
    return grid


def holds_crs(grid: Grid) -> bool:
    """GeoTIFF has no keys for some systems, such as a rotated pole."""
    if grid.crs is None:
        return True
    layout = {"width": 1, "height": 1, "count": 1, "dtype": "uint8", "crs": grid.crs.to_wkt()}
    with rasterio.Env(**_GDAL), rasterio.MemoryFile() as memory:
        memory.open("GTiff", transform=rasterio.Affine.scale(2), **layout).close()
        with memory.open() as file:
            return file.crs is not None


def write_geotiff(
    path: str, labels: Labels, description: InputDescription, k: int, palette: Palette | None
) -> None:
    """Axes beside the image's own become bands. Only a file of one band can have colours."""
    grid = grid_of(description, labels.shape)
    others = [axis for axis in range(len(labels.shape)) if axis not in (grid.up, grid.across)]
    count = math.prod(labels.shape[axis] for axis in others)
    dtype = np.min_scalar_type(k)
    layout = {"dtype": dtype, "nodata": np.iinfo(dtype).max, **_LAYOUT, **_position(grid)}
    ignored = rasterio.errors.NotGeoreferencedWarning
    with rasterio.Env(**_GDAL), warnings.catch_warnings(action="ignore", category=ignored):
        written = []
        with rasterio.open(path, "w", "GTiff", grid.width, grid.height, count, **layout) as file:
            if palette and count == 1:
                file.write_colormap(1, palette)
            file.descriptions = _band_names(description, labels.shape, others)
            for band, window, values in _windows(labels, grid, others):
                stored = np.ascontiguousarray(values).astype(dtype)  # -1 wraps round to nodata
                file.write(stored, band, window=window)
                written.append((band, window, zlib.crc32(stored.data)))
        # rasterio does not report what fails as the file closes.
        with rasterio.open(path) as file:
            if any(zlib.crc32(file.read(b, window=w)) != crc for b, w, crc in written):
                raise RunError("GDAL wrote other values than it was given.")


def _windows(labels: Labels, grid: Grid, others: list[int]) -> Iterator[tuple[int, Any, Any]]:
    sizes = [labels.shape[axis] for axis in others]
    for box in labels.boxes(tuple(1 if n in others else TILE for n in range(len(labels.shape)))):
        planes = labels.read(box).transpose(*others, grid.up, grid.across)
        window = Window.from_slices(box[grid.up], box[grid.across])
        for place in np.ndindex(planes.shape[:-2]):
            at = [box[axis].start + n for axis, n in zip(others, place, strict=True)]
            yield int(np.ravel_multi_index(at, sizes)) + 1 if at else 1, window, planes[place]


def _position(grid: Grid) -> dict[str, Any]:
    position: dict[str, Any] = {"crs": grid.crs and grid.crs.to_wkt()}
    if points := grid.mapping.get("gcps"):  # as rioxarray keeps them: GeoJSON
        features = (json.loads(points) if isinstance(points, str) else points)["features"]
        position["gcps"] = [
            GroundControlPoint(at["row"], at["col"], *feature["geometry"]["coordinates"])
            for feature in features
            for at in [feature["properties"]]
        ]
    elif grid.transform:
        position["transform"] = rasterio.Affine.from_gdal(*grid.transform)
    return position


def _band_names(
    description: InputDescription, shape: tuple[int, ...], others: list[int]
) -> list[str]:
    names = [""]
    for axis in others:
        dim = description.dims[axis]
        values: Any = range(shape[axis])
        if (along := description.coordinates.get(dim)) and along.dims == (dim,):
            values = decode_times(np.asarray(along.values[0 : shape[axis]]), along.attrs)
            values = np.datetime_as_string(values, "auto") if values.dtype.kind == "M" else values
        names = [f"{name} {dim}={value}".strip() for name in names for value in values]
    return names if others else ["label"]
