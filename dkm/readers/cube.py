"""An array of any rank, or a dataset of several: find its features, rows and coordinates."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np

from dkm.boxes import touched
from dkm.errors import EmptyError, InputError
from dkm.readers import cf
from dkm.readers.arrays import Array, widened
from dkm.readers.fields import Flattened, cell_names, check_cells
from dkm.readers.options import FeatureError, ReadOptions, listing
from dkm.readers.rows import ArraySource, ColumnGroup, DenseSource, check_numeric, check_size
from dkm.settings import Settings
from dkm.source import Column, Coordinate, Field, InputDescription

_FEATURE_DIMS = {"band", "bands", "c", "channel", "channels", "feature", "features", "variable"}
_FEATURE_DIMS |= {"wavelength", "wavelengths"}
_MAP_DIMS = {"x", "y", "lat", "lon", "latitude", "longitude"}


@dataclass(frozen=True)
class Variable:
    data: Array
    dims: tuple[str, ...] | None = None
    attrs: dict[str, Any] = field(default_factory=dict)  # those of the CF conventions count
    fill_origin: str | None = None  # what declared `_FillValue`, if no attribute did
    is_level: bool = False  # one of the coordinates that were stacked into its dimension
    notes: tuple[str, ...] = ()  # for the summary

    def __post_init__(self) -> None:
        object.__setattr__(self, "data", widened(self.data))

    @property
    def axes(self) -> tuple[str, ...]:
        rank = len(self.data.shape)
        if self.dims is None and rank == 2:
            return "row", "feature"
        return tuple(f"dim_{axis}" for axis in range(rank)) if self.dims is None else self.dims

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.axes, self.data.shape, strict=True))


Variables = dict[str, Variable]


def open_array(
    array: Variable,
    options: ReadOptions,
    coordinates: Variables | None = None,
    *,
    names: Sequence[str] | None = None,
    beside: Variables | None = None,
    optional: Collection[int] = (),
) -> ArraySource:
    """Weights and IDs may be named among the coordinates, or among the variables `beside` it.

    `optional` are positions along the feature axis that are features only if they are asked for.
    """
    coordinates = coordinates or {}
    check_numeric(array.data.dtype, options.name)
    if options.is_metadata:
        raise InputError(f"--metadata must be a table, but {options.name} is an array.")
    if options.as_band and _is_one_band(array, options):
        return open_stack({"1": array}, options, coordinates, beside)
    if array.data.shape == (0,):  # as NumPy makes an empty list
        raise EmptyError(f"{options.name} is empty.")
    if len(array.data.shape) < 2:
        raise InputError(
            f"{options.name} has shape {array.data.shape}, but a 2D array of rows and features is "
            "expected. Reshape your data: reshape(-1, 1) is one feature, reshape(1, -1) one row."
        )
    dims, grid = feature_dims(array, options), None
    along = ",".join(dims)
    if dims[1:] and not array.data.sparse:
        grid = _field(array, dims, coordinates)
        names, optional = _steps(array, dims, coordinates, options), ()
        array = _flattened(array, dims)
    sizes = array.sizes
    count = sizes.pop(along, 1)
    check_size(tuple(sizes.values()), count, options.name)
    names = names or names_along(along, coordinates, options)
    chosen, used = options.choose(names, count)
    if optional and used and chosen is None and used != options.wanted:
        chosen = [j for j in range(count) if j not in optional]
        used = tuple(used[j] for j in chosen)
    source: ArraySource
    if not array.data.sparse:
        groups, order = _select(_as_group(array, tuple(sizes), options), chosen)
        source = DenseSource(tuple(sizes.values()), groups, order)
    elif array.axes[1:] == (along,):
        from dkm.readers.sparse import SparseSource

        source = SparseSource(array.data, chosen, options.settings.nodata)
    else:
        raise InputError("A sparse input must be a matrix with its features along the last axis.")
    source.feature_names = used
    _describe(source, [array], sizes, coordinates, beside or {}, options)
    known = names or [str(position) for position in range(count if options.keep else 0)]
    for name in options.kept_among(known):
        band = _as_group(array, tuple(sizes), options).narrowed(options.find([name], known))
        source.kept = {name: _column(band, {}, len(sizes)), **source.kept}
    if chosen:
        unused = sorted(set(range(count)) - set(chosen))
        left_out = tuple(names[j] if names else str(j) for j in unused)
        source.description = replace(source.description, left_out=left_out)
        grid = grid and Field.flat(len(chosen))
    source.description = replace(source.description, field=grid)
    return source


def _flattened(array: Variable, dims: tuple[str, ...]) -> Variable:
    """With those of `dims` that it has as one last axis, which is named after them all."""
    along = [array.axes.index(dim) for dim in dims if dim in array.axes]
    if not along or not dims[1:]:
        return array
    others = [dim for dim in array.axes if dim not in dims] or ["row"]
    data = Flattened(array.data, along)
    attrs = dict(array.attrs)
    for key in {"scales", "offsets"} & attrs.keys():  # a raster's, one for each band
        if len(set(attrs[key])) > 1:
            raise InputError("Bands with different scales or offsets cannot be read as fields.")
        attrs[key] = attrs[key][0]
    return replace(array, data=data, dims=(*others, ",".join(dims)), attrs=attrs)


def _field(array: Variable, dims: tuple[str, ...], coordinates: Variables) -> Field:
    sizes = {dim: array.sizes[dim] for dim in dims}
    mapping = _grid_mapping(array)
    own = {
        name: _coordinate(each)
        for name, each in coordinates.items()
        if (each.axes or name == mapping) and each.sizes.items() <= sizes.items()
    }
    return Field(sizes, own, mapping if mapping in own else None)


def _steps(
    array: Variable, dims: tuple[str, ...], coordinates: Variables, options: ReadOptions
) -> Sequence[str]:
    """The names of the features along those of `dims` that an array has. Positions may serve."""
    sizes = {dim: array.sizes[dim] for dim in dims if dim in array.axes}
    check_cells(math.prod(sizes.values()) * bool(dims[1:]), options.name)
    steps = {
        dim: tuple(names_along(dim, coordinates, options) or map(str, range(size)))
        for dim, size in sizes.items()
    }
    return cell_names(tuple(steps.items())) if dims[1:] else steps[dims[0]]


def _is_one_band(array: Variable, options: ReadOptions) -> bool:
    named = array.dims and _FEATURE_DIMS.intersection(map(str.lower, array.dims))
    has_features = named or options.settings.feature_dim is not None or "feature_dim" in array.attrs
    return not (has_features or array.data.sparse)


def _check_aligned(name: str, array: Variable, sizes: dict[str, int], advice: str = "") -> None:
    if not array.sizes.items() <= sizes.items():
        raise InputError(
            f"{name!r} has dimensions {_shown(array.sizes)}, which are not among {_shown(sizes)}."
            + advice
        )


def feature_dims(array: Variable, options: ReadOptions) -> tuple[str, ...]:
    given = options.settings.feature_dim
    if given is None and "feature_dim" in array.attrs:  # as `dkm convert` writes
        stored = tuple(np.ravel(array.attrs["feature_dim"]).tolist())
        given = stored if set(stored) <= set(array.axes) else None
    asked = given if isinstance(given, tuple) else (given,)
    dims = tuple(_feature_dim(array, each, options) for each in asked)
    if len(set(dims)) < len(dims):
        raise InputError(f"--feature-dim names {max(dims, key=dims.count)!r} more than once.")
    return dims


def _feature_dim(array: Variable, given: str | int | None, options: ReadOptions) -> str:
    axes = array.axes
    if given in axes:
        if not array.sizes[str(given)]:
            raise EmptyError(f"{options.name} is empty: it has no steps along {given!r}.")
        return str(given)
    if isinstance(given, int) and -len(axes) <= given < len(axes):
        return axes[given]
    likely = [dim for dim in axes if dim.lower() in _FEATURE_DIMS]
    if given is None and len(likely) == 1:
        return likely[0]
    if given is None and len(axes) == 2:
        return axes[1]
    choices = ", ".join(
        f"{axis if array.dims is None else dim} (length {size:,})"
        for axis, (dim, size) in enumerate(array.sizes.items())
    )
    problem = (
        "does not say which axis holds its features" if given is None else f"has no axis {given!r}"
    )
    raise InputError(f"{options.name} {problem}. Set --feature-dim to one of: {choices}.")


def names_along(dim: str, coordinates: Variables, options: ReadOptions) -> list[str] | None:
    """The values of a dimension's coordinate, or for a stacked one such as "lat=10.0 lon=2.5"."""
    along = {name: c for name, c in sorted(coordinates.items()) if c.axes == (dim,)}
    if dim in along:
        return cf.as_names(along[dim].data[:], along[dim].attrs)
    # A file does not say which coordinates were stacked, but a model's names do.
    known = re.findall(r"([^\s:=]+)=", options.features[0]) if options.features else []
    levels = [
        [f"{name}={value}" for value in cf.as_names(level.data[:], level.attrs)]
        for name, level in along.items()
        if level.is_level or name in known
    ]
    return [" ".join(parts) for parts in zip(*levels, strict=True)] or None


def band_names(descriptions: Sequence[str], options: ReadOptions) -> list[str] | None:
    """The bands' descriptions, unless bands are asked for in another way, such as by number."""
    usable = all(descriptions) and len(set(descriptions)) > 1
    asked = options.wanted or options.settings.exclude or ()
    return list(descriptions) if usable and set(asked) <= set(descriptions) else None


def _as_group(array: Variable, row_dims: tuple[str, ...], options: ReadOptions) -> ColumnGroup:
    axes = tuple(row_dims.index(dim) if dim in row_dims else None for dim in array.axes)
    width = array.data.shape[axes.index(None)] if None in axes else 1
    group = ColumnGroup(array.data, axes, slice(0, width))
    return cf.unpacked(group, cf.in_force(array.attrs, options), options.settings.nodata)


def _select(
    group: ColumnGroup, chosen: list[int] | None
) -> tuple[list[ColumnGroup], list[int] | None]:
    """Groups that read only the chunks with chosen features, and the order of their columns."""
    if chosen is None:
        return [group], None
    starts = group.data.starts[group.axes.index(None)] if group.data.starts else [0]

    def chunk_of(column: int) -> int:
        return touched(starts, slice(column, column + 1)).start

    stored = sorted(chosen, key=chunk_of)
    groups = [group.narrowed(list(columns)) for _, columns in groupby(stored, chunk_of)]
    places = {column: place for place, column in enumerate(stored)}
    return groups, None if stored == chosen else [places[column] for column in chosen]


def _describe(
    source: ArraySource,
    arrays: list[Variable],
    sizes: dict[str, int],
    coordinates: Variables,
    beside: Variables,
    options: ReadOptions,
) -> None:
    """Add the description, and the weights and IDs if the settings name variables."""
    settings = options.settings
    dims = tuple(sizes)
    named = coordinates | beside
    source.declares_nodata = settings.nodata is not None
    for array in arrays:
        attrs, data = cf.in_force(array.attrs, options), array.data
        notes = cf.notes(attrs, data.dtype, array.fill_origin)
        source.declares_nodata |= bool(notes or data.masked or cf.declared(attrs))
        source.known_notes += (*array.notes, *notes)
    if settings.weights in named:
        weights = named[settings.weights]
        check_numeric(weights.data.dtype, f"Variable {settings.weights!r}")
        _check_aligned(settings.weights, weights, sizes, " Weights are for rows, not for features.")
        source.set_weights(_as_group(weights, dims, replace(options, settings=Settings())))
    source.kept = {n: _kept(n, named[n], sizes, options) for n in options.kept_among(named)}
    kept = {n: c for n, c in coordinates.items() if c.sizes.items() <= sizes.items()}
    id_name = settings.id_column or arrays[0].attrs.get("id_column")
    if settings.id_column in named:
        if named[settings.id_column].axes != dims or len(dims) > 1:
            raise InputError(f"{id_name!r} does not give one ID to each row of a table.")
        kept[settings.id_column] = named[settings.id_column]
    elif id_name is None and len(dims) == 1:
        id_name = dims[0]
    grid_mapping = _grid_mapping(arrays[0])
    steps = (c for n, c in coordinates.items() if n not in kept and "calendar" in c.attrs)
    source.description = InputDescription(
        dims=dims,
        calendar=next((str(c.attrs["calendar"]).lower() for c in steps), None),
        coordinates={name: _coordinate(each) for name, each in kept.items()},
        grid_mapping=grid_mapping if grid_mapping in kept else None,
        id_name=id_name if id_name in kept and kept[id_name].axes == dims else None,
    )


def _grid_mapping(array: Variable) -> str:
    return str(array.attrs.get("grid_mapping", "spatial_ref")).partition(":")[0]


def _coordinate(array: Variable) -> Coordinate:
    return Coordinate(array.axes, array.data, cf.without(array.attrs, *cf.LINKS))


def _kept(name: str, array: Variable, sizes: dict[str, int], options: ReadOptions) -> Column:
    _check_aligned(name, array, sizes)
    dims = tuple(sizes)
    if array.data.dtype.kind not in "iuf":
        return _column(ColumnGroup(array.data, tuple(map(dims.index, array.axes))), {}, len(dims))
    group = _as_group(array, dims, replace(options, settings=Settings()))
    return _column(group, array.attrs, len(dims))


def _column(group: ColumnGroup, attrs: dict[str, Any], rank: int) -> Column:
    from dkm.readers.kept import ArrayColumn  # which loads Arrow

    return ArrayColumn(group, attrs, rank)


def _shown(sizes: dict[str, int]) -> str:
    return "(" + ", ".join(f"{dim}: {size}" for dim, size in sizes.items()) + ")"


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
    source.description = replace(source.description, left_out=left_out)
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
        choices = "; ".join(f"{name} {_shown(members[name].sizes)}" for name in usable[:20])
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
    if options.settings.feature_dim is not None or dims & _FEATURE_DIMS:
        return True
    if options.as_band:
        return False
    return options.settings.columns != (name,) and len(dims) > 1 and not dims <= _MAP_DIMS


def open_stack(
    arrays: Variables, options: ReadOptions, coordinates: Variables, beside: Variables | None = None
) -> DenseSource:
    """Variables as features. One that lacks a dimension is repeated along it."""
    widest = max(arrays.values(), key=lambda array: len(array.axes))
    dims = () if options.settings.feature_dim is None else feature_dims(widest, options)
    names = []
    for name, array in arrays.items():
        check_numeric(array.data.dtype, f"Variable {name!r}")
        _check_aligned(name, array, widest.sizes)
        if set(dims).isdisjoint(array.axes):
            names.append(name)
        else:
            names += [f"{name}:{step}" for step in _steps(array, dims, coordinates, options)]
    sizes = _flattened(widest, dims).sizes
    sizes.pop(",".join(dims), None)
    check_size(tuple(sizes.values()), len(names), options.name)
    order = options.match(names)
    if order and (extra := sorted(set(names) - set(options.features or ()))):
        raise FeatureError(f"{options.name} has features that the model lacks: {listing(extra)}.")
    groups = [_as_group(_flattened(a, dims), tuple(sizes), options) for a in arrays.values()]
    source = DenseSource(tuple(sizes.values()), groups, order)
    source.feature_names = options.features if order else tuple(names)
    _describe(source, list(arrays.values()), sizes, coordinates, beside or {}, options)
    if dims[1:]:
        grid = _field(widest, dims, coordinates).of_variables(list(arrays))
        is_filled = not order and math.prod(grid.sizes.values()) == len(names)
        grid = grid if is_filled else Field.flat(len(names))
        source.description = replace(source.description, field=grid)
    return source
