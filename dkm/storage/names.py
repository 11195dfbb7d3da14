"""Keep the names of a group's arrays apart, also on a disk that ignores case."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from dkm.source import InputDescription
from dkm.storage.coordinates import array_name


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
