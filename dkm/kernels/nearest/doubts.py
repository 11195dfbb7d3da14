"""Rows that the screen cannot settle are queued, then decided together by float64 distances."""

from typing import Any, NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.distance import squared_distance
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.moves import Moves, record_move
from dkm.kernels.base.rows import Batch, Rows, load_listed
from dkm.kernels.base.simd import TILE, item, put, store
from dkm.kernels.base.ties import new_stack, wins
from dkm.kernels.nearest.groups import Groups
from dkm.kernels.nearest.screen import Bench, Ranks

_QUEUE = 1 << 13


class Doubts(NamedTuple):
    places: np.ndarray  # among the labels
    rows: np.ndarray
    ends: np.ndarray  # of each row's run in `suspects`; the first entry is 0
    suspects: np.ndarray  # groups that may hold the nearest centre
    stack: np.ndarray


def new_doubts(n: int, groups: Groups) -> Doubts:
    size = min(n, _QUEUE) + TILE
    places, rows, ends = np.empty((3, size + 1), np.int32)
    ends[0] = 0
    return Doubts(
        places, rows, ends, np.empty(4 * size + TILE * groups.number, np.int32), new_stack()
    )


@inline
def has_room(doubts: Doubts, queued: int, groups: Groups) -> bool:
    """For a tile with every row in doubt about every group."""
    fits = item(doubts.ends, queued) + TILE * groups.number <= len(doubts.suspects)
    return fits and queued + TILE < len(doubts.places)


@inline
def queue_doubts(
    doubts: Doubts,
    queued: int,
    doubtful: int,
    first: int,
    order: np.ndarray,
    bench: Bench,
    chosen: int,
    ranks: Ranks,
    shared: Any,
) -> int:
    # The highest score that is within reach of the winner's, with room for float32's rounding.
    reach = ranks.uppers + ranks.error - shared
    limits = reach * reach * 0.5 - simd.to_float32(ranks.half_norms) + 1024.0
    store(bench.spare, 0, limits * (1 << ranks.zoom))
    end = np.int64(item(doubts.ends, queued))
    while doubtful:
        lane = simd.lowest_bit(doubtful)
        limit = int(min(item(bench.spare, lane), 2.0**31))
        for i in range(chosen):
            put(doubts.suspects, end, item(bench.chosen, i))
            end += item(bench.minima, i * TILE + lane) <= limit
        put(doubts.places, queued, first + lane)
        put(doubts.rows, queued, item(order, first + lane) if order.size else first + lane)
        put(doubts.ends, queued + 1, end)
        queued, doubtful = queued + 1, doubtful & (doubtful - 1)
    return queued


@kernel
def decide(
    rows: Rows,
    batch: Batch,
    centers: np.ndarray,
    groups: Groups,
    doubts: Doubts,
    queued: int,
    labels: np.ndarray,
    moves: Moves,
    moved: int,
) -> int:
    """Label the queued rows. Returns the new number of moves."""
    listed = doubts.rows[:queued]
    for first in range(0, queued, batch.size):
        for i in range(load_listed(rows, batch, listed, first)):
            holder = np.int64(-1), np.inf
            for suspect in range(item(doubts.ends, first + i), item(doubts.ends, first + i + 1)):
                start = item(doubts.suspects, suspect) * groups.size
                for place in range(start, min(start + groups.size, len(centers))):
                    j = np.int64(item(groups.members, place))
                    challenger = j, squared_distance(batch.values, i, centers, j)
                    if wins(
                        batch.values[i], centers, rows.d, False, doubts.stack, challenger, holder
                    ):
                        holder = challenger
            # No centre wins a row that its owner has meanwhile set to NaN.
            place, label = item(doubts.places, first + i), max(holder[0], 0)
            if moves.rows.size and item(labels, place) != label:
                moved = record_move(
                    moves, moved, item(listed, first + i), item(labels, place), label
                )
            put(labels, place, label)
    return moved
