"""Arrays laid out for vectors: padded to whole ones, and starting on a cache line.

A vector that lies across two lines costs two loads, and a store to it many times more.
"""

import ctypes
import math
from typing import Any

import numpy as np

from dkm.kernels.base.simd import LANES, TILE

# A kernel is compiled for one type of each argument, so an empty array stands for "none".
NO_FLOATS, NO_FLOAT32 = np.empty(0), np.empty(0, np.float32)
NO_INDEX, NO_INT32 = np.empty(0, np.int64), np.empty(0, np.int32)
LANE_NUMBERS = np.arange(LANES)
_LINE = 64


def padded_width(d: int) -> int:
    return -(-d // LANES) * LANES


def center_bytes(d: int) -> int:
    return 8 * padded_width(d)


def whole_tiles(n: int) -> int:
    return -(-n // TILE) * TILE


def _to_next_line(array: Any) -> int:
    return -ctypes.addressof(ctypes.c_char.from_buffer(array)) % _LINE  # quicker than `.ctypes`


def _aligned(make: Any, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    spare = make(math.prod(shape) + _LINE, dtype)
    return np.ndarray(shape, dtype, spare, _to_next_line(spare))


def aligned_empty(*shape: int, dtype: Any = np.float64) -> np.ndarray:
    return _aligned(np.empty, shape, dtype)


def aligned_zeros(*shape: int, dtype: Any = np.float64) -> np.ndarray:
    return _aligned(np.zeros, shape, dtype)


class _PaddedMemory(np.ndarray):
    """Marks what `padded` makes, so that a view without the padding can be traced back to it."""

    d: int


def empty_padded(*shape: int) -> np.ndarray:
    """Aligned float64, with the last axis lengthened to fill whole vectors."""
    whole = *shape[:-1], padded_width(shape[-1])
    memory = _PaddedMemory(math.prod(whole) + _LINE)
    memory.d = shape[-1]
    return np.ndarray(whole, np.float64, memory, _to_next_line(memory))


def padded(values: np.ndarray, fill: float = 0.0) -> np.ndarray:
    out, d = empty_padded(*values.shape), values.shape[-1]
    out[..., :d] = values
    if d % LANES:
        out[..., d:] = fill
    return out


def as_centers(centers: np.ndarray) -> np.ndarray:
    """Centres as kernels read them: `padded`, with no copy if they are, or were cut from, such."""
    whole: Any = centers.base
    if type(whole) is _PaddedMemory:
        return centers
    memory = getattr(whole, "base", None)
    traced = type(memory) is _PaddedMemory and centers.shape == (len(whole), memory.d)
    return whole if traced and centers.strides == whole.strides else padded(centers)  # type: ignore[no-any-return]
