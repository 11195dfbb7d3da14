"""The coordinates of many files: whether they agree, and those that join."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dkm.boxes import Box
from dkm.errors import InputError
from dkm.readers import cf
from dkm.readers.arrays import Array
from dkm.readers.joined import Parts, Pickles
from dkm.readers.options import ReadOptions
from dkm.readers.spill import LazySpill
from dkm.source import Coordinate, InputDescription, Source
from dkm.storage.arrays import is_text
from dkm.storage.attributes import decode_times, has_times, unpack
from dkm.storage.coordinates import digest_coordinates

_MEANING = ("units", "calendar", *cf.PACKING)
_PLACE = "origin or pixel size"
_CALENDARS = {  # that have the same dates
    "gregorian": "standard",
    "proleptic_gregorian": "standard",
    "365_day": "noleap",
    "366_day": "all_leap",
}


@dataclass(frozen=True)
class Layout:
    """Where a file's rows lie."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    digests: tuple[tuple[str, tuple[str, ...], str], ...]  # each coordinate's name, dims and digest
    time_axis: int | None

    @classmethod
    def of(cls, source: Source) -> "Layout":
        described = source.description
        coordinates, dims = described.coordinates, described.dims
        digests = [
            (name, each.dims, digest_coordinates(InputDescription(coordinates={name: each})))
            for name, each in sorted(coordinates.items())
            if each.dims
        ]
        if described.grid_mapping:
            attrs = coordinates[described.grid_mapping].attrs
            digests.append(("CRS", (), str(attrs.get("crs_name") or attrs.get("crs_wkt"))))
            if "gcps" in attrs:
                digests.append(("ground control points", (), str(attrs["gcps"])))
            if not any(each.dims for each in coordinates.values()):
                numbers = (f"{float(x):.12g}" for x in str(attrs.get("GeoTransform", "")).split())
                digests.append((_PLACE, (), " ".join(numbers)))
        timed = (n for n, dim in enumerate(dims) if is_time(dim, coordinates.get(dim)))
        return cls(dims, source.shape, tuple(digests), next(timed, None))

    def apart_from_time(self) -> tuple["Layout", str | None]:
        """The grid of one time step, and what tells its times from another file's."""
        if (axis := self.time_axis) is None:
            return self, None
        dim, shape = self.dims[axis], (*self.shape[:axis], 1, *self.shape[axis + 1 :])
        steady = tuple(each for each in self.digests if dim not in each[1])
        times = "".join(text for name, _, text in self.digests if name == dim)
        return replace(self, shape=shape, digests=steady), times

    def check(self, other: "Layout", name: str, other_name: str, purpose: str) -> None:
        """Refuse another file's grid, unless it agrees in all that both have."""
        ours = {key: text for key, _, text in self.digests}
        differing = [key for key, _, text in other.digests if ours.get(key, text) != text]
        if _PLACE in differing and self._lies_at(other):
            differing.remove(_PLACE)
        if (self.dims, self.shape) != (other.dims, other.shape):
            problem = f"{other_name} has rows of shape {other}, but {name} has {self}"
        elif differing:
            problem = f"{other_name} differs from {name} in its {' and '.join(differing)}"
        else:
            return
        raise InputError(f"{problem}, so they cannot {purpose}.")

    def _lies_at(self, other: "Layout") -> bool:
        """Programs round a transform differently. No corner may move by a thousandth of a pixel."""
        ours, theirs = (np.array(each.digests[-1][2].split(), float) for each in (self, other))
        if not ours.size == theirs.size == 6:
            return False
        moved = np.abs(ours - theirs).reshape(2, 3) @ [1, max(self.shape), max(self.shape)]
        return bool((moved <= 1e-3 * np.abs(ours.reshape(2, 3)[:, 1:]).max(axis=1)).all())

    def __str__(self) -> str:
        sizes = zip(self.dims, self.shape, strict=True)
        shown = (
            dim if (n, size) == (self.time_axis, 1) else f"{dim}: {size}"
            for n, (dim, size) in enumerate(sizes)
        )
        return f"({', '.join(shown)})"


def is_time(dim: object, coordinate: Coordinate | None = None) -> bool:
    named = str(dim).lower() in ("time", "date", "year")
    return named or (coordinate is not None and has_times(coordinate.attrs))


def _calendar(coordinate: Coordinate) -> str:
    name = str(coordinate.attrs.get("calendar", "standard")).lower()
    return _CALENDARS.get(name, name)


class JoinedCoordinates:
    """Gathers the files' descriptions, and gives that of their join."""

    def __init__(self, options: ReadOptions) -> None:
        self.descriptions = Pickles(options)
        self.first: InputDescription | None = None
        self.types: dict[str, set[np.dtype]] = {}  # of the coordinates that all files have
        self.converted: set[str] = set()  # those whose units or packing differ between files

    def add(self, description: InputDescription) -> None:
        if self.first is None:
            self.first, self.types = description, {name: set() for name in description.coordinates}
        ids, own = self.first.id_name, description.id_name
        if ids and own and ids not in description.coordinates:  # an index of another name
            coordinates = description.coordinates | {ids: description.coordinates[own]}
            description = replace(description, coordinates=coordinates)
        if isinstance(description.ids, LazySpill):
            description.ids[:1]  # copies them once, and not in each read
        for name in list(self.types):
            ours, theirs = self.first.coordinates[name], description.coordinates.get(name)
            if theirs is None or theirs.dims != ours.dims:
                del self.types[name]
                continue
            self.types[name].add(theirs.values.dtype)
            if any(str(ours.attrs.get(key)) != str(theirs.attrs.get(key)) for key in _MEANING):
                self.converted.add(name)
            if _calendar(ours) != _calendar(theirs):  # one lacks some of the other's dates
                self.types[name].add(np.dtype(object))
        self.descriptions.append(
            description if description.coordinates or description.dims[1:] else None
        )

    def finish(self, starts: list[int], length: int, axis: int | None) -> InputDescription:
        """With no `axis`, the files share no grid."""
        self.descriptions.finish()
        first = self.first
        if first is None or axis is None:
            return InputDescription()
        dim, coordinates = first.dims[axis], {}
        for name, types in self.types.items():
            each = first.coordinates[name]
            if dim in each.dims:
                parts = Parts(self.descriptions, starts, each.dims.index(dim))
                target = each.attrs if name in self.converted else None
                if target and has_times(target) and np.dtype(object) in types:
                    target = cf.without(target, "units", "calendar")
                values = _JoinedValues(parts, name, each.values.shape, length, types, target)
                attrs = (
                    each.attrs if target is None else cf.without(target, *cf.PACKING, *cf.NODATA)
                )
                coordinates[name] = Coordinate(each.dims, values, attrs)
            elif each.dims or name == first.grid_mapping:  # a scalar may be the first file's own
                coordinates[name] = each
        links = {key: getattr(first, key) for key in ("grid_mapping", "id_name")}
        kept: Any = {key: name for key, name in links.items() if name in coordinates}
        return InputDescription(dims=first.dims, coordinates=coordinates, **kept)


class _JoinedValues(Array):
    """One coordinate of each file. `target` are the attributes to convert their values to."""

    def __init__(
        self,
        parts: Parts,
        name: str,
        shape: tuple[int, ...],
        length: int,
        types: set[np.dtype],
        target: dict[str, Any] | None,
    ) -> None:
        self.parts, self.name, self.target = parts, name, target
        self.shape = (*shape[: parts.axis], length, *shape[parts.axis + 1 :])
        self.dtype = np.dtype(object) if any(map(is_text, types)) else np.result_type(*types)
        if self.dtype.kind == "f" and all(each.kind in "iu" for each in types):
            self.dtype = np.dtype(object)  # signed beside unsigned IDs, which a float would round
        elif target is not None and self.dtype.kind != "O":
            self.dtype = np.dtype(np.float64)

    def read(self, box: Box) -> np.ndarray:
        parts = (self._read(d.coordinates[self.name], own) for d, own in self.parts.within(box))
        return np.concatenate([part.astype(self.dtype) for part in parts], self.parts.axis)

    def _read(self, coordinate: Coordinate, box: Box) -> np.ndarray:
        values = coordinate.values[box]
        if self.target is None:
            return values
        units, own = self.target.get("units"), coordinate.attrs
        dates = decode_times(values, own)
        if has_times(own) and self.dtype.kind == "O":
            return np.reshape(cf.as_names(values.ravel(), own), values.shape)
        if has_times(self.target) and dates.dtype.kind in "MO":
            from xarray.coding.times import encode_cf_datetime

            return encode_cf_datetime(dates, units, self.target.get("calendar"), self.dtype)[0]
        if own.get("units") != units:
            raise InputError(
                f"Some files have {self.name!r} in {units!r}, and some in {own.get('units')!r}."
            )
        return unpack(values, own)
