"""Histograms for each cluster and feature, from which medians are narrowed down exactly."""

from typing import NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.rows import Batch, Rows, load_run, weight_of
from dkm.kernels.base.simd import LANES, item, load, put

LEAST, MOST, WEIGHT = range(3)  # of a bin; the weight takes one entry for each piece of its grid


class Brackets(NamedTuple):
    """The values that a median may still take, both ends included. Empty once it is known."""

    low: np.ndarray  # (k, width)
    high: np.ndarray
    by_bits: bool  # bins are even in the values' bit patterns, which bounds the number of rounds


@inline
def _ordinal(value: float) -> int:
    """Half the value's rank among all float64, so that differences cannot overflow."""
    bits = simd.float_bits(abs(value))
    return (bits if value >= 0.0 else -bits) >> 1


@inline
def _position(value: float, low: float, high: float, by_bits: bool) -> float:
    """Rises from 0 at `low` to 1 at `high`."""
    if by_bits and _ordinal(high) - _ordinal(low) > 1024:
        return (_ordinal(value) - _ordinal(low)) / (_ordinal(high) - _ordinal(low))
    return (value - low) / (high - low) if high > low else 0.0


@kernel
def add_to_histograms(
    rows: Rows,
    batch: Batch,
    labels: np.ndarray,
    brackets: Brackets,
    rounders: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add to `out`, (k, d, bins, 2 + pieces), the values that lie within their brackets."""
    _, d, bins, entries = out.shape
    low, high, width = brackets.low, brackets.high, rows.width
    for first in range(0, rows.n, batch.size):
        for i in range(load_run(rows, batch, first)):
            j, weight = item(labels, first + i), weight_of(rows, first + i)
            for start in range(0, width if weight else 0, LANES):
                values, at = load(batch.values, i * width + start), j * width + start
                inside = simd.lane_bits((load(low, at) <= values) & (values <= load(high, at)))
                while inside:
                    f = start + simd.lowest_bit(inside)
                    value, at = item(batch.values, i * width + f), j * width + f
                    position = _position(value, item(low, at), item(high, at), brackets.by_bits)
                    at = ((j * d + f) * bins + min(int(position * bins), bins - 1)) * entries
                    put(out, at + LEAST, min(item(out, at + LEAST), value))
                    put(out, at + MOST, max(item(out, at + MOST), value))
                    rest = weight
                    for p in range(len(rounders)):
                        piece = (rest + item(rounders, p)) - item(rounders, p)
                        put(out, at + WEIGHT + p, item(out, at + WEIGHT + p) + piece)
                        rest -= piece
                    inside &= inside - 1
