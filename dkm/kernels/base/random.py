"""Random numbers keyed by a stream and a row's number, so that chunking cannot change them."""

import hashlib
from typing import NamedTuple

import numpy as np

from dkm.kernels.base.arrays import aligned_zeros
from dkm.kernels.base.jit import inline, kernel, routine
from dkm.kernels.base.simd import LANES, floats, item, load, put, sum_lanes

GOLDEN, MIX_1, MIX_2 = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15
_RUN_BITS = 6
_RUN = 1 << _RUN_BITS  # rows whose rates are added up together, so that a draw can skip them


class Numbers(NamedTuple):
    """Some rows' numbers in the whole input."""

    n: int
    first: int
    listed: np.ndarray  # empty where they count up from the first


@inline
def number_of(numbers: Numbers, i: int) -> int:
    return item(numbers.listed, i) if numbers.listed.size else numbers.first + i


@inline
def mix(value: int) -> int:
    """The SplitMix64 finaliser."""
    value = (value ^ (value >> 30 & 0x3FFFFFFFF)) * MIX_1
    value = (value ^ (value >> 27 & 0x1FFFFFFFFF)) * MIX_2
    return value ^ (value >> 31 & 0x1FFFFFFFF)


@inline
def uniform_at(stream: int, number: int) -> float:
    return ((mix(stream + number * GOLDEN) >> 12 & (1 << 52) - 1) + 0.5) * 2.0**-52


@kernel
def _uniform(stream: int, numbers: Numbers, out: np.ndarray) -> None:
    for i in range(numbers.n):
        put(out, i, uniform_at(stream, number_of(numbers, i)))


def uniform(stream: int, numbers: Numbers) -> np.ndarray:
    """A number in (0, 1) for each row, the same wherever and whenever it is asked for."""
    out = np.empty(numbers.n)
    _uniform(stream, numbers, out)
    return out


def stream(*names: object) -> int:
    """A key for `uniform`. Other names give independent numbers."""
    digest = hashlib.blake2b(" ".join(map(str, names)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


class Rates(NamedTuple):
    """Rows' weights times their costs, to draw rows in proportion to."""

    of_rows: np.ndarray  # padded with zeros to whole runs
    of_runs: np.ndarray  # NaN where the sum is out of date


def new_rates(n: int) -> Rates:
    runs = -(-n // _RUN)
    return Rates(aligned_zeros(runs * _RUN), np.zeros(runs))


@inline
def set_rate(rates: Rates, row: int, rate: float) -> None:
    put(rates.of_rows, row, rate)
    put(rates.of_runs, row >> _RUN_BITS, np.nan)


@routine
def total_rate(rates: Rates) -> float:
    total = 0.0
    for run in range(len(rates.of_runs)):
        if np.isnan(item(rates.of_runs, run)):
            sums = floats(0.0)
            for at in range(run * _RUN, (run + 1) * _RUN, LANES):
                sums += load(rates.of_rows, at)
            put(rates.of_runs, run, sum_lanes(sums))
        total += item(rates.of_runs, run)
    return total


@inline
def _find(rates: np.ndarray, mark: float) -> tuple[int, float]:
    """The place where the running sum of rates passes the mark, and by how much it is short."""
    found = 0
    for place in range(len(rates)):
        rate = item(rates, place)
        found = place if rate > 0.0 else found
        if mark < rate:
            break
        mark -= rate
    return found, mark


@routine
def draw_row(rates: Rates, mark: float) -> int:
    """The row at a `mark` below the `total_rate`."""
    run, mark = _find(rates.of_runs, mark)
    return run * _RUN + _find(rates.of_rows[run * _RUN : (run + 1) * _RUN], mark)[0]
