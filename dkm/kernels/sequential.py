"""MacQueen's and Hartigan's rule: visit rows in order, and update two centres after each move."""

import hashlib
from typing import NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import as_centers, padded
from dkm.kernels.base.distances import squared_distance
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.rows import AS_STORED, Batch, Rows, load_listed, new_batch, weight_of
from dkm.kernels.base.simd import LANES, item, load, put
from dkm.kernels.direct import (
    AT_ONCE,
    Panels,
    closest,
    copy_sideways,
    fill_distances,
    new_panels,
    renew_squares,
)
from dkm.kernels.sums.accumulator import Accumulator, add_row, means_of, update_center

# A smaller saving, as a fraction, may be rounding: taking it could send a row back and forth.
_LEAST_SAVING = 1e-12


class SequentialState(NamedTuple):
    """What a move changes, and the rule that calls for one."""

    accumulator: Accumulator
    panels: Panels
    masses: np.ndarray  # padded with ones
    hartigan: bool


class DriftLimit(NamedTuple):
    """How far the clusters may change before rows that were screened out might move."""

    centers: np.ndarray
    allowances: np.ndarray
    least_masses: np.ndarray


@inline
def _joining_cost(square: float, mass: float, weight: float, spherical: bool) -> float:
    """The rise in the sum of squares, per unit of weight, when a row joins a cluster."""
    after = mass + weight
    if spherical:
        # w - (|S + wx| - |S|), rearranged so that nothing cancels
        after = 0.5 * (after + np.sqrt(max(after * after - mass * weight * square, 0.0)))
    return mass / after * square


@inline
def _leaving_saving(square: float, mass: float, weight: float, spherical: bool) -> float:
    after = mass - weight
    if spherical:
        length = np.sqrt(after * after + mass * weight * square)
        if after <= 0.0:
            return 2.0 * (length - after) / weight
        after = 0.5 * (after + length)
    return mass / after * square if after > 0.0 else 0.0


@inline
def _cheapest_cluster(
    squares: np.ndarray, masses: np.ndarray, k: int, own: int, weight: float, spherical: bool
) -> int:
    """The cluster where a row lowers the objective most, or its own if none does."""
    best = own
    least = _leaving_saving(squares[own], masses[own], weight, spherical) * (1 - _LEAST_SAVING)
    for first in range(0, k, LANES):
        mass = load(masses, first)
        limit = (mass + weight) * (least * 1.000001)
        promising = simd.lane_bits(load(squares, first) * mass <= limit)
        while promising:
            j = first + simd.lowest_bit(promising)
            cost = _joining_cost(squares[j], masses[j], weight, spherical)
            if j != own and cost < least:
                best, least = j, cost
            promising &= promising - 1
    return best


@inline
def _best_cluster(
    state: SequentialState, values: np.ndarray, i: int, own: int, weight: float, spherical: bool
) -> int:
    panels = state.panels
    if not state.hartigan:
        return closest(panels, values, i)
    k = len(panels.centers)
    return _cheapest_cluster(panels.distances[i], state.masses, k, own, weight, spherical)


@inline
def _change(
    state: SequentialState,
    limit: DriftLimit,
    j: int,
    values: np.ndarray,
    i: int,
    weight: float,
    spherical: bool,
) -> bool:
    """Add `values[i]` to cluster j, or take it out. Returns whether the limit still holds."""
    centers = state.panels.centers
    add_row(state.accumulator, j, values, i, weight)
    mass = update_center(state.accumulator, j, spherical, centers)
    put(state.masses, j, mass)
    copy_sideways(state.panels, j)
    drift = np.sqrt(squared_distance(centers, j, limit.centers, j))
    return (mass >= item(limit.least_masses, j)) & (drift <= item(limit.allowances, j))


@kernel
def _visit(
    rows: Rows,
    batch: Batch,
    listed: np.ndarray,
    labels: np.ndarray,
    state: SequentialState,
    limit: DriftLimit,
    saved: float,
) -> tuple[int, int, float, bool]:
    """Visit the listed rows until they, or the limit, run out.

    Returns the rows visited, the moves, `saved` plus the fall in the sum of squares, and whether
    the limit still holds.
    """
    masses, spherical, moves = state.masses, rows.norm != AS_STORED, 0
    for first in range(0, len(listed), batch.size):
        count = load_listed(rows, batch, listed, first)
        measured = 0  # rows before this one have distances to the centres as they are now
        for i in range(count):
            if i >= measured:
                measured = min(i + AT_ONCE, count)
                fill_distances(state.panels, batch.values, i, measured)
            row = item(batch.picks, i)
            old, weight = np.int64(item(labels, row)), weight_of(rows, row)
            if weight == 0.0 or item(state.accumulator.counts, old) == 1:
                continue
            new = _best_cluster(state, batch.values, i, old, weight, spherical)
            if new == old:
                continue
            squares = state.panels.distances[i]
            saving = _leaving_saving(item(squares, old), item(masses, old), weight, spherical)
            cost = _joining_cost(item(squares, new), item(masses, new), weight, spherical)
            saved += weight * (saving - cost)
            put(labels, row, new)
            moves, holds = moves + 1, True
            for j, change in ((old, -weight), (new, weight)):
                holds &= _change(state, limit, j, batch.values, i, change, spherical)
            if not holds:
                return first + i + 1, moves, saved, False
            for later in range(i + 1, measured):
                renew_squares(state.panels, batch.values, later, old, new)
    return len(listed), moves, saved, True


class MovingCenters:
    """Centres that follow their accumulator, row by row."""

    def __init__(
        self, accumulator: Accumulator, centers: np.ndarray, hartigan: bool, spherical: bool
    ) -> None:
        means, masses = means_of(accumulator, centers, spherical)
        self.accumulator, self._hartigan = accumulator, hartigan
        self._centers, self._masses = padded(means), padded(masses, 1.0)
        self.centers, self.masses = (
            self._centers[:, : centers.shape[1]],
            self._masses[: len(masses)],
        )

    def digest(self) -> int:
        hashed = hashlib.blake2b(self._centers.data, digest_size=8)
        return int.from_bytes(hashed.digest(), signed=True)

    def visit(
        self, rows: Rows, listed: np.ndarray, labels: np.ndarray, limit: DriftLimit, saved: float
    ) -> tuple[int, int, float, bool]:
        """See `_visit`."""
        batch, limit = new_batch(rows), limit._replace(centers=as_centers(limit.centers))
        panels = new_panels(rows, batch, self._centers, False)
        state = SequentialState(self.accumulator, panels, self._masses, self._hartigan)
        return _visit(rows, batch, listed, labels, state, limit, saved)
