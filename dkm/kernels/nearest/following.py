"""A screen whose quantised centres follow the true ones, as these move after single rows.

A centre is quantised again once it has strayed by about its own rounding error. The screen only
says which rows might leave their cluster, and for which others.
"""

from typing import Any, NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_empty
from dkm.kernels.base.distances import squared_distance
from dkm.kernels.base.jit import inline, routine
from dkm.kernels.base.simd import LANES, TILE, item, load, put, store
from dkm.kernels.nearest.int16 import PANEL, panel_scores
from dkm.kernels.nearest.quantizer import RADIUS, Quantizer, new_quantized, round_point
from dkm.kernels.nearest.tiles import OUT_OF_RANGE

_KEPT_MASS = 0.9  # of a cluster's, down to which Hartigan's factors hold
_MOST_STRETCH, _ENDLESS = 1.25, 1e25
AT_ONCE = 64  # clusters
_CENTER_ERROR = 1.5  # of rounding and straying together, over the most that rounding moves a row
_ROUNDING = 3  # added to a half square, whose parts were rounded down: it is then at least 1


class DriftLimit(NamedTuple):
    """How far the clusters may change before a screen's verdicts no longer hold."""

    centers: np.ndarray
    allowances: np.ndarray
    least_masses: np.ndarray


class Followers(NamedTuple):
    limit: DriftLimit  # about the centres as they were quantised
    words: np.ndarray  # this and the next as in `QuantizedCenters`
    half_norms: np.ndarray
    heaviest: float  # the most that a row weighs in Hartigan's rule; 0 for MacQueen's
    stretches: np.ndarray  # float32: the most that the rule multiplies a row's own square by
    shrinks: np.ndarray  # and the least for another
    listed: np.ndarray  # all centres in whole panels, then a panel for those that have just moved
    costs: np.ndarray  # (k + 1, TILE) float32: each row's shrunk half squares, in steps
    highest: np.ndarray  # (TILE,) float32: of those at which a row might join


class TileCosts(NamedTuple):
    """For each row of a tile."""

    labels: Any
    half_norms: Any
    staying: Any  # stretched
    joining: Any  # the least among the other clusters


def new_followers(k: int, width: int, heaviest: float) -> Followers:
    quantized = new_quantized(k, width)
    return Followers(
        DriftLimit(aligned_empty(k, width), np.empty(k), np.empty(k)),
        quantized.words,
        quantized.half_norms,
        heaviest,
        np.ones(k + 1, np.float32),
        np.full(k + 1, _ENDLESS, np.float32),  # centre k is a filler
        np.arange((-(-k // PANEL) + 1) * PANEL, dtype=np.int32).clip(max=k),
        aligned_empty(k + 1, TILE, dtype=np.float32),
        aligned_empty(TILE, dtype=np.float32),
    )


@inline
def holds_for(limit: DriftLimit, centers: np.ndarray, j: int, mass: float) -> bool:
    drift = np.sqrt(squared_distance(centers, j, limit.centers, j))
    return (mass >= item(limit.least_masses, j)) & (drift <= item(limit.allowances, j))


@routine
def follow(
    followers: Followers,
    quantizer: Quantizer,
    centers: np.ndarray,
    j: int,
    mass: float,
    outer: DriftLimit,
) -> bool:
    """Quantise centre j, within the limit of the screen that chose the rows. Does that hold?"""
    width, limit = centers.shape[1], followers.limit
    for at in range(j * width, (j + 1) * width, LANES):
        store(limit.centers, at, load(centers, at))
    left = item(outer.allowances, j) - np.sqrt(squared_distance(centers, j, outer.centers, j))
    least = max(mass * _KEPT_MASS * (followers.heaviest > 0), item(outer.least_masses, j))
    put(limit.least_masses, j, least)

    length = np.sqrt(squared_distance(centers, j, quantizer.origin, 0)) * quantizer.density
    density = quantizer.density * min(RADIUS / length, 1.0)
    norm, lost = round_point(centers, j, quantizer.origin, -density, followers.words[j])
    put(followers.half_norms, j, int(norm) >> 1)
    leeway = (_CENTER_ERROR * quantizer.error - np.sqrt(lost)) / quantizer.density
    put(limit.allowances, j, min(left, leeway))

    stretch = shrink = 1.0
    if followers.heaviest > 0:
        stretch, shrink = least / (least - followers.heaviest), least / (least + followers.heaviest)
    # A centre that was pulled into range gives no upper bound.
    is_bounded = (length <= RADIUS) & (stretch >= 1.0) & (stretch <= _MOST_STRETCH)
    put(followers.stretches, j, stretch if is_bounded else _ENDLESS)
    put(followers.shrinks, j, shrink)
    return (left >= 0.0) & (mass >= item(outer.least_masses, j))


@inline
def _highest(distance: Any, errors: float, quantizer: Quantizer) -> Any:
    """The cost of a distance that is so many errors longer, with room for float32's rounding."""
    reach = distance + (errors * (1 + _CENTER_ERROR) * quantizer.error + 0.05)
    return reach * reach * 0.500001 + _ROUNDING


@inline
def with_panel(
    costs: TileCosts, followers: Followers, words: np.ndarray, pairs: int, first: int, fetch: int
) -> TileCosts:
    """Measure a tile against the centres `followers.listed[first : first + PANEL]`."""
    labels, half_norms, staying, joining = costs
    stride, listed = followers.words.shape[1], followers.listed
    scores = panel_scores(
        words, pairs, fetch, followers.words, stride, followers.half_norms, listed, first
    )
    for p in range(PANEL):
        j = item(listed, first + p)
        half_square = simd.to_float32(scores[p] + (half_norms + _ROUNDING))
        cost = half_square * item(followers.shrinks, j)
        store(followers.costs, j * TILE, cost)
        staying = simd.where(labels == j, half_square * item(followers.stretches, j), staying)
        joining = simd.where(labels == j, joining, simd.minimum(joining, cost))
    return TileCosts(labels, half_norms, staying, joining)


@inline
def with_moved(
    costs: TileCosts, followers: Followers, words: np.ndarray, pairs: int, a: int, b: int
) -> TileCosts:
    first = len(followers.listed) - PANEL
    put(followers.listed, first, a)
    put(followers.listed, first + 1, b)
    return with_panel(costs, followers, words, pairs, first, 0)


@inline
def unsettled(costs: TileCosts, followers: Followers, quantizer: Quantizer) -> int:
    """A bit for each row that might move."""
    highest = _highest(simd.sqrt(costs.staying * 2.0), 1 + np.sqrt(_MOST_STRETCH), quantizer)
    highest = simd.where(costs.half_norms == OUT_OF_RANGE, np.inf, highest)
    store(followers.highest, 0, highest)
    return simd.lane_bits(costs.joining <= highest)


@inline
def highest_cost(followers: Followers, quantizer: Quantizer, lane: int, saving: float) -> float:
    """Of a cluster that a row might join. `saving` is its true cost where it is."""
    highest = np.float64(item(followers.highest, lane))
    if _ENDLESS / 2 < highest < np.inf:
        return _highest(np.sqrt(saving) * quantizer.density, 1.0, quantizer)
    return highest


@inline
def candidates(followers: Followers, lane: int, first: int, highest: float) -> int:
    """A bit for each of the clusters from `first` on that a row might join."""
    bits, limit = 0, np.float32(highest)
    for j in range(min(first + AT_ONCE, len(followers.limit.centers)) - 1, first - 1, -1):
        bits = bits + bits + (item(followers.costs, j * TILE + lane) <= limit)
    return bits
