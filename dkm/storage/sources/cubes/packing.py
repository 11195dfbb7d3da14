"""The CF conventions for missing and packed values, applied as xarray applies them."""

from dataclasses import replace
from typing import Any

import numpy as np

from dkm.errors import InputError
from dkm.storage.attributes import decode_times
from dkm.storage.sources.grids.grid import Grid
from dkm.storage.sources.rows.layer import Layer, storable

LINKS = ("bounds", "coordinates", "grid_mapping")  # attributes that name other variables
_NODATA = ("_FillValue", "missing_value", "nodata", "nodatavals")


def declares_nodata(grid: Grid, attrs: dict[str, Any]) -> bool:
    return grid.masked or bool(_declared(attrs))


def unpacked(layer: Layer, attrs: dict[str, Any], nodata: float | None) -> Layer:
    stored = layer.grid.dtype
    missing = _declared(attrs) + ([] if nodata is None else [nodata])
    if missing:
        layer = replace(layer, nodata=storable(missing, stored))
    if stored.kind == "i" and attrs.get("_Unsigned") == "true":
        half = 2 ** (8 * stored.itemsize - 1)
        signed = [value - 2 * half if value >= half else value for value in missing]
        layer = replace(layer, unsigned=True, nodata=storable(signed, stored))
    # rioxarray gives `scales` and `offsets` where they differ between bands.
    scale = np.asarray(attrs.get("scale_factor", attrs.get("scales", 1)))
    offset = np.asarray(attrs.get("add_offset", attrs.get("offsets", 0)))
    if not all(x.size in (1, layer.width) and x.dtype.kind in "iuf" for x in (scale, offset)):
        raise InputError(f"Cannot unpack values with scale_factor {scale} and add_offset {offset}.")
    if (scale == 1).all() and (offset == 0).all():
        return layer
    dtype = _unpacked_dtype(stored, attrs)
    scale, offset = (np.broadcast_to(x.astype(dtype).ravel(), layer.width) for x in (scale, offset))
    return replace(layer, scale=scale, offset=offset)


def _unpacked_dtype(stored: np.dtype, attrs: dict[str, Any]) -> type[np.floating]:
    given = [np.asarray(attrs[key]).dtype for key in ("scale_factor", "add_offset") if key in attrs]
    single = "scale_factor" in attrs and all(dtype == np.float32 for dtype in given)
    too_wide = len(given) == 2 and stored.kind in "iu" and stored.itemsize == 4
    return np.float32 if single and not too_wide else np.float64


def _declared(attrs: dict[str, Any]) -> list[Any]:
    values = [value for key in _NODATA if key in attrs for value in np.ravel(attrs[key]).tolist()]
    try:
        return [v if isinstance(v, int) else float(v) for v in values if v is not None]
    except (TypeError, ValueError):
        raise InputError(f"The declared nodata value is not a number: {values}.") from None


def as_names(values: np.ndarray, attrs: dict[str, Any]) -> list[str]:
    """A coordinate as feature names. A time is named alike whatever units it is stored in."""
    values = decode_times(values, attrs)
    if values.dtype.kind == "M":
        return np.datetime_as_string(values, unit="auto").tolist()
    return [str(value) for value in values]
