"""Missing values: count them, and fill them from their neighbours in the row."""

from typing import Any

import numpy as np

from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.rows import Batch, Rows, as_rows, load_run, new_batch


@kernel
def _count(
    rows: Rows, batch: Batch, marker: float, by_row: np.ndarray, by_feature: np.ndarray
) -> None:
    for first in range(0, rows.n, batch.size):
        for i in range(load_run(rows, batch, first)):
            row, count = batch.values[i], 0
            for f in range(rows.d):
                is_gap = np.isnan(row[f]) | (row[f] == marker)
                by_feature[f] += is_gap
                count += is_gap
            by_row[first + i] = count


def count_gaps(values: Any, marker: float | None = None) -> tuple[np.ndarray, np.ndarray]:
    """How many values are NaN, or `marker`, in each row and in each feature."""
    n, d = values.shape
    marker = np.nan if marker is None else float(marker)
    if not isinstance(values, np.ndarray):
        found = np.flatnonzero(np.isnan(values.data) | (values.data == marker))
        by_row = np.diff(np.searchsorted(found, values.indptr))
        return by_row, np.bincount(values.indices[found], minlength=d)
    rows, by_row, by_feature = as_rows(values), np.empty(n, np.int32), np.zeros(d, np.int64)
    _count(rows, new_batch(rows), marker, by_row, by_feature)
    return by_row, by_feature


@inline
def _fill_series(row: np.ndarray, order: np.ndarray, at: np.ndarray, start: int, stop: int) -> None:
    """With the arithmetic of `numpy.interp`."""
    last = -1
    for step in range(start, stop):
        right = row[order[step]]
        if np.isnan(right):
            continue
        if last < 0:
            for gap in range(start, step):
                row[order[gap]] = right
        elif step > last + 1:
            left, length = row[order[last]], at[step] - at[last]
            slope = (right - left) / length if length else 0.0
            for gap in range(last + 1, step):
                row[order[gap]] = slope * (at[gap] - at[last]) + left
        last = step
    if last >= 0:
        for gap in range(last + 1, stop):
            row[order[gap]] = row[order[last]]


@kernel
def _interpolate(
    rows: Rows, batch: Batch, order: np.ndarray, at: np.ndarray, edges: np.ndarray, out: np.ndarray
) -> None:
    for first in range(0, rows.n, batch.size):
        for i in range(load_run(rows, batch, first)):
            row = batch.values[i]
            for series in range(len(edges) - 1):
                _fill_series(row, order, at, edges[series], edges[series + 1])
            if rows.starts.size:
                for entry in range(rows.starts[first + i], rows.starts[first + i + 1]):
                    out[entry] = row[rows.columns[entry]]
            else:
                for f in range(rows.d):
                    out[(first + i) * rows.d + f] = row[f]


def interpolate(values: Any, series: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The stored values, flat and as float64, with NaN filled linearly within each series.

    `series` and `positions` give each feature's place. A series with nothing known stays NaN.
    """
    order = np.lexsort((positions, series))
    edges = np.r_[0, np.flatnonzero(np.diff(series[order])) + 1, len(order)]
    rows = as_rows(values)
    out = np.empty(len(rows.data) // rows.itemsize)
    _interpolate(rows, new_batch(rows), order, positions[order], edges, out)
    return out
