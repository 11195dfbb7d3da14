"""Arrow's columns to and from NumPy arrays and strings.

They go by their buffers. PyArrow's own conversions import pandas, which takes longer than a small
fit, and costs every worker memory.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dkm.errors import InputError
from dkm.readers.table import NUMBER, OTHER, VECTOR

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)

_FEW_ROWS = 1024  # with no more, the calls for each column cost more than a copy


def kind_of(column: pa.DataType) -> str:
    if isinstance(column, pa.BaseExtensionType):  # such as a tensor
        column = column.storage_type
    if isinstance(column, _LISTS):
        return VECTOR if kind_of(column.value_type) == NUMBER else OTHER
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return NUMBER if any(test(column) for test in tests) else OTHER


def is_text(column: pa.DataType) -> bool:
    return column in (pa.string(), pa.large_string(), pa.string_view())


def may_hold_numbers(column: pa.DataType) -> bool:
    """As text, or nested."""
    return is_text(column) or pa.types.is_nested(getattr(column, "storage_type", column))


@lru_cache(256)
def dtype_of(column: pa.DataType) -> np.dtype:
    """The type that holds the numbers of a column of numbers or of lists."""
    while isinstance(column, (pa.BaseExtensionType, *_LISTS)):
        column = column.value_type if isinstance(column, _LISTS) else column.storage_type
    if pa.types.is_decimal(column):
        return np.dtype(np.float64)
    return np.dtype(np.uint8 if pa.types.is_boolean(column) else column.to_pandas_dtype())


def first_length(column: pa.Array) -> int | None:
    """That of the first list that has any values."""
    lengths = pc.list_value_length(getattr(column, "storage", column)).to_pylist()
    return next(filter(None, lengths), None)


def _are_floats(schema: pa.Schema, names: list[str]) -> bool:
    first, *others = schema.types
    is_alike = schema.names == names and all(map(first.equals, others))
    return is_alike and first in (pa.float32(), pa.float64())


def fill_columns(
    out: np.ndarray, batch: pa.RecordBatch, columns: dict[str, int | None], first: int, name: str
) -> None:
    """`columns` gives the length of each list column. `first` numbers the batch's first row."""
    if len(batch) <= _FEW_ROWS and _are_floats(batch.schema, list(columns)):
        out[:] = batch.to_tensor(null_to_nan=True).to_numpy()
        return
    for key, length in columns.items():
        target, out = out[:, : length or 1], out[:, length or 1 :]
        column = batch.column(key)
        if length is None:
            target[:, 0] = _with_nan(column)
            continue
        column = getattr(column, "storage", column)
        lengths = np.nan_to_num(_with_nan(pc.list_value_length(column)))
        full = lengths == length
        is_gap = (lengths == 0) & (out.dtype.kind == "f")  # a null or empty list is a missing row
        if (wrong := ~full & ~is_gap).any():
            raise InputError(
                f"In {name}, row {first + wrong.argmax()} (from 0) of column {key!r} has "
                f"{lengths[wrong.argmax()]:.0f} values where the others have {length}."
            )
        values = _with_nan(column.flatten()).reshape(-1, length)
        if full.all():
            target[...] = values
        else:
            target[full] = values
            target[is_gap] = np.nan


def _with_nan(column: pa.Array) -> np.ndarray:
    """A column's numbers, with NaN for a null."""
    dtype = dtype_of(column.type)
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.string())  # a direct cast is not correctly rounded
    values = numbers(column, dtype)
    if not column.null_count:
        return values
    return np.where(flags(column.is_null()), np.nan, values)


def present_values(column: pa.Array) -> np.ndarray:
    """A column without its nulls, for an `IdCheck`: as numbers where a cast can make them."""
    column = column.drop_null()
    dtype = np.float64 if pa.types.is_floating(column.type) else np.int64
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return numbers(column, dtype)
    if is_text(column.type):  # with gaps, or as pandas writes whole numbers that have gaps
        column = column.filter(pc.match_substring_regex(column, r"\d"))
        column = pc.replace_substring_regex(pc.utf8_trim_whitespace(column), r"\.0$", "")
        with suppress(pa.ArrowInvalid):
            return numbers(column, dtype)
    return np.fromiter(column.to_pylist(), object)


def as_text(column: pa.Array, pandas_type: str) -> pa.Array:
    """IDs as strings with no nulls."""
    if pandas_type.startswith("period"):
        import pandas as pd

        ordinals = getattr(column, "storage", column).fill_null(pd.NaT.value).to_numpy()
        periods = pd.arrays.PeriodArray(ordinals, pd.api.types.pandas_dtype(pandas_type))
        return strings("" if period is pd.NaT else str(period) for period in periods)
    if column.type in (pa.string(), pa.large_string()) and not column.null_count:
        return column.cast(pa.string())
    return strings("" if value is None else str(value) for value in column.to_pylist())


def strings(values: Iterable[str]) -> pa.Array:
    encoded = [value.encode() for value in values]
    ends = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(encoded), *map(pa.py_buffer, (ends, b"".join(encoded))))


def numbers(array: pa.Array, dtype: Any = np.float64) -> np.ndarray:
    """The array cast to `dtype`, with whatever lies under its nulls."""
    dtype = np.dtype(dtype)
    if array.type != (wanted := pa.from_numpy_dtype(dtype)):
        array = array.cast(wanted)
    values = array.buffers()[1] or b""
    return np.frombuffer(values, dtype, len(array), array.offset * dtype.itemsize)


def flags(array: pa.Array) -> np.ndarray:
    return numbers(array, np.uint8).view(bool)
