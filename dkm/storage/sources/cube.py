"""Arrays of any rank, alone or as the variables of a dataset: find the features and the rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np

from dkm.errors import InputError
from dkm.storage.boxes import touched
from dkm.storage.source import Coordinate, Description
from dkm.storage.sources import packing
from dkm.storage.sources.dense import DenseSource
from dkm.storage.sources.grid import Grid
from dkm.storage.sources.layer import Layer, check_numeric
from dkm.storage.sources.layered import check_size
from dkm.storage.sources.request import Request, listing

_FEATURE_DIMS = {"band", "bands", "c", "channel", "channels", "feature", "features", "variable"}
_FEATURE_DIMS |= {"wavelength", "wavelengths"}
_MAP_DIMS = {"x", "y", "lat", "lon", "latitude", "longitude"}


@dataclass(frozen=True)
class Variable:
    grid: Grid
    dims: tuple[str, ...] | None = None
    attrs: dict[str, Any] = field(default_factory=dict)  # those of the CF conventions count

    @property
    def axes(self) -> tuple[str, ...]:
        rank = len(self.grid.shape)
        if self.dims is None and rank == 2:
            return "row", "feature"
        return tuple(f"dim_{axis}" for axis in range(rank)) if self.dims is None else self.dims

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.axes, self.grid.shape, strict=True))


Variables = dict[str, Variable]


def open_array(
    array: Variable,
    request: Request,
    coordinates: Variables | None = None,
    *,
    names: Sequence[str] | None = None,
) -> DenseSource:
    """One array, with its features along one axis."""
    coordinates = coordinates or {}
    check_numeric(array.grid.dtype, request.name)
    if len(array.grid.shape) < 2:
        raise InputError(
            f"{request.name} has shape {array.grid.shape}, but a 2D array of rows and features is "
            "expected. Reshape your data: reshape(-1, 1) is one feature, reshape(1, -1) one row."
        )
    feature_dim = _feature_dim(array, request)
    sizes = array.sizes
    count = sizes.pop(feature_dim)
    check_size(tuple(sizes.values()), count, request.name)
    names = names or _names_along(feature_dim, coordinates)
    chosen, used = request.choose(names, count)
    layers, order = _select(_layer(array, tuple(sizes), request), chosen)
    source = DenseSource(tuple(sizes.values()), layers, order)
    source.feature_names = used
    left_out = sorted(set(range(count)) - set(chosen)) if chosen else []
    unused = [names[j] if names else str(j) for j in left_out]
    return _describe(source, [array], sizes, coordinates, coordinates, unused, request)


def open_variables(variables: Variables, request: Request, coordinates: Variables) -> DenseSource:
    """A dataset. Its variables are the features, or hold them along one dimension."""
    settings = request.settings
    spare = {settings.weights, settings.id_column}
    usable = [n for n, v in variables.items() if v.grid.dtype.kind in "biuf" and v.grid.shape]
    wanted = _wanted_variables(variables, [n for n in usable if n not in spare], request)
    if len(wanted) == 1 and _holds_features(variables[wanted[0]], wanted[0], request):
        if settings.columns == tuple(wanted):
            request = replace(request, settings=replace(settings, columns=None))
        array = variables[wanted[0]]
        source = open_array(array, replace(request, settings=_without_roles(request)), coordinates)
        sizes = dict(zip(source.description.dims, source.shape, strict=True))
        unused = list(source.description.left_out)
    else:
        source, sizes = _stack({name: variables[name] for name in wanted}, request, coordinates)
        unused = []
    unused += [name for name in usable if name not in wanted and name not in spare]
    arrays = [variables[name] for name in wanted]
    return _describe(source, arrays, sizes, coordinates, variables | coordinates, unused, request)


def _without_roles(request: Request) -> Any:
    return replace(request.settings, weights=None, id_column=None)


def _wanted_variables(variables: Variables, usable: list[str], request: Request) -> list[str]:
    columns = request.settings.columns
    wanted = request.wanted
    if request.features and request.settings.feature_dim is not None:
        stems = tuple(dict.fromkeys(name.partition(":")[0] for name in request.features))
        wanted = stems if set(stems) <= set(variables) else columns
    elif request.features and columns and len(columns) == 1:
        wanted = columns if request.features[0] not in variables else wanted
    one_cube = len(usable) == 1 and not set(wanted or ()) & set(variables)
    if wanted and not (one_cube and _holds_features(variables[usable[0]], "", request)):
        request.find(wanted, list(variables), "variable")
        return list(wanted)
    if not usable:
        raise InputError(f"{request.name} holds no array of numbers.")
    if len({frozenset(variables[name].sizes.items()) for name in usable}) > 1:
        choices = "; ".join(f"{name} {_shown(variables[name].sizes)}" for name in usable[:20])
        raise InputError(
            f"The variables of {request.name} differ in their dimensions. Choose with --columns "
            f"from: {choices}."
        )
    return usable


def _holds_features(array: Variable, name: str, request: Request) -> bool:
    """Whether a dataset's only chosen variable has a feature axis, or is the one feature."""
    if request.features == (name,):
        return False
    named = request.settings.columns == (name,)
    plain = {dim.lower() for dim in array.axes}
    is_table = len(plain) == 2 and not plain & _MAP_DIMS
    return bool(
        request.settings.feature_dim is not None
        or plain & _FEATURE_DIMS
        or is_table
        or (len(plain) > 2 and not named)
    )


def _stack(
    arrays: Variables, request: Request, coordinates: Variables
) -> tuple[DenseSource, dict[str, int]]:
    widest = max(arrays.values(), key=lambda array: len(array.axes))
    sizes = widest.sizes
    feature_dim = None if request.settings.feature_dim is None else _feature_dim(widest, request)
    steps: Sequence[Any] = ()
    if feature_dim is not None:
        steps = _names_along(feature_dim, coordinates) or range(sizes[feature_dim])
    names = []
    for name, array in arrays.items():
        check_numeric(array.grid.dtype, f"Variable {name!r}")
        _check_aligned(name, array, sizes)
        names += [f"{name}:{step}" for step in steps] if feature_dim in array.axes else [name]
    sizes.pop(feature_dim or "", None)
    check_size(tuple(sizes.values()), len(names), request.name)
    layers = [_layer(array, tuple(sizes), request) for array in arrays.values()]
    order = None
    if request.features and tuple(names) != request.features:
        order = request.find(request.features, names, "feature")
        if len(order) != len(names):
            extra = sorted(set(names) - set(request.features))
            raise InputError(f"{request.name} has features that the model lacks: {listing(extra)}.")
    source = DenseSource(tuple(sizes.values()), layers, order)
    source.feature_names = request.features or tuple(names)
    return source, sizes


def _check_aligned(name: str, array: Variable, sizes: dict[str, int]) -> None:
    if not array.sizes.items() <= sizes.items():
        raise InputError(
            f"{name!r} has dimensions {_shown(array.sizes)}, which are not among {_shown(sizes)}."
        )


def _feature_dim(array: Variable, request: Request) -> str:
    axes, given = array.axes, request.settings.feature_dim
    if given in axes:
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
    raise InputError(f"{request.name} {problem}. Set --feature-dim to one of: {choices}.")


def _names_along(dim: str, coordinates: Variables) -> list[str] | None:
    if dim not in coordinates or coordinates[dim].axes != (dim,):
        return None
    return packing.as_names(coordinates[dim].grid[:], coordinates[dim].attrs)


def _layer(array: Variable, row_dims: tuple[str, ...], request: Request | None) -> Layer:
    axes = tuple(row_dims.index(dim) if dim in row_dims else None for dim in array.axes)
    width = array.grid.shape[axes.index(None)] if None in axes else 1
    layer = Layer(array.grid, axes, slice(0, width))
    return packing.unpacked(layer, array.attrs, request.settings.nodata if request else None)


def _select(layer: Layer, chosen: list[int] | None) -> tuple[list[Layer], list[int] | None]:
    """Layers that read only the chunks with chosen features, and the order of their columns."""
    if chosen is None:
        return [layer], None
    starts = layer.grid.starts[layer.axes.index(None)] if layer.grid.starts else [0]

    def chunk_of(column: int) -> int:
        return touched(starts, slice(column, column + 1)).start

    stored = sorted(chosen, key=chunk_of)
    layers = []
    for _, group in groupby(stored, chunk_of):
        columns = np.array(list(group))
        first, last = int(columns.min()), int(columns.max())
        take = tuple((columns - first).tolist())
        layers.append(
            replace(
                layer,
                span=slice(first, last + 1),
                take=None if take == tuple(range(last + 1 - first)) else take,
                scale=None if layer.scale is None else layer.scale[columns],
                offset=None if layer.offset is None else layer.offset[columns],
            )
        )
    places = {column: place for place, column in enumerate(stored)}
    return layers, None if stored == chosen else [places[column] for column in chosen]


def _describe(
    source: DenseSource,
    arrays: list[Variable],
    sizes: dict[str, int],
    coordinates: Variables,
    named: Variables,
    left_out: list[str],
    request: Request,
) -> DenseSource:
    """Add the description, and the weights and IDs if they are among `named`."""
    settings, dims = request.settings, tuple(sizes)
    source.declares_nodata = settings.nodata is not None or any(
        packing.declares_nodata(array.grid, array.attrs) for array in arrays
    )
    if settings.weights in named:
        weights = named[settings.weights]
        check_numeric(weights.grid.dtype, f"Variable {settings.weights!r}")
        _check_aligned(settings.weights, weights, sizes)
        source.weigh(_layer(weights, dims, None))
    kept = {n: c for n, c in coordinates.items() if c.sizes.items() <= sizes.items()}
    id_name = settings.id_column or arrays[0].attrs.get("id_column")
    if settings.id_column in named:
        if named[settings.id_column].axes != dims or len(dims) > 1:
            raise InputError(f"{id_name!r} does not give one ID to each row of a table.")
        kept[settings.id_column] = named[settings.id_column]
    elif id_name is None and len(dims) == 1:
        id_name = dims[0]
    grid_mapping = arrays[0].attrs.get("grid_mapping", "spatial_ref")
    source.description = Description(
        dims=dims,
        coordinates={name: _coordinate(variable) for name, variable in kept.items()},
        grid_mapping=grid_mapping if grid_mapping in kept else None,
        id_name=id_name if id_name in kept and kept[id_name].axes == dims else None,
        left_out=tuple(left_out),
    )
    return source


def _coordinate(variable: Variable) -> Coordinate:
    attrs = {key: value for key, value in variable.attrs.items() if key not in packing.LINKS}
    return Coordinate(variable.axes, variable.grid, attrs)


def _shown(sizes: dict[str, int]) -> str:
    return "(" + ", ".join(f"{dim}: {size}" for dim, size in sizes.items()) + ")"
