"""How far centres have moved."""

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.distance import squared_distance
from dkm.kernels.base.jit import kernel
from dkm.kernels.base.simd import LANES, load

_TINY = 1e-150  # the square of a shorter move may underflow


@kernel
def _measure(old: np.ndarray, new: np.ndarray, out: np.ndarray) -> None:
    for j in range(len(out)):
        shift = np.sqrt(squared_distance(old, j, new, j)) * (1 + 1e-6)
        if shift < _TINY:
            differing = 0
            for at in range(j * old.shape[1], (j + 1) * old.shape[1], LANES):
                differing |= simd.lane_bits(load(old, at) != load(new, at))
            shift = _TINY if differing else 0.0
        out[j] = shift


def shifts_between(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """For each centre: never less than the truth, and zero only if it has not moved."""
    shifts = np.empty(len(old))
    _measure(old, new, shifts)
    return shifts
