"""Write the coordinates, CRS and IDs of an input beside its labels, as xarray reads them."""

import numpy as np
import zarr

from dkm.storage.arrays import create_array
from dkm.storage.attributes import as_json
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
    array = create_array(
        group,
        array_name(name),
        values.shape,
        values.dtype,
        chunks=chunks,
        dimension_names=coordinate.dims,
        attributes=as_json(coordinate.attrs, values.dtype),
    )
    for box in tiles(whole(values.shape), regular_starts(values.shape, chunks), _CELLS_PER_READ):
        array[box] = values[box].astype(np.dtypes.StringDType()) if is_text else values[box]


def array_name(name: str) -> str:
    """A column's name as the name of an array that a CF `coordinates` attribute can list."""
    return "_".join(name.replace("/", " ").split()).lstrip(".") or "id"
