"""Turn columns into rows, a cacheful at a time. NumPy's own copy is several times slower."""

import math

import numpy as np

from dkm.boxes import extent, runs

_CACHED_BYTES = 2**20
_CACHE_LINE = 64
_FEW_FEATURES = 8


def gathered(
    parts: list[np.ndarray], out: np.ndarray, order: list[int] | None = None
) -> np.ndarray:
    """Put the parts' columns side by side in `out`, or in the given `order`."""
    shape, width = out.shape[:-1], out.shape[-1]
    lies_in_rows = width > 1 and parts[0].strides[-1] == parts[0].itemsize
    if len(parts) == 1 and order is None and lies_in_rows:
        out[...] = parts[0]
        return out
    parts = [_spread(part, shape) for part in parts]
    if width <= _FEW_FEATURES:
        _copy_each_column(parts, out, order)
    else:
        _copy_through_buffer(parts, out, order)
    return out


def _spread(part: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return part if part.shape[:-1] == shape else np.broadcast_to(part, (*shape, part.shape[-1]))


def _copy_each_column(parts: list[np.ndarray], out: np.ndarray, order: list[int] | None) -> None:
    shape, width = out.shape[:-1], out.shape[-1]
    columns = [part[..., j] for part in parts for j in range(part.shape[-1])]
    for tile in runs(shape, _CACHED_BYTES // 4 // (width * out.itemsize)):
        for j, place in enumerate(order or range(width)):
            out[tile][..., j] = columns[place][tile]


def _copy_through_buffer(parts: list[np.ndarray], out: np.ndarray, order: list[int] | None) -> None:
    shape, width = out.shape[:-1], out.shape[-1]
    cached_rows = _CACHED_BYTES // (width * out.itemsize)
    count = min(math.prod(shape), max(cached_rows, 2 * len(parts), 64))
    # Padded, since columns that lie a power of two apart evict each other from the cache.
    buffer = np.empty((width, count + _CACHE_LINE // out.itemsize), out.dtype)
    for tile in runs(shape, count):
        columns = buffer[:, : math.prod(extent(tile))].reshape(width, *extent(tile))
        rows = np.moveaxis(columns, 0, -1)
        start = 0
        for part in parts:
            rows[..., start : start + part.shape[-1]] = part[tile]
            start += part.shape[-1]
        out[tile] = rows if order is None else rows[..., order]
