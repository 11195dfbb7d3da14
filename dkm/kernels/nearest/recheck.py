"""Rows that the screen cannot settle are queued, then rechecked with float64 distances."""

from typing import Any, NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.distances import new_stack, squared_distance, wins
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.rows import Batch, Moves, Rows, load_listed, record_move
from dkm.kernels.base.simd import TILE, item, put, store
from dkm.kernels.nearest.groups import Groups
from dkm.kernels.nearest.screen import Ranks, TileBuffers

_QUEUE = 1 << 13


class RecheckQueue(NamedTuple):
    places: np.ndarray  # among the labels
    rows: np.ndarray
    ends: np.ndarray  # of each row's run in `candidates`; the first entry is 0
    candidates: np.ndarray  # groups that may hold the nearest centre
    stack: np.ndarray


def new_queue(n: int, groups: Groups) -> RecheckQueue:
    size = min(n, _QUEUE) + TILE
    places, rows, ends = np.empty((3, size + 1), np.int32)
    ends[0] = 0
    return RecheckQueue(
        places, rows, ends, np.empty(4 * size + TILE * groups.number, np.int32), new_stack()
    )


@inline
def has_room(queue: RecheckQueue, queued: int, groups: Groups) -> bool:
    """For a tile with every row unsure of every group."""
    fits = item(queue.ends, queued) + TILE * groups.number <= len(queue.candidates)
    return fits and queued + TILE < len(queue.places)


@inline
def enqueue(
    queue: RecheckQueue,
    queued: int,
    unsure: int,
    first: int,
    order: np.ndarray,
    buffers: TileBuffers,
    chosen: int,
    ranks: Ranks,
    shared: Any,
) -> int:
    # The highest score that is within reach of the winner's, with room for float32's rounding.
    reach = ranks.uppers + ranks.error - shared
    limits = reach * reach * 0.5 - simd.to_float32(ranks.half_norms) + 1024.0
    store(buffers.spare, 0, limits * (1 << ranks.zoom))
    end = np.int64(item(queue.ends, queued))
    while unsure:
        lane = simd.lowest_bit(unsure)
        limit = int(min(item(buffers.spare, lane), 2.0**31))
        for i in range(chosen):
            put(queue.candidates, end, item(buffers.chosen, i))
            end += item(buffers.minima, i * TILE + lane) <= limit
        put(queue.places, queued, first + lane)
        put(queue.rows, queued, item(order, first + lane) if order.size else first + lane)
        put(queue.ends, queued + 1, end)
        queued, unsure = queued + 1, unsure & (unsure - 1)
    return queued


@kernel
def recheck(
    rows: Rows,
    batch: Batch,
    centers: np.ndarray,
    groups: Groups,
    queue: RecheckQueue,
    queued: int,
    labels: np.ndarray,
    moves: Moves,
    moved: int,
) -> int:
    """Label the queued rows. Returns the new number of moves."""
    listed = queue.rows[:queued]
    for first in range(0, queued, batch.size):
        for i in range(load_listed(rows, batch, listed, first)):
            holder = np.int64(-1), np.inf
            for candidate in range(item(queue.ends, first + i), item(queue.ends, first + i + 1)):
                start = item(queue.candidates, candidate) * groups.size
                for place in range(start, min(start + groups.size, len(centers))):
                    j = np.int64(item(groups.members, place))
                    challenger = j, squared_distance(batch.values, i, centers, j)
                    if wins(
                        batch.values[i], centers, rows.d, False, queue.stack, challenger, holder
                    ):
                        holder = challenger
            # No centre wins a row that its owner has meanwhile set to NaN.
            place, label = item(queue.places, first + i), max(holder[0], 0)
            if moves.rows.size and item(labels, place) != label:
                moved = record_move(
                    moves, moved, item(listed, first + i), item(labels, place), label
                )
            put(labels, place, label)
    return moved
