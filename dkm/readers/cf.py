"""The CF conventions for missing and packed values, applied as netCDF4 and xarray apply them."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from dkm.errors import InputError
from dkm.readers.options import ReadOptions
from dkm.readers.rows import ColumnGroup, storable
from dkm.storage.attributes import decode_times, has_times, signed_as, unpacked_dtype

# Attributes that name other variables.
DESCRIBING = ("ancillary_variables", "bounds", "cell_measures", "climatology")
LINKS = (*DESCRIBING, "coordinates", "grid_mapping")
NODATA = ("_FillValue", "missing_value", "nodata", "nodatavals")
RANGES = ("valid_range", "valid_min", "valid_max")
PACKING = ("scale_factor", "add_offset", "scales", "offsets", "_Unsigned")

_ADVICE = "Rows with such a value are skipped unless --missing fills it; --nodata none keeps them."


def declared(attrs: dict[str, Any], keys: tuple[str, ...] = NODATA) -> list[Any]:
    values = [value for key in keys if key in attrs for value in np.ravel(attrs[key]).tolist()]
    try:
        return [v if isinstance(v, int) else float(v) for v in values if v is not None]
    except (TypeError, ValueError):
        raise InputError(f"The declared nodata value is not a number: {values}.") from None


def without(attrs: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in attrs.items() if key not in keys}


def in_force(attrs: dict[str, Any], options: ReadOptions) -> dict[str, Any]:
    """`--nodata none` drops declared values and ranges. NaN stays missing."""
    if not options.ignores_declared:
        return attrs
    kept = without(attrs, *NODATA, *RANGES)
    return kept | {"_FillValue": np.nan} if any(map(math.isnan, declared(attrs))) else kept


def valid_range(attrs: dict[str, Any], stored: np.dtype) -> tuple[Any, Any]:
    """The least and greatest valid value, or None. A limit that the type cannot hold is ignored."""
    dtype = signed_as(stored, attrs)

    def limits(key: str, count: int) -> list[Any]:
        given = np.ravel(attrs.get(key, ()))
        if given.size != count or given.dtype.kind not in "iuf" or stored.kind == "b":
            return [None] * count
        values = _as_read(given.tolist(), stored, dtype)
        exact = all(value in np.array(storable([value], dtype)).tolist() for value in values)
        return values if exact else [None] * count

    low, high = limits("valid_range", 2)
    return (*limits("valid_min", 1), *limits("valid_max", 1)) if low is None else (low, high)


def unpacked(group: ColumnGroup, attrs: dict[str, Any], nodata: float | None) -> ColumnGroup:
    if not attrs and nodata is None:
        return group
    stored = group.data.dtype
    signed = signed_as(stored, attrs)
    missing = _as_read(declared(attrs) + ([] if nodata is None else [nodata]), stored, signed)
    group = replace(
        group,
        nodata=storable(missing, signed),
        valid=valid_range(attrs, stored),
        view=None if signed == stored else signed,
    )
    # rioxarray gives `scales` and `offsets` where they differ between bands.
    scale = np.asarray(attrs.get("scale_factor", attrs.get("scales", 1)))
    offset = np.asarray(attrs.get("add_offset", attrs.get("offsets", 0)))
    if not all(x.size in (1, group.width) and x.dtype.kind in "iuf" for x in (scale, offset)):
        raise InputError(f"Cannot unpack values with scale_factor {scale} and add_offset {offset}.")
    if (scale == 1).all() and (offset == 0).all():
        return group
    dtype = unpacked_dtype(stored, attrs)
    scale, offset = (np.broadcast_to(x.astype(dtype).ravel(), group.width) for x in (scale, offset))
    return replace(group, scale=scale, offset=offset)


def _as_read(values: list[Any], stored: np.dtype, signed: np.dtype) -> list[Any]:
    """Under `_Unsigned`, an attribute may give a value with either sign."""
    if signed == stored:
        return values
    old, new = np.iinfo(stored), np.iinfo(signed)
    return [(v - new.min) % 2**new.bits + new.min if old.min <= v <= old.max else v for v in values]


def notes(attrs: dict[str, Any], stored: np.dtype, fill_origin: str | None) -> list[str]:
    """Which values are missing, and what says so."""
    found: list[str] = []
    if not attrs:
        return found
    for key in NODATA:
        origin = fill_origin if key == "_FillValue" else None
        found += note(declared(attrs, (key,)), origin or f"the attribute {key}")
    limits = zip(("below", "above"), valid_range(attrs, stored), strict=True)
    if outside := " or ".join(f"{side} {limit}" for side, limit in limits if limit is not None):
        keys = " and ".join(key for key in RANGES if key in attrs)
        found.append(f"A value {outside} is missing, according to {keys}. {_ADVICE}")
    return found


def note(values: list[Any], origin: str) -> list[str]:
    shown = [str(v).removesuffix(".0") for v in dict.fromkeys(values) if not math.isnan(v)]
    text = f"The value {' or '.join(shown)} marks missing data: it is {origin}."
    return [f"{text} {_ADVICE}"] if shown else []


def as_names(values: np.ndarray, attrs: dict[str, Any]) -> list[str]:
    """A coordinate as feature names. A time is named alike whatever units it is stored in."""
    values = decode_times(values, attrs)
    if values.dtype.kind == "M":
        return np.datetime_as_string(values, unit="auto").tolist()
    if has_times(attrs) and values.dtype.kind in "iuf":  # as in "3 months since 2000-01-01"
        return [f"{str(value).removesuffix('.0')} {attrs['units']}" for value in values]
    return [str(value) for value in values]
