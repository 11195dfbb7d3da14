"""Distances from rows to all centres, by direct differences."""

from typing import Any, NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_empty, as_centers
from dkm.kernels.base.distances import NEAR_TIE, distance, new_stack, wins
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.polling import poll
from dkm.kernels.base.rows import Batch, Rows, load_run, new_batch
from dkm.kernels.base.simd import LANES, STRIP, item, load, put, store

AT_ONCE = 4  # rows, which then cost little more than one
_STRETCH = 256  # features added up on their own: a long sum would lose float32 digits
_FEW = 8  # with so few centres, and long rows, vectors run along the features instead


class Panels(NamedTuple):
    centers: np.ndarray  # (k, width)
    sideways: np.ndarray  # (panels, d, STRIP) the same centres, STRIP side by side
    manhattan: bool
    distances: np.ndarray  # (rows of a batch, panels * STRIP), infinite past k
    stack: np.ndarray


def in_strips(centers: np.ndarray, dtype: Any) -> np.ndarray:
    """Centres side by side, as (strips, d, lanes). The last strip is filled up with infinity."""
    (k, d), lanes = centers.shape, simd.strip_lanes(np.dtype(dtype).itemsize)
    sideways = aligned_empty(-(-k // lanes), d, lanes, dtype=dtype)
    whole = k // lanes
    sideways[whole:] = np.inf
    sideways[:whole] = centers[: whole * lanes].reshape(whole, lanes, d).transpose(0, 2, 1)
    sideways[whole:, :, : k % lanes] = centers[whole * lanes :].T
    return sideways


def new_panels(rows: Rows, batch: Batch, centers: np.ndarray, manhattan: bool) -> Panels:
    sideways = in_strips(centers[:, : rows.d], np.float64)
    distances = aligned_empty(batch.size, len(sideways) * STRIP)
    distances[:] = np.inf
    return Panels(centers, sideways, manhattan, distances, new_stack())


@inline
def _add_term(total: Any, difference: Any, manhattan: bool) -> Any:
    if manhattan:
        return total + simd.absolute(difference)
    return simd.fused_multiply_add(difference, difference, total)


@inline
def _add_stretch(
    sideways: np.ndarray,
    strip: int,
    first: int,
    values: np.ndarray,
    some: tuple[int, ...],
    manhattan: bool,
    out: np.ndarray,
) -> None:
    """Add up a stretch of features from `first` on, for a strip of centres and AT_ONCE rows."""
    (strips, d, lanes), width = sideways.shape, values.shape[1]
    a = b = c = e = simd.strip_zeros(sideways)
    for f in range(first, min(first + _STRETCH, d)):
        centers = simd.load_strip(sideways, (strip * d + f) * lanes)
        a = _add_term(a, centers - item(values, some[0] * width + f), manhattan)
        b = _add_term(b, centers - item(values, some[1] * width + f), manhattan)
        c = _add_term(c, centers - item(values, some[2] * width + f), manhattan)
        e = _add_term(e, centers - item(values, some[3] * width + f), manhattan)
    totals = a, b, c, e
    for row in range(AT_ONCE):
        at = (some[row] * strips + strip) * lanes
        if row == 0 or some[row] > some[row - 1]:
            store(out, at, totals[row] + simd.load_strip(out, at) if first else totals[row])


@inline
def fill_by_strips(
    sideways: np.ndarray,
    values: np.ndarray,
    start: int,
    stop: int,
    manhattan: bool,
    out: np.ndarray,
) -> None:
    """`fill_distances` in the type of the arrays, for centres that are `in_strips`."""
    strips, d, _ = sideways.shape
    for strip in range(strips):
        poll(0)
        for i in range(start, stop, AT_ONCE):
            some = i, min(i + 1, stop - 1), min(i + 2, stop - 1), min(i + 3, stop - 1)
            for first in range(0, d, _STRETCH):
                _add_stretch(sideways, strip, first, values, some, manhattan, out)


@kernel
def fill_distances(panels: Panels, values: np.ndarray, start: int, stop: int) -> None:
    """Fill the rows of `distances` for `values[start:stop]`: squared, or Manhattan."""
    centers, manhattan, out = panels.centers, panels.manhattan, panels.distances
    if len(centers) > min(centers.shape[1] // LANES, _FEW):
        fill_by_strips(panels.sideways, values, start, stop, manhattan, out)
        return
    for i in range(start, stop):
        for j in range(len(centers)):
            put(out, i * out.shape[1] + j, distance(values, i, centers, j, manhattan))


@inline
def closest(panels: Panels, values: np.ndarray, i: int) -> int:
    """The nearest centre to `values[i]`, once its distances are filled in."""
    distances, k = panels.distances[i], len(panels.centers)
    least = simd.floats(np.inf)
    for first in range(0, k, LANES):
        least = simd.minimum(least, load(distances, first))
    limit = simd.min_lane(least) * (1 + NEAR_TIE)
    holder = -1, np.inf
    for first in range(0, k, LANES):
        near = simd.lane_bits(load(distances, first) <= limit)
        while near:
            j = first + simd.lowest_bit(near)
            challenger, d = (j, distances[j]), panels.sideways.shape[1]
            if wins(
                values[i], panels.centers, d, panels.manhattan, panels.stack, challenger, holder
            ):
                holder = challenger
            near &= near - 1
    return max(holder[0], 0)  # no centre wins a row of NaN


@kernel
def label_rows(rows: Rows, batch: Batch, panels: Panels, out: np.ndarray) -> None:
    for first in range(0, rows.n, batch.size):
        count = load_run(rows, batch, first)
        fill_distances(panels, batch.values, 0, count)
        for i in range(count):
            out[first + i] = closest(panels, batch.values, i)


def nearest_directly(rows: Rows, centers: np.ndarray, manhattan: bool = False) -> np.ndarray:
    """With no screen: for the Manhattan metric, and for a few hundred rows."""
    labels, batch = np.empty(rows.n, np.int32), new_batch(rows)
    label_rows(rows, batch, new_panels(rows, batch, as_centers(centers), manhattan), labels)
    return labels
