"""Sums with no rounding, which can therefore be merged in any order and undone without drift.

A value is cut into a few fixed-point pieces. Each piece is short enough that float64 holds the sum
of all rows' pieces exactly. Totals with no known range, such as the objective, are instead kept as
integers, in bins that cover all of float64.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_empty, aligned_zeros
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.simd import floats, item, load, put, store

SMALLEST_EXPONENT = -1074
_BIN_EXPONENTS, _HALF_BITS = 8, 30


def piece_bits(n_terms: int) -> int:
    return min(50, 52 - n_terms.bit_length())


def rounders_at(units: np.ndarray) -> np.ndarray:
    """`(x + rounder) - rounder` is x rounded to a multiple of 2 ** unit."""
    return np.ldexp(1.5, np.clip(units, SMALLEST_EXPONENT, 970) + 52)


def make_rounders(top: np.ndarray, low: np.ndarray, n_terms: int) -> np.ndarray:
    """Rounders (pieces, columns), coarse to fine, for multiples of 2 ** low below 2 ** top."""
    bits = piece_bits(n_terms)
    pieces = max(1, -(-int((top - low).max()) // bits))
    rounders = aligned_empty(pieces, len(low))
    rounders[:] = rounders_at(low + bits * np.arange(pieces - 1, -1, -1)[:, None])
    return rounders


def recut(sums: np.ndarray, rounders: np.ndarray) -> np.ndarray:
    """A copy of sums in pieces, (k, pieces, columns), in pieces that are at least as fine."""
    out = aligned_zeros(len(sums), *rounders.shape)
    if sums.shape == out.shape:
        out[:] = sums
        return out
    for rest in sums.transpose(1, 0, 2):
        for p, piece in enumerate(pieces_of(rest, rounders)):
            out[:, p] += piece
    return out


def pieces_of(values: np.ndarray, rounders: np.ndarray) -> Iterator[np.ndarray]:
    for rounder in rounders:
        piece = (values + rounder) - rounder
        values = values - piece
        yield piece


@inline
def _add_piece(sums: np.ndarray, start: int, rounders: np.ndarray, at: int, value: Any) -> Any:
    rounder = load(rounders, at)
    piece = (value + rounder) - rounder
    store(sums, start + at, load(sums, start + at) + piece)
    return value - piece


@inline
def add_vector(sums: np.ndarray, j: int, rounders: np.ndarray, f: int, value: Any) -> None:
    """Add to columns f and on of `sums[j]`, which is shaped like `rounders`."""
    (pieces, columns), start = rounders.shape, j * rounders.size
    # Few sums have more than three pieces, and a loop would cost as much as they do.
    value = _add_piece(sums, start, rounders, f, value)
    if pieces > 1:
        value = _add_piece(sums, start, rounders, columns + f, value)
    if pieces > 2:
        value = _add_piece(sums, start, rounders, 2 * columns + f, value)
        for p in range(3, pieces):
            value = _add_piece(sums, start, rounders, p * columns + f, value)


@inline
def product_error(left: Any, right: Any) -> Any:
    """What rounding takes from `left * right`."""
    return simd.fused_multiply_add(left, right, left * right * -1.0)


@inline
def add_product(
    sums: np.ndarray, j: int, rounders: np.ndarray, f: int, value: Any, weight: float
) -> None:
    add_vector(sums, j, rounders, f, value * weight)
    if abs(weight) != 1.0:
        add_vector(sums, j, rounders, f, product_error(value, weight))


@inline
def round_sum(
    sums: np.ndarray, j: int, rounders: np.ndarray, f: int, spare: np.ndarray
) -> tuple[Any, Any]:
    """The nearest float64 to a sum, as `math.fsum` has it, and most of the remainder."""
    pieces, columns = rounders.shape
    if pieces <= 2:  # one addition rounds only once
        coarse = load(sums, j * rounders.size + f)
        fine = load(sums, j * rounders.size + columns + f) if pieces == 2 else floats(0.0)
        total = coarse + fine
        kept = total - coarse
        return total, (coarse - (total - kept)) + (fine - kept)
    # Carry upwards, so that the pieces no longer overlap.
    high = load(sums, (j + 1) * rounders.size - columns + f)
    for p in range(pieces - 1, 0, -1):
        rounder = load(rounders, (p - 1) * columns + f)
        carry = (high + rounder) - rounder
        store(spare, p * simd.LANES, high - carry)
        high = load(sums, j * rounders.size + (p - 1) * columns + f) + carry
    low = beyond = floats(0.0)
    for p in range(1, pieces):
        piece = load(spare, p * simd.LANES)
        total, exact = high + piece, low == 0.0
        beyond = simd.where(exact | (beyond != 0.0), beyond, piece)
        low = simd.where(exact, piece - (total - high), low)
        high = simd.where(exact, total, high)
    # A sum that seemed to lie halfway between two floats is tipped over by what comes after.
    same_sign = ((low > 0.0) & (beyond > 0.0)) | ((low < 0.0) & (beyond < 0.0))
    tipped = same_sign & ((high + low * 2.0) - high == low * 2.0)
    return simd.where(tipped, high + low * 2.0, high), simd.where(tipped, low * -1.0, low)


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
