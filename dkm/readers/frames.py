"""pandas and Dask data frames, and frames that can pass for an Arrow table."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from dkm.boxes import Box, pieces, whole, within
from dkm.errors import InputError
from dkm.readers import table
from dkm.readers.arrays import Array, MemoryArray
from dkm.readers.options import ReadOptions
from dkm.readers.rows import DenseSource, gather_columns
from dkm.readers.spill import LazySpill

_NUMBERS = {"floating", "integer", "mixed-integer-float", "decimal", "boolean"}
_IDS_PER_BATCH = 2**12

Columns = dict[int, int | None]  # by position, the length of each list column, or None


class FrameArray(MemoryArray):
    def __init__(self, frame: pd.DataFrame, columns: Columns, dtype: np.dtype) -> None:
        super().__init__(frame, dtype)
        self.columns, self.shape = columns, (len(frame), table.width_of(columns))

    def cut(self, box: Box) -> pd.DataFrame:
        return self.array.iloc[within(box, self.held)[0]]

    def read(self, box: Box) -> np.ndarray:
        return _as_rows(self.cut(box), self.columns, self.dtype)[:, box[1]]


def open_pandas(frame: pd.DataFrame, options: ReadOptions) -> DenseSource:
    options = replace(options, unnamed=table.are_positions(frame.columns))
    roles = _roles(frame, options, lambda n: [frame.iloc[:, n]], index=True)
    ids = None if roles.id is None else MemoryArray(_as_ids(frame, roles.id))
    return _source(frame, roles, options, partial(FrameArray, frame), ids)


def open_dask_frame(frame: Any, options: ReadOptions) -> DenseSource:
    import dask
    import dask.array as da
    from dask.dataframe.dispatch import concat

    from dkm.readers.dask_array import DaskArray

    options = replace(options, unnamed=table.are_positions(frame.columns))
    partitions = _partitions(frame)
    sizes = tuple(dask.compute(*map(dask.delayed(len), partitions)))
    count = min(table.PEEKED_ROWS + 1, sum(sizes))
    first = partitions[: int(np.searchsorted(np.cumsum(sizes), count)) + 1]
    head = concat(list(dask.compute(*(part.head(count) for part in first)))).head(count).copy()

    def column(position: int) -> Iterator[pd.Series]:
        return (part.compute().iloc[:, 0] for part in frame.iloc[:, [position]].to_delayed())

    # Only a value shows what a column of objects holds, so the last row takes the first there is.
    for n, dtype in enumerate(head.dtypes):
        if count < sum(sizes) and _is_text(dtype) and _first(head.iloc[:, n]) is None:
            cells = np.full(count, None)
            cells[-1] = _first(chain.from_iterable(part.dropna() for part in column(n)))
            head.isetitem(n, pd.Series(cells, head.index, object))

    roles = _roles(head, options, column, index=frame.index.name is not None)

    def array(function: Any, shape: tuple[int, ...], dtype: np.dtype, *arguments: Any) -> Array:
        chunks = [
            da.from_delayed(dask.delayed(function)(part, *arguments), (size, *shape), dtype)
            for part, size in zip(partitions, sizes, strict=True)
        ]
        return DaskArray(da.concatenate(chunks))

    def numbers(columns: Columns, dtype: np.dtype) -> Array:
        if not columns:  # metadata has no features
            return MemoryArray(np.empty((sum(sizes), 0), dtype))
        return array(_as_rows, (table.width_of(columns),), dtype, columns, dtype)

    ids = None
    if roles.id is not None:
        lazy = array(_as_ids, (), _as_ids(head, roles.id).dtype, roles.id)
        ids = LazySpill(partial(_id_batches, lazy), sum(sizes), lazy.dtype, options)
    source = _source(head, roles, options, numbers, ids)
    source.own_chunks = (sizes,)
    return source


def _partitions(frame: Any) -> list[Any]:
    """Not optimised, which may merge partitions, as it does for a few columns of Parquet files."""
    from dask.delayed import Delayed
    from dask.highlevelgraph import HighLevelGraph
    from dask.task_spec import Alias

    from dkm.readers.shuffles import after_shuffles

    tasks, keys = frame.__dask_graph__().items(), frame.__dask_keys__()
    # `loc` makes aliases that do not know their own keys, and fusing tasks then loses those.
    graph = {key: Alias(key, x.target) if isinstance(x, Alias) else x for key, x in tasks}
    layers = HighLevelGraph.from_collections("partitions", after_shuffles(graph, keys))
    return [Delayed(key, layers, layer="partitions") for key in keys]


def _source(
    head: pd.DataFrame, roles: table.Roles, options: ReadOptions, numbers: Any, ids: Array | None
) -> DenseSource:
    """`numbers(columns, dtype)` makes an array of some columns of the whole frame."""
    lengths = {n: _length(head.iloc[:, n], options) for n in roles.vectors}
    rows = numbers({n: lengths.get(n) for n in roles.features}, _dtype(head, roles))
    weights = None if roles.weights is None else numbers({roles.weights: None}, np.dtype(float))
    return table.table_source(roles, options, rows, lengths=lengths, ids=ids, weights=weights)


def _id_batches(ids: Array) -> Iterator[Any]:
    """Each partition is computed once."""
    from dkm.readers.arrow import strings

    for _, box in pieces(whole(ids.shape), ids.starts or ()):
        values = ids[box]
        for batch in np.array_split(values, len(values) // _IDS_PER_BATCH + 1):
            yield strings(batch) if ids.dtype.kind == "O" else batch


def _roles(frame: pd.DataFrame, options: ReadOptions, parts: Any, *, index: bool) -> table.Roles:
    """`parts(position)` gives a column in parts, past the end of `frame` if that is only a head.

    The index, unless it only counts the rows, is one more column after the last.
    """
    names = [str(name) for name in frame.columns]
    kinds = [
        table.NUMBER if dtype.kind in "biuf" else _kind(frame.iloc[:, n], options)
        for n, dtype in enumerate(frame.dtypes)
    ]
    label = str(frame.index.name or "index")
    labelled = index and label not in names and (frame.index.name or frame.index.dtype.kind != "i")
    if labelled:
        names, kinds = [*names, label], [*kinds, table.OTHER]
    keys = [n for n, dtype in enumerate(frame.dtypes) if dtype.name == "category"]

    def head(position: int, count: int) -> list[Any]:
        return list(islice((c for c in frame.iloc[:, position].dropna() if not _is_gap(c)), count))

    def is_id(position: int) -> bool:
        slices = (p.iloc[n : n + 2**16] for p in parts(position) for n in range(0, len(p), 2**16))
        return table.IdCheck(cells.dropna().to_numpy() for cells in slices).passed()

    labels = [len(names) - 1] if labelled else []
    roles = table.assign_roles(names, kinds, options, head, is_id, labels, keys)
    for n in () if roles.chosen or roles.vectors else roles.left_out:
        if n < frame.shape[1] and _is_text((column := frame.iloc[:, n]).dtype):
            # The whole of a column is searched only if its start has a number.
            start = map(str, column.iloc[: table.PEEKED_ROWS])
            if any(re.fullmatch(r"[\d\s.,eE+-]+", cell) for cell in start):
                cells = [None if pd.isna(cell) is True else str(cell) for cell in column]
                table.check_left_out(names[n], cells, options)
    return roles


def _is_text(dtype: Any) -> bool:
    return dtype.kind in "OU" and not isinstance(dtype, pd.CategoricalDtype | pd.PeriodDtype)


def _kind(column: pd.Series, options: ReadOptions) -> str:
    if column.dtype.kind == "c":
        raise InputError(f"Complex data not supported: column {column.name!r} is {column.dtype}.")
    if isinstance(column.dtype, pd.CategoricalDtype):
        return table.NUMBER if column.dtype.categories.dtype.kind in "biuf" else table.OTHER
    if not _is_text(column.dtype):
        return table.OTHER
    if isinstance(first := _first(column), list | tuple | np.ndarray):
        is_vector = np.ndim(first) == 1 and np.asarray(first).dtype.kind in "biuf"
        return table.VECTOR if is_vector else table.OTHER
    if first is None and options.features:  # gaps alone have no type, so the model tells
        if str(column.name) in options.features:
            return table.NUMBER
        return table.VECTOR if _length(column, options) else table.OTHER
    return table.NUMBER if infer_dtype(column) in _NUMBERS else table.OTHER


def _length(column: pd.Series, options: ReadOptions) -> int:
    if (first := _first(column)) is None:
        return table.list_lengths(options.features).get(str(column.name), 0)
    return len(first)


def _first(column: Iterable[Any]) -> Any:
    return next((cell for cell in column if not _is_gap(cell)), None)


def _is_gap(cell: Any) -> bool:
    return not len(cell) if isinstance(cell, list | tuple | np.ndarray) else pd.isna(cell) is True


def _dtype(frame: pd.DataFrame, roles: table.Roles) -> np.dtype:
    types = frame.dtypes.tolist()
    for n in roles.vectors:
        types[n] = np.asarray(_first(frame.iloc[:, n])).dtype
    found = {types[n] for n in roles.features}
    plain = [dtype for dtype in found if isinstance(dtype, np.dtype) and dtype.kind != "O"]
    # A list that starts with whole numbers may go on with fractions.
    if len(plain) < len(found) or (roles.vectors and any(dtype.kind != "f" for dtype in plain)):
        return np.dtype(np.float64)
    return table.common_dtype(plain, nullable=False)


def _as_rows(frame: pd.DataFrame, columns: Columns, dtype: np.dtype) -> np.ndarray:
    if any(columns.values()):
        parts = [
            _stacked(frame.iloc[:, n], size, dtype) if size else _as_rows(frame, {n: None}, dtype)
            for n, size in columns.items()
        ]
        return gather_columns(parts, np.empty((len(frame), table.width_of(columns)), dtype))
    if list(columns) != list(range(frame.shape[1])):
        frame = frame.iloc[:, list(columns)]
    types = set(frame.dtypes)
    if all(isinstance(found, np.dtype) and np.can_cast(found, dtype) for found in types):
        return frame.to_numpy(dtype)
    try:
        plain = (c.astype(np.float64) if c.dtype == "category" else c for _, c in frame.items())
        return np.column_stack([c.to_numpy(np.float64, na_value=np.nan) for c in plain])
    except (TypeError, ValueError) as error:
        raise InputError(f"A column of numbers holds something else: {error}") from None


def _stacked(column: pd.Series, length: int, dtype: np.dtype) -> np.ndarray:
    out = np.full((len(column), length), np.nan, dtype)
    for row, cell in enumerate(column):
        if _is_gap(cell):
            continue
        if np.shape(cell) != (length,):
            raise InputError(
                f"Row {column.index[row]!r} of column {column.name!r} has {np.size(cell)} values "
                f"where the others have {length}."
            )
        out[row] = cell
    return out


def _as_ids(frame: pd.DataFrame, position: int) -> np.ndarray:
    column = frame.index if position == frame.shape[1] else frame.iloc[:, position]
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iu":
        return column.to_numpy()
    return np.array(["" if _is_gap(cell) else str(cell) for cell in column], object)
