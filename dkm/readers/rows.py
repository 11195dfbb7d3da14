"""Arrays read as rows of features, with their weights and missing values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np

from dkm.boxes import Box, Starts, chunk_sizes, extent, split_box, split_in_order, within
from dkm.errors import EmptyError, InputError
from dkm.readers.arrays import Array, copy_with
from dkm.source import Field, InputDescription, Readable, Source, Values

_PART_BYTES = 2**22  # of stored values held at once beside the result
_PEEKED_VALUES = 2**20
_CACHED_BYTES = 2**20
_CACHE_LINE = 64
_FEW_FEATURES = 8


@dataclass(frozen=True)
class ColumnGroup:
    """Features that one array holds: which of its axes are which, and how values are packed."""

    data: Array
    axes: tuple[int | None, ...]  # the row axis that each axis of `data` is; None for features
    span: slice = field(default_factory=lambda: slice(0, 1))  # what to read of the feature axis
    take: tuple[int, ...] | None = None  # which of that stretch are features, if not all in order
    nodata: tuple[Any, ...] = ()  # stored values that mean "missing"
    valid: tuple[Any, Any] = (None, None)  # as do those below the first, or above the second
    # Values are `stored * scale + offset`, computed in `scale`'s type. One of each per feature.
    scale: np.ndarray | None = None
    offset: np.ndarray | None = None
    view: np.dtype | None = None  # the true type of integers that are stored with the other sign
    as_nan: bool = False  # a missing value marks no row, and is NaN even among integers

    @property
    def width(self) -> int:
        return len(self.take) if self.take else self.span.stop - self.span.start

    @property
    def dtype(self) -> np.dtype:
        stored = self.view or self.data.dtype
        if self.scale is not None:
            return self.scale.dtype
        if self.as_nan and stored.kind != "f":
            return np.promote_types(stored, np.float32)
        if stored.kind == "b":
            return np.dtype(np.uint8)
        return np.dtype(np.float64) if stored.itemsize > 8 else stored.newbyteorder("=")

    def with_gaps(self) -> "ColumnGroup":
        declares = self.nodata or self.valid != (None, None) or self.data.masked
        return replace(self, as_nan=True) if declares else self

    def narrowed(self, columns: list[int]) -> "ColumnGroup":
        """Some of the group's features."""
        stored = [self.span.start + (self.take[j] if self.take else j) for j in columns]
        first, last = min(stored), max(stored)
        is_stretch = stored == list(range(first, last + 1))
        return replace(
            self,
            span=slice(first, last + 1),
            take=None if is_stretch else tuple(column - first for column in stored),
            scale=None if self.scale is None else self.scale[columns],
            offset=None if self.offset is None else self.offset[columns],
        )

    def data_box(self, box: Box) -> Box:
        return tuple(self.span if axis is None else box[axis] for axis in self.axes)

    def read(self, box: Box) -> tuple[np.ndarray, np.ndarray | None]:
        """Values of shape (*box, width), in any layout, and which rows lack one.

        A row axis that the array does not have is of length one.
        """
        stored = self._as_rows(self.data.read(self.data_box(box)), len(box))
        if self.take:
            stored = stored[..., self.take]
        values = np.asarray(stored)
        if self.view is not None:
            values = values.view(self.view.newbyteorder(values.dtype.byteorder))
        hits = self._missing_values(values, stored)
        if self.scale is not None:
            values = np.multiply(values, self.scale, dtype=self.scale.dtype)
            values += self.offset
        if not hits:
            return values, None
        missing = reduce(np.logical_or, hits)
        if self.dtype.kind == "f":
            values = np.where(missing, self.dtype.type(np.nan), values)
        return values, None if self.as_nan else np.asarray(missing.any(axis=-1))

    def _missing_values(self, values: np.ndarray, stored: np.ndarray) -> list[np.ndarray]:
        hits = [values == value for value in self.nodata]
        limits = zip((np.less, np.greater), self.valid, strict=True)
        hits += [beyond(values, limit) for beyond, limit in limits if limit is not None]
        if np.ma.is_masked(stored):
            hits.append(np.ma.getmaskarray(stored))
        return [hit for hit in hits if hit.any()]

    def _as_rows(self, values: np.ndarray, n_axes: int) -> np.ndarray:
        places = [n_axes if axis is None else axis for axis in self.axes]
        ordered = values.transpose(sorted(range(len(places)), key=places.__getitem__))
        return ordered[tuple(slice(None) if a in places else None for a in range(n_axes + 1))]

    def restrict(self, box: Box) -> "ColumnGroup":
        return replace(self, data=self.data.restrict(self.data_box(box)))

    def resolve(self, results: dict[Any, Any]) -> "ColumnGroup":
        return replace(self, data=self.data.resolve(results))


def storable(values: list[Any], dtype: np.dtype) -> tuple[Any, ...]:
    """Those nodata values that an array of `dtype` can hold. NaN needs no declaring."""
    numbers = {value for value in values if value is not None and not math.isnan(value)}
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            rounded = {value: dtype.type(value) for value in numbers}
        held = {r for value, r in rounded.items() if np.isfinite(r) or math.isinf(value)}
        # The ends of the type are often declared with too few digits, as in -3.40282e+38.
        ends = np.finfo(dtype).min, np.finfo(dtype).max
        near = {end for end in ends for v in numbers if math.isclose(v, end, rel_tol=1e-3)}
        return tuple(sorted(held | near if dtype.itemsize > 2 else held))
    limits = np.iinfo(np.uint8 if dtype.kind == "b" else dtype)
    return tuple(int(v) for v in numbers if limits.min <= v <= limits.max and v == int(v))


def check_numeric(dtype: np.dtype, name: str) -> None:
    if dtype.kind == "c":
        raise InputError(f"Complex data not supported: {name} holds {dtype} values.")
    if dtype.kind not in "biuf":
        held = "text" if dtype.kind in "OSTU" else f"values of type {dtype}"
        raise InputError(f"{name} holds {held}, not numbers.")


class ArraySource(Source):
    """What all inputs share: they are made of column groups, one of which may hold weights."""

    groups: list[ColumnGroup]
    weights: ColumnGroup | None = None
    known_notes: tuple[str, ...] = ()
    owned: tuple[Readable, ...] = ()  # closed with it

    def select(self, chosen: list[int]) -> None:
        """Keep only these features, in this order. Those with no names get their positions."""
        names = self.feature_names or tuple(map(str, range(self.n_features)))
        self._select(chosen)
        self.feature_names, self.n_features = tuple(names[j] for j in chosen), len(chosen)
        used = set(self.feature_names)
        left_out = (*self.description.left_out, *(name for name in names if name not in used))
        self.description = replace(
            self.description,
            left_out=tuple(dict.fromkeys(left_out)),
            field=self.description.field and Field.flat(len(chosen)),
        )

    def _select(self, chosen: list[int]) -> None:
        raise NotImplementedError

    def set_weights(self, weights: ColumnGroup) -> None:
        self.weights, self.weighted = weights, True

    @property
    def starts(self) -> Starts:
        """Per row axis, the chunk edges of the column group whose chunks are largest."""
        found: list[list[Sequence[int]]] = [[range(size)] for size in self.shape]
        for group in self.groups:
            for axis, edges in zip(group.axes, group.data.starts or (), strict=False):
                if axis is not None:
                    found[axis].append(edges)
        return tuple(min(reversed(choices), key=len) for choices in found)

    @cached_property
    def chunks(self) -> tuple[tuple[int, ...], ...] | None:  # type: ignore[override]
        if all(group.data.starts is None for group in self.groups):
            return None
        sizes = [chunk_sizes(e, size) for e, size in zip(self.starts, self.shape, strict=True)]
        if len(sizes) > 1:
            sizes = [chunk_sizes(range(0, sum(axis), max(axis)), sum(axis)) for axis in sizes]
        return tuple(sizes)

    def read_weights(self, box: Box) -> np.ndarray | None:
        if self.weights is None:
            return None
        values, missing = self.weights.read(box)
        values = values[..., 0] if missing is None else np.where(missing, np.nan, values[..., 0])
        return np.ascontiguousarray(np.broadcast_to(values, extent(box)), np.float64).reshape(-1)

    def restrict(self, box: Box) -> Self:
        return copy_with(
            self,
            groups=[group.restrict(box) for group in self.groups],
            weights=self.weights and self.weights.restrict(box),
            kept={name: column.restrict(box) for name, column in self.kept.items()},
            owned=(),
            chunks=None,
            feature_names=None,
            description=InputDescription(),
        )

    def dependencies(self) -> dict[Any, Any]:
        groups = self._all_groups()
        return {key: f for group in groups for key, f in group.data.dependencies().items()}

    def resolve(self, results: dict[Any, Any]) -> Self:
        return copy_with(
            self,
            groups=[group.resolve(results) for group in self.groups],
            weights=self.weights and self.weights.resolve(results),
        )

    def notes(self) -> list[str]:
        arrays = {id(group.data): group.data for group in self.groups}.values()
        found = (note for array in arrays for note in array.notes())
        return list(dict.fromkeys([*self.known_notes, *found]))

    def close(self) -> None:
        for group in self._all_groups():
            group.data.close()
        for each in (*self.kept.values(), *self.owned):
            each.close()
        if self.description.ids is not None:
            self.description.ids.close()

    def _all_groups(self) -> list[ColumnGroup]:
        return [*self.groups, self.weights] if self.weights else self.groups


def check_size(shape: tuple[int, ...], n_features: int, name: str) -> None:
    """In the words that scikit-learn's users, and its checks, expect."""
    for count, unit in ((math.prod(shape), "row(s)"), (n_features, "feature(s)")):
        if not count:
            raise (InputError if math.prod(shape) else EmptyError)(
                f"{name} is empty: 0 {unit} (shape={(*shape, n_features)}) while a minimum of 1 "
                "is required."
            )


class DenseSource(ArraySource):
    def __init__(
        self, shape: tuple[int, ...], groups: list[ColumnGroup], order: list[int] | None = None
    ) -> None:
        """`order` gives each feature's place among the groups' columns, if they are shuffled."""
        self.shape, self.groups, self.order = shape, groups, order
        self.n_features = sum(group.width for group in groups)
        self.dtype = np.result_type(*{group.dtype for group in groups})
        self.nodata_value = self._only_nodata_value()
        self.in_memory = all(group.data.in_memory for group in groups)
        self.library_bytes = max(group.data.library_bytes for group in groups)

    def read(self, box: Box) -> Values:
        if self._is_stored_as_rows():
            values, missing = self.groups[0].read(box)
            if not (values.flags.c_contiguous and values.flags.aligned):
                values = gather_columns([values], np.empty(values.shape, self.dtype))
        else:
            values, missing = self._read_in_parts(box)
        rows = values.reshape(-1, self.n_features)
        return Values(rows, self.read_weights(box), None if missing is None else missing.ravel())

    def with_gaps(self) -> Self:
        groups = [group.with_gaps() for group in self.groups]
        dtype = np.result_type(*{group.dtype for group in groups})
        return copy_with(self, groups=groups, dtype=dtype, nodata_value=None)

    def _select(self, chosen: list[int]) -> None:
        places = [self.order[j] for j in chosen] if self.order else chosen
        stored = np.sort(places)
        ends = np.cumsum([group.width for group in self.groups])
        parts = zip(
            self.groups, ends, np.split(stored, np.searchsorted(stored, ends[:-1])), strict=True
        )
        self.groups = [
            g.narrowed((own - end + g.width).tolist()) for g, end, own in parts if len(own)
        ]
        self.order = None if places == sorted(places) else np.searchsorted(stored, places).tolist()
        vars(self).pop("chunks", None)

    def _only_nodata_value(self) -> int | None:
        has_more = (each.data.masked or each.valid != (None, None) for each in self.groups)
        if self.dtype.kind == "f" or any(has_more):
            return None
        declared, *others = {group.nodata for group in self.groups}
        return declared[0] if len(declared) == 1 and not others else None

    def _is_stored_as_rows(self) -> bool:
        group = self.groups[0]
        return (
            len(self.groups) == 1
            and group.axes == (*range(len(self.shape)), None)
            and group.data.dtype == self.dtype
            and group.take is None
            and group.scale is None
            and group.view is None
        )

    def _read_in_parts(self, box: Box) -> tuple[np.ndarray, np.ndarray | None]:
        out = np.empty((*extent(box), self.n_features), self.dtype)
        nodata = None
        stored = sum(group.span.stop - group.span.start for group in self.groups)
        for part in split_box(box, self.starts, max(1, _PART_BYTES // (stored * out.itemsize))):
            place = within(part, box)
            parts, gaps = zip(*(group.read(part) for group in self.groups), strict=True)
            gather_columns(list(parts), out[place], self.order)
            for missing in gaps:
                if missing is not None:
                    nodata = np.zeros(extent(box), bool) if nodata is None else nodata
                    nodata[place] |= missing
        return out, nodata

    def notes(self) -> list[str]:
        return super().notes() + counting_notes(self)


def counting_notes(source: Source) -> list[str]:
    """Flags features that look like an ID."""
    count = min(source.n_rows, 10_000, max(10, _PEEKED_VALUES // source.n_features))
    if len(source.shape) > 1 or count < 5 or source.description.field:
        return []
    for size in (5, count):  # a few rows rule most inputs out, and spare their other chunks
        rows = source.read((slice(0, size),)).rows
        counting = (rows[1:] > rows[:-1]).all(axis=0) & (rows == np.round(rows)).all(axis=0)
        if not counting.any():
            return []
    scope = "" if count == source.n_rows else f" in the first {count:,} rows"
    return [
        f"Feature {repr(source.feature_names[j]) if source.feature_names else j} is unique and "
        f"counts up{scope}. If it is an ID, leave it out with --id-column or --exclude."
        for j in np.flatnonzero(counting)[:5]
    ]


def gather_columns(
    parts: list[np.ndarray], out: np.ndarray, order: list[int] | None = None
) -> np.ndarray:
    """Put the parts' columns side by side in `out`, or in the given `order`.

    It copies as much at a time as the CPU's cache holds. NumPy's own copy is several times slower.
    """
    shape, width = out.shape[:-1], out.shape[-1]
    lies_in_rows = width > 1 and parts[0].strides[-1] == parts[0].itemsize
    if len(parts) == 1 and order is None and lies_in_rows:
        out[...] = parts[0]
        return out
    for n, part in enumerate(parts):
        if part.shape[:-1] != shape:  # a variable that lacks a dimension
            parts[n] = np.broadcast_to(part, (*shape, part.shape[-1]))
    if width <= _FEW_FEATURES:
        _copy_each_column(parts, out, order)
    else:
        _copy_through_buffer(parts, out, order)
    return out


def _copy_each_column(parts: list[np.ndarray], out: np.ndarray, order: list[int] | None) -> None:
    shape, width = out.shape[:-1], out.shape[-1]
    columns = [part[..., j] for part in parts for j in range(part.shape[-1])]
    for box in split_in_order(shape, _CACHED_BYTES // 4 // (width * out.itemsize)):
        for j, place in enumerate(order or range(width)):
            out[box][..., j] = columns[place][box]


def _copy_through_buffer(parts: list[np.ndarray], out: np.ndarray, order: list[int] | None) -> None:
    shape, width = out.shape[:-1], out.shape[-1]
    cached_rows = _CACHED_BYTES // (width * out.itemsize)
    count = min(math.prod(shape), max(cached_rows, 2 * len(parts), 64))
    # Padded, since columns that lie a power of two apart evict each other from the cache.
    buffer = np.empty((width, count + _CACHE_LINE // out.itemsize), out.dtype)
    for box in split_in_order(shape, count):
        columns = buffer[:, : math.prod(extent(box))].reshape(width, *extent(box))
        rows = np.moveaxis(columns, 0, -1)
        start = 0
        for part in parts:
            rows[..., start : start + part.shape[-1]] = part[box]
            start += part.shape[-1]
        out[box] = rows if order is None else rows[..., order]
