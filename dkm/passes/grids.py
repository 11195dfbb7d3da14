"""The binary grids on which sums are kept, chosen from what the first pass found."""

import numpy as np

from dkm.kernels.base.arrays import padded
from dkm.kernels.base.simd import LANES
from dkm.kernels.sums.exact import make_grid, piece_bits
from dkm.model import Space
from dkm.passes.statistics import Facts, exponents

# Bits below a feature's largest value. Sums are exact for stored values, up to the first figure.
_MOST_BITS = 400
_DERIVED_BITS = 87  # for scaled or normalised values, which are rounded already
_SQUARE_BITS = 34  # kept of a small square


def _value_exponents(facts: Facts, space: Space) -> tuple[np.ndarray, np.ndarray]:
    top, low = exponents(facts.ranges)
    if space.spherical:
        top = np.ones_like(top)
    elif space.offset is not None:
        top = np.frexp(np.abs(value_range(facts, space)).max(axis=0))[1]
    else:
        return top, np.maximum(low, top - _MOST_BITS)
    return top, top - _DERIVED_BITS


def value_range(facts: Facts, space: Space) -> np.ndarray:
    """The least and the greatest value of each feature, in a space that is not spherical."""
    ends = np.stack([facts.ranges.minimum, facts.ranges.maximum])
    if space.offset is not None:
        ends -= padded(space.offset)
    return ends if space.scale is None else ends / padded(space.scale, 1.0)


def _weight_exponents(facts: Facts) -> tuple[int, int]:
    top, low = exponents(facts.weight_ranges)
    return int(top[0]), int(max(low[0], top[0] - _MOST_BITS))


def sum_grid(facts: Facts, space: Space, weighted: bool) -> np.ndarray:
    """For a `Tally`."""
    top, low = _value_exponents(facts, space)
    if not weighted:
        return make_grid(top, low, facts.n_rows)
    weight_top, weight_low = _weight_exponents(facts)
    top, low = (np.append(each, np.zeros(LANES, int)) for each in (top, low))
    return make_grid(top + weight_top, low + weight_low, 2 * facts.n_rows)


def weight_grid(facts: Facts) -> np.ndarray:
    top, low = _weight_exponents(facts)
    return make_grid(np.array([top]), np.array([low]), facts.n_rows).ravel()


def _small_square_exponents(differences: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    """For each feature, that of a low quantile of the squares that are not zero."""
    squares = np.sort(np.where(differences**2 > 0, differences**2, np.inf), axis=0)
    small = np.take_along_axis(squares, np.isfinite(squares).sum(axis=0, keepdims=True) // 8, 0)[0]
    return np.where(np.isfinite(small), np.frexp(small)[1], otherwise)


def profile_grid(
    facts: Facts, space: Space, about: np.ndarray, differences: np.ndarray
) -> np.ndarray:
    """For a `Profile`, judging by a few rows' `differences` from their centres.

    Squares are rounded already, so the grid need only reach well below the small ones.
    """
    least, greatest = (-1.0, 1.0) if space.spherical else value_range(facts, space)
    reach = np.maximum(greatest - about.min(axis=0), about.max(axis=0) - least)
    top = 2 * np.frexp(reach)[1]
    small = _small_square_exponents(differences, otherwise=top - _SQUARE_BITS * (reach > 0))
    bits = int(np.clip((top - small).max() + _SQUARE_BITS, 52, _MOST_BITS))
    if space.metric == "manhattan":
        top = np.append(top, np.full(LANES, np.frexp(2 * reach.sum())[1]))
    weight_top, weight_low = _weight_exponents(facts)
    bits += max(0, weight_top - weight_low - 48)
    bits += -bits % piece_bits(facts.n_rows)  # the rest of the last piece is free
    return make_grid(top + weight_top, top + weight_top - bits, facts.n_rows)
