"""Centres rounded to the rows' lattice.

A centre outside the lattice's ball is pulled onto its surface, which keeps lower bounds valid.
Centres that all lie near its origin, as in data with many features and no clear groups, get a
lattice that is 2 ** zoom times as fine.
"""

from typing import NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.distance import squared_distance
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.simd import LANES, floats, load
from dkm.kernels.nearest.lattice import RADIUS, Lattice
from dkm.kernels.nearest.rounding import store_steps

FAR = 1_600_000_000  # a score above that of any real centre
_FLOAT32_ERROR = 0.04  # in steps: what the screen's float32 arithmetic may add to a distance
_MOST_ZOOM = 5


class Targets(NamedTuple):
    """Centre k is a filler that never wins. Lengths are in the rows' steps."""

    words: np.ndarray  # (k + 1, width / 2) int32, negated
    half_norms: np.ndarray  # times 2 ** zoom
    pulls: np.ndarray  # float32: how far each was pulled in
    zoom: int
    span: float  # no two are farther apart; infinite if any was pulled
    error: float  # the most that rounding has moved one


@inline
def _length(centers: np.ndarray, j: int, lattice: Lattice) -> float:
    return np.sqrt(squared_distance(centers, j, lattice.origin, 0)) * lattice.density


@inline
def _round_center(
    centers: np.ndarray, j: int, origin: np.ndarray, density: float, words: np.ndarray
) -> tuple[float, float]:
    """Returns the squared norms of the rounded centre and of what rounding took from it."""
    width = centers.shape[1]
    norm = lost = floats(0.0)
    for f in range(0, width, LANES):
        offsets = load(centers, j * width + f) - load(origin, f)
        steps = store_steps(words, (j * width + f) >> 1, offsets, density)
        miss = offsets * density - steps
        norm, lost = norm + steps * steps, lost + miss * miss
    return simd.sum_lanes(norm), simd.sum_lanes(lost)


@kernel
def aim_into(centers: np.ndarray, lattice: Lattice, room: Targets) -> tuple[int, float, float]:
    """Fill the arrays of `room`, and return the other fields."""
    k, longest = len(centers), 0.0
    for j in range(k):
        longest = max(longest, _length(centers, j, lattice))
    zoom, worst = 0, 0.0
    while k > 1 and zoom < _MOST_ZOOM and longest * (2 << zoom) < RADIUS:
        zoom += 1
    for j in range(k):
        length = _length(centers, j, lattice) if longest > RADIUS else 0.0
        room.pulls[j] = min((length - RADIUS) * 1.001 + 0.01, 1e15) if length > RADIUS else 0.0
        density = lattice.density * (1 << zoom) * min(RADIUS / length, 1.0)
        norm, lost = _round_center(centers, j, lattice.origin, -density, room.words)
        room.half_norms[j] = int(norm) >> (1 + zoom)
        worst = max(worst, lost)
    span = 2 * longest if longest <= RADIUS else np.inf
    return zoom, span, np.sqrt(worst) / (1 << zoom) + _FLOAT32_ERROR


def new_targets(k: int, width: int) -> Targets:
    words = np.empty((k + 1, width // 2), np.int32)
    half_norms = np.empty(k + 1, np.int32)
    words[k], half_norms[k] = 0, FAR
    return Targets(words, half_norms, np.empty(k, np.float32), 0, 0.0, 0.0)


def aim(centers: np.ndarray, lattice: Lattice) -> Targets:
    room = new_targets(*centers.shape)
    return Targets(room.words, room.half_norms, room.pulls, *aim_into(centers, lattice, room))
