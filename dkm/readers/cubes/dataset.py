"""A dataset: its variables are the features, or hold them along one dimension."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dkm.errors import InputError
from dkm.readers.cubes import cube, packing
from dkm.readers.cubes.cube import Variable, Variables, shown
from dkm.readers.request import FeatureError, Request, listing
from dkm.readers.rows.dense import DenseSource
from dkm.readers.rows.layer import check_numeric
from dkm.readers.rows.layered import LayeredSource, check_size

_MAP_DIMS = {"x", "y", "lat", "lon", "latitude", "longitude"}


def open_dataset(members: Variables, declared: set[str], request: Request) -> LayeredSource:
    """`declared` names coordinates, beside those that the members' attributes point to."""
    linked = declared | {n for m in members.values() for n in (*m.axes, *linked_from(m))}
    coordinates = {name: member for name, member in members.items() if name in linked}
    spare = {*linked, request.settings.weights, request.settings.id_column}
    numbers = [
        name
        for name, member in members.items()
        if name not in spare and member.grid.dtype.kind in "biuf" and member.grid.shape
    ]
    describing = {n for m in members.values() for n in _named_by(m, packing.DESCRIBING)}
    usable = [name for name in numbers if name not in describing] or numbers
    wanted = _wanted(members, usable, request)
    source: LayeredSource
    if len(wanted) == 1 and _holds_features(members[wanted[0]], wanted[0], request):
        if request.settings.columns == tuple(wanted):
            request = replace(request, settings=replace(request.settings, columns=None))
        source = cube.open_array(members[wanted[0]], request, coordinates, beside=members)
    else:
        source = open_stack({n: members[n] for n in wanted}, request, coordinates, members)
    unlisted = {*(spare - describing), *wanted, request.settings.weights}
    unused = [name for name in members if name not in unlisted]
    left_out = (*source.description.left_out, *(n for n in unused if members[n].grid.shape))
    source.description = replace(source.description, left_out=left_out)
    return source


def linked_from(array: Variable) -> list[str]:
    """The names of an array's coordinates and CRS."""
    return [*_named_by(array, ("coordinates", "grid_mapping")), "spatial_ref"]


def _named_by(array: Variable, keys: tuple[str, ...]) -> list[str]:
    links = (str(array.attrs.get(key, "")) for key in keys)
    # "crs: x y" names three variables, but the cell measure "area: cell_area" only one.
    return re.sub(r"\b(area|volume):|:", " ", " ".join(links)).split()


def _wanted(members: Variables, usable: list[str], request: Request) -> list[str]:
    columns, wanted = request.settings.columns, request.wanted
    if request.features and not set(request.features) <= set(members):
        # They may be steps along a dimension: of several variables, or of one.
        stems = tuple(dict.fromkeys(name.partition(":")[0] for name in request.features))
        if set(stems) <= set(members):
            wanted = stems
        elif columns and len(columns) == 1 and columns[0] in members:
            wanted = columns
    one_cube = len(usable) == 1 and set(wanted or ()).isdisjoint(members)
    if wanted and not (one_cube and _holds_features(members[usable[0]], "", request)):
        request.find(wanted, list(dict.fromkeys([*usable, *members])), "variable")
        return list(wanted)
    if not usable:
        raise InputError(f"{request.name} holds no array of numbers.")
    if len({frozenset(members[name].sizes.items()) for name in usable}) > 1:
        choices = "; ".join(f"{name} {shown(members[name].sizes)}" for name in usable[:20])
        raise InputError(
            f"The variables of {request.name} differ in their dimensions. Choose with --columns "
            f"from: {choices}."
        )
    return usable


def _holds_features(array: Variable, name: str, request: Request) -> bool:
    """Whether a dataset's only chosen variable has a feature axis, or is the one feature."""
    dims = {dim.lower() for dim in array.axes}
    if request.features == (name,):
        return False
    if request.settings.feature_dim is not None or dims & cube.FEATURE_DIMS:
        return True
    return request.settings.columns != (name,) and len(dims) > 1 and not dims <= _MAP_DIMS


def open_stack(
    arrays: Variables, request: Request, coordinates: Variables, beside: Variables | None = None
) -> DenseSource:
    """Variables as features. One that lacks a dimension is repeated along it."""
    widest = max(arrays.values(), key=lambda array: len(array.axes))
    sizes = widest.sizes
    along = None
    steps: Sequence[Any] = ()
    if request.settings.feature_dim is not None:
        along = cube.feature_dim(widest, request)
        steps = cube.names_along(along, coordinates, request) or range(sizes[along])
    names = []
    for name, array in arrays.items():
        check_numeric(array.grid.dtype, f"Variable {name!r}")
        cube.check_aligned(name, array, sizes)
        names += [f"{name}:{step}" for step in steps] if along in array.axes else [name]
    sizes = {dim: size for dim, size in sizes.items() if dim != along}
    check_size(tuple(sizes.values()), len(names), request.name)
    order = request.match(names)
    if order and (extra := sorted(set(names) - set(request.features or ()))):
        raise FeatureError(f"{request.name} has features that the model lacks: {listing(extra)}.")
    layers = [cube.as_layer(array, tuple(sizes), request) for array in arrays.values()]
    source = DenseSource(tuple(sizes.values()), layers, order)
    source.feature_names = request.features if order else tuple(names)
    cube.describe(source, list(arrays.values()), sizes, coordinates, beside or {}, request)
    return source
