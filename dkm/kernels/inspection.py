"""What a first look at the rows finds: faults, ranges, hashes and exact moments."""

from typing import Any, NamedTuple

import numpy as np

from dkm.kernels import simd
from dkm.kernels.exact import add_product, add_vector, product_error
from dkm.kernels.instructions import DTYPES, decode, decode_tail
from dkm.kernels.jit import inline, kernel
from dkm.kernels.rows import Batch, Rows, keeps_zeros, load_run, new_batch, stored_value, weight_of
from dkm.kernels.simd import LANES, floats, item, load, put, store

LARGEST = 1e150  # squares, and sums of very many of them, still fit in float64
HAS_NAN, TOO_LARGE, NOT_ZERO = 1, 2, 4
_GOLDEN, _MIX_1, _MIX_2 = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15
_LANE_SEEDS = np.arange(1, LANES + 1) * _GOLDEN


@kernel
def _all_ordinary(rows: Rows) -> bool:
    count, ordinary = len(rows.data) // rows.itemsize, 0xFF
    for at in range(0, count & -LANES, LANES):
        ordinary &= simd.lane_bits(
            simd.absolute(decode(rows.data, rows.kind, at, LANES)) <= LARGEST
        )
    tail = decode_tail(rows.data, rows.kind, count & -LANES, count % LANES)
    return ordinary & simd.lane_bits(simd.absolute(tail) <= LARGEST) == 0xFF


def all_ordinary(rows: Rows) -> bool:
    """Whether no stored value is NaN or too large. Much quicker than looking row by row."""
    return DTYPES[rows.kind].kind != "f" or bool(_all_ordinary(rows))


@kernel
def _flag_rows(rows: Rows, batch: Batch, out: np.ndarray) -> None:
    for first in range(0, rows.n, len(batch.picks)):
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


@inline
def _mix(value: int) -> int:
    """The SplitMix64 finaliser."""
    value = (value ^ (value >> 30 & 0x3FFFFFFFF)) * _MIX_1
    value = (value ^ (value >> 27 & 0x1FFFFFFFFF)) * _MIX_2
    return value ^ (value >> 31 & 0x1FFFFFFFF)


@inline
def uniform_at(stream: int, number: int) -> float:
    return ((_mix(stream + number * _GOLDEN) >> 12 & (1 << 52) - 1) + 0.5) * 2.0**-52


@kernel
def _uniform(stream: int, index: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(index)):
        put(out, i, uniform_at(stream, item(index, i)))


def uniform(stream: int, index: np.ndarray) -> np.ndarray:
    """A number in (0, 1) for each row number, the same wherever and whenever it is asked for."""
    out = np.empty(len(index))
    _uniform(stream, index, out)
    return out


class Ranges(NamedTuple):
    minimum: np.ndarray
    maximum: np.ndarray
    finest: np.ndarray  # the value of the lowest bit that is set in any row


@inline
def _lowest_bit_value(value: Any) -> Any:
    size = simd.absolute(value)
    bits = simd.bits_of(size)
    cleared = simd.where((bits << 12) == 0, 0.0, simd.from_bits(bits & (bits - 1)))
    return simd.where(size == 0.0, np.inf, size - cleared)


@kernel
def _survey(rows: Rows, batch: Batch, ranges: Ranges, hashes: np.ndarray) -> None:
    for first in range(0, rows.n, len(batch.picks)):
        count = load_run(rows, batch, first)
        for f in range(0, rows.width, LANES):
            low, high, finest = load(ranges[0], f), load(ranges[1], f), load(ranges[2], f)
            for i in range(count):
                value = load(batch.values, i * rows.width + f)
                low, high = simd.minimum(low, value), simd.maximum(high, value)
                finest = simd.minimum(finest, _lowest_bit_value(value))
            store(ranges.minimum, f, low)
            store(ranges.maximum, f, high)
            store(ranges.finest, f, finest)
        for i in range(count):
            total, seeds = simd.integers(0), load(_LANE_SEEDS, 0)
            for f in range(0, rows.width, LANES):
                # Adding zero makes -0.0 hash as 0.0.
                state = simd.bits_of(load(batch.values, i * rows.width + f) + 0.0) ^ seeds
                state = (state ^ (state >> 32)) * _MIX_1
                state = (state ^ (state >> 29)) * _MIX_2
                total += state ^ (state >> 32)
                seeds += _MIX_2
            put(hashes, first + i, simd.sum_lanes(total))


@kernel
def _survey_sparse(rows: Rows, ranges: Ranges, hashes: np.ndarray, stored: np.ndarray) -> None:
    for row in range(rows.n):
        total = 0
        for entry in range(rows.starts[row], rows.starts[row + 1]):
            value, f = stored_value(rows, entry), item(rows.columns, entry)
            if value != 0.0:
                put(stored, f, item(stored, f) + 1)
                put(ranges.minimum, f, min(item(ranges.minimum, f), value))
                put(ranges.maximum, f, max(item(ranges.maximum, f), value))
                finest = simd.first_lane(_lowest_bit_value(floats(value)))
                put(ranges.finest, f, min(item(ranges.finest, f), finest))
                total += _mix(_mix(simd.float_bits(value)) + f * _GOLDEN)
        hashes[row] = total
    for f in range(rows.width):
        if stored[f] < rows.n:
            ranges.minimum[f], ranges.maximum[f] = (
                min(ranges.minimum[f], 0.0),
                max(ranges.maximum[f], 0.0),
            )


def survey(rows: Rows) -> tuple[Ranges, np.ndarray]:
    """Each feature's range, and a hash of each row's values."""
    ranges = Ranges(*(np.full(rows.width, start) for start in (np.inf, -np.inf, np.inf)))
    hashes = np.empty(rows.n, np.int64)
    if keeps_zeros(rows):
        _survey_sparse(rows, ranges, hashes, np.zeros(rows.width, np.int64))
    else:
        _survey(rows, new_batch(rows), ranges, hashes)
    return ranges, hashes


@kernel
def fingerprint(hashes: np.ndarray, index: np.ndarray) -> int:
    """A sum over rows, so that blocks can be added in any order."""
    total = 0
    for i in range(len(hashes)):
        total += _mix(item(hashes, i) + item(index, i) * _GOLDEN)
    return total


@kernel
def add_moments(rows: Rows, batch: Batch, grid: np.ndarray, sums: np.ndarray) -> None:
    """Add `weight * row ** p` to `sums[p]`, for p of 0, 1 and 2."""
    for first in range(0, rows.n, len(batch.picks)):
        for i in range(load_run(rows, batch, first)):
            weight = weight_of(rows, first + i)
            add_vector(sums, 0, grid, 0, floats(weight))
            for f in range(0, rows.width, LANES):
                value = load(batch.values, i * rows.width + f)
                if simd.lane_bits(value != 0.0):
                    add_product(sums, 1, grid, f, value, weight)
                    add_product(sums, 2, grid, f, value * value, weight)
                    if simd.lane_bits(product_error(value, value) != 0.0):
                        add_product(sums, 2, grid, f, product_error(value, value), weight)
