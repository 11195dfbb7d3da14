"""Arrays laid out for vectors: padded to whole ones, and starting on a cache line.

A vector that lies across two lines costs two loads, and a store to it many times more.
"""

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


def whole_tiles(n: int) -> int:
    return -(-n // TILE) * TILE


def _aligned(make: Any, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    spare = make(math.prod(shape) + _LINE, dtype)
    return np.ndarray(shape, dtype, spare, -spare.__array_interface__["data"][0] % _LINE)


def aligned_empty(*shape: int, dtype: Any = np.float64) -> np.ndarray:
    return _aligned(np.empty, shape, dtype)


def aligned_zeros(*shape: int, dtype: Any = np.float64) -> np.ndarray:
    return _aligned(np.zeros, shape, dtype)


def padded(values: np.ndarray, fill: float = 0.0) -> np.ndarray:
    """An aligned float64 copy whose last axis fills whole vectors."""
    *others, d = values.shape
    out = aligned_empty(*others, padded_width(d))
    out[..., :d] = values
    out[..., d:] = fill
    return out
