"""Each cluster's exact sums: kept up as rows move.

Pruned rows are never visited, so the objective cannot be measured row by row. The totals hold the
rows' squared distances to fixed "anchors" near the centres, and algebra gives the rest. Anchors at
the origin would lose it to cancellation wherever groups lie far apart.
"""

from typing import Any, NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_zeros, as_centers, padded
from dkm.kernels.base.jit import inline, kernel, routine
from dkm.kernels.base.rows import (
    Batch,
    Moves,
    Rows,
    keeps_zeros,
    load_listed,
    load_run,
    new_batch,
    normalize,
    stored_vector,
    weight_of,
)
from dkm.kernels.base.simd import LANES, floats, item, load, store
from dkm.kernels.sums.costs import fill_costs, rounded
from dkm.kernels.sums.exact import (
    add_all,
    add_product,
    add_to_bins,
    add_vector,
    new_bins,
    round_sum,
)

NO_ANCHORS = padded(np.empty((0, 0)))


class Accumulator(NamedTuple):
    rounders: np.ndarray  # (pieces, columns): the features, then a vector for any weight
    sums: np.ndarray  # (k, pieces, columns)
    counts: np.ndarray  # (k,) rows of positive weight
    bins: np.ndarray  # squared distances to the anchors
    spare: np.ndarray


def new_accumulator(rounders: np.ndarray, k: int) -> Accumulator:
    return accumulator_of(rounders, aligned_zeros(k, *rounders.shape), np.zeros(k, np.int64))


def accumulator_of(rounders: np.ndarray, sums: np.ndarray, counts: np.ndarray) -> Accumulator:
    return Accumulator(rounders, sums, counts, new_bins(), np.empty(len(rounders) * LANES))


@inline
def add_row(accumulator: Accumulator, j: int, values: np.ndarray, i: int, weight: float) -> None:
    """Add `values[i]` to cluster j; a negative weight takes it out."""
    width = values.shape[1]
    if width == LANES:
        add_product(accumulator.sums, j, accumulator.rounders, 0, load(values, i * LANES), weight)
    else:
        for f in range(0, width, LANES):
            add_product(
                accumulator.sums, j, accumulator.rounders, f, load(values, i * width + f), weight
            )
    _add_weight(accumulator, j, width, weight)


@inline
def _add_weight(accumulator: Accumulator, j: int, width: int, weight: float) -> None:
    if accumulator.rounders.shape[1] > width:
        add_vector(accumulator.sums, j, accumulator.rounders, width, floats(weight))
    simd.put(accumulator.counts, j, item(accumulator.counts, j) + (weight > 0.0) - (weight < 0.0))


@routine
def add_sparse_row(accumulator: Accumulator, j: int, rows: Rows, row: int, weight: float) -> None:
    for entry in range(rows.starts[row], rows.starts[row + 1]):
        f, value = stored_vector(rows, entry)
        add_product(accumulator.sums, j, accumulator.rounders, f, value, weight)
    _add_weight(accumulator, j, rows.width, weight)


@routine
def add_rows(
    accumulator: Accumulator,
    values: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    sign: float,
) -> None:
    """Rows that all weigh 1 have a loop of their own, with no products in it."""
    if weights.size:
        for i in range(len(labels)):
            add_row(accumulator, item(labels, i), values, i, sign * item(weights, i))
    else:
        for i in range(len(labels)):
            add_row(accumulator, item(labels, i), values, i, 1.0 if sign > 0.0 else -1.0)


@kernel
def apply_dense(
    rows: Rows,
    batch: Batch,
    moves: Moves,
    anchors: np.ndarray,
    accumulator: Accumulator,
    spare: np.ndarray,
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
            add_rows(accumulator, batch.values, own, weights, float(sign))
            if anchors.size:
                fill_costs(batch.values, own, anchors, np.bool_(False), squares)
                add_all(accumulator.bins, squares[: len(own)], weights, sign)


@kernel
def _apply_sparse(rows: Rows, moves: Moves, accumulator: Accumulator, squares: np.ndarray) -> None:
    """For anchors at the origin, to which a row is as far whichever cluster it is in."""
    for i in range(len(moves.new)):
        row = np.int64(moves.rows[i] if moves.rows.size else i)
        weight = weight_of(rows, row)
        add_sparse_row(accumulator, np.int64(moves.new[i]), rows, row, weight)
        if moves.old.size:
            add_sparse_row(accumulator, np.int64(moves.old[i]), rows, row, -weight)
            continue
        # The two running sums of `squared_distance`, so that dense rows give the same bits.
        store(squares, 0, floats(0.0))
        store(squares, LANES, floats(0.0))
        for entry in range(rows.starts[row], rows.starts[row + 1]):
            f, value = stored_vector(rows, entry)
            store(squares, f & LANES, load(squares, f & LANES) + value * value)
        add_to_bins(
            accumulator.bins, weight * simd.sum_lanes(load(squares, 0) + load(squares, LANES)), 1
        )


def apply_moves(
    rows: Rows, moves: Moves, accumulator: Accumulator, anchors: np.ndarray = NO_ANCHORS
) -> None:
    """Apply moves. With only `moves.new`, each row in turn joins that cluster."""
    if keeps_zeros(rows) and not anchors.any():
        _apply_sparse(rows, moves, accumulator, np.empty(2 * LANES))
    else:
        batch = new_batch(rows)
        apply_dense(rows, batch, moves, as_centers(anchors), accumulator, np.empty((2, batch.size)))


@inline
def cluster_weight(accumulator: Accumulator, j: int, width: int) -> float:
    if accumulator.rounders.shape[1] == width:
        return float(accumulator.counts[j])
    return simd.first_lane(
        round_sum(accumulator.sums, j, accumulator.rounders, width, accumulator.spare)[0]
    )


@inline
def _sums_to_zero(accumulator: Accumulator, j: int, width: int) -> bool:
    for f in range(0, width, LANES):
        if simd.lane_bits(
            round_sum(accumulator.sums, j, accumulator.rounders, f, accumulator.spare)[0] != 0.0
        ):
            return False
    return True


@inline
def update_center(accumulator: Accumulator, j: int, spherical: bool, centers: np.ndarray) -> float:
    """Move centre j to the best place for its rows, if it has one, and return the cluster's mass.

    The mass is the total weight or, on the sphere, the length of the rows' weighted sum.
    """
    width = centers.shape[1]
    weight = cluster_weight(accumulator, j, width)
    if weight == 0.0 or (spherical and _sums_to_zero(accumulator, j, width)):
        return 0.0
    for f in range(0, width, LANES):
        total, _ = round_sum(accumulator.sums, j, accumulator.rounders, f, accumulator.spare)
        store(centers, j * width + f, total / weight)
    return weight * normalize(centers[j]) if spherical else weight


@kernel
def update_centers(
    accumulator: Accumulator, spherical: bool, centers: np.ndarray, masses: np.ndarray
) -> None:
    for j in range(len(centers)):
        masses[j] = update_center(accumulator, j, spherical, centers)


@inline
def _excess(total: Any, remainder: Any, weight: float, anchor: Any, center: Any) -> Any:
    # sum |x - c|^2 - sum |x - a|^2 = (c - a) . (n (c - a) - 2 (S - n a))
    pull = simd.fused_multiply_add(anchor, -weight, total) + remainder
    return (center - anchor) * ((center - anchor) * weight - pull * 2.0)


@kernel
def _excess_over_anchors(
    accumulator: Accumulator, anchors: np.ndarray, centers: np.ndarray
) -> float:
    """The rows' squared distances to their centres, less those to the anchors."""
    k, width = centers.shape
    excess = floats(0.0)
    for j in range(k):
        weight = cluster_weight(accumulator, j, width)
        for f in range(0, width, LANES):
            total, remainder = round_sum(
                accumulator.sums, j, accumulator.rounders, f, accumulator.spare
            )
            at = j * width + f
            excess += _excess(total, remainder, weight, load(anchors, at), load(centers, at))
    return simd.sum_lanes(excess)


def excess_over_anchors(
    accumulator: Accumulator, anchors: np.ndarray, centers: np.ndarray
) -> float:
    return float(_excess_over_anchors(accumulator, as_centers(anchors), as_centers(centers)))


def means_of(
    accumulator: Accumulator, otherwise: np.ndarray, spherical: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each cluster's centre and mass, as in `update_center`. An empty one stays at `otherwise`."""
    centers, masses = padded(otherwise), np.empty(len(otherwise))
    update_centers(accumulator, spherical, centers, masses)
    return centers[:, : otherwise.shape[1]], masses


def weights_of(accumulator: Accumulator) -> np.ndarray:
    """Each cluster's weight, for rows that have weights."""
    sums, rounders = accumulator.sums[..., -LANES:], accumulator.rounders[:, -LANES:]
    return rounded(sums.copy(), rounders.copy())[:, 0]


def plain_accumulator(rows: Rows, k: int) -> Accumulator:
    """For weighted rows that one process holds, where plain sums in row order will do."""
    return new_accumulator(np.zeros((1, rows.width + LANES)), k)


def group_means(
    rows: Rows, labels: np.ndarray, otherwise: np.ndarray, spherical: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """`means_of` the rows, by a `plain_accumulator`."""
    accumulator = plain_accumulator(rows, len(otherwise))
    apply_moves(rows, Moves(new=labels), accumulator)
    return means_of(accumulator, otherwise, spherical)
