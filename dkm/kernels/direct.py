"""Float64 distances from rows to all centres: for `transform`, Manhattan and row-by-row updates."""

from typing import Any, NamedTuple

import numpy as np

from dkm.kernels import simd
from dkm.kernels.arrays import aligned_empty
from dkm.kernels.distance import NEAR_TIE, manhattan_distance, new_stack, squared_distance, wins
from dkm.kernels.exact import add_to_bins
from dkm.kernels.jit import inline, kernel, routine
from dkm.kernels.rows import Batch, Rows, load_run, new_batch, weight_of
from dkm.kernels.simd import LANES, STRIP, item, load, put, store

AT_ONCE = 4  # rows, which then cost little more than one
_FEW = 4  # with about this many centres or fewer, vectors run along the features instead


class Panels(NamedTuple):
    centers: np.ndarray  # (k, width)
    sideways: np.ndarray  # (panels, d, STRIP) the same centres, STRIP side by side
    manhattan: bool
    distances: np.ndarray  # (rows of a batch, panels * STRIP), infinite past k
    stack: np.ndarray


def new_panels(rows: Rows, batch: Batch, centers: np.ndarray, manhattan: bool) -> Panels:
    k, count = len(centers), -(-len(centers) // STRIP)
    filled = np.full((count * STRIP, rows.d), np.inf)
    filled[:k] = centers[:, : rows.d]
    sideways = aligned_empty(filled.size, dtype=np.float64).reshape(count, rows.d, STRIP)
    sideways[:] = filled.reshape(count, STRIP, rows.d).transpose(0, 2, 1)
    distances = np.full((batch.size, count * STRIP), np.inf)
    return Panels(centers, sideways, manhattan, distances, new_stack())


@inline
def copy_sideways(panels: Panels, j: int) -> None:
    for f in range(panels.sideways.shape[1]):
        panels.sideways[j // STRIP, f, j % STRIP] = panels.centers[j, f]


@inline
def _add_term(total: Any, difference: Any, manhattan: bool) -> Any:
    if manhattan:
        return total + simd.absolute(difference)
    return simd.fused_multiply_add(difference, difference, total)


@routine
def fill_distances(panels: Panels, values: np.ndarray, start: int, stop: int) -> None:
    """Fill the rows of `distances` for `values[start:stop]`: squared, or Manhattan."""
    count, d, _ = panels.sideways.shape
    k, width = panels.centers.shape
    if k <= _FEW or (k <= 2 * _FEW and d >= 64):
        for i in range(start, stop):
            for j in range(k):
                put(
                    panels.distances,
                    i * count * STRIP + j,
                    distance(values, i, panels.centers, j, panels.manhattan),
                )
        return
    manhattan = panels.manhattan
    for panel in range(count):
        for i in range(start, stop, AT_ONCE):
            some = i, min(i + 1, stop - 1), min(i + 2, stop - 1), min(i + 3, stop - 1)
            a = b = c = e = simd.strip_floats(0.0)
            for f in range(d):
                centers = simd.load_strip(panels.sideways, (panel * d + f) * STRIP)
                a = _add_term(a, centers - item(values, some[0] * width + f), manhattan)
                b = _add_term(b, centers - item(values, some[1] * width + f), manhattan)
                c = _add_term(c, centers - item(values, some[2] * width + f), manhattan)
                e = _add_term(e, centers - item(values, some[3] * width + f), manhattan)
            totals = a, b, c, e
            for row in range(AT_ONCE):
                store(panels.distances, (some[row] * count + panel) * STRIP, totals[row])


@inline
def distance(values: np.ndarray, i: int, centers: np.ndarray, j: int, manhattan: bool) -> float:
    if manhattan:
        return manhattan_distance(values, i, centers, j)
    return squared_distance(values, i, centers, j)


@routine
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
    return holder[0]


@kernel
def _label(rows: Rows, batch: Batch, panels: Panels, out: np.ndarray) -> None:
    for first in range(0, rows.n, batch.size):
        count = load_run(rows, batch, first)
        fill_distances(panels, batch.values, 0, count)
        for i in range(count):
            out[first + i] = closest(panels, batch.values, i)


def nearest_by_manhattan(rows: Rows, centers: np.ndarray) -> np.ndarray:
    labels, batch = np.empty(rows.n, np.int32), new_batch(rows)
    _label(rows, batch, new_panels(rows, batch, centers, True), labels)
    return labels


@kernel
def _tabulate(rows: Rows, batch: Batch, panels: Panels, spherical: bool, out: np.ndarray) -> None:
    k, stride = out.shape[1], panels.distances.shape[1]
    for first in range(0, rows.n, batch.size):
        count = load_run(rows, batch, first)
        fill_distances(panels, batch.values, 0, count)
        for i in range(count):
            for at in range(i * stride, i * stride + k, LANES):
                if spherical:
                    store(panels.distances, at, load(panels.distances, at) * 0.5)
                elif not panels.manhattan:
                    store(panels.distances, at, simd.sqrt(load(panels.distances, at)))
            for j in range(k):
                put(out, (first + i) * k + j, item(panels.distances, i * stride + j))


def tabulate(rows: Rows, centers: np.ndarray, manhattan: bool, out: np.ndarray) -> None:
    """Fill `out` (n, k) with distances: Euclidean, Manhattan, or 1 - similarity for unit rows."""
    batch = new_batch(rows, wide=True)
    _tabulate(rows, batch, new_panels(rows, batch, centers, manhattan), rows.norm != 0, out)


@kernel
def add_gains(
    rows: Rows, batch: Batch, panels: Panels, costs: np.ndarray, bins: np.ndarray
) -> None:
    """Add to `bins[j]` what the rows would save on their `costs` if centre j were there too."""
    for first in range(0, rows.n, batch.size):
        count = load_run(rows, batch, first)
        fill_distances(panels, batch.values, 0, count)
        for i in range(count):
            cost = item(costs, first + i)
            at = i * panels.distances.shape[1]
            for start in range(0, len(panels.centers), LANES):
                closer = simd.lane_bits(load(panels.distances, at + start) < cost)
                while closer:
                    j = start + simd.lowest_bit(closer)
                    gain = cost - item(panels.distances, at + j)
                    add_to_bins(bins[j], gain * weight_of(rows, first + i), 1)
                    closer &= closer - 1
