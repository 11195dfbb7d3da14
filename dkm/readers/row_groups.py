"""Read the columns of files that are stored in groups of rows. Workers read their own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dkm.boxes import Box, extent, pieces, touched, within
from dkm.errors import InputError
from dkm.readers import arrow, kept, table
from dkm.readers.arrays import Array, copy_with
from dkm.readers.options import ReadOptions
from dkm.readers.spill import Spill
from dkm.source import Column
from dkm.storage.location import is_absent, is_transient, redact

_BATCH_VALUES = 2**18
_FEWEST_COLUMNS = 4
_ID_BATCH_BYTES = 2**22
ID_BATCH_ROWS = 2**13  # a dictionary's values are longer than their stored size suggests


class RowGroup(NamedTuple):
    location: str  # for messages
    open: Callable[[], Any]  # a context manager of the file, which has `iter_batches`
    number: Any  # what `iter_batches` knows it by
    first: int  # the number of its first row within its file
    size: int
    stored_bytes: int
    # Columns that the file does not store, each with its type: a range, or one value for all rows.
    implied: dict[str, tuple[pa.DataType, Any]]

    def fill(self, out: np.ndarray, batch: Any, columns: dict[str, int | None], row: int) -> None:
        arrow.fill_columns(out, batch, columns, self.first + row, redact(self.location))


@dataclass(frozen=True)
class Footer:
    location: str
    open: Callable[[], Any]
    groups: list[RowGroup]  # those that have rows
    types: dict[str, pa.DataType]
    nullable: set[str]  # columns of integers that have nulls, or do not say
    implied: dict[str, tuple[pa.DataType, Any]]  # shared with its groups
    index: list[str]
    pandas_types: dict[str, str]

    def imply(self, name: str, column: pa.DataType, value: Any) -> None:
        self.types[name], self.implied[name] = column, (column, value)
        if value is None:
            self.nullable.add(name)


def raise_unless_damage(error: Exception, location: str) -> None:
    """Arrow reports a damaged file as an OSError too, but with no number."""
    if is_absent(error):
        raise InputError(f"{redact(location)} does not exist.") from None
    is_system = isinstance(error, MemoryError | FileNotFoundError) or getattr(error, "errno", None)
    if is_system or is_transient(error):
        raise error


class ParquetArray(Array):
    """Some columns of consecutive row groups. `columns` gives the length of each list column."""

    starts: tuple[list[int], list[int]]

    def __init__(self, footers: list[Footer], columns: dict[str, int | None]) -> None:
        self.groups = [group for footer in footers for group in footer.groups]
        self.columns, self.dtype = columns, dtype_of(footers, list(columns))
        *starts, count = accumulate((group.size for group in self.groups), initial=0)
        self.shape, self.starts = (count, table.width_of(columns)), (starts, [0])
        self.longest = max(group.size for group in self.groups)

        # The reader holds a few pages of each column that it reads, so it takes a few at a time.
        step = max(_FEWEST_COLUMNS, _BATCH_VALUES // self.longest)
        items = list(columns.items())
        self.bundles = [dict(items[n : n + step]) for n in range(0, len(items), step)]

    def read(self, box: Box) -> np.ndarray:
        order: Any = "C" if any(self.columns.values()) else "F"
        out = np.empty((extent(box)[0], self.shape[1]), self.dtype, order)
        for (n,), (part,) in pieces(box[:1], self.starts[:1]):
            first = self.starts[0][n]
            wanted = range(part.start - first, part.stop - first)
            self._read_group(self.groups[n], wanted, out[within((part,), box[:1])])
        return out[:, box[1]]

    def _read_group(self, group: RowGroup, wanted: range, out: np.ndarray) -> None:
        with group.open() as file:
            for bundle in self.bundles:
                width = table.width_of(bundle)
                target, out = out[:, :width], out[:, width:]
                for row, batch in _batches(file, group, bundle, wanted):
                    group.fill(target[row - wanted.start :][: len(batch)], batch, bundle, row)

    def spilled(self, options: ReadOptions) -> Iterator[Array]:
        """A row group can only be read from its start, so one that is too large is copied."""
        for bundle in self.bundles:
            width = table.width_of(bundle)
            spill = Spill(options, self.dtype, (width,), share=len(self.bundles))
            for group in self.groups:
                with group.open() as file:
                    for row, batch in _batches(file, group, bundle, range(group.size)):
                        out = np.empty((len(batch), width), self.dtype)
                        group.fill(out, batch, bundle, row)
                        spill.append(out)
            yield spill.finish()

    def restrict(self, box: Box) -> Self:
        span = touched(self.starts[0], box[0])
        kept = slice(span.start, span.stop)
        return copy_with(self, groups=self.groups[kept], starts=(self.starts[0][kept], [0]))


def _batches(
    file: pq.ParquetFile,
    group: RowGroup,
    columns: dict[str, int | None],
    wanted: range,
    size: int | None = None,
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """The wanted rows of a row group, each batch with the number of its first."""
    size = size or max(1, _BATCH_VALUES // table.width_of(columns))
    stored = [name for name in columns if name not in group.implied]
    row = 0
    for batch in file.iter_batches(size, [group.number], stored, use_threads=False):
        for name in columns.keys() & group.implied.keys():
            column, value = group.implied[name]
            if isinstance(value, range):
                values = pa.array(value[group.first + row :][: len(batch)], column)
            else:
                values = pa.repeat(pa.scalar(value, column), len(batch))
            batch = batch.append_column(name, values)
        start = max(row, wanted.start)
        if start < row + len(batch):
            yield start, batch[start - row : wanted.stop - row]
        row += len(batch)
        if row >= wanted.stop:
            return


def column_batches(
    footers: list[Footer], name: str, most: int = ID_BATCH_ROWS
) -> Iterator[pa.Array]:
    """A column from start to end, in batches of at most `most` rows and a few megabytes."""
    for footer in footers:
        with footer.open() as file:
            for group in footer.groups:
                size = min(most, _batch_rows(group))
                for _, batch in _batches(file, group, {name: None}, range(group.size), size):
                    yield batch.column(name)


def _batch_rows(group: RowGroup) -> int:
    return min(ID_BATCH_ROWS, _ID_BATCH_BYTES * group.size // max(1, group.stored_bytes) + 1)


class GroupColumn(Column):
    """A kept column of one row group."""

    def __init__(self, group: RowGroup, name: str, stored: pa.DataType) -> None:
        self.group, self.name, self.type = group, name, kept.plain(stored)

    def batches(self, box: Box) -> Iterator[pa.Array]:
        group, wanted = self.group, range(box[0].start, box[0].stop)
        with group.open() as file:
            for _, batch in _batches(file, group, {self.name: None}, wanted, _batch_rows(group)):
                column = batch.column(self.name)
                yield getattr(column, "storage", column).cast(self.type)


@lru_cache(16)  # many files have one schema, and share its names and types
def _column_types(schema: pa.Schema) -> dict[str, pa.DataType]:
    return {column.name: column.type for column in schema}


def footer_of(bare: Footer, schema: pa.Schema) -> Footer:
    """Add what a schema says about the columns."""
    # Parquet has no type for categories of numbers or for periods, and pandas stores no range.
    saved = schema.pandas_metadata or {}
    pandas_types = {
        column.get("field_name"): "category"
        if column.get("pandas_type") == "categorical"
        else str(column.get("numpy_type"))
        for column in saved.get("columns", [])
    }
    types = dict(_column_types(schema.remove_metadata()))  # older Arrow cannot hash that
    footer = replace(bare, types=types, pandas_types=pandas_types)
    count = sum(group.size for group in footer.groups)
    for index in saved.get("index_columns", []):
        if isinstance(index, str):
            footer.index.extend({index} & types.keys())
        elif index["name"] and str(index["name"]) not in types:
            values = range(index["start"], index["stop"], index["step"])
            if len(values) == count:  # or else the table was cut after it left pandas
                footer.imply(str(index["name"]), pa.int64(), values)
                footer.index.append(str(index["name"]))
    return footer


def dtype_of(footers: list[Footer], names: list[str]) -> np.dtype:
    found = {footer.types[name] for footer in footers for name in names}
    nullable = any(not footer.nullable.isdisjoint(names) for footer in footers)
    return table.common_dtype([arrow.dtype_of(column) for column in found], nullable=nullable)
