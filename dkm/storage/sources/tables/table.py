"""What all tables share: the role of each column, and the source that their grids make."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dkm.errors import InputError
from dkm.storage.source import Coordinate, Description
from dkm.storage.sources.grids.grid import Grid
from dkm.storage.sources.request import Request, listing
from dkm.storage.sources.rows.dense import DenseSource
from dkm.storage.sources.rows.layer import Layer, storable
from dkm.storage.sources.rows.layered import check_size

NUMBER, VECTOR, OTHER = "number", "vector", "other"

_ELEMENT = re.compile(r"\[\d+\]$")  # the features of a list column are `name[0]`, `name[1]`, ...


@dataclass(frozen=True)
class Roles:
    """Positions among a table's columns."""

    names: Sequence[str]
    features: list[int]
    id: int | None
    weights: int | None
    chosen: bool  # the features were asked for by name

    @property
    def left_out(self) -> list[int]:
        used = {*self.features, self.id, self.weights}
        return [position for position in range(len(self.names)) if position not in used]


def width_of(columns: dict[Any, int | None]) -> int:
    """The features in some columns, given the length of each list column."""
    return sum(length or 1 for length in columns.values())


def are_positions(names: list[str]) -> bool:
    return names == [str(n) for n in range(len(names))]


def assign_roles(
    names: Sequence[str], kinds: Sequence[str], request: Request, index: Sequence[int] = ()
) -> Roles:
    """`index` are columns that label the rows, such as a frame's index."""
    settings = request.settings
    id_column = request.find([settings.id_column], names)[0] if settings.id_column else None
    weights = None
    if settings.weights and request.spelling(settings.weights, names) in names:
        weights = request.find([settings.weights], names)[0]
    features = _wanted(names, request)
    chosen = features is not None
    if features is None:
        free = sorted(set(range(len(names))) - {id_column, weights, *index})
        features = _default_features(names, kinds, free, request)
    elif id_column in features:
        raise InputError(f"Column {names[id_column]!r} cannot be both the ID and a feature.")
    unfit = [position for position in features if kinds[position] == OTHER]
    if weights is not None and kinds[weights] != NUMBER:
        unfit.append(weights)
    if unfit:
        raise InputError(f"Column {names[unfit[0]]!r} of {request.name} does not hold numbers.")
    if id_column is None and len(index) == 1 and index[0] not in features:
        id_column = index[0]
    return Roles(names, features, id_column, weights, chosen)


def _wanted(names: Sequence[str], request: Request) -> list[int] | None:
    wanted, known = request.wanted, set(names)
    if wanted is None or (request.features and request.unnamed and not set(wanted) <= known):
        return None
    columns = dict.fromkeys(name if name in known else _ELEMENT.sub("", name) for name in wanted)
    return request.find(list(columns), names)


def _default_features(
    names: Sequence[str], kinds: Sequence[str], free: list[int], request: Request
) -> list[int]:
    vectors = [position for position in free if kinds[position] == VECTOR]
    if len(vectors) > 1:
        choices = listing([names[position] for position in vectors])
        raise InputError(
            f"{request.name} has several list columns. Pick with --columns: {choices}."
        )
    # Beside an embedding, a year or a word count would swamp the distances.
    features = vectors or [position for position in free if kinds[position] == NUMBER]
    if not features and names:
        raise InputError(f"{request.name} has no column of numbers. It has {listing(names)}.")
    free_names = [names[position] for position in free]
    request.find([names[position] for position in features], free_names)  # refuses a repeated name
    return features


def table_source(
    roles: Roles,
    request: Request,
    *grids: Grid,
    lengths: dict[int, int] | None = None,
    ids: Grid | None = None,
    weights: Grid | None = None,
) -> DenseSource:
    """The grids lie side by side. `lengths` are those of the list columns, by position."""
    shape = grids[0].shape[:1]
    nodata = request.settings.nodata
    check_size(shape, grids[0].shape[1], request.name)
    missing = storable([nodata], grids[0].dtype)
    layers = [Layer(grid, (0, None), slice(0, grid.shape[1]), nodata=missing) for grid in grids]
    source = DenseSource(shape, layers)
    source.declares_nodata = nodata is not None
    source.feature_names = _feature_names(roles, lengths or {}, request)
    if weights is not None:
        source.weigh(Layer(weights, (0,)))
    id_name = None if roles.id is None else roles.names[roles.id]
    source.description = Description(
        coordinates={} if id_name is None else {id_name: Coordinate(("row",), ids)},
        id_name=id_name,
        left_out=tuple(roles.names[position] for position in roles.left_out),
    )
    return source


def _feature_names(
    roles: Roles, lengths: dict[int, int], request: Request
) -> tuple[str, ...] | None:
    if request.unnamed and not roles.chosen and not roles.left_out and not lengths:
        return None
    names: list[str] = []
    for position in roles.features:
        name = roles.names[position]
        if position in lengths:
            names += [f"{name}[{n}]" for n in range(lengths[position])]
        else:
            names.append(name)
    matched = request.features and roles.chosen and len(request.features) == len(names)
    return request.features if matched else tuple(names)


def common_dtype(dtypes: Sequence[np.dtype], *, nullable: bool) -> np.dtype:
    dtype = np.result_type(np.uint8 if not dtypes else dtypes[0], *set(dtypes))
    if nullable and dtype.kind != "f":
        return np.promote_types(dtype, np.float32)
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype
