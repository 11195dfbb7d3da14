"""Histograms for each cluster and feature, from which medians are narrowed down exactly."""

from typing import NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_empty, padded_width
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.rows import Batch, Rows, load_run, new_batch, weight_of
from dkm.kernels.base.simd import LANES, item, load, put, store

LEAST, MOST, WEIGHT = range(3)  # of a bin; the weight takes one entry for each of its pieces


class Brackets(NamedTuple):
    """The values that a median may still take, both ends included. Empty once it is known."""

    low: np.ndarray  # (k, width)
    high: np.ndarray
    histograms: np.ndarray  # (k, width) the number of each one's histogram
    by_bits: bool  # bins are even in the values' bit patterns, which bounds the number of rounds


def new_brackets(
    shape: tuple[int, ...], places: np.ndarray, low: np.ndarray, high: np.ndarray, by_bits: bool
) -> Brackets:
    """For the unknown medians, which have these `places` among all, in C order."""
    at, shape = np.unravel_index(places, shape), (shape[0], padded_width(shape[1]))
    brackets = Brackets(np.full(shape, np.inf), np.zeros(shape), np.zeros(shape, np.int32), by_bits)
    brackets.low[at], brackets.high[at], brackets.histograms[at] = low, high, np.arange(len(places))
    return brackets


@inline
def _ordinal(value: float) -> int:
    """Half the value's rank among all float64, so that differences cannot overflow."""
    bits = simd.float_bits(abs(value))
    return (bits if value >= 0.0 else -bits) >> 1


@inline
def _position_by_bits(value: float, low: float, high: float, by_value: float) -> float:
    ranks = _ordinal(high) - _ordinal(low)
    return (_ordinal(value) - _ordinal(low)) / ranks if ranks > 1024 else by_value


@inline
def _add_to_bin(
    out: np.ndarray, at: int, value: float, weight: float, rounders: np.ndarray
) -> None:
    put(out, at + LEAST, min(item(out, at + LEAST), value))
    put(out, at + MOST, max(item(out, at + MOST), value))
    for p in range(len(rounders) - 1):
        piece = (weight + item(rounders, p)) - item(rounders, p)
        put(out, at + WEIGHT + p, item(out, at + WEIGHT + p) + piece)
        weight -= piece
    last, finest = at + WEIGHT + len(rounders) - 1, item(rounders, len(rounders) - 1)
    put(out, last, item(out, last) + ((weight + finest) - finest))


@kernel
def _add_to_histograms(
    rows: Rows,
    batch: Batch,
    labels: np.ndarray,
    brackets: Brackets,
    rounders: np.ndarray,
    positions: np.ndarray,
    out: np.ndarray,
) -> None:
    (_, bins, entries), width = out.shape, rows.width
    for first in range(0, rows.n, batch.size):
        for i in range(load_run(rows, batch, first)):
            j, weight = item(labels, first + i), weight_of(rows, first + i)
            for f in range(0, width if weight else 0, LANES):
                at, values = j * width + f, load(batch.values, i * width + f)
                low, high = load(brackets.low, at), load(brackets.high, at)
                inside = simd.lane_bits((low <= values) & (values <= high))
                if inside:
                    store(positions, 0, simd.where(high > low, (values - low) / (high - low), 0.0))
                while inside:
                    lane = simd.lowest_bit(inside)
                    value, position = (
                        item(batch.values, i * width + f + lane),
                        item(positions, lane),
                    )
                    if brackets.by_bits:
                        ends = item(brackets.low, at + lane), item(brackets.high, at + lane)
                        position = _position_by_bits(value, ends[0], ends[1], position)
                    bin_ = item(brackets.histograms, at + lane) * bins + min(
                        int(position * bins), bins - 1
                    )
                    _add_to_bin(out, bin_ * entries, value, weight, rounders)
                    inside &= inside - 1


def add_to_histograms(
    rows: Rows, labels: np.ndarray, brackets: Brackets, rounders: np.ndarray, out: np.ndarray
) -> None:
    """Add to `out`, (histograms, bins, 2 + pieces), the values that lie within their brackets."""
    _add_to_histograms(rows, new_batch(rows), labels, brackets, rounders, aligned_empty(LANES), out)
