"""The binary grids on which sums are kept, chosen from what the first pass found."""

import numpy as np

from dkm.kernels.base.arrays import padded
from dkm.kernels.base.simd import LANES
from dkm.kernels.sums.exact import make_grid, piece_bits
from dkm.model import Space
from dkm.passes.statistics import Facts, exponents

# Stored values are added up exactly. Scaled or normalised ones are rounded already, and keep this
# many bits below a feature's largest value, and below a usual one.
_BITS_BELOW_LARGEST, _BITS_BELOW_USUAL = 87, 60
_SQUARE_BITS = 34  # kept of a small square
_PROBES = 6  # every sample has so many rows, whatever k is


def _value_exponents(facts: Facts, space: Space) -> tuple[np.ndarray, np.ndarray]:
    top, low = exponents(facts.ranges)
    if space.spherical:
        return np.ones_like(top), np.ones_like(top) - _BITS_BELOW_LARGEST
    if space.offset is None:
        return top, low
    top = np.frexp(np.abs(value_range(facts, space)).max(axis=0))[1]
    usual = _low_exponents(np.abs(facts.sample.take(slice(_PROBES)).as_centers(space)), 2, top)
    return top, np.minimum(top - _BITS_BELOW_LARGEST, usual - _BITS_BELOW_USUAL)


def value_range(facts: Facts, space: Space) -> np.ndarray:
    """The least and the greatest value of each feature, in a space that is not spherical."""
    ends = np.stack([facts.ranges.minimum, facts.ranges.maximum])
    if space.offset is not None:
        ends -= padded(space.offset)
    return ends if space.scale is None else ends / padded(space.scale, 1.0)


def _weight_exponents(facts: Facts) -> tuple[int, int]:
    top, low = exponents(facts.weight_ranges)
    return int(top[0]), int(low[0])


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


def _low_exponents(sizes: np.ndarray, one_in: int, otherwise: np.ndarray) -> np.ndarray:
    """For each feature, the exponent of the 1 / `one_in` quantile of the sizes that are not 0."""
    sizes[sizes == 0] = np.inf
    sizes.sort(axis=0)
    low = np.take_along_axis(sizes, np.isfinite(sizes).sum(axis=0, keepdims=True) // one_in, 0)[0]
    return np.where(np.isfinite(low), np.frexp(low)[1], otherwise)


def profile_grid(facts: Facts, space: Space, about: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """For a `Profile`, judging by a few rows' `squares` about their centres.

    Squares are rounded already, so the grid need only reach well below the small ones.
    """
    least, greatest = (-1.0, 1.0) if space.spherical else value_range(facts, space)
    reach = np.maximum(greatest - about.min(axis=0), about.max(axis=0) - least)
    top = 2 * np.frexp(reach)[1]
    small = _low_exponents(squares, 8, otherwise=top - _SQUARE_BITS * (reach > 0))
    bits = max(52, int((top - small).max()) + _SQUARE_BITS)
    if space.metric == "manhattan":
        top = np.append(top, np.full(LANES, np.frexp(2 * reach.sum())[1]))
    weight_top, weight_low = _weight_exponents(facts)
    bits += max(0, weight_top - weight_low - 48)
    bits += -bits % piece_bits(facts.n_rows)  # the rest of the last piece is free
    return make_grid(top + weight_top, top + weight_top - bits, facts.n_rows)
