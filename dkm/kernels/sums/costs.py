"""Figures for rows whose labels are known: their costs, and exact totals."""

import numpy as np

from dkm.kernels.base.arrays import NO_FLOATS, as_centers
from dkm.kernels.base.distances import manhattan_distance, squared_distance
from dkm.kernels.base.jit import kernel
from dkm.kernels.base.rows import Batch, Rows, load_run, new_batch
from dkm.kernels.base.simd import LANES, item, put, store
from dkm.kernels.sums.exact import add_all, drain_bins, new_bins, round_sum


@kernel
def fill_costs(
    values: np.ndarray, labels: np.ndarray, centers: np.ndarray, manhattan: bool, out: np.ndarray
) -> None:
    if manhattan:
        for i in range(len(labels)):
            put(out, i, manhattan_distance(values, i, centers, item(labels, i)))
    else:
        for i in range(len(labels)):
            put(out, i, squared_distance(values, i, centers, item(labels, i)))


@kernel
def _costs(
    rows: Rows,
    batch: Batch,
    labels: np.ndarray,
    centers: np.ndarray,
    manhattan: bool,
    out: np.ndarray,
) -> None:
    for first in range(0, rows.n, batch.size):
        stop = first + load_run(rows, batch, first)
        fill_costs(batch.values, labels[first:stop], centers, manhattan, out[first:stop])


def costs_of(
    rows: Rows, labels: np.ndarray, centers: np.ndarray, manhattan: bool = False
) -> np.ndarray:
    """Each row's squared, or Manhattan, distance to its centre."""
    costs = np.empty(rows.n)
    _costs(rows, new_batch(rows), labels, as_centers(centers), manhattan, costs)
    return costs


def exact_total(values: np.ndarray, weights: np.ndarray = NO_FLOATS) -> int:
    """The weighted sum of values that are not negative, for `to_float`."""
    bins = new_bins()
    add_all(bins, values, weights, 1)
    return drain_bins(bins)


@kernel
def _count(labels: np.ndarray, counts: np.ndarray) -> None:
    for label in labels:
        put(counts, label, item(counts, label) + 1)


def count_labels(labels: np.ndarray, k: int) -> np.ndarray:
    """`np.bincount`, which takes five times as long as it widens and checks the labels first."""
    counts = np.zeros(k, np.int64)
    _count(labels, counts)
    return counts


@kernel
def _round_all(sums: np.ndarray, rounders: np.ndarray, spare: np.ndarray, out: np.ndarray) -> None:
    for j in range(len(sums)):
        for f in range(0, rounders.shape[1], LANES):
            store(out, j * rounders.shape[1] + f, round_sum(sums, j, rounders, f, spare)[0])


def rounded(sums: np.ndarray, rounders: np.ndarray) -> np.ndarray:
    """Sums in pieces, (k, pieces, columns), as the nearest float64, (k, columns)."""
    out = np.empty((len(sums), rounders.shape[1]))
    _round_all(sums, rounders, np.empty(len(rounders) * LANES), out)
    return out


@kernel
def add_distances(
    squares: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    per_unit: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add each row's weighted distance to its cluster's sum, in steps of `1 / per_unit`."""
    for i in range(len(squares)):
        length = np.sqrt(squares[i]) * (weights[i] if weights.size else 1.0)
        sums[labels[i]] += np.int64(length * per_unit[labels[i]] + 0.5)
