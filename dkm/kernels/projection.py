"""Products of rows with a few axes.

Each sum adds its terms in the order of the features. A zero then changes nothing, so a row has the
same projection dense or sparse, in any block and on any CPU, which BLAS does not promise.
"""

from typing import Any

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_zeros
from dkm.kernels.base.decoding import DTYPES
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.rows import Batch, Rows, keeps_zeros, load_run
from dkm.kernels.base.simd import LANES, floats, item, load, put, store

GROUP = 4 * LANES  # axes that are worked on side by side
BATCH_ROWS = 16
_DENSE_RUN, _SPARSE_RUN = 96, 2048  # features whose axes fit the first- and second-level caches


def grouped(columns: np.ndarray) -> np.ndarray:
    """(m, axes) as kernels read it: (groups, m, GROUP)."""
    table = aligned_zeros(-(-columns.shape[1] // GROUP), len(columns), GROUP)
    for group, first in zip(table, range(0, columns.shape[1], GROUP), strict=True):
        part = columns[:, first : first + GROUP]
        group[:, : part.shape[1]] = part
    return table


def ungrouped(table: np.ndarray, axes: int) -> np.ndarray:
    return np.hstack([group[:, : axes - n * GROUP] for n, group in enumerate(table)])


@inline
def _load_group(table: np.ndarray, row: int) -> Any:
    at = row * GROUP
    return (
        load(table, at),
        load(table, at + LANES),
        load(table, at + 2 * LANES),
        load(table, at + 3 * LANES),
    )


@inline
def _store_group(table: np.ndarray, row: int, group: Any) -> None:
    for n in range(4):
        store(table, row * GROUP + n * LANES, group[n])


@inline
def _plus(sums: Any, value: float, group: Any) -> Any:
    factor = floats(value)
    return (
        simd.fused_multiply_add(factor, group[0], sums[0]),
        simd.fused_multiply_add(factor, group[1], sums[1]),
        simd.fused_multiply_add(factor, group[2], sums[2]),
        simd.fused_multiply_add(factor, group[3], sums[3]),
    )


@inline
def _project_four(
    values: np.ndarray, i: int, start: int, stop: int, axes: np.ndarray, out: np.ndarray, row: int
) -> None:
    width = values.shape[1]
    a, b = _load_group(out, row), _load_group(out, row + 1)
    c, d = _load_group(out, row + 2), _load_group(out, row + 3)
    for f in range(start, stop):
        group, at = _load_group(axes, f), i * width + f
        a = _plus(a, item(values, at), group)
        b = _plus(b, item(values, at + width), group)
        c = _plus(c, item(values, at + 2 * width), group)
        d = _plus(d, item(values, at + 3 * width), group)
    _store_group(out, row, a)
    _store_group(out, row + 1, b)
    _store_group(out, row + 2, c)
    _store_group(out, row + 3, d)


@kernel
def _project_dense(rows: Rows, batch: Batch, table: np.ndarray, out: np.ndarray) -> None:
    for first in range(0, rows.n, batch.size):
        count = load_run(rows, batch, first)
        for g in range(len(table)):
            for start in range(0, rows.d, _DENSE_RUN):
                stop = min(rows.d, start + _DENSE_RUN)
                for i in range(0, count, 4):
                    _project_four(batch.values, i, start, stop, table[g], out[g], first + i)


@kernel
def _project_sparse(
    rows: Rows, values: np.ndarray, axes: np.ndarray, cursors: np.ndarray, out: np.ndarray
) -> None:
    for stop in range(_SPARSE_RUN, rows.d + _SPARSE_RUN, _SPARSE_RUN):
        for row in range(rows.n):
            sums, entry, end = _load_group(out, row), cursors[row], rows.starts[row + 1]
            while entry < end and item(rows.columns, entry) < stop:
                sums = _plus(
                    sums, item(values, entry), _load_group(axes, item(rows.columns, entry))
                )
                entry += 1
            _store_group(out, row, sums)
            put(cursors, row, entry)


def _stored_floats(rows: Rows) -> np.ndarray:
    values = rows.data.view(DTYPES[rows.kind]).astype(np.float64, copy=False)
    values.flags.writeable = False  # one type for Numba
    return values


def project(rows: Rows, table: np.ndarray, axes: int) -> np.ndarray:
    """`rows @ columns`, where `table` is `grouped(columns)`."""
    out = aligned_zeros(len(table), -(-rows.n // 4) * 4, GROUP)
    if keeps_zeros(rows):
        values = _stored_floats(rows)
        for group, part in zip(table, out, strict=True):
            _project_sparse(rows, values, group, rows.starts[:-1].copy(), part)
    else:
        picks = aligned_zeros(4 * BATCH_ROWS, dtype=np.int64)
        batch = Batch(picks, aligned_zeros(BATCH_ROWS, rows.width), BATCH_ROWS)
        _project_dense(rows, batch, table, out)
    return ungrouped(out[:, : rows.n], axes)


@kernel
def _add_products(
    rows: Rows,
    values: np.ndarray,
    per_step: np.ndarray,
    factors: np.ndarray,
    cursors: np.ndarray,
    out: np.ndarray,
) -> None:
    for stop in range(_SPARSE_RUN, rows.d + _SPARSE_RUN, _SPARSE_RUN):
        for row in range(rows.n):
            group, entry, end = _load_group(factors, row), cursors[row], rows.starts[row + 1]
            while entry < end and item(rows.columns, entry) < stop:
                f = item(rows.columns, entry)
                steps = np.rint(item(values, entry) * item(per_step, f))
                _store_group(out, f, _plus(_load_group(out, f), steps, group))
                entry += 1
            put(cursors, row, entry)


def add_sparse_products(
    rows: Rows, per_step: np.ndarray, factors: np.ndarray, out: np.ndarray
) -> None:
    """`out += grouped(rint(rows * per_step).T @ factors)`."""
    table, values = grouped(factors), _stored_floats(rows)
    for group, part in zip(table, out, strict=True):
        _add_products(rows, values, per_step, group, rows.starts[:-1].copy(), part)
