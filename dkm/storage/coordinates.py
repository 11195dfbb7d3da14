"""Write the coordinates, CRS and IDs of an input beside its labels, as xarray reads them."""

import base64
import math
import struct
from typing import Any

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec

from dkm.storage.boxes import regular_starts, tiles, whole
from dkm.storage.source import Coordinate, Description

_CHUNK_CELLS = 2**16
_CELLS_PER_READ = 2**18


def write_coordinates(group: zarr.Group, description: Description) -> dict[str, str]:
    """Copy each coordinate, a few chunks at a time. Returns the attributes that point to them."""
    for name, coordinate in description.coordinates.items():
        write_coordinate(group, name, coordinate)
    auxiliary = [
        array_name(name) for name in description.coordinates if name not in description.dims
    ]
    links = {"coordinates": " ".join(auxiliary), "grid_mapping": description.grid_mapping}
    return {key: value for key, value in links.items() if value}


def write_coordinate(group: zarr.Group, name: str, coordinate: Coordinate) -> None:
    values = coordinate.values
    is_text = values.dtype.kind in "OSTU"
    side = round(_CHUNK_CELLS ** (1 / max(1, len(values.shape))))
    chunks = tuple(max(1, min(size, side)) for size in values.shape)
    array = group.create_array(
        array_name(name),
        shape=values.shape,
        dtype=str if is_text else values.dtype,
        chunks=chunks,
        compressors=(ZstdCodec(), Crc32cCodec()),
        dimension_names=coordinate.dims,
        attributes=_attributes(coordinate),
        config={"write_empty_chunks": True},
    )
    for box in tiles(whole(values.shape), regular_starts(values.shape, chunks), _CELLS_PER_READ):
        array[box] = values[box].astype(np.dtypes.StringDType()) if is_text else values[box]


def array_name(name: str) -> str:
    """A column's name as the name of an array that a CF `coordinates` attribute can list."""
    return "_".join(name.replace("/", " ").split()).lstrip(".") or "id"


def _attributes(coordinate: Coordinate) -> dict[str, Any]:
    attributes = {str(key): _plain(value) for key, value in coordinate.attrs.items()}
    attributes.pop("_FillValue", None)
    fill = coordinate.attrs.get("_FillValue")
    if fill is not None and coordinate.values.dtype.kind in "iuf":
        attributes["_FillValue"] = fill_attribute(fill, coordinate.values.dtype)
    return attributes


def fill_attribute(fill: Any, dtype: np.dtype) -> int | str:
    """`_FillValue` as xarray writes it in Zarr version 3."""
    return base64.b64encode(struct.pack("<d", fill)).decode() if dtype.kind == "f" else int(fill)


def _plain(value: Any) -> Any:
    """A value that strict JSON can hold."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    is_plain = math.isfinite(value) if isinstance(value, float) else isinstance(value, str | int)
    return value if is_plain or value is None else str(value)
