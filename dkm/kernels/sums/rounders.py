"""Where each kind of sum is cut into pieces, chosen from the ranges that the first pass found."""

from typing import NamedTuple

import numpy as np

from dkm.kernels.base.arrays import padded
from dkm.kernels.base.rows import Rows, embed
from dkm.kernels.base.simd import LANES
from dkm.kernels.inspection import Ranges, exponents
from dkm.kernels.sums.exact import make_rounders, piece_bits
from dkm.model import Space

# Stored values are added up exactly. Scaled or normalised ones are rounded already, and keep this
# many bits below a feature's largest value, and below a usual one.
_BITS_BELOW_LARGEST, _BITS_BELOW_USUAL = 87, 60
_SQUARE_BITS = 34  # kept of a small square


class Summands(NamedTuple):
    """What there is to add up."""

    n_rows: int
    ranges: Ranges
    weight_ranges: Ranges
    space: Space

    def value_range(self) -> np.ndarray:
        """The least and the greatest value of each feature, in a space that is not spherical."""
        ends = np.stack([self.ranges.minimum, self.ranges.maximum])
        if self.space.offset is not None:
            ends -= self.space.offset
        return ends if self.space.scale is None else ends / self.space.scale

    def sum_rounders(self, weighted: bool, some_rows: Rows) -> np.ndarray:
        """For an `Accumulator`. `some_rows` show what a usual value is."""
        top, low = (padded(each).astype(int) for each in self._value_exponents(some_rows))
        if not weighted:
            return make_rounders(top, low, self.n_rows)
        weight_top, weight_low = self._weight_exponents()
        top, low = (np.append(each, np.zeros(LANES, int)) for each in (top, low))
        return make_rounders(top + weight_top, low + weight_low, 2 * self.n_rows)

    def rough_rounders(self, step: float, exact: np.ndarray) -> np.ndarray:
        """For unweighted sums that may round values to this step: one piece, if that will do."""
        top = np.ones(exact.shape[1], int)
        if not self.space.spherical:
            top = np.frexp(padded(np.abs(self.value_range()).max(axis=0)))[1]
        low = top - piece_bits(self.n_rows)
        return make_rounders(top, low, self.n_rows) if 2.0 ** low.max() <= step else exact

    def weight_rounders(self) -> np.ndarray:
        top, low = self._weight_exponents()
        return make_rounders(np.array([top]), np.array([low]), self.n_rows).ravel()

    def profile_rounders(self, about: np.ndarray, squares: np.ndarray) -> np.ndarray:
        """For a `Profile`, judging by a few rows' `squares` about their centres.

        Squares are rounded already, so the pieces need only reach well below the small ones.
        """
        if self.space.spherical:
            reach = 1 + padded(np.abs(about).max(axis=0))
        else:
            least, greatest = self.value_range()
            reach = padded(np.maximum(greatest - about.min(axis=0), about.max(axis=0) - least))
        top = 2 * np.frexp(reach)[1]
        small = top - _SQUARE_BITS * (reach > 0)
        small[: about.shape[1]] = _low_exponents(squares, 8, otherwise=small[: about.shape[1]])
        bits = max(52, int((top - small).max()) + _SQUARE_BITS)
        if self.space.metric == "manhattan":
            top = np.append(top, np.full(LANES, np.frexp(2 * reach.sum())[1]))
        weight_top, weight_low = self._weight_exponents()
        bits += max(0, weight_top - weight_low - 48)
        bits += -bits % piece_bits(self.n_rows)  # the rest of the last piece is free
        return make_rounders(top + weight_top, top + weight_top - bits, self.n_rows)

    def _value_exponents(self, some_rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        top, low = exponents(self.ranges)
        if self.space.spherical:
            return np.ones_like(top), np.ones_like(top) - _BITS_BELOW_LARGEST
        if self.space.offset is None:
            return top, low
        top = np.frexp(np.abs(self.value_range()).max(axis=0))[1]
        usual = _low_exponents(np.abs(embed(some_rows)), 2, otherwise=top)
        return top, np.minimum(top - _BITS_BELOW_LARGEST, usual - _BITS_BELOW_USUAL)

    def _weight_exponents(self) -> tuple[int, int]:
        top, low = exponents(self.weight_ranges)
        return int(top[0]), int(low[0])


def _low_exponents(sizes: np.ndarray, one_in: int, otherwise: np.ndarray) -> np.ndarray:
    """For each feature, the exponent of the 1 / `one_in` quantile of the sizes that are not 0."""
    sizes[sizes == 0] = np.inf
    sizes.sort(axis=0)
    low = np.take_along_axis(sizes, np.isfinite(sizes).sum(axis=0, keepdims=True) // one_in, 0)[0]
    return np.where(np.isfinite(low), np.frexp(low)[1], otherwise)
