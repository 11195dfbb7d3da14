"""What a first look at the rows finds: faults, ranges and exact moments."""

from typing import Any, NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import LANE_NUMBERS, aligned_empty, aligned_zeros
from dkm.kernels.base.decoding import DTYPES, decode
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.rows import (
    Batch,
    Rows,
    keeps_zeros,
    load_run,
    new_batch,
    stored_value,
    subset,
    weight_of,
)
from dkm.kernels.base.simd import LANES, floats, item, load, put, store
from dkm.kernels.sums.exact import add_product, add_vector, piece_bits, product_error, rounders_at

LARGEST = 1e150  # squares, and sums of very many of them, still fit in float64
HAS_NAN, TOO_LARGE, NOT_ZERO = 1, 2, 4


class FaultyRowsError(Exception):
    """Rows that were taken on trust may hold NaN, or a value that is too large."""


def all_ordinary(rows: Rows, listed: np.ndarray | None = None) -> bool:
    """Whether no stored value is NaN or too large. Much quicker than looking row by row."""
    if listed is not None:
        rows = subset(rows, listed)
    return DTYPES[rows.kind].kind != "f" or bool(_all_ordinary(rows))


@kernel
def _all_ordinary(rows: Rows) -> bool:
    count, ordinary = len(rows.data) // rows.itemsize, 0xFF
    for at in range(0, count & -LANES, LANES):
        values = decode(rows.data, rows.kind, at, LANES)
        ordinary &= simd.lane_bits(simd.absolute(values) <= LARGEST)
    tail = decode(rows.data, rows.kind, count & -LANES, count % LANES)
    return ordinary & simd.lane_bits(simd.absolute(tail) <= LARGEST) == 0xFF


@kernel
def _flag_rows(rows: Rows, batch: Batch, out: np.ndarray) -> None:
    for first in range(0, rows.n, batch.size):
        for i in range(load_run(rows, batch, first)):
            known, large, nonzero = 0xFF, 0, 0
            for f in range(0, rows.width, LANES):
                size = simd.absolute(load(batch.values, i * rows.width + f))
                known &= simd.lane_bits(size <= np.inf)
                large |= simd.lane_bits(size > LARGEST)
                nonzero |= simd.lane_bits(size > 1 / LARGEST)
            flags = (known != 0xFF) * HAS_NAN + (large != 0) * TOO_LARGE + (nonzero != 0) * NOT_ZERO
            put(out, first + i, flags)


def flag_rows(rows: Rows) -> np.ndarray:
    """HAS_NAN, TOO_LARGE and NOT_ZERO for each row."""
    flags = np.empty(rows.n, np.uint8)
    _flag_rows(rows, new_batch(rows), flags)
    return flags


class Ranges(NamedTuple):
    minimum: np.ndarray
    maximum: np.ndarray
    finest: np.ndarray  # the value of the lowest bit that is set in any row. NaN if any row is


def exponents(ranges: Ranges) -> tuple[np.ndarray, np.ndarray]:
    """For each feature, (top, low) such that its values are multiples of 2**low below 2**top."""
    top = np.frexp(np.maximum(np.abs(ranges.minimum), np.abs(ranges.maximum)))[1]
    return top, np.where(np.isinf(ranges.finest), top, np.frexp(ranges.finest)[1] - 1)


def are_ordinary(ranges: Ranges) -> bool:
    """`all_ordinary`, for rows that have been surveyed anyway."""
    within = ranges.minimum.min() >= -LARGEST and ranges.maximum.max() <= LARGEST
    return bool(within) and not np.isnan(ranges.finest).any()


@inline
def _lowest_bit_value(value: Any) -> Any:
    size = simd.absolute(value)
    bits = simd.bits_of(size)
    cleared = simd.where((bits << 12) == 0, 0.0, simd.from_bits(bits & (bits - 1)))
    return simd.where(size == 0.0, np.inf, size - cleared)


@kernel
def _survey(rows: Rows, batch: Batch, ranges: Ranges) -> None:
    for first in range(0, rows.n, batch.size):
        count = load_run(rows, batch, first)
        for f in range(0, rows.width, LANES):
            low, high, finest = load(ranges[0], f), load(ranges[1], f), load(ranges[2], f)
            nans = floats(0.0)
            for i in range(count):
                value = load(batch.values, i * rows.width + f)
                nans = simd.where(value == value, nans, np.nan)
                low, high = simd.minimum(low, value), simd.maximum(high, value)
                finest = simd.minimum(_lowest_bit_value(value), finest)
            store(ranges.minimum, f, low)
            store(ranges.maximum, f, high)
            store(ranges.finest, f, finest + nans)


@kernel
def _survey_sparse(rows: Rows, ranges: Ranges, stored: np.ndarray) -> None:
    for entry in range(rows.starts[0], rows.starts[rows.n]):
        value, f = stored_value(rows, entry), item(rows.columns, entry)
        finest = simd.first_lane(_lowest_bit_value(floats(value)))
        put(stored, f, item(stored, f) + 1)
        put(ranges.minimum, f, min(item(ranges.minimum, f), value))
        put(ranges.maximum, f, max(item(ranges.maximum, f), value))
        put(ranges.finest, f, np.minimum(item(ranges.finest, f), finest))
    for f in range(rows.width):
        if stored[f] < rows.n:
            ranges.minimum[f] = min(ranges.minimum[f], 0.0)
            ranges.maximum[f] = max(ranges.maximum[f], 0.0)


def survey(rows: Rows) -> Ranges:
    ranges = Ranges(*aligned_empty(3, rows.width))
    ranges.minimum[:], ranges.maximum[:], ranges.finest[:] = np.inf, -np.inf, np.inf
    if keeps_zeros(rows):
        _survey_sparse(rows, ranges, np.zeros(rows.width, np.int64))
    else:
        _survey(rows, new_batch(rows), ranges)
    return Ranges(*(each[: rows.d] for each in ranges))


@kernel
def _add_moments(rows: Rows, batch: Batch, rounders: np.ndarray, sums: np.ndarray) -> None:
    """Add `weight * row ** p` to `sums[p]`, for p of 0, 1 and 2."""
    for first in range(0, rows.n, batch.size):
        for i in range(load_run(rows, batch, first)):
            weight = weight_of(rows, first + i)
            add_vector(sums, 0, rounders, 0, floats(weight))
            for f in range(0, rows.width, LANES):
                value = load(batch.values, i * rows.width + f)
                if simd.lane_bits(value != 0.0):
                    add_product(sums, 1, rounders, f, value, weight)
                    add_product(sums, 2, rounders, f, value * value, weight)
                    if simd.lane_bits(product_error(value, value) != 0.0):
                        add_product(sums, 2, rounders, f, product_error(value, value), weight)


@kernel
def _add_sparse_moments(rows: Rows, rounders: np.ndarray, sums: np.ndarray) -> None:
    """Likewise, for one value at a time. `sums[f]` has a lane for each term, and the last p = 0."""
    lane = load(LANE_NUMBERS, 0)
    for row in range(rows.n):
        weight = weight_of(rows, row)
        add_vector(sums, rows.width, rounders, 0, floats(weight))
        for entry in range(rows.starts[row], rows.starts[row + 1]):
            value = floats(stored_value(rows, entry))
            terms = simd.where(lane == 1, value * value, product_error(value, value))
            terms = simd.where(lane == 0, value, terms)
            add_product(sums, np.int64(item(rows.columns, entry)), rounders, 0, terms, weight)


def moments(
    rows: Rows, ranges: Ranges, weight_ranges: Ranges, n_terms: int
) -> dict[int, np.ndarray]:
    """The pieces of the sums of `weight * row ** p`, each (3, d), by the exponent of their unit.

    Blocks with other ranges have other pieces, but pieces of one unit can be added.
    """
    (top, low), (weight_top, weight_low) = exponents(ranges), exponents(weight_ranges)
    highest, bits = max(0, 2 * top.max(), top.max()) + weight_top[0], piece_bits(4 * n_terms)
    lowest = min(0, 2 * low.min()) + weight_low[0]
    units = bits * np.arange(-(-highest // bits) - 1, lowest // bits - 1, -1)
    rounders = np.repeat(rounders_at(units)[:, None], rows.width, axis=1)
    sums = aligned_zeros(3, *rounders.shape)
    if keeps_zeros(rows):
        terms = aligned_zeros(rows.width + 1, len(units), LANES)
        _add_sparse_moments(rows, rounders[:, :LANES].copy(), terms)
        sums[0, :, :LANES], sums[1] = terms[-1], terms[:-1, :, 0].T
        sums[2] = (terms[:-1, :, 1] + terms[:-1, :, 2]).T
    else:
        _add_moments(rows, new_batch(rows), rounders, sums)
    return {int(unit): sums[:, piece, : rows.d] for piece, unit in enumerate(units)}
