"""Figures for rows whose labels are known: their costs, and each cluster's profile."""

from typing import NamedTuple

import numpy as np

from dkm.kernels import simd
from dkm.kernels.direct import distance
from dkm.kernels.exact import add_to_bins, add_vector, drain_bins, new_bins, round_sum
from dkm.kernels.jit import inline, kernel
from dkm.kernels.rows import (
    NO_FLOATS,
    Batch,
    Rows,
    keeps_zeros,
    load_run,
    new_batch,
    stored_vector,
    weight_of,
)
from dkm.kernels.simd import LANES, floats, item, load, put, store
from dkm.kernels.totals import Tally, add_row, add_sparse_row


@kernel
def _costs(
    rows: Rows,
    batch: Batch,
    labels: np.ndarray,
    centers: np.ndarray,
    manhattan: bool,
    out: np.ndarray,
) -> None:
    for first in range(0, rows.n, len(batch.picks)):
        for i in range(load_run(rows, batch, first)):
            put(
                out,
                first + i,
                distance(batch.values, i, centers, item(labels, first + i), manhattan),
            )


def costs_of(
    rows: Rows, labels: np.ndarray, centers: np.ndarray, manhattan: bool = False
) -> np.ndarray:
    """Each row's squared, or Manhattan, distance to its centre."""
    costs = np.empty(rows.n)
    _costs(rows, new_batch(rows), labels, centers, manhattan, costs)
    return costs


@kernel
def _add_all(values: np.ndarray, weights: np.ndarray, bins: np.ndarray) -> None:
    for i in range(len(values)):
        add_to_bins(bins, item(values, i) * (item(weights, i) if weights.size else 1.0), 1)


def exact_total(values: np.ndarray, weights: np.ndarray = NO_FLOATS) -> int:
    """The weighted sum of values that are not negative, for `exact.to_float`."""
    bins = new_bins()
    _add_all(values, weights, bins)
    return drain_bins(bins)


class Profile(NamedTuple):
    grid: np.ndarray  # squared differences by feature, then a vector for any Manhattan cost
    about: np.ndarray  # (k, width) what the differences are taken from
    sums: np.ndarray
    exemplars: np.ndarray  # (k, m) row numbers, nearest first
    exemplar_costs: np.ndarray


@inline
def _offer_exemplar(profile: Profile, j: int, number: int, cost: float) -> None:
    numbers, costs = profile.exemplars[j], profile.exemplar_costs[j]
    place = len(costs)
    while place and (cost, number) < (costs[place - 1], numbers[place - 1]):
        if place < len(costs):
            costs[place], numbers[place] = costs[place - 1], numbers[place - 1]
        place -= 1
        costs[place], numbers[place] = cost, number


@inline
def _note_cost(
    profile: Profile, j: int, width: int, number: int, cost: float, weight: float
) -> None:
    if profile.grid.shape[1] > width:
        add_vector(profile.sums, j, profile.grid, width, floats(cost * weight))
    if cost <= item(profile.exemplar_costs, (j + 1) * profile.exemplars.shape[1] - 1):
        _offer_exemplar(profile, j, number, cost)


@kernel
def _add_profiles(
    rows: Rows,
    batch: Batch,
    index: np.ndarray,
    labels: np.ndarray,
    costs: np.ndarray,
    tally: Tally,
    profile: Profile,
) -> None:
    width = rows.width
    for first in range(0, rows.n, len(batch.picks)):
        for i in range(load_run(rows, batch, first)):
            j, cost = item(labels, first + i), item(costs, first + i)
            weight = weight_of(rows, first + i)
            if tally.sums.size:
                add_row(tally, j, batch.values, i, weight)
            for f in range(0, width, LANES):
                difference = load(batch.values, i * width + f) - load(profile.about, j * width + f)
                if simd.lane_bits(difference != 0.0):
                    add_vector(profile.sums, j, profile.grid, f, difference * difference * weight)
            _note_cost(profile, j, width, item(index, first + i), cost, weight)


@kernel
def _add_sparse_profiles(
    rows: Rows,
    index: np.ndarray,
    labels: np.ndarray,
    costs: np.ndarray,
    tally: Tally,
    profile: Profile,
) -> None:
    for row in range(rows.n):
        j, weight = np.int64(labels[row]), weight_of(rows, row)
        if tally.sums.size:
            add_sparse_row(tally, j, rows, row, weight)
        for entry in range(rows.starts[row], rows.starts[row + 1]):
            f, value = stored_vector(rows, entry)
            add_vector(profile.sums, j, profile.grid, f, value * value * weight)
        _note_cost(profile, j, rows.width, index[row], costs[row], weight)


def add_profiles(
    rows: Rows,
    index: np.ndarray,
    labels: np.ndarray,
    costs: np.ndarray,
    tally: Tally,
    profile: Profile,
) -> None:
    """Add rows to their clusters' profile, and to `tally` unless that is empty."""
    if keeps_zeros(rows) and not profile.about.any():
        _add_sparse_profiles(rows, index, labels, costs, tally, profile)
    else:
        _add_profiles(rows, new_batch(rows), index, labels, costs, tally, profile)


@kernel
def _round_all(sums: np.ndarray, grid: np.ndarray, spare: np.ndarray, out: np.ndarray) -> None:
    for j in range(len(sums)):
        for f in range(0, grid.shape[1], LANES):
            store(out, j * grid.shape[1] + f, round_sum(sums, j, grid, f, spare)[0])


def rounded(sums: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Sums in pieces, (k, pieces, columns), as the nearest float64, (k, columns)."""
    out = np.empty((len(sums), grid.shape[1]))
    _round_all(sums, grid, np.empty(len(grid) * LANES), out)
    return out
