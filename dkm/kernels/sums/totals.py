"""Each cluster's exact sums: kept up as rows move.

Pruned rows are never visited, so the objective cannot be measured row by row. The totals hold the
rows' squared distances to fixed "anchors" near the centres, and algebra gives the rest. Anchors at
the origin would lose it to cancellation wherever groups lie far apart.
"""

from typing import NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_zeros
from dkm.kernels.base.jit import inline, kernel, routine
from dkm.kernels.base.moves import Moves
from dkm.kernels.base.rows import (
    Batch,
    Rows,
    keeps_zeros,
    load_listed,
    load_run,
    new_batch,
    stored_vector,
    weight_of,
)
from dkm.kernels.base.simd import LANES, floats, item, load, store
from dkm.kernels.sums.bins import add_all, add_to_bins, new_bins
from dkm.kernels.sums.exact import add_product, add_vector
from dkm.kernels.sums.measures import fill_costs

_NO_ANCHORS = np.empty((0, 0))


class Tally(NamedTuple):
    grid: np.ndarray  # (pieces, columns): the features, then a vector for any weight
    sums: np.ndarray  # (k, pieces, columns)
    counts: np.ndarray  # (k,) rows of positive weight
    bins: np.ndarray  # squared distances to the anchors
    spare: np.ndarray


def new_tally(grid: np.ndarray, k: int) -> Tally:
    return tally_of(grid, aligned_zeros(k, *grid.shape), np.zeros(k, np.int64))


def tally_of(grid: np.ndarray, sums: np.ndarray, counts: np.ndarray) -> Tally:
    return Tally(grid, sums, counts, new_bins(), np.empty(len(grid) * LANES))


@inline
def add_row(tally: Tally, j: int, values: np.ndarray, i: int, weight: float) -> None:
    """Add `values[i]` to cluster j; a negative weight takes it out."""
    width = values.shape[1]
    if width == LANES:
        add_product(tally.sums, j, tally.grid, 0, load(values, i * LANES), weight)
    else:
        for f in range(0, width, LANES):
            add_product(tally.sums, j, tally.grid, f, load(values, i * width + f), weight)
    _add_weight(tally, j, width, weight)


@inline
def _add_weight(tally: Tally, j: int, width: int, weight: float) -> None:
    if tally.grid.shape[1] > width:
        add_vector(tally.sums, j, tally.grid, width, floats(weight))
    simd.put(tally.counts, j, item(tally.counts, j) + (weight > 0.0) - (weight < 0.0))


@routine
def add_sparse_row(tally: Tally, j: int, rows: Rows, row: int, weight: float) -> None:
    for entry in range(rows.starts[row], rows.starts[row + 1]):
        f, value = stored_vector(rows, entry)
        add_product(tally.sums, j, tally.grid, f, value, weight)
    _add_weight(tally, j, rows.width, weight)


@routine
def add_rows(
    tally: Tally, values: np.ndarray, labels: np.ndarray, weights: np.ndarray, sign: float
) -> None:
    """Rows that all weigh 1 have a loop of their own, with no products in it."""
    if weights.size:
        for i in range(len(labels)):
            add_row(tally, item(labels, i), values, i, sign * item(weights, i))
    else:
        for i in range(len(labels)):
            add_row(tally, item(labels, i), values, i, 1.0 if sign > 0.0 else -1.0)


@kernel
def _transfer(
    rows: Rows, batch: Batch, moves: Moves, anchors: np.ndarray, tally: Tally, spare: np.ndarray
) -> None:
    for first in range(0, len(moves.new), batch.size):
        if moves.rows.size:
            count = load_listed(rows, batch, moves.rows, first)
        else:
            count = load_run(rows, batch, first)
        weights, squares = spare[0, : count if rows.weights.size else 0], spare[1]
        for i in range(len(weights)):
            weights[i] = item(rows.weights, item(batch.picks, i))
        for labels, sign in ((moves.new, 1), (moves.old, -1)):
            own = labels[first : first + count]
            add_rows(tally, batch.values, own, weights, float(sign))
            if anchors.size:
                fill_costs(batch.values, own, anchors, np.bool_(False), squares)
                add_all(tally.bins, squares[: len(own)], weights, sign)


@kernel
def _transfer_sparse(rows: Rows, moves: Moves, tally: Tally, squares: np.ndarray) -> None:
    """For anchors at the origin, to which a row is as far whichever cluster it is in."""
    for i in range(len(moves.new)):
        row = np.int64(moves.rows[i] if moves.rows.size else i)
        weight = weight_of(rows, row)
        add_sparse_row(tally, np.int64(moves.new[i]), rows, row, weight)
        if moves.old.size:
            add_sparse_row(tally, np.int64(moves.old[i]), rows, row, -weight)
            continue
        # The two running sums of `squared_distance`, so that dense rows give the same bits.
        store(squares, 0, floats(0.0))
        store(squares, LANES, floats(0.0))
        for entry in range(rows.starts[row], rows.starts[row + 1]):
            f, value = stored_vector(rows, entry)
            store(squares, f & LANES, load(squares, f & LANES) + value * value)
        add_to_bins(tally.bins, weight * simd.sum_lanes(load(squares, 0) + load(squares, LANES)), 1)


def transfer(rows: Rows, moves: Moves, tally: Tally, anchors: np.ndarray = _NO_ANCHORS) -> None:
    """Book moves. With only `moves.new`, each row in turn joins that cluster."""
    if keeps_zeros(rows) and not anchors.any():
        _transfer_sparse(rows, moves, tally, np.empty(2 * LANES))
    else:
        batch = new_batch(rows)
        _transfer(rows, batch, moves, anchors, tally, np.empty((2, batch.size)))
