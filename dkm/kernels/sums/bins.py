"""Exact totals of values with no known range, such as the objective.

They are kept as integers, in bins that cover all of float64.
"""

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.simd import item, put
from dkm.kernels.sums.exact import SMALLEST_EXPONENT

_BIN_EXPONENTS, _HALF_BITS = 8, 30


def new_bins() -> np.ndarray:
    return np.zeros(2 * 2048 // _BIN_EXPONENTS, np.int64)


@inline
def add_to_bins(bins: np.ndarray, value: float, sign: int) -> None:
    """Add or take away a value that is not negative. The bins hold 2 ** 33 of them."""
    bits = simd.float_bits(value)
    exponent = max(bits >> 52, 1) - 1
    digits = (bits - (exponent << 52)) << (exponent & (_BIN_EXPONENTS - 1))
    at = 2 * (exponent >> 3)
    put(bins, at, item(bins, at) + sign * (digits & ((1 << _HALF_BITS) - 1)))
    put(bins, at + 1, item(bins, at + 1) + sign * (digits >> _HALF_BITS))


@kernel
def add_all(bins: np.ndarray, values: np.ndarray, weights: np.ndarray, sign: int) -> None:
    """`add_to_bins` for each value, times its weight if there are any."""
    for i in range(len(values)):
        add_to_bins(bins, item(values, i) * (item(weights, i) if weights.size else 1.0), sign)


def drain_bins(bins: np.ndarray) -> int:
    """Empty the bins, and return their total in units of the smallest float64."""
    used = bins.nonzero()[0].tolist()
    total = sum(int(bins[at]) << (at // 2 * _BIN_EXPONENTS + at % 2 * _HALF_BITS) for at in used)
    bins.fill(0)
    return total


def to_float(total: int) -> float:
    return total / (1 << -SMALLEST_EXPONENT)
