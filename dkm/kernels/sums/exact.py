"""Sums with no rounding, which can therefore be merged in any order and undone without drift.

A value is cut into pieces on a few fixed binary grids. Each piece is short enough that float64
holds the sum of all rows' pieces exactly.
"""

from typing import Any

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_empty, aligned_zeros
from dkm.kernels.base.jit import inline
from dkm.kernels.base.simd import floats, load, store

SMALLEST_EXPONENT = -1074


def piece_bits(n_terms: int) -> int:
    return min(50, 52 - n_terms.bit_length())


def rounders_for(units: np.ndarray) -> np.ndarray:
    """`(x + rounder) - rounder` is x rounded to a multiple of 2 ** unit."""
    return np.ldexp(1.5, np.clip(units, SMALLEST_EXPONENT, 970) + 52)


def make_grid(top: np.ndarray, low: np.ndarray, n_terms: int) -> np.ndarray:
    """Rounders (pieces, columns), coarse to fine, for multiples of 2 ** low below 2 ** top."""
    bits = piece_bits(n_terms)
    pieces = max(1, -(-int((top - low).max()) // bits))
    grid = aligned_empty(pieces, len(low))
    grid[:] = rounders_for(low + bits * np.arange(pieces - 1, -1, -1)[:, None])
    return grid


def regrid(sums: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """A copy of sums in pieces, (k, pieces, columns), on a grid that is at least as fine."""
    out = aligned_zeros(len(sums), *grid.shape)
    if sums.shape == out.shape:
        out[:] = sums
        return out
    for rest in sums.transpose(1, 0, 2):
        for p, rounder in enumerate(grid):
            piece = (rest + rounder) - rounder
            out[:, p], rest = out[:, p] + piece, rest - piece
    return out


@inline
def _add_piece(sums: np.ndarray, start: int, grid: np.ndarray, at: int, value: Any) -> Any:
    rounder = load(grid, at)
    piece = (value + rounder) - rounder
    store(sums, start + at, load(sums, start + at) + piece)
    return value - piece


@inline
def add_vector(sums: np.ndarray, j: int, grid: np.ndarray, f: int, value: Any) -> None:
    """Add to columns f and on of `sums[j]`, which is shaped like `grid`."""
    (pieces, columns), start = grid.shape, j * grid.size
    # Few grids have more than three pieces, and a loop would cost as much as they do.
    value = _add_piece(sums, start, grid, f, value)
    if pieces > 1:
        value = _add_piece(sums, start, grid, columns + f, value)
    if pieces > 2:
        value = _add_piece(sums, start, grid, 2 * columns + f, value)
        for p in range(3, pieces):
            value = _add_piece(sums, start, grid, p * columns + f, value)


@inline
def product_error(left: Any, right: Any) -> Any:
    """What rounding takes from `left * right`."""
    return simd.fused_multiply_add(left, right, left * right * -1.0)


@inline
def add_product(
    sums: np.ndarray, j: int, grid: np.ndarray, f: int, value: Any, weight: float
) -> None:
    add_vector(sums, j, grid, f, value * weight)
    if abs(weight) != 1.0:
        add_vector(sums, j, grid, f, product_error(value, weight))


@inline
def round_sum(
    sums: np.ndarray, j: int, grid: np.ndarray, f: int, spare: np.ndarray
) -> tuple[Any, Any]:
    """The nearest float64 to a sum, as `math.fsum` has it, and most of the remainder."""
    pieces, columns = grid.shape
    if pieces <= 2:  # one addition rounds only once
        coarse = load(sums, j * grid.size + f)
        fine = load(sums, j * grid.size + columns + f) if pieces == 2 else floats(0.0)
        total = coarse + fine
        kept = total - coarse
        return total, (coarse - (total - kept)) + (fine - kept)
    # Carry upwards, so that the pieces no longer overlap.
    high = load(sums, (j + 1) * grid.size - columns + f)
    for p in range(pieces - 1, 0, -1):
        rounder = load(grid, (p - 1) * columns + f)
        carry = (high + rounder) - rounder
        store(spare, p * simd.LANES, high - carry)
        high = load(sums, j * grid.size + (p - 1) * columns + f) + carry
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
