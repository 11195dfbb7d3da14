"""Labels as a NetCDF-4 file, with the coordinates and the CRS that their result holds."""

import json
import math
import re
from typing import Any

import netCDF4
import numpy as np

from dkm.boxes import pieces, regular_starts, whole
from dkm.source import Coordinate, InputDescription
from dkm.storage.arrays import is_text
from dkm.storage.coordinates import array_name
from dkm.storage.grids import map_axes
from dkm.storage.label_arrays import Labels

_CHUNK_CELLS = 2**16
_COMPRESSED: dict[str, Any] = {"compression": "zlib", "complevel": 1, "chunk_cache": 2**20}
_STORED_AS = {"b1": "i1", "f2": "f4"}  # NetCDF lacks these types
_X_AND_Y = ({"axis": "Y"}, {"axis": "X"})


def write_netcdf(path: str, labels: Labels, description: InputDescription, k: int) -> None:
    """The coordinates of `description` are Zarr arrays."""
    dims, coordinates, shape = description.dims, description.coordinates, labels.shape
    spans = map_axes(dims, shape) if len(shape) > 1 else (0,)
    side = math.isqrt(_CHUNK_CELLS) if len(shape) > 1 else _CHUNK_CELLS
    tile = tuple(min(side, size) if axis in spans else 1 for axis, size in enumerate(shape))
    # GDAL takes no position from coordinates that do not say which axis they are.
    roles = {dims[n]: role for n, role in zip(spans, _X_AND_Y, strict=False)}
    roles = roles if len(shape) > 1 and description.grid_mapping else {}
    with netCDF4.Dataset(path, "x") as file:
        for dim, size in zip(dims, shape, strict=True):
            file.createDimension(_name(dim), size)
        for name, coordinate in sorted(coordinates.items()):
            _write_coordinate(file, name, coordinate, roles.get(name, {}))
        variable = file.createVariable(
            "labels",
            "i2" if k <= 2**15 else "i4",
            tuple(map(_name, dims)),
            chunksizes=tile,
            fill_value=-1,
            **_COMPRESSED,
        )
        auxiliary = sorted(set(map(_name, coordinates)) - set(map(_name, dims)))
        links = {
            "long_name": "cluster",
            "coordinates": " ".join(auxiliary),
            "grid_mapping": description.grid_mapping and _name(description.grid_mapping),
        }
        variable.setncatts({key: value for key, value in links.items() if value})
        variable.set_auto_maskandscale(False)
        for box in labels.boxes(tile):
            variable[box] = labels.read(box)


def _write_coordinate(file: Any, name: str, coordinate: Coordinate, role: dict[str, str]) -> None:
    values, attrs = coordinate.values, role | coordinate.attrs
    fill, code = attrs.pop("_FillValue", None), values.dtype.str[1:]
    dtype: Any = str if is_text(values.dtype) else _STORED_AS.get(code, code)
    if values.dtype.kind in "Mm":
        unit = {"D": "days", "h": "hours", "m": "minutes", "s": "seconds", "ms": "milliseconds"}
        unit |= {"us": "microseconds", "ns": "nanoseconds"}
        since = " since 1970-01-01" if values.dtype.kind == "M" else ""
        attrs["units"], dtype = unit[np.datetime_data(values.dtype)[0]] + since, "i8"
    layout = _COMPRESSED | {"chunksizes": values.chunks} if values.ndim and dtype is not str else {}
    dims = tuple(map(_name, coordinate.dims))
    variable = file.createVariable(_name(name), dtype, dims, fill_value=fill, **layout)
    variable.setncatts({_name(key): _attribute(value) for key, value in attrs.items()})
    variable.set_auto_maskandscale(False)  # the values are still packed
    for _, box in pieces(whole(values.shape), regular_starts(values.shape, values.chunks)):
        variable[box or ...] = np.asarray(values[box]).astype(object if dtype is str else dtype)


def _name(name: str) -> str:
    return re.sub(r"^\W|[\x00-\x1f\x7f]", "_", array_name(name))


def _attribute(value: Any) -> Any:
    """NetCDF has text and lists of numbers."""
    items = value if isinstance(value, list) and value else [value]
    is_plain = isinstance(value, str) or all(type(item) in (int, float) for item in items)
    return value if is_plain else json.dumps(value)
