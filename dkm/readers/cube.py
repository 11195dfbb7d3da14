"""An array of any rank, or a stack of several, as rows with their coordinates."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from dkm.boxes import touched
from dkm.errors import EmptyError, InputError
from dkm.readers import cf
from dkm.readers.fields import Flattened, cell_names, check_cells
from dkm.readers.options import FeatureError, ReadOptions, listing
from dkm.readers.rows import ArraySource, ColumnGroup, DenseSource, check_numeric, check_size
from dkm.readers.variables import (
    FEATURE_DIMS,
    Variable,
    Variables,
    feature_dims,
    names_along,
    shown_sizes,
)
from dkm.settings import Settings
from dkm.source import Column, Coordinate, Field, InputDescription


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
    named = array.dims and FEATURE_DIMS.intersection(map(str.lower, array.dims))
    has_features = named or options.settings.feature_dim is not None or "feature_dim" in array.attrs
    return not (has_features or array.data.sparse)


def _check_aligned(name: str, array: Variable, sizes: dict[str, int], advice: str = "") -> None:
    if not array.sizes.items() <= sizes.items():
        raise InputError(
            f"{name!r} has dimensions {shown_sizes(array.sizes)}, which are not among "
            f"{shown_sizes(sizes)}.{advice}"
        )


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
    if order and (extra := sorted(set(names) - {names[j] for j in order})):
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
