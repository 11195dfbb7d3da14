"""Scale rows to a sum, and take logarithms, with the same bits on any CPU and in any storage."""

from typing import Any

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_empty, padded_width
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.simd import LANES, floats, item, load, put, store

_ONE_BITS, _ROOT_HALF_BITS, _TWO_52_BITS = map(int, np.array([1, 0.5**0.5, 2**52]).view(np.int64))
# ln 2 in two parts. The first is short, so that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 2977044471 / 2**32, 1.9082149292705877e-10
_TERMS = 11


def as_floats(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A float64 copy, and the same memory as a flat array of whole vectors."""
    flat = aligned_empty(padded_width(values.size))
    copy, flat[values.size :] = flat[: values.size].reshape(values.shape), 0
    copy[...] = values
    return copy, flat


@kernel
def scale_to_sum(values: np.ndarray, starts: np.ndarray, target: float) -> int:
    """In place. Rows of zeros stay so. Returns the first other row with no positive sum, or -1."""
    for row in range(len(starts) - 1):
        total = 0.0
        for at in range(starts[row], starts[row + 1]):  # in order, so that zeros change nothing
            total += item(values, at)
        for at in range(starts[row], starts[row + 1] if total <= 0.0 else 0):
            if item(values, at) != 0.0:
                return row
        for at in range(starts[row], starts[row + 1] if total > 0.0 else 0):
            put(values, at, item(values, at) / total * target)
    return -1


@inline
def _log1p(x: Any) -> Any:
    """To about an ulp. The last bit of NumPy's logarithm varies with the CPU."""
    whole = x + 1.0
    # whole = 2 ** exponent * (1 + f), with 1 + f between the roots of a half and of two.
    biased = (simd.bits_of(whole) + (_ONE_BITS - _ROOT_HALF_BITS)) >> 52
    f = simd.from_bits(simd.bits_of(whole) - (biased << 52) + _ONE_BITS) - 1.0
    exponent = simd.from_bits(biased | _TWO_52_BITS) - (2.0**52 + 1023.0)
    # log(1 + f) = 2 artanh(s) = 2s + s * series, and 2s = f - s * f.
    s, series = f / (f + 2.0), floats(0.0)
    for n in range(_TERMS, 0, -1):
        series = (series + 2.0 / (2 * n + 1)) * (s * s)
    lost = (x - (whole - 1.0)) / whole
    return exponent * _LN2_HIGH + (f - (s * (f - series) - (exponent * _LN2_LOW + lost)))


@kernel
def log1p(values: np.ndarray) -> None:
    """In place, for whole vectors of values above -1."""
    for at in range(0, len(values), LANES):
        store(values, at, _log1p(load(values, at)))
