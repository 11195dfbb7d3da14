"""Attributes of arrays, in the forms that xarray writes and reads."""

import base64
import math
import struct
from contextlib import suppress
from typing import Any

import numpy as np


def encode_fill(fill: Any, dtype: np.dtype) -> int | str:
    """`_FillValue` for Zarr version 3, whose JSON has no NaN."""
    return base64.b64encode(struct.pack("<d", fill)).decode() if dtype.kind == "f" else int(fill)


def decode_fill(fill: Any) -> Any:
    is_encoded = isinstance(fill, str) and fill.endswith("=")
    return struct.unpack("<d", base64.b64decode(fill))[0] if is_encoded else fill


def signed_as(stored: np.dtype, attrs: dict[str, Any]) -> np.dtype:
    """The type of stored integers, where `_Unsigned` says that the format lacked it."""
    kind = {"true": "u", "false": "i"}.get(str(attrs.get("_Unsigned")).lower())
    applies = kind and stored.kind in "iu"
    return np.dtype(f"{stored.byteorder}{kind}{stored.itemsize}") if applies else stored


def unpacked_dtype(stored: np.dtype, attrs: dict[str, Any]) -> type[np.floating]:
    given = [np.asarray(attrs[key]).dtype for key in ("scale_factor", "add_offset") if key in attrs]
    single = "scale_factor" in attrs and all(dtype == np.float32 for dtype in given)
    too_wide = len(given) == 2 and stored.kind in "iu" and stored.itemsize == 4
    return np.float32 if single and not too_wide else np.float64


def unpack(values: np.ndarray, attrs: dict[str, Any], dtype: Any = None) -> np.ndarray:
    """Apply `_Unsigned`, `scale_factor` and `add_offset`."""
    if values.dtype.kind not in "iuf":
        return values
    signed = values.view(signed_as(values.dtype, attrs))
    if "scale_factor" not in attrs and "add_offset" not in attrs:
        return signed
    unpacked = signed.astype(dtype or unpacked_dtype(values.dtype, attrs))
    unpacked *= attrs.get("scale_factor", 1)
    unpacked += attrs.get("add_offset", 0)
    unpacked[values == decode_fill(attrs.get("_FillValue"))] = np.nan
    return unpacked


def has_times(attrs: dict[str, Any]) -> bool:
    return " since " in str(attrs.get("units"))


def decode_times(values: np.ndarray, attrs: dict[str, Any]) -> np.ndarray:
    """A coordinate unpacked, and as dates if its units are such as "days since 2000-01-01"."""
    values = unpack(values, attrs)
    if has_times(attrs):
        import xarray

        # Months and years have no fixed length in most calendars, so they stay numbers.
        with suppress(ValueError, OverflowError):
            times = xarray.Variable("time", values, attrs)
            return xarray.coders.CFDatetimeCoder().decode(times).values
    return values


def as_json(attrs: dict[str, Any], dtype: np.dtype) -> dict[str, Any]:
    """The attributes of an array of `dtype`, as strict JSON can hold them."""
    plain = _plain(attrs)
    if plain.pop("_FillValue", None) is not None and dtype.kind in "iuf":
        plain["_FillValue"] = encode_fill(attrs["_FillValue"], dtype)
    return plain


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    is_plain = math.isfinite(value) if isinstance(value, float) else isinstance(value, str | int)
    return value if is_plain or value is None else str(value)
