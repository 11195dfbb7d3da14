"""Bounds on whole tiles, which rule centres out without a distance being computed.

A tile keeps one "slack" for each group of centres: how much farther, at the least, any of its rows
is from that group than from its own centre. Moving centres use slack up, and only groups with none
left are tried. With similar rows side by side, that is a small part of all pairs.
"""

from typing import NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import NO_FLOAT32, NO_INT32, aligned_empty, whole_tiles
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.simd import TILE, item, load_tile, lowest_bit, put, store
from dkm.kernels.nearest.groups import Groups
from dkm.kernels.nearest.screen import Ranks, TileBuffers, gaps, lower_bounds

_LANE_NUMBERS = np.arange(TILE, dtype=np.int32)
_PLACE_BITS = 22  # the low bits of a key
_ORDER_BITS = 63 - _PLACE_BITS
MAX_ROWS = 1 << _PLACE_BITS


class Bounds(NamedTuple):
    """Lengths are in the quantiser's steps."""

    slack: np.ndarray = NO_FLOAT32  # (tiles * len(group_shifts),)
    uppers: np.ndarray = NO_FLOAT32  # each row's distance to its centre, when last scanned
    charged: np.ndarray = NO_FLOAT32  # what each tile has paid since for its own centres' moves
    group_shifts: np.ndarray = NO_FLOAT32  # the longest move in each group, padded to whole tiles
    due: np.ndarray = NO_INT32  # the tiles to scan


def blank_bounds(tiles: int, groups: Groups) -> Bounds:
    """Bounds that rule nothing out."""
    slack = aligned_empty(tiles, whole_tiles(groups.number), dtype=np.float32)
    slack[:, : groups.number], slack[:, groups.number :] = -1, np.inf
    return Bounds(slack.ravel(), np.zeros(tiles * TILE, np.float32), np.zeros(tiles, np.float32))


@inline
def present_in(tile: int, n: int) -> int:
    """A bit for each lane of a tile that holds a row."""
    return (1 << min(TILE, n - tile * TILE)) - 1


@kernel
def loosen(bounds: Bounds, labels: np.ndarray, n: int, shifts: np.ndarray, everywhere: bool) -> int:
    """Take the centres' moves from all slack, list the tiles that are due, and count them."""
    width, count = len(bounds.group_shifts), 0
    for tile in range(len(labels) // TILE):
        own_shift, left = np.float32(0.0), present_in(tile, n)
        while left:
            owner = item(labels, tile * TILE + lowest_bit(left))
            own_shift = max(own_shift, item(shifts, owner))
            left &= simd.lane_bits(load_tile(labels, tile * TILE) != owner)
        spent = 0
        for first in range(0, width, TILE):
            cost = load_tile(bounds.group_shifts, first) + own_shift
            slack = load_tile(bounds.slack, tile * width + first) - cost
            store(bounds.slack, tile * width + first, slack)
            # A centre that lost last time loses again if neither it nor the winner has moved.
            spent |= simd.lane_bits((slack <= 0.0) & (cost > 0.0))
        put(bounds.charged, tile, item(bounds.charged, tile) + own_shift)
        put(bounds.due, count, tile)
        count += (spent != 0) | everywhere
    return count


@inline
def choose_groups(
    bounds: Bounds,
    tile: int,
    labels: np.ndarray,
    present: int,
    groups: Groups,
    buffers: TileBuffers,
) -> int:
    """List the groups that a due tile must try, those of its rows' own centres included."""
    width = len(bounds.group_shifts)
    while present:
        owner = item(labels, tile * TILE + lowest_bit(present))
        group = item(groups.places, owner) >> lowest_bit(groups.size)
        put(bounds.slack, tile * width + group, -np.inf)
        present &= simd.lane_bits(load_tile(labels, tile * TILE) != owner)
    chosen = 0
    for first in range(0, width, TILE):
        wanted = simd.lane_bits(load_tile(bounds.slack, tile * width + first) <= 0.0)
        while wanted:
            put(buffers.chosen, chosen, first + lowest_bit(wanted))
            chosen, wanted = chosen + 1, wanted & (wanted - 1)
    return chosen


@inline
def renew_slack(
    bounds: Bounds, tile: int, n: int, buffers: TileBuffers, chosen: int, ranks: Ranks
) -> None:
    width = len(bounds.group_shifts)
    present = load_tile(_LANE_NUMBERS, 0) < min(TILE, n - tile * TILE)
    # Rows seldom lose as much ground as their centre moves, so the other groups get a refund.
    lost = simd.where(present, ranks.uppers - load_tile(bounds.uppers, tile * TILE), -np.inf)
    refund = item(bounds.charged, tile) * 0.999 - simd.max_lane(lost) - 0.01
    for at in range(tile * width, (tile + 1) * width, TILE):
        store(bounds.slack, at, load_tile(bounds.slack, at) + refund)
    put(bounds.charged, tile, 0.0)
    store(bounds.uppers, tile * TILE, ranks.uppers)
    uppers = simd.where(present, ranks.uppers, -np.inf)
    for i in range(chosen):
        slack = simd.min_lane(lower_bounds(buffers, i, ranks) - uppers)
        put(bounds.slack, tile * width + item(buffers.chosen, i), slack)


@inline
def write_sort_keys(
    keys: np.ndarray, tile: int, groups: Groups, buffers: TileBuffers, chosen: int, ranks: Ranks
) -> None:
    """Order rows by cluster, then by the runner-up's group, then by margin; out of range last."""
    runners = simd.tile_integers(0)
    minor_bits = 24 if len(groups.places) < 1 << 17 else 17  # a cluster's number takes the rest
    runner_mask = (1 << (minor_bits - 8)) - 1
    for i in range(chosen):
        is_runner = load_tile(buffers.minima, i * TILE) == ranks.second
        runners = simd.where(is_runner, item(buffers.chosen, i) & runner_mask, runners)
    steps = simd.to_int32(simd.sqrt(simd.maximum(gaps(ranks), 0.0)))
    store(
        buffers.minima, 0, simd.where(ranks.uppers == np.inf, (1 << 31) - 1, runners << 8 | steps)
    )
    for lane in range(TILE):
        minor = np.int64(item(buffers.minima, lane))
        order = np.int64((1 << _ORDER_BITS) - 1)
        if not minor >> 24:
            order = np.int64(item(groups.places, item(buffers.labels, lane))) << minor_bits | minor
        put(keys, tile * TILE + lane, order << _PLACE_BITS | (tile * TILE + lane))


def sorted_places(keys: np.ndarray) -> np.ndarray:
    """`np.argsort(keys)`, but several times faster, as each key ends with its own place."""
    keys.sort()
    places = keys.astype(np.int32)
    places &= MAX_ROWS - 1
    return places
