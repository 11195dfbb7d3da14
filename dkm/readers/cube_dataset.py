"""A dataset of several variables: choose those that hold the features."""

import re
from dataclasses import replace

from dkm.errors import InputError
from dkm.readers import cf
from dkm.readers.cube import open_array, open_stack
from dkm.readers.options import ReadOptions
from dkm.readers.rows import ArraySource
from dkm.readers.variables import FEATURE_DIMS, Variable, Variables, shown_sizes

_MAP_DIMS = {"x", "y", "lat", "lon", "latitude", "longitude"}


def open_dataset(members: Variables, declared: set[str], options: ReadOptions) -> ArraySource:
    """`declared` names coordinates, beside those that the members' attributes point to."""
    linked = declared | {n for m in members.values() for n in (*m.axes, *linked_from(m))}
    coordinates = {name: member for name, member in members.items() if name in linked}
    reserved = {*linked, *options.weights_and_ids}
    numbers = [
        name
        for name, member in members.items()
        if name not in reserved and member.data.dtype.kind in "biuf" and member.data.shape
    ]
    describing = {n for m in members.values() for n in _named_by(m, cf.DESCRIBING)}
    usable = [name for name in numbers if name not in describing] or numbers
    rest = [name for name in usable if name not in (options.settings.exclude or ())]
    if options.settings.columns is None and 0 < len(rest) < len(usable):
        options = replace(options, settings=replace(options.settings, columns=tuple(rest)))
    wanted = _wanted(members, usable, options)
    source: ArraySource
    if len(wanted) == 1 and _holds_features(members[wanted[0]], wanted[0], options):
        if options.settings.columns == tuple(wanted):
            options = replace(options, settings=replace(options.settings, columns=None))
        source = open_array(members[wanted[0]], options, coordinates, beside=members)
    else:
        source = open_stack({n: members[n] for n in wanted}, options, coordinates, members)
    unlisted = {*(reserved - describing), *wanted, options.settings.weights}
    unused = [name for name in members if name not in unlisted]
    left_out = (*source.description.left_out, *(n for n in unused if members[n].data.shape))
    units = {n: str(members[n].attrs.get("units", "")) for n in wanted if members[n].dims}
    source.description = replace(source.description, left_out=left_out, variables=units)
    return source


def linked_from(array: Variable) -> list[str]:
    """The names of an array's coordinates and CRS."""
    return [*_named_by(array, ("coordinates", "grid_mapping")), "spatial_ref"]


def _named_by(array: Variable, keys: tuple[str, ...]) -> list[str]:
    links = (str(array.attrs.get(key, "")) for key in keys)
    # "crs: x y" names three variables, but the cell measure "area: cell_area" only one.
    return re.sub(r"\b(area|volume):|:", " ", " ".join(links)).split()


def _wanted(members: Variables, usable: list[str], options: ReadOptions) -> list[str]:
    columns, wanted = options.settings.columns, options.wanted
    if options.features and not set(options.features) <= set(members):
        # They may be steps along a dimension: of several variables, or of one.
        stems = tuple(dict.fromkeys(name.partition(":")[0] for name in options.features))
        if set(stems) <= set(members):
            wanted = stems
        elif columns and len(columns) == 1 and columns[0] in members:
            wanted = columns
    one_cube = len(usable) == 1 and set(wanted or ()).isdisjoint(members)
    if wanted and not (one_cube and _holds_features(members[usable[0]], "", options)):
        options.find(wanted, list(dict.fromkeys([*usable, *members])), "variable")
        return list(wanted)
    if not usable:
        raise InputError(f"{options.name} holds no array of numbers.")
    if len({frozenset(members[name].sizes.items()) for name in usable}) > 1:
        choices = "; ".join(f"{name} {shown_sizes(members[name].sizes)}" for name in usable[:20])
        raise InputError(
            f"The variables of {options.name} differ in their dimensions. Choose with --columns "
            f"from: {choices}."
        )
    return usable


def _holds_features(array: Variable, name: str, options: ReadOptions) -> bool:
    """Whether a dataset's only chosen variable has a feature axis, or is the one feature."""
    dims = {dim.lower() for dim in array.axes}
    if options.features == (name,):
        return False
    if options.settings.feature_dim is not None or dims & FEATURE_DIMS:
        return True
    if options.as_band:
        return False
    return options.settings.columns != (name,) and len(dims) > 1 and not dims <= _MAP_DIMS
