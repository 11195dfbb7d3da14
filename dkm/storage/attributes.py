"""Attributes of arrays, in the forms that xarray writes and reads."""

import base64
import math
import struct
from typing import Any

import numpy as np


def encode_fill(fill: Any, dtype: np.dtype) -> int | str:
    """`_FillValue` for Zarr version 3, whose JSON has no NaN."""
    return base64.b64encode(struct.pack("<d", fill)).decode() if dtype.kind == "f" else int(fill)


def decode_fill(fill: Any) -> Any:
    is_encoded = isinstance(fill, str) and fill.endswith("=")
    return struct.unpack("<d", base64.b64decode(fill))[0] if is_encoded else fill


def decode_times(values: np.ndarray, attrs: dict[str, Any]) -> np.ndarray:
    """Dates, if the units are such as "days since 2000-01-01". Other values stay as they are."""
    if " since " not in str(attrs.get("units")):
        return values
    import xarray

    return xarray.coders.CFDatetimeCoder().decode(xarray.Variable("time", values, attrs)).values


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
