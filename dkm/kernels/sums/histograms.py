"""Exact medians for each cluster and feature, which are narrowed down by histograms.

A median's place is its position among the padded centres. Weights are added up in exact pieces.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import NO_FLOATS, NO_INT32, aligned_zeros
from dkm.kernels.base.distances import manhattan_distance
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.rows import Batch, Rows, load_listed, load_run, new_batch
from dkm.kernels.base.simd import LANES, floats, item, load, put, store

LEAST, MOST, WEIGHT = range(3)  # of a bin; the weight takes one entry for each of its pieces
MEDIAN_IS_BELOW, MEDIAN_IS_ABOVE = 1, 2
_LISTED_AT_ONCE = 1 << 15  # values, which stay in the cache
_IS_SET = np.arange(1 << LANES)[:, None] >> np.arange(LANES) & 1
_CLEAR_LANES = np.argsort(_IS_SET, axis=1, kind="stable").astype(np.int32)  # for each mask
_CLEAR_COUNTS = LANES - _IS_SET.sum(axis=1)


class Brackets(NamedTuple):
    """The values that each median may take, both ends included. Empty once it is known."""

    low: np.ndarray  # (k, width)
    high: np.ndarray
    histograms: np.ndarray  # (k, width) the number of each one's histogram
    by_bits: bool  # bins are even in the values' bit patterns, which bounds the number of rounds


class Listed(NamedTuple):
    """Values that lie within their brackets."""

    places: np.ndarray
    values: np.ndarray
    weights: np.ndarray  # empty where every row weighs 1

    def first(self, count: int) -> "Listed":
        return Listed(*(each[:count] for each in self))


class Sides(NamedTuple):
    """What is known of the values that are not listed."""

    leads: np.ndarray  # (pieces, k, width) the weight below each bracket less that above it
    ties: np.ndarray  # likewise, the weight at the centre itself. Empty if that is listed too
    filled: np.ndarray  # (k,) whether a cluster has a row of some weight


def new_sides(brackets: Brackets, rounders: np.ndarray, counts_ties: bool) -> Sides:
    shape = brackets.low.shape
    leads, ties = (aligned_zeros(len(rounders) * kept, *shape) for kept in (True, counts_ties))
    return Sides(leads, ties, np.zeros(shape[0], np.int8))


def listed_ties(sides: Sides, centers: np.ndarray) -> Listed:
    """With an entry for each piece of their weight."""
    places = np.flatnonzero(sides.ties.any(axis=0)).astype(np.int32)
    weights = sides.ties.reshape(-1, centers.size)[:, places].ravel()
    places = np.tile(places, len(sides.ties))
    return Listed(places, centers.take(places), weights)


def new_bins(histograms: int, bins: int, rounders: np.ndarray) -> np.ndarray:
    out = np.zeros((histograms, bins, WEIGHT + len(rounders)))
    out[..., LEAST], out[..., MOST] = np.inf, -np.inf
    return out


@inline
def _add_piece(sides: Sides, at: int, masks: Any, piece: float, counts_ties: bool) -> None:
    is_below, is_above, is_tied = masks
    lead = simd.where(is_below, piece, simd.where(is_above, floats(-piece), 0.0))
    store(sides.leads, at, load(sides.leads, at) + lead)
    if counts_ties:
        store(sides.ties, at, load(sides.ties, at) + simd.where(is_tied, floats(piece), 0.0))


@inline
def _sort_out(
    batch: Batch,
    count: int,
    labels: np.ndarray,
    weights: np.ndarray,
    brackets: Brackets,
    rounders: np.ndarray,
    sides: Sides,
    centers: np.ndarray,
    lists: tuple[np.ndarray, np.ndarray],
    is_weighted: bool,
    counts_ties: bool,
) -> int:
    """Count a batch's values to their sides, or list their offsets and places. Returns how many."""
    (offsets, places), width, found = lists, centers.shape[1], 0
    for i in range(count):
        row = item(batch.picks, i)
        j, weight = np.int64(item(labels, row)), item(weights, row) if is_weighted else 1.0
        if not weight:
            continue
        put(sides.filled, j, 1)
        for f in range(0, width, LANES):
            at, some = j * width + f, load(batch.values, i * width + f)
            is_below, is_above = some < load(brackets.low, at), some > load(brackets.high, at)
            outside = is_below | is_above
            unlisted = outside | (some == load(centers, at)) if counts_ties else outside
            masks, rest = (is_below, is_above, unlisted ^ outside), weight
            for p in range(len(rounders) if is_weighted else 1):
                piece = (rest + item(rounders, p)) - item(rounders, p) if is_weighted else 1.0
                _add_piece(sides, p * centers.size + at, masks, piece, counts_ties)
                rest -= piece
            # By tables, as a branch here would often be mispredicted.
            lanes = load(_CLEAR_LANES, simd.lane_bits(unlisted) * LANES)
            store(offsets, found, lanes + (i * width + f))
            store(places, found, lanes + at)
            found += item(_CLEAR_COUNTS, simd.lane_bits(unlisted))
    return found


@kernel
def _list_inside(
    rows: Rows,
    batch: Batch,
    chosen: np.ndarray,
    labels: np.ndarray,
    brackets: Brackets,
    rounders: np.ndarray,
    sides: Sides,
    offsets: np.ndarray,
    out: Listed,
    centers: np.ndarray,
    costs: np.ndarray,
    first: int,
) -> tuple[int, int]:
    """Until the rows end or the list is full. Returns the next row, and the number listed."""
    width, listed = rows.width, 0
    while first < (len(chosen) or rows.n) and listed < _LISTED_AT_ONCE:
        count = (
            load_listed(rows, batch, chosen, first) if chosen.size else load_run(rows, batch, first)
        )
        for i in range(count if costs.size else 0):
            row = item(batch.picks, i)
            put(costs, row, manhattan_distance(batch.values, i, centers, item(labels, row)))
        lists = offsets, out.places[listed:]
        given = batch, count, labels, rows.weights, brackets, rounders, sides, centers, lists
        # Rows that all weigh 1 have loops of their own.
        if rows.weights.size:
            found = _sort_out(*given, True, sides.ties.size > 0)
        elif sides.ties.size:
            found = _sort_out(*given, False, True)
        else:
            found = _sort_out(*given, False, False)
        for n in range(found):
            put(out.values, listed + n, item(batch.values, item(offsets, n)))
        for n in range(found if out.weights.size else 0):
            row = item(batch.picks, item(offsets, n) // width)
            put(out.weights, listed + n, item(rows.weights, row))
        first, listed = first + count, listed + found
    return first, listed


def list_inside(
    rows: Rows,
    labels: np.ndarray,
    brackets: Brackets,
    rounders: np.ndarray,
    sides: Sides,
    centers: np.ndarray,
    costs: np.ndarray = NO_FLOATS,
) -> Iterator[Listed]:
    """Add the other values to `sides`, and fill in any `costs`. Each list overwrites the last."""
    chosen, wanted = NO_INT32, (brackets.low <= brackets.high).any(axis=1)
    if not costs.size and wanted.mean() < 0.75:
        chosen = np.flatnonzero(wanted.take(labels)).astype(np.int32)
        if not chosen.size:
            return
    batch, first = new_batch(rows), 0
    offsets = np.empty(batch.values.size + LANES, np.int32)
    room = min(_LISTED_AT_ONCE, rows.n * rows.width) + len(offsets)
    out = Listed(np.empty(room, np.int32), np.empty(room), np.empty(room * bool(rows.weights.size)))
    fixed = rows, batch, chosen, labels, brackets, rounders, sides, offsets, out, centers, costs
    while first < (len(chosen) or rows.n):
        first, count = _list_inside(*fixed, first)
        yield out.first(count)


@inline
def _ordinal(value: float) -> int:
    """Half the value's rank among all float64, so that differences cannot overflow."""
    bits = simd.float_bits(abs(value))
    return (bits if value >= 0.0 else -bits) >> 1


@inline
def _position(value: float, low: float, high: float, by_bits: bool) -> float:
    if by_bits and _ordinal(high) - _ordinal(low) > 1024:
        return (_ordinal(value) - _ordinal(low)) / (_ordinal(high) - _ordinal(low))
    return (value - low) / max(high - low, 5e-324)


@kernel
def add_to_bins(listed: Listed, brackets: Brackets, rounders: np.ndarray, out: np.ndarray) -> None:
    """`out` is from `new_bins`."""
    _, bins, entries = out.shape
    for n in range(len(listed.places)):
        place, value = item(listed.places, n), item(listed.values, n)
        low, high = item(brackets.low, place), item(brackets.high, place)
        bin_ = min(int(_position(value, low, high, brackets.by_bits) * bins), bins - 1)
        at = (item(brackets.histograms, place) * bins + bin_) * entries
        least, most = item(out, at + LEAST), item(out, at + MOST)
        put(out, at + LEAST, least if least < value else value)
        put(out, at + MOST, most if most > value else value)
        if not listed.weights.size:
            put(out, at + WEIGHT, item(out, at + WEIGHT) + 1.0)
            continue
        weight = item(listed.weights, n)
        for p in range(len(rounders)):
            piece = (weight + item(rounders, p)) - item(rounders, p)
            put(out, at + WEIGHT + p, item(out, at + WEIGHT + p) + piece)
            weight -= piece


@kernel
def keep_inside(listed: Listed, brackets: Brackets) -> int:
    """Move the values that still lie within their brackets to the front, and count them."""
    kept = 0
    for n in range(len(listed.places)):
        place, value = item(listed.places, n), item(listed.values, n)
        put(listed.places, kept, place)
        put(listed.values, kept, value)
        if listed.weights.size:
            put(listed.weights, kept, item(listed.weights, n))
        kept += (item(brackets.low, place) <= value) & (value <= item(brackets.high, place))
    return kept


@inline
def _pass_bin(balance: np.ndarray, bins: np.ndarray, at: int) -> float:
    """Count a bin as below instead of above. Returns the sum of the pieces, whose sign is exact."""
    total = 0.0
    for p in range(len(balance)):
        put(balance, p, item(balance, p) + 2.0 * item(bins, at + WEIGHT + p))
        total += item(balance, p)
    return total


@kernel
def _narrow(
    places: np.ndarray,
    bins: np.ndarray,
    brackets: Brackets,
    leads: np.ndarray,
    balance: np.ndarray,
    medians: np.ndarray,
    misses: np.ndarray,
) -> None:
    _, n_bins, entries = bins.shape
    for n in range(len(places)):
        place, start, stop = item(places, n), n * n_bins * entries, (n + 1) * n_bins * entries
        below = above = 0.0  # the weight below less that above, at either end of the bracket
        for p in range(len(balance)):
            lead, inside = item(leads, p * medians.size + place), 0.0
            for at in range(start, stop, entries):
                inside += item(bins, at + WEIGHT + p)
            put(balance, p, lead - inside)
            below, above = below + (lead - inside), above + (lead + inside)
        low, high = np.inf, -np.inf
        if below >= 0.0 or above <= 0.0:
            put(misses, place, MEDIAN_IS_BELOW * (below >= 0) + MEDIAN_IS_ABOVE * (above <= 0))
        else:
            at, tilt = start - entries, below
            while tilt < 0.0:
                at += entries
                tilt = _pass_bin(balance, bins, at)
            least, most = item(bins, at + LEAST), item(bins, at + MOST)
            if tilt == 0.0:  # half the weight on either side: midway to the next value
                at += entries
                while item(bins, at + LEAST) == np.inf:
                    at += entries
                put(medians, place, (most + item(bins, at + LEAST)) / 2 + 0.0)  # never -0.0
            elif least == most:
                put(medians, place, least + 0.0)
            else:
                low, high = least, most
                for p in range(len(balance)):
                    put(
                        leads,
                        p * medians.size + place,
                        item(balance, p) - item(bins, at + WEIGHT + p),
                    )
        put(brackets.low, place, low)
        put(brackets.high, place, high)


def narrow(
    places: np.ndarray,
    bins: np.ndarray,
    brackets: Brackets,
    leads: np.ndarray,
    medians: np.ndarray,
    misses: np.ndarray,
) -> None:
    """Shrink each bracket, and its lead, to the bin that holds the middle weight.

    It becomes empty once its median is filled in, or `misses` says on which sides that may lie.
    """
    _narrow(places, bins, brackets, leads, np.empty(len(leads)), medians, misses)
