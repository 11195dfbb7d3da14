"""Centres and the objective, worked out from the clusters' exact sums."""

from typing import Any

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.directions import normalize
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.simd import LANES, floats, load, store
from dkm.kernels.sums.exact import round_sum
from dkm.kernels.sums.totals import Tally


@inline
def cluster_weight(tally: Tally, j: int, width: int) -> float:
    if tally.grid.shape[1] == width:
        return float(tally.counts[j])
    return simd.first_lane(round_sum(tally.sums, j, tally.grid, width, tally.spare)[0])


@inline
def _sums_to_zero(tally: Tally, j: int, width: int) -> bool:
    for f in range(0, width, LANES):
        if simd.lane_bits(round_sum(tally.sums, j, tally.grid, f, tally.spare)[0] != 0.0):
            return False
    return True


@inline
def update_center(tally: Tally, j: int, spherical: bool, centers: np.ndarray) -> float:
    """Move centre j to the best place for its rows, if it has one, and return the cluster's mass.

    The mass is the total weight or, on the sphere, the length of the rows' weighted sum.
    """
    width = centers.shape[1]
    weight = cluster_weight(tally, j, width)
    if weight == 0.0 or (spherical and _sums_to_zero(tally, j, width)):
        return 0.0
    for f in range(0, width, LANES):
        total, _ = round_sum(tally.sums, j, tally.grid, f, tally.spare)
        store(centers, j * width + f, total / weight)
    return weight * normalize(centers[j]) if spherical else weight


@kernel
def update_centers(tally: Tally, spherical: bool, centers: np.ndarray, masses: np.ndarray) -> None:
    for j in range(len(centers)):
        masses[j] = update_center(tally, j, spherical, centers)


@inline
def _excess(total: Any, remainder: Any, weight: float, anchor: Any, center: Any) -> Any:
    # sum |x - c|^2 - sum |x - a|^2 = (c - a) . (n (c - a) - 2 (S - n a))
    pull = simd.fused_multiply_add(anchor, -weight, total) + remainder
    return (center - anchor) * ((center - anchor) * weight - pull * 2.0)


@kernel
def excess_over_anchors(tally: Tally, anchors: np.ndarray, centers: np.ndarray) -> float:
    """The rows' squared distances to their centres, less those to the anchors."""
    k, width = centers.shape
    excess = floats(0.0)
    for j in range(k):
        weight = cluster_weight(tally, j, width)
        for f in range(0, width, LANES):
            total, remainder = round_sum(tally.sums, j, tally.grid, f, tally.spare)
            at = j * width + f
            excess += _excess(total, remainder, weight, load(anchors, at), load(centers, at))
    return simd.sum_lanes(excess)
