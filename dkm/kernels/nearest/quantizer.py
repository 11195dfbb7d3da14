"""Rows and centres quantised to int16, where distances are exact integers.

A CPU multiplies int16 twice as fast as float32, and the rows take half the memory. Rounding moves
a row by at most sqrt(d) / 2 steps. The range is a ball that holds nearly all rows. A row outside it
is always rechecked. A centre outside it is pulled onto its surface, which keeps lower bounds valid.
Centres that all lie near the origin, as in data with many features and no clear groups, get steps
that are 2 ** zoom times as fine.
"""

import math
from typing import NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_empty, aligned_zeros, as_centers
from dkm.kernels.base.decoding import DTYPES, FLOAT64, working_type
from dkm.kernels.base.distances import squared_distance
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.rows import Batch, Rows, is_as_stored, load_listed, new_batch
from dkm.kernels.base.simd import LANES, floats, load, store
from dkm.kernels.nearest.int16 import store_steps

RADIUS = 31_500.0  # in steps; with rounding on top, scores fit in int32 up to MAX_FEATURES
BEYOND_ALL = 1e12  # steps: longer than any distance that matters, yet its square fits in float32
MAX_FEATURES = 1 << 20
_PROBES = 256
_SPREAD = np.arange(_PROBES) * 0.6180339887498949 % 1  # even, yet in step with no period
FAR = 1_600_000_000  # a score above that of any real centre
_FLOAT32_ERROR = 0.04  # in steps: what the screen's float32 arithmetic may add to a distance
_MOST_ZOOM = 5


class Quantizer(NamedTuple):
    origin: np.ndarray  # (1, width)
    origin_bytes: np.ndarray  # the same, in the type that rows are rounded in
    itemsize: int  # of that type
    density: float  # steps per unit
    error: float  # the most that rounding moves a row, in steps


@kernel
def _probe(
    rows: Rows, batch: Batch, probes: np.ndarray, origin: np.ndarray, out: np.ndarray
) -> None:
    """Put the mean of the probed rows in `origin`, and their squared distances to it in `out`."""
    for first in range(0, len(probes), batch.size):
        for i in range(load_listed(rows, batch, probes, first)):
            for f in range(0, rows.width, LANES):
                share = load(batch.values, i * rows.width + f) * (1.0 / len(probes))
                store(origin, f, load(origin, f) + share)
    for first in range(0, len(probes), batch.size):
        for i in range(load_listed(rows, batch, probes, first)):
            out[first + i] = squared_distance(batch.values, i, origin, 0)


def probes_of(rows: Rows) -> np.ndarray:
    """A few rows from all over. So are the first few of them."""
    return (np.arange(rows.n) if rows.n <= _PROBES else _SPREAD * rows.n).astype(np.int32)


def _usual_ball(rows: Rows, is_sample: bool) -> tuple[np.ndarray, float]:
    """The centre and radius of a ball that holds nearly all rows, judging by a few."""
    batch, probes = new_batch(rows), probes_of(rows)
    count = len(probes)
    while True:
        origin, squares = aligned_zeros(1, rows.width), np.empty(len(probes))
        _probe(rows, batch, probes, origin, squares)
        largest = squares.max(initial=0.0)
        # A few stray rows must not coarsen the quantizer for all the others.
        usual = squares <= largest / 256
        if not 0.98 * count <= np.count_nonzero(usual) < len(probes):
            return origin, (1.3 if is_sample or count < rows.n else 1.01) * math.sqrt(largest)
        probes = probes[usual]


@kernel
def _measure(origin: np.ndarray, centers: np.ndarray, out: np.ndarray) -> None:
    for j in range(len(centers)):
        out[j] = np.sqrt(squared_distance(centers, j, origin, 0))


def _widened(origin: np.ndarray, radius: float, centers: np.ndarray) -> float:
    """A radius that takes in every centre that could win a row.

    A block of sorted rows may lie far from all of them.
    """
    lengths = np.empty(len(centers))
    _measure(origin, centers, lengths)
    return max(radius, min(1.1 * lengths.max(), 1.3 * (lengths.min() + 2 * radius)))


def fit_quantizer(
    rows: Rows, centers: np.ndarray | None = None, is_sample: bool = False
) -> Quantizer:
    """A poor quantizer costs time, never accuracy."""
    origin, radius = _usual_ball(rows, is_sample)
    if centers is not None:
        radius = _widened(origin, radius, as_centers(centers))
    dtype = working_type(DTYPES[rows.kind if is_as_stored.py_func(rows) else FLOAT64])
    least, most = (1e-30, 1e40) if dtype == np.float32 else (1e-140, np.inf)
    rounded = aligned_zeros(rows.width + LANES, dtype=dtype)
    rounded[: rows.width] = origin[0]
    radius += float(np.linalg.norm(rounded[: rows.width] - origin[0]))
    origin[0] = rounded[: rows.width]
    # Outside these radii squares lose bits to underflow, or the density does not fit its type.
    density = float(dtype.type(RADIUS / min(max(radius, least), most)))
    # Without a fused multiply-add, float32 may round a coordinate by 0.002 steps first.
    error = 0.502 * math.sqrt(rows.d) + 0.01
    return Quantizer(origin, rounded.view(np.uint8), rounded.itemsize, density, error)


def still_fits(quantizer: Quantizer, rows: Rows) -> bool:
    """Whether a quantiser that was fitted to other rows will do for these."""
    own = fit_quantizer(rows)
    apart = float(np.linalg.norm(own.origin - quantizer.origin))
    inside = apart + 0.9 * RADIUS / own.density < RADIUS / quantizer.density
    return inside and own.itemsize == quantizer.itemsize and own.density < 8 * quantizer.density


class QuantizedCenters(NamedTuple):
    """Centre k is a filler that never wins. Lengths are in the rows' steps."""

    words: np.ndarray  # a row of width / 2 int32 for each, negated
    half_norms: np.ndarray  # times 2 ** zoom
    pulls: np.ndarray  # float32: how far each was pulled in
    zoom: int
    span: float  # no two are farther apart; infinite if any was pulled
    error: float  # the most that rounding has moved one


@inline
def _length(centers: np.ndarray, j: int, quantizer: Quantizer) -> float:
    return np.sqrt(squared_distance(centers, j, quantizer.origin, 0)) * quantizer.density


@inline
def round_point(
    points: np.ndarray, j: int, origin: np.ndarray, density: float, words: np.ndarray
) -> tuple[float, float]:
    """Returns the squared norms of the rounded point and of what rounding took from it."""
    width = points.shape[1]
    norm = lost = floats(0.0)
    for f in range(0, width, LANES):
        offsets = load(points, j * width + f) - load(origin, f)
        steps = store_steps(words, f >> 1, offsets, density)
        miss = offsets * density - steps
        norm, lost = norm + steps * steps, lost + miss * miss
    return simd.sum_lanes(norm), simd.sum_lanes(lost)


@kernel
def quantize_into(
    centers: np.ndarray, quantizer: Quantizer, room: QuantizedCenters
) -> tuple[int, float, float]:
    """Fill the arrays of `room`, and return the other fields."""
    k, longest = len(centers), 0.0
    for j in range(k):
        longest = max(longest, _length(centers, j, quantizer))
    zoom, worst = 0, 0.0
    while k > 1 and zoom < _MOST_ZOOM and longest * (2 << zoom) < RADIUS:
        zoom += 1
    for j in range(k):
        length = _length(centers, j, quantizer) if longest > RADIUS else 0.0
        room.pulls[j] = min((length - RADIUS) * 1.001 + 0.01, 1e15) if length > RADIUS else 0.0
        density = quantizer.density * (1 << zoom) * min(RADIUS / length, 1.0)
        norm, lost = round_point(centers, j, quantizer.origin, -density, room.words[j])
        room.half_norms[j] = int(norm) >> (1 + zoom)
        worst = max(worst, lost)
    span = 2 * longest if longest <= RADIUS else np.inf
    return zoom, span, np.sqrt(worst) / (1 << zoom) + _FLOAT32_ERROR


def new_quantized(k: int, width: int) -> QuantizedCenters:
    words = aligned_empty(k + 4, width // 2, dtype=np.int32)  # for `listed_scores` to read past
    half_norms = np.empty(k + 1, np.int32)
    words[k], half_norms[k] = 0, FAR
    return QuantizedCenters(words, half_norms, np.empty(k, np.float32), 0, 0.0, 0.0)


def quantize_centers(centers: np.ndarray, quantizer: Quantizer) -> QuantizedCenters:
    room = new_quantized(*centers.shape)
    return QuantizedCenters(
        room.words, room.half_norms, room.pulls, *quantize_into(centers, quantizer, room)
    )
