"""The coordinates, CRS and IDs of an input: their digest, and their copy that xarray reads."""

import hashlib
import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import zarr

from dkm.boxes import regular_starts, split_box, whole
from dkm.errors import InputError
from dkm.source import Coordinate, InputDescription
from dkm.storage.arrays import create_array, is_text
from dkm.storage.attributes import as_json

_CELLS_PER_DIGEST = 2**18  # stored identities depend on it
_CELLS_PER_READ = 2**18
_BYTES_PER_READ = 2**23
_CHUNKS_PER_READ = 4
_PEEKED_CELLS = 2**8


def write_coordinates(
    group: zarr.Group,
    description: InputDescription,
    reserved: Collection[str] = (),
    expected: str | None = None,
) -> dict[str, str]:
    """Copy each coordinate under its `distinct_names`. Returns the attributes that point to them.

    `expected` is the `digest_coordinates` of an earlier read, which the copies must match.
    """
    stored = distinct_names(description, reserved)
    arrays = [_create(group, *named) for named in stored.coordinates.items()]
    copies = dict(zip(description.coordinates, arrays, strict=True))
    if expected is None:
        for name, copy in copies.items():
            _copy(description.coordinates[name].values, copy)
    elif digest_coordinates(description, copies) != expected:
        raise InputError(
            "The input changed after it was first read, in its IDs or coordinates. Run the job "
            "again once nothing writes to it."
        )
    return links_to(stored)


def links_to(stored: InputDescription) -> dict[str, str]:
    auxiliary = [array_name(name) for name in stored.coordinates if name not in stored.dims]
    links = {"coordinates": " ".join(auxiliary), "grid_mapping": stored.grid_mapping}
    return {key: value for key, value in links.items() if value}


def write_coordinate(group: zarr.Group, name: str, coordinate: Coordinate) -> None:
    _copy(coordinate.values, _create(group, name, coordinate))


def _create(group: zarr.Group, name: str, coordinate: Coordinate) -> zarr.Array:
    values = coordinate.values
    side = round((_cells_per_read(values) / _CHUNKS_PER_READ) ** (1 / max(1, len(values.shape))))
    return create_array(
        group,
        array_name(name),
        values.shape,
        values.dtype,
        chunks=tuple(max(1, min(size, side)) for size in values.shape),
        dimension_names=coordinate.dims,
        attributes=as_json(coordinate.attrs, values.dtype),
    )


def _copy(values: Any, copy: zarr.Array) -> None:
    starts = regular_starts(values.shape, copy.chunks)
    for box in split_box(whole(values.shape), starts, _cells_per_read(values)):
        copy[box] = _storable(values[box])


def _storable(values: np.ndarray) -> np.ndarray:
    return values.astype(np.dtypes.StringDType()) if is_text(values.dtype) else values


def digest(*arrays: np.ndarray | None) -> str:
    hashed = hashlib.sha256()
    for array in arrays:
        if array is not None and is_text(array.dtype):
            hashed.update(repr(array.tolist()).encode())
        elif array is not None:
            hashed.update(array.tobytes())
        hashed.update(b"|")
    return hashed.hexdigest()[:32]


def digest_coordinates(
    description: InputDescription, copies: dict[str, zarr.Array] | None = None
) -> str:
    """With `copies`, the same read of the input also fills these arrays."""
    total = digest(np.array([*description.dims, *sorted(description.coordinates)]))
    for name, coordinate in sorted(description.coordinates.items()):
        meaning = [str(coordinate.attrs.get(key)) for key in ("units", "calendar", "crs_wkt")]
        total = digest(np.array([total, *meaning]))
        total = _digest_values(total, coordinate.values, copies[name] if copies else None)
    return total


def _digest_values(total: str, values: Any, copy: zarr.Array | None) -> str:
    """`digest(total, piece)` for each piece in turn. Long text is read in smaller parts."""
    n_rows, *others = values.shape or (0,)
    step = max(1, _CELLS_PER_DIGEST // max(1, math.prod(others)))
    rows = min(step, _cells_per_read(values))
    dtype, text = values.dtype, is_text(values.dtype)
    if copy is not None and (not values.shape or (others and not text)):
        # The digest goes by whole rows, and writing those would rewrite each chunk many times.
        _copy(values, copy)
        values, copy = copy, None
    for start in range(0, n_rows, step):
        hashed = hashlib.sha256(f"{total!r}|".encode())
        stop = min(start + step, n_rows)
        for row in range(start, stop, rows):
            box = (slice(row, min(row + rows, stop)), *(slice(0, size) for size in others))
            part = np.asarray(values[box])
            if copy is not None:
                copy[box] = _storable(part)
            if text:
                hashed.update(b"[" if row == start else b", ")
                hashed.update(repr(part.tolist())[1:-1].encode())
            else:
                hashed.update(part.astype(dtype, copy=False).tobytes())
        hashed.update(b"]|" if text else b"|")
        total = hashed.hexdigest()[:32]
    return total


def _cells_per_read(values: Any) -> int:
    """A power of two, which is smaller for long text."""
    if not is_text(values.dtype) or len(values.shape) != 1:
        return _CELLS_PER_READ
    if (length := getattr(values, "cell_bytes", None)) is None:
        ends = [*values[:_PEEKED_CELLS], *values[-_PEEKED_CELLS:]]
        length = sum(len(str(cell)) for cell in ends) // max(1, len(ends))
    return max(1, min(_CELLS_PER_READ, _BYTES_PER_READ >> max(0, length - 1).bit_length()))


def array_name(name: str) -> str:
    """A column's name as the name of an array that a CF `coordinates` attribute can list."""
    return "_".join(name.replace("/", " ").split()).lstrip(".") or "id"


def distinct_names(
    description: InputDescription, reserved: Collection[str] = ()
) -> InputDescription:
    """Put `input_` before a name that is reserved, or that another coordinate's array has."""
    dims, coordinates = description.dims, description.coordinates
    names = list(dict.fromkeys([*dims, *coordinates]))
    taken = {name.casefold() for name in reserved}
    new: dict[Any, Any] = {None: None}
    for name in names:
        free = name
        if name in coordinates or name in reserved:
            while array_name(free).casefold() in taken or (free != name and free in names):
                free = f"input_{free}"
            taken.add(array_name(free).casefold())
        new[name] = free
    return replace(
        description,
        dims=tuple(new[dim] for dim in dims),
        coordinates={
            new[name]: replace(coordinate, dims=tuple(new[dim] for dim in coordinate.dims))
            for name, coordinate in coordinates.items()
        },
        grid_mapping=new[description.grid_mapping],
        id_name=new[description.id_name],
    )
