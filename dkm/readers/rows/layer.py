"""A grid seen as rows: which of its axes are which, and how its values are packed."""

import math
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np

from dkm.boxes import Box
from dkm.errors import InputError
from dkm.readers.grids.grid import Grid


@dataclass(frozen=True)
class Layer:
    grid: Grid
    axes: tuple[int | None, ...]  # the row axis that each axis of the grid is; None for features
    span: slice = field(default_factory=lambda: slice(0, 1))  # what to read of the feature axis
    take: tuple[int, ...] | None = None  # which of that stretch are features, if not all in order
    nodata: tuple[Any, ...] = ()  # stored values that mean "missing"
    valid: tuple[Any, Any] = (None, None)  # as do those below the first, or above the second
    # Values are `stored * scale + offset`, computed in `scale`'s type. One of each per feature.
    scale: np.ndarray | None = None
    offset: np.ndarray | None = None
    view: np.dtype | None = None  # the true type of integers that are stored with the other sign

    @property
    def width(self) -> int:
        return len(self.take) if self.take else self.span.stop - self.span.start

    @property
    def dtype(self) -> np.dtype:
        stored = self.view or self.grid.dtype
        if self.scale is not None:
            return self.scale.dtype
        if stored.kind == "b":
            return np.dtype(np.uint8)
        return np.dtype(np.float64) if stored.itemsize > 8 else stored.newbyteorder("=")

    def narrowed(self, columns: list[int]) -> "Layer":
        """Some of the features of a layer that has them all."""
        first, last = min(columns), max(columns)
        is_stretch = columns == list(range(first, last + 1))
        return replace(
            self,
            span=slice(first, last + 1),
            take=None if is_stretch else tuple(column - first for column in columns),
            scale=None if self.scale is None else self.scale[columns],
            offset=None if self.offset is None else self.offset[columns],
        )

    def grid_box(self, box: Box) -> Box:
        return tuple(self.span if axis is None else box[axis] for axis in self.axes)

    def read(self, box: Box) -> tuple[np.ndarray, np.ndarray | None]:
        """Values of shape (*box, width), in any layout, and which rows lack one.

        A row axis that the grid does not have is of length one.
        """
        stored = self._as_rows(self.grid.read(self.grid_box(box)), len(box))
        if self.take:
            stored = stored[..., self.take]
        values = np.asarray(stored)
        if self.view is not None:
            values = values.view(self.view.newbyteorder(values.dtype.byteorder))
        missing = self._missing_rows(values, stored)
        if self.scale is not None:
            values = np.multiply(values, self.scale, dtype=self.scale.dtype)
            values += self.offset
        return values, missing

    def _missing_rows(self, values: np.ndarray, stored: np.ndarray) -> np.ndarray | None:
        hits = [values == value for value in self.nodata]
        limits = zip((np.less, np.greater), self.valid, strict=True)
        hits += [beyond(values, limit) for beyond, limit in limits if limit is not None]
        if np.ma.is_masked(stored):
            hits.append(np.ma.getmaskarray(stored))
        rows = [hit.any(axis=-1) for hit in hits if hit.any()]
        return reduce(np.logical_or, rows) if rows else None

    def _as_rows(self, values: np.ndarray, n_axes: int) -> np.ndarray:
        places = [n_axes if axis is None else axis for axis in self.axes]
        ordered = values.transpose(sorted(range(len(places)), key=places.__getitem__))
        return ordered[tuple(slice(None) if a in places else None for a in range(n_axes + 1))]

    def restrict(self, box: Box) -> "Layer":
        return replace(self, grid=self.grid.restrict(self.grid_box(box)))

    def resolve(self, results: dict[Any, Any]) -> "Layer":
        return replace(self, grid=self.grid.resolve(results))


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
