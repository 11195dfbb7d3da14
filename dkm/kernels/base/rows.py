"""Rows as kernels see them: any stored type, decoded a batch at a time into the model's space."""

from typing import Any, NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import (
    LANE_NUMBERS,
    NO_FLOATS,
    NO_INDEX,
    NO_INT32,
    aligned_empty,
    aligned_zeros,
    empty_padded,
    padded,
    padded_width,
)
from dkm.kernels.base.decoding import DTYPES, decode, decode_rows
from dkm.kernels.base.jit import inline, kernel, routine
from dkm.kernels.base.polling import poll
from dkm.kernels.base.simd import LANES, TILE, floats, load, put, store
from dkm.model import Space

AS_STORED, UNIT, CENTRED_UNIT = range(3)


class Rows(NamedTuple):
    data: np.ndarray  # the values' bytes
    kind: int  # position of their type in DTYPES
    itemsize: int
    n: int
    d: int
    width: int  # d, padded with zeros to whole vectors
    starts: np.ndarray  # CSR row starts; empty for dense rows
    columns: np.ndarray  # CSR columns
    weights: np.ndarray  # empty where every row weighs 1
    offset: np.ndarray  # (width,), or empty for none
    scale: np.ndarray  # likewise
    norm: int  # AS_STORED, UNIT or CENTRED_UNIT


class Batch(NamedTuple):
    """Room for as many decoded rows as stay in the first-level cache."""

    picks: np.ndarray  # the current rows, then those to come
    values: np.ndarray
    size: int


def bytes_of(array: np.ndarray) -> np.ndarray:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    data.flags.writeable = False  # one type for Numba, whatever the caller's array allows
    return data


def as_rows(values: Any, weights: np.ndarray | None = None, space: Space = Space()) -> Rows:  # noqa: B008
    """Describe a C-contiguous array or a CSR array. Nothing large is copied."""
    n, d = values.shape
    dense = isinstance(values, np.ndarray)
    return Rows(
        bytes_of(values if dense else values.data),
        DTYPES.index(values.dtype),
        values.dtype.itemsize,
        n,
        d,
        padded_width(d),
        NO_INDEX if dense else np.require(values.indptr, np.int64, ["C", "W"]),
        NO_INT32 if dense else np.require(values.indices, np.int32, ["C", "W"]),
        NO_FLOATS if weights is None else np.require(weights, np.float64, ["C", "W", "A"]),
        NO_FLOATS if space.offset is None else padded(space.offset),
        NO_FLOATS if space.scale is None else padded(space.scale, 1.0),
        {"cosine": UNIT, "correlation": CENTRED_UNIT}.get(space.metric, AS_STORED),
    )


def new_batch(rows: Rows, *, wide: bool = False, least: int = 1) -> Batch:
    """A wide batch fills the second-level cache instead, to share each trip through the centres."""
    fitting = max(least, (32768 if wide else 2048) // rows.width)
    size = min(4 * TILE, 1 << max(0, fitting.bit_length() - 1))
    picks = aligned_zeros(2 * max(size, TILE), dtype=np.int64)
    return Batch(picks, aligned_empty(size, rows.width), size)


@inline
def weight_of(rows: Rows, row: int) -> float:
    return simd.item(rows.weights, row) if rows.weights.size else 1.0


@routine
def _decode_sparse(rows: Rows, row: int, out: np.ndarray) -> None:
    for f in range(0, rows.width, LANES):
        store(out, f, floats(0.0))
    for entry in range(rows.starts[row], rows.starts[row + 1]):
        out[rows.columns[entry]] = stored_value(rows, entry)


@inline
def stored_value(rows: Rows, entry: int) -> float:
    return simd.first_lane(decode(rows.data, rows.kind, entry, 1))


@inline
def stored_vector(rows: Rows, entry: int) -> tuple[int, Any]:
    """A sparse row's entry alone in its vector, and that vector's first feature."""
    column = simd.item(rows.columns, entry)
    mask = load(LANE_NUMBERS, 0) == column % LANES
    return column & -LANES, simd.where(mask, floats(stored_value(rows, entry)), 0.0)


@inline
def is_as_stored(rows: Rows) -> bool:
    """Whether the rows are dense, and their space changes nothing."""
    return rows.starts.size == 0 and rows.norm == AS_STORED and rows.offset.size == 0


def keeps_zeros(rows: Rows) -> bool:
    """Whether the rows are sparse, and stay so in their space."""
    return rows.starts.size > 0 and rows.norm == AS_STORED and not rows.offset.size


@routine
def _embed(rows: Rows, out: np.ndarray, count: int) -> None:
    for i in range(count):
        row = out[i]
        for f in range(0, rows.offset.size, LANES):
            store(row, f, load(row, f) - load(rows.offset, f))
        for f in range(0, rows.scale.size, LANES):
            store(row, f, load(row, f) / load(rows.scale, f))
        if rows.norm == CENTRED_UNIT:
            subtract_mean(row, rows.d)
        if rows.norm != AS_STORED:
            normalize(row)


@kernel
def load_picks(rows: Rows, batch: Batch, count: int) -> None:
    """Decode the rows `batch.picks[:count]` into `batch.values`."""
    if rows.starts.size:
        for i in range(count):
            _decode_sparse(rows, batch.picks[i], batch.values[i])
    else:
        decode_rows(rows.data, rows.kind, rows.d, batch.picks, count, batch.values)
    if rows.offset.size or rows.norm != AS_STORED:
        _embed(rows, batch.values, count)


@inline
def choose_run(batch: Batch, first: int, count: int) -> None:
    poll(first)
    for i in range(0, 2 * count, LANES):
        store(batch.picks, i, load(LANE_NUMBERS, 0) + (first + i))


@inline
def choose_listed(batch: Batch, listed: np.ndarray, first: int, count: int) -> None:
    poll(first)
    for i in range(min(2 * count, len(listed) - first)):
        simd.put(batch.picks, i, simd.item(listed, first + i))


@inline
def load_run(rows: Rows, batch: Batch, first: int) -> int:
    """Decode a batch of consecutive rows, and return how many there were."""
    count = min(batch.size, rows.n - first)
    choose_run(batch, first, count)
    load_picks(rows, batch, count)
    return count


@inline
def load_listed(rows: Rows, batch: Batch, listed: np.ndarray, first: int) -> int:
    """Likewise for the rows in `listed[first:]`."""
    count = min(batch.size, len(listed) - first)
    choose_listed(batch, listed, first, count)
    load_picks(rows, batch, count)
    return count


@kernel
def _decode_all(rows: Rows, batch: Batch, out: np.ndarray) -> None:
    for first in range(0, rows.n, batch.size):
        for at in range(0, load_run(rows, batch, first) * rows.width, LANES):
            store(out, first * rows.width + at, load(batch.values, at))


def embed(rows: Rows) -> np.ndarray:
    """All the rows in their space, as float64."""
    out = empty_padded(rows.n, rows.d)
    _decode_all(rows, new_batch(rows), out)
    return out[:, : rows.d]


def subset(rows: Rows, listed: np.ndarray) -> Rows:
    """A copy of a few rows, without their weights."""
    values = rows.data.view(DTYPES[rows.kind])
    if rows.starts.size:
        dense = np.zeros((len(listed), rows.d), values.dtype)
        for out, row in zip(dense, listed, strict=True):
            entries = slice(rows.starts[row], rows.starts[row + 1])
            out[rows.columns[entries]] = values[entries]
    else:
        dense = values.reshape(rows.n, rows.d)[listed]
    return as_rows(dense)._replace(offset=rows.offset, scale=rows.scale, norm=rows.norm)


@inline
def subtract_mean(row: np.ndarray, d: int) -> None:
    # Measuring from the first value makes a constant row exactly zero.
    first, total = row[0], floats(0.0)
    for f in range(0, len(row), LANES):
        total += simd.where(load(LANE_NUMBERS, 0) < d - f, load(row, f) - first, 0.0)
    mean = simd.sum_lanes(total) / d
    for f in range(0, len(row), LANES):
        centred = (load(row, f) - first) - mean
        store(row, f, simd.where(load(LANE_NUMBERS, 0) < d - f, centred, 0.0))


@inline
def _length_of(row: np.ndarray) -> float:
    total = floats(0.0)
    for f in range(0, len(row), LANES):
        total += load(row, f) * load(row, f)
    return np.sqrt(simd.sum_lanes(total))


@inline
def normalize(row: np.ndarray) -> float:
    """Scale a row to length 1, unless it is all zeros. Returns the length that it had."""
    length = _length_of(row)
    if length > 0.0:
        for f in range(0, len(row), LANES):
            store(row, f, load(row, f) / length)
    return length


class Moves(NamedTuple):
    rows: np.ndarray = NO_INT32  # empty for every row in turn
    old: np.ndarray = NO_INT32  # empty if they come from nowhere
    new: np.ndarray = NO_INT32


@inline
def record_move(moves: Moves, moved: int, row: int, old: int, new: int) -> int:
    put(moves.rows, moved, row)
    put(moves.old, moved, old)
    put(moves.new, moved, new)
    return moved + 1


def new_moves(n: int) -> Moves:
    return Moves(*np.empty((3, n), np.int32))


def first_moves(moves: Moves, count: int) -> Moves:
    return Moves(*(column[:count] for column in moves))
