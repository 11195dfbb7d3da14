"""An array of any rank: find its features, its rows and what describes them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from dkm.boxes import touched
from dkm.errors import InputError
from dkm.readers.cubes import packing
from dkm.readers.grids.grid import Grid
from dkm.readers.request import Request
from dkm.readers.rows.dense import DenseSource
from dkm.readers.rows.layer import Layer, check_numeric
from dkm.readers.rows.layered import LayeredSource, check_size
from dkm.settings import Settings
from dkm.source import Coordinate, Description

FEATURE_DIMS = {"band", "bands", "c", "channel", "channels", "feature", "features", "variable"}
FEATURE_DIMS |= {"wavelength", "wavelengths"}


@dataclass(frozen=True)
class Variable:
    grid: Grid
    dims: tuple[str, ...] | None = None
    attrs: dict[str, Any] = field(default_factory=dict)  # those of the CF conventions count
    fill_origin: str | None = None  # what declared `_FillValue`, if no attribute did
    is_level: bool = False  # one of the coordinates that were stacked into its dimension
    remarks: tuple[str, ...] = ()  # for the summary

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
    beside: Variables | None = None,
    spare: Collection[int] = (),
) -> LayeredSource:
    """Weights and IDs may be named among the coordinates, or among the variables `beside` it.

    `spare` are positions along the feature axis that are features only if they are asked for.
    """
    coordinates = coordinates or {}
    check_numeric(array.grid.dtype, request.name)
    if len(array.grid.shape) < 2:
        raise InputError(
            f"{request.name} has shape {array.grid.shape}, but a 2D array of rows and features is "
            "expected. Reshape your data: reshape(-1, 1) is one feature, reshape(1, -1) one row."
        )
    along = feature_dim(array, request)
    sizes = array.sizes
    count = sizes.pop(along)
    check_size(tuple(sizes.values()), count, request.name)
    names = names or names_along(along, coordinates, request)
    chosen, used = request.choose(names, count)
    if spare and used and chosen is None and used != request.wanted:
        chosen = [j for j in range(count) if j not in spare]
        used = tuple(used[j] for j in chosen)
    source: LayeredSource
    if not array.grid.sparse:
        layers, order = _select(as_layer(array, tuple(sizes), request), chosen)
        source = DenseSource(tuple(sizes.values()), layers, order)
    elif array.axes[1:] == (along,):
        from dkm.readers.rows.sparse import SparseSource

        source = SparseSource(array.grid, chosen, request.settings.nodata)
    else:
        raise InputError("A sparse input must be a matrix with its features along the last axis.")
    source.feature_names = used
    describe(source, [array], sizes, coordinates, beside or {}, request)
    if chosen:
        unused = sorted(set(range(count)) - set(chosen))
        left_out = tuple(names[j] if names else str(j) for j in unused)
        source.description = replace(source.description, left_out=left_out)
    return source


def check_aligned(name: str, array: Variable, sizes: dict[str, int]) -> None:
    if not array.sizes.items() <= sizes.items():
        raise InputError(
            f"{name!r} has dimensions {shown(array.sizes)}, which are not among {shown(sizes)}."
        )


def feature_dim(array: Variable, request: Request) -> str:
    axes = array.axes
    given = request.settings.feature_dim
    if given is None and array.attrs.get("feature_dim") in axes:  # as `dkm convert` writes
        return array.attrs["feature_dim"]
    if given in axes:
        return str(given)
    if isinstance(given, int) and -len(axes) <= given < len(axes):
        return axes[given]
    likely = [dim for dim in axes if dim.lower() in FEATURE_DIMS]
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


def names_along(dim: str, coordinates: Variables, request: Request) -> list[str] | None:
    """The values of a dimension's coordinate, or for a stacked one such as "lat=10.0 lon=2.5"."""
    along = {name: c for name, c in sorted(coordinates.items()) if c.axes == (dim,)}
    if dim in along:
        return packing.as_names(along[dim].grid[:], along[dim].attrs)
    # A file does not say which coordinates were stacked, but a model's names do.
    known = re.findall(r"([^\s:=]+)=", request.features[0]) if request.features else []
    levels = [
        [f"{name}={value}" for value in packing.as_names(level.grid[:], level.attrs)]
        for name, level in along.items()
        if level.is_level or name in known
    ]
    return [" ".join(parts) for parts in zip(*levels, strict=True)] or None


def as_layer(array: Variable, row_dims: tuple[str, ...], request: Request) -> Layer:
    axes = tuple(row_dims.index(dim) if dim in row_dims else None for dim in array.axes)
    width = array.grid.shape[axes.index(None)] if None in axes else 1
    layer = Layer(array.grid, axes, slice(0, width))
    return packing.unpacked(layer, _heeded(array, request), request.settings.nodata)


def _heeded(array: Variable, request: Request) -> dict[str, Any]:
    return packing.without_declared(array.attrs) if request.ignores_declared else array.attrs


def _select(layer: Layer, chosen: list[int] | None) -> tuple[list[Layer], list[int] | None]:
    """Layers that read only the chunks with chosen features, and the order of their columns."""
    if chosen is None:
        return [layer], None
    starts = layer.grid.starts[layer.axes.index(None)] if layer.grid.starts else [0]

    def chunk_of(column: int) -> int:
        return touched(starts, slice(column, column + 1)).start

    stored = sorted(chosen, key=chunk_of)
    layers = [layer.narrowed(list(group)) for _, group in groupby(stored, chunk_of)]
    places = {column: place for place, column in enumerate(stored)}
    return layers, None if stored == chosen else [places[column] for column in chosen]


def describe(
    source: LayeredSource,
    arrays: list[Variable],
    sizes: dict[str, int],
    coordinates: Variables,
    beside: Variables,
    request: Request,
) -> None:
    """Add the description, and the weights and IDs if the settings name variables."""
    settings = request.settings
    dims = tuple(sizes)
    named = coordinates | beside
    source.declares_nodata = settings.nodata is not None
    for array in arrays:
        attrs, grid = _heeded(array, request), array.grid
        notes = packing.notes(attrs, grid.dtype, array.fill_origin)
        source.declares_nodata |= bool(notes or grid.masked or packing.declared(attrs))
        source.remarks += (*array.remarks, *notes)
    if settings.weights in named:
        weights = named[settings.weights]
        check_numeric(weights.grid.dtype, f"Variable {settings.weights!r}")
        check_aligned(settings.weights, weights, sizes)
        source.weigh(as_layer(weights, dims, replace(request, settings=Settings())))
    kept = {n: c for n, c in coordinates.items() if c.sizes.items() <= sizes.items()}
    id_name = settings.id_column or arrays[0].attrs.get("id_column")
    if settings.id_column in named:
        if named[settings.id_column].axes != dims or len(dims) > 1:
            raise InputError(f"{id_name!r} does not give one ID to each row of a table.")
        kept[settings.id_column] = named[settings.id_column]
    elif id_name is None and len(dims) == 1:
        id_name = dims[0]
    grid_mapping = str(arrays[0].attrs.get("grid_mapping", "spatial_ref")).partition(":")[0]
    source.description = Description(
        dims=dims,
        coordinates={name: _coordinate(variable) for name, variable in kept.items()},
        grid_mapping=grid_mapping if grid_mapping in kept else None,
        id_name=id_name if id_name in kept and kept[id_name].axes == dims else None,
    )


def _coordinate(variable: Variable) -> Coordinate:
    attrs = {key: value for key, value in variable.attrs.items() if key not in packing.LINKS}
    return Coordinate(variable.axes, variable.grid, attrs)


def shown(sizes: dict[str, int]) -> str:
    return "(" + ", ".join(f"{dim}: {size}" for dim, size in sizes.items()) + ")"
