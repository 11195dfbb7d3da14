"""Write the coordinates, CRS and IDs of an input beside its labels, as xarray reads them."""

from typing import Any

import numpy as np
import zarr

from dkm.boxes import regular_starts, split_box, whole
from dkm.source import Coordinate, InputDescription
from dkm.storage.arrays import create_array
from dkm.storage.attributes import as_json

_CELLS_PER_READ = 2**18
_BYTES_PER_READ = 2**23
_CHUNKS_PER_READ = 4
_PEEKED_CELLS = 2**8


def write_coordinates(group: zarr.Group, description: InputDescription) -> dict[str, str]:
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
    cells = cells_per_read(values)
    side = round((cells / _CHUNKS_PER_READ) ** (1 / max(1, len(values.shape))))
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
    for box in split_box(whole(values.shape), regular_starts(values.shape, chunks), cells):
        array[box] = values[box].astype(np.dtypes.StringDType()) if is_text else values[box]


def cells_per_read(values: Any) -> int:
    """A power of two, which is smaller for long text."""
    if values.dtype.kind not in "OSTU" or len(values.shape) != 1:
        return _CELLS_PER_READ
    if (length := getattr(values, "cell_bytes", None)) is None:
        ends = [*values[:_PEEKED_CELLS], *values[-_PEEKED_CELLS:]]
        length = sum(len(str(cell)) for cell in ends) // max(1, len(ends))
    return max(1, min(_CELLS_PER_READ, _BYTES_PER_READ >> max(0, length - 1).bit_length()))


def array_name(name: str) -> str:
    """A column's name as the name of an array that a CF `coordinates` attribute can list."""
    return "_".join(name.replace("/", " ").split()).lstrip(".") or "id"
