"""The screen for sparse rows, which touches only their stored values.

With a row x, its place z = x / scale - o in the model's space, and o = offset / scale, the nearest
centre c has the least |c|^2 / 2 + o.c - (x / scale).c. On the sphere the first term is the same for
all centres, and the row's length changes no ranking.
"""

from typing import NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_empty
from dkm.kernels.base.decoding import decode
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.polling import poll
from dkm.kernels.base.rows import (
    AS_STORED,
    Batch,
    Moves,
    Rows,
    choose_run,
    load_picks,
    new_batch,
    record_move,
)
from dkm.kernels.base.simd import LANES, TILE, item, load, load_tile, put, store
from dkm.kernels.nearest.groups import Groups, one_by_one
from dkm.kernels.nearest.recheck import RecheckQueue, has_room, new_queue, recheck
from dkm.kernels.nearest.shortlist import (
    Shortlist,
    list_nearest,
    new_shortlist,
    order_by_scores,
    order_listed,
)

_SLACK = 1e-10  # of the largest term: above all rounding here, and in a direct distance
_FLOAT32_SLACK = 2e-7  # of a product: the factors' rounding, in two scores


class _Table(NamedTuple):
    factors: np.ndarray  # (d, padded k) float32: the centres over their greatest length
    biases: np.ndarray  # (padded k,)
    offset_length: float
    center_length: float  # the greatest
    scores: np.ndarray
    values: np.ndarray  # of the current row


def is_sparse_enough(rows: Rows) -> bool:
    return rows.starts.size > 0 and 12 * rows.columns.size < rows.n * rows.d


def _tabulate(rows: Rows, centers: np.ndarray) -> _Table:
    scale = rows.scale if rows.scale.size else np.ones(rows.width)
    offset = rows.offset / scale if rows.offset.size else np.zeros(rows.width)
    squares = np.einsum("ij,ij->i", centers, centers)
    biases = np.full(-(-len(centers) // TILE) * TILE, np.inf)
    biases[: len(centers)] = np.einsum("ij,j->i", centers, offset)
    if rows.norm == AS_STORED:
        biases[: len(centers)] += squares / 2
    length = max(float(np.sqrt(squares.max())), 1e-150)
    factors = aligned_empty(rows.width * len(biases), dtype=np.float32).reshape(rows.width, -1)
    factors[:, : len(centers)], factors[:, len(centers) :] = centers.T * (-1 / length), 0.0
    return _Table(
        factors,
        biases,
        float(np.linalg.norm(offset)),
        length,
        np.empty(len(biases)),
        np.empty(rows.width),
    )


@inline
def _score(rows: Rows, row: int, table: _Table) -> float:
    """Fill in a row's scores, and return by how much two must differ to be sure of their order."""
    poll(row)
    start, count = rows.starts[row], rows.starts[row + 1] - rows.starts[row]
    for i in range(0, count, LANES):
        store(table.values, i, decode(rows.data, rows.kind, start + i, count - i))
    for i in range(count if rows.scale.size else 0):
        table.values[i] /= rows.scale[rows.columns[start + i]]
    squares, width = simd.floats(0.0), len(table.biases)
    for i in range(0, count, LANES):
        squares += load(table.values, i) * load(table.values, i)
    for first in range(0, width, TILE):
        total = load_tile(table.biases, first)
        for i in range(count):
            factors = load_tile(table.factors, item(rows.columns, start + i) * width + first)
            value = item(table.values, i) * table.center_length
            total = simd.multiply_add(simd.to_float64(factors), value, total)
        store(table.scores, first, total)
    length = np.sqrt(simd.sum_lanes(squares))
    reach = length + table.offset_length
    largest_term = (reach + table.center_length) ** 2 if rows.norm == AS_STORED else reach
    return _SLACK * largest_term + 1e-300 + _FLOAT32_SLACK * length * table.center_length


@kernel
def _screen(
    rows: Rows,
    table: _Table,
    groups: Groups,
    queue: RecheckQueue,
    labels: np.ndarray,
    moves: Moves,
    row: int,
    moved: int,
) -> tuple[int, int, int]:
    """Returns the next row, the moves so far, and the rows queued."""
    width, scores, queued = len(table.biases), table.scores, 0
    while row < rows.n and has_room(queue, queued, groups):
        slack = _score(rows, row, table)
        least = simd.floats(np.inf)
        for j in range(0, width, LANES):
            least = simd.minimum(least, load(scores, j))
        limit = simd.min_lane(least) + slack
        start = end = np.int64(item(queue.ends, queued))
        for j in range(groups.number):
            put(queue.candidates, end, j)
            end += not item(scores, j) > limit  # NaN rules no centre out
        if end > start + 1:
            queue.places[queued], queue.rows[queued], queue.ends[queued + 1] = row, row, end
            queued += 1
        else:
            if moves.rows.size and labels[row] != queue.candidates[start]:
                moved = record_move(moves, moved, row, labels[row], queue.candidates[start])
            labels[row] = queue.candidates[start]
        row += 1
    return row, moved, queued


def scan_sparse(rows: Rows, centers: np.ndarray, labels: np.ndarray, moves: Moves) -> int:
    """Label the rows, and return the number of moves, if they are asked for."""
    groups, table = one_by_one(len(centers)), _tabulate(rows, centers)
    batch, queue = new_batch(rows), new_queue(rows.n, groups)
    row = moved = 0
    while row < rows.n:
        row, moved, queued = _screen(rows, table, groups, queue, labels, moves, row, moved)
        moved = recheck(rows, batch, centers, groups, queue, queued, labels, moves, moved)
    return moved


@kernel
def _rank(
    rows: Rows, batch: Batch, table: _Table, centers: np.ndarray, room: Shortlist, out: np.ndarray
) -> None:
    for row in range(rows.n):
        slack = _score(rows, row, table)
        listed = list_nearest(table.scores, len(centers), slack, room)
        if not order_by_scores(listed, slack, room, out[row]):
            choose_run(batch, row, 1)
            load_picks(rows, batch, 1)
            order_listed(batch.values, centers, listed, room, out[row])


def rank_sparse(rows: Rows, centers: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` (n, m) with each row's nearest centres, in order."""
    room = new_shortlist(len(centers), out.shape[1], rows.d)
    _rank(rows, new_batch(rows), _tabulate(rows, centers), centers, room, out)
