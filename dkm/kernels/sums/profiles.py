"""What a result says of each cluster: its spread in each feature, and its most typical rows."""

from typing import NamedTuple

import numpy as np

from dkm.kernels.base.arrays import aligned_zeros, as_centers
from dkm.kernels.base.jit import inline, kernel, routine
from dkm.kernels.base.random import Numbers, number_of
from dkm.kernels.base.rows import (
    Batch,
    Rows,
    keeps_zeros,
    load_run,
    new_batch,
    stored_vector,
    weight_of,
)
from dkm.kernels.base.simd import LANES, floats, item, load
from dkm.kernels.sums.accumulator import Accumulator, add_rows, add_sparse_row
from dkm.kernels.sums.costs import costs_of, fill_costs
from dkm.kernels.sums.exact import add_vector

_SCOUT_STRIDE = 64


class Profile(NamedTuple):
    rounders: np.ndarray  # squared differences by feature, then a vector for any Manhattan cost
    about: np.ndarray  # (k, width) what the differences are taken from
    sums: np.ndarray
    exemplars: np.ndarray  # (k, m) row numbers, nearest first
    exemplar_costs: np.ndarray


class Members(NamedTuple):
    """The rows that are being profiled."""

    numbers: Numbers
    labels: np.ndarray
    costs: np.ndarray


@routine
def _offer_exemplar(numbers: np.ndarray, costs: np.ndarray, number: int, cost: float) -> None:
    place = len(costs)
    while place and (cost, number) < (costs[place - 1], numbers[place - 1]):
        if place < len(costs):
            costs[place], numbers[place] = costs[place - 1], numbers[place - 1]
        place -= 1
        costs[place], numbers[place] = cost, number


@inline
def _consider(members: Members, row: int, profile: Profile) -> None:
    j, cost = item(members.labels, row), item(members.costs, row)
    if cost <= item(profile.exemplar_costs, (j + 1) * profile.exemplars.shape[1] - 1):
        number = number_of(members.numbers, row)
        _offer_exemplar(profile.exemplars[j], profile.exemplar_costs[j], number, cost)


@routine
def _note_costs(rows: Rows, members: Members, profile: Profile) -> None:
    # A few rows go first. In sorted data each row would otherwise beat the one before.
    for row in range(0, rows.n, _SCOUT_STRIDE):
        _consider(members, row, profile)
    for scout in range(0, rows.n, _SCOUT_STRIDE):
        for row in range(scout + 1, min(scout + _SCOUT_STRIDE, rows.n)):
            _consider(members, row, profile)
    for row in range(rows.n if profile.rounders.shape[1] > rows.width else 0):
        cost = floats(members.costs[row] * weight_of(rows, row))
        add_vector(profile.sums, members.labels[row], profile.rounders, rows.width, cost)


@inline
def _add_square(
    profile: Profile, j: int, values: np.ndarray, i: int, f: int, weight: float
) -> None:
    width = values.shape[1]
    difference = load(values, i * width + f) - load(profile.about, j * width + f)
    add_vector(profile.sums, j, profile.rounders, f, difference * difference * weight)


@routine
def _add_squares(
    profile: Profile, values: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> None:
    width = values.shape[1]
    for i in range(len(labels)):
        j, weight = item(labels, i), item(weights, i) if weights.size else 1.0
        if width == LANES:
            _add_square(profile, j, values, i, 0, weight)
        else:
            for f in range(0, width, LANES):
                _add_square(profile, j, values, i, f, weight)


@kernel
def _add_dense(
    rows: Rows,
    batch: Batch,
    members: Members,
    centers: np.ndarray,
    accumulator: Accumulator,
    profile: Profile,
) -> None:
    manhattan = profile.rounders.shape[1] > rows.width
    for first in range(0, rows.n, batch.size):
        stop = first + load_run(rows, batch, first)
        labels, weights = members.labels[first:stop], rows.weights[first:stop]
        fill_costs(batch.values, labels, centers, manhattan, members.costs[first:stop])
        _add_squares(profile, batch.values, labels, weights)
        if accumulator.sums.size:
            add_rows(accumulator, batch.values, labels, weights, 1.0)
    _note_costs(rows, members, profile)


@kernel
def _add_sparse(rows: Rows, members: Members, accumulator: Accumulator, profile: Profile) -> None:
    for row in range(rows.n):
        j, weight = np.int64(members.labels[row]), weight_of(rows, row)
        if accumulator.sums.size:
            add_sparse_row(accumulator, j, rows, row, weight)
        for entry in range(rows.starts[row], rows.starts[row + 1]):
            f, value = stored_vector(rows, entry)
            add_vector(profile.sums, j, profile.rounders, f, value * value * weight)
    _note_costs(rows, members, profile)


def new_profile(rounders: np.ndarray, about: np.ndarray, exemplars: int) -> Profile:
    k = len(about)
    nobody = np.full((k, exemplars), -1), np.full((k, exemplars), np.inf)
    return Profile(rounders, as_centers(about), aligned_zeros(k, *rounders.shape), *nobody)


def add_profiles(
    rows: Rows,
    numbers: Numbers,
    labels: np.ndarray,
    centers: np.ndarray,
    accumulator: Accumulator,
    profile: Profile,
) -> np.ndarray:
    """Add rows to the profile, and to `accumulator` unless it is empty. Returns their costs."""
    centers = as_centers(centers)
    if keeps_zeros(rows) and not profile.about.any():
        costs = costs_of(rows, labels, centers, manhattan=profile.rounders.shape[1] > rows.width)
        _add_sparse(rows, Members(numbers, labels, costs), accumulator, profile)
    else:
        costs = np.empty(rows.n)
        _add_dense(
            rows, new_batch(rows), Members(numbers, labels, costs), centers, accumulator, profile
        )
    return costs
