"""One row's few nearest centres, from a float64 score for every centre."""

from typing import NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_zeros
from dkm.kernels.base.jit import inline
from dkm.kernels.base.simd import LANES, floats, item, load, put, store
from dkm.kernels.nearest.ranking import Ranking, new_ranking, order_exactly

_BITS = 64


class Shortlist(NamedTuple):
    least: np.ndarray  # the least score in each of some groups of centres
    labels: np.ndarray
    scores: np.ndarray
    places: np.ndarray  # (2, LANES) the first and last that a listed centre may have in the order
    ranking: Ranking


def new_shortlist(k: int, m: int, d: int, manhattan: bool = False) -> Shortlist:
    least = aligned_zeros(-(-min(2 * m, k) // LANES) * LANES)
    room = np.zeros(k + LANES, np.int32), aligned_zeros(k + LANES), aligned_zeros(2, LANES)
    return Shortlist(least, *room, new_ranking(m, d, manhattan))


@inline
def _reached_by_enough(scores: np.ndarray, k: int, room: Shortlist) -> float:
    """A score that m centres reach, and not many more."""
    groups, limits = len(room.least), floats(np.inf)
    for group in range(0, groups, LANES):
        least = floats(np.inf)
        for first in range(group, k, groups):
            least = simd.minimum(least, load(scores, first))
        store(room.least, group, least)
    for group in range(0, groups, LANES):
        own, count = load(room.least, group), floats(0.0)
        for other in range(groups):
            count = simd.where(item(room.least, other) <= own, count + 1.0, count)
        limits = simd.minimum(limits, simd.where(len(room.ranking.labels) <= count, own, np.inf))
    return simd.min_lane(limits)


@inline
def list_nearest(scores: np.ndarray, k: int, slack: float, room: Shortlist) -> int:
    """List the centres that may be among the nearest, and count them.

    Scores are out of reach past k. The order of two is in doubt within `slack`.
    """
    limit, count = _reached_by_enough(scores, k, room) + slack, 0
    for word in range(0, k, _BITS):
        within = 0
        for first in range(word, min(word + _BITS, k), LANES):
            beyond = simd.lane_bits(load(scores, first) > limit)  # NaN rules no centre out
            within |= (~beyond & (1 << min(LANES, k - first)) - 1) << first - word
        while within:
            j = word + simd.lowest_bit(within)
            put(room.labels, count, j)
            put(room.scores, count, item(scores, j))
            count, within = count + 1, within & (within - 1)
    return count


@inline
def order_by_scores(count: int, slack: float, room: Shortlist, out: np.ndarray) -> bool:
    """Fill `out` (m,) from the list, by counting. False if the order is in doubt."""
    m = len(out)
    if count > 4 * m + 4 * LANES:  # so many ties would take long to count
        return False
    is_sure = True
    for first in range(0, count, LANES):
        own, before, up_to = load(room.scores, first), floats(0.0), floats(-1.0)
        for other in range(count):
            score = item(room.scores, other)
            before = simd.where(score < own - slack, before + 1.0, before)
            up_to = simd.where(score <= own + slack, up_to + 1.0, up_to)
        store(room.places, 0, before)
        store(room.places, LANES, up_to)
        for lane in range(min(LANES, count - first)):
            place = item(room.places, lane)
            if place < m:
                put(out, int(place), item(room.labels, first + lane))
                is_sure &= place == item(room.places, LANES + lane)
    return is_sure


@inline
def order_listed(
    row: np.ndarray, centers: np.ndarray, count: int, room: Shortlist, out: np.ndarray
) -> None:
    """Fill `out` (m,) with the nearest to `row[0]` of the centres that are listed."""
    order_exactly(row, centers, room.ranking, room.labels, range(count))
    for place in range(len(out)):
        put(out, place, item(room.labels, place))
