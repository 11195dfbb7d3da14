"""Parquet files, and other tables that are stored in groups of rows. Workers read their own."""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate, chain, islice
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dkm.boxes import Box, extent, pieces, touched, within
from dkm.errors import EmptyError, InputError
from dkm.files import Files
from dkm.readers import arrow, kept, table
from dkm.readers.arrays import Array, copy_with
from dkm.readers.options import ReadOptions, listing
from dkm.readers.parquet_files import partition_keys
from dkm.readers.rows import DenseSource
from dkm.readers.spill import LazySpill, Spill
from dkm.source import Column, InputDescription
from dkm.storage.location import is_absent, is_transient, is_url, open_filesystem, redact

_BATCH_VALUES = 2**18
_FEWEST_COLUMNS = 4
_BUFFER_BYTES = 2**16  # with a buffer, a large column is not read into memory whole
_ID_BATCH_BYTES = 2**22
_ID_BATCH_ROWS = 2**13  # a dictionary's values are longer than their stored size suggests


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


@contextmanager
def _opened(location: str) -> Iterator[pq.ParquetFile]:
    filesystem, path = open_filesystem(location) if is_url(location) else (None, location)
    try:
        with (
            filesystem.open(path, "rb") if filesystem else pa.OSFile(path) as raw,
            pq.ParquetFile(
                raw, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            ) as file,
        ):
            yield file
    except (pa.ArrowException, OSError) as error:
        raise_unless_damage(error, location)
        raise InputError(f"{redact(location)} is not sound Parquet: {error}") from None


class ParquetArray(Array):
    """Some columns of consecutive row groups. `columns` gives the length of each list column."""

    starts: tuple[list[int], list[int]]

    def __init__(self, footers: list[Footer], columns: dict[str, int | None]) -> None:
        self.groups = [group for footer in footers for group in footer.groups]
        self.columns, self.dtype = columns, _dtype(footers, list(columns))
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


def _column(footers: list[Footer], name: str, most: int = _ID_BATCH_ROWS) -> Iterator[pa.Array]:
    """A column from start to end, in batches of at most `most` rows and a few megabytes."""
    for footer in footers:
        with footer.open() as file:
            for group in footer.groups:
                size = min(most, _batch_rows(group))
                for _, batch in _batches(file, group, {name: None}, range(group.size), size):
                    yield batch.column(name)


def _batch_rows(group: RowGroup) -> int:
    return min(_ID_BATCH_ROWS, _ID_BATCH_BYTES * group.size // max(1, group.stored_bytes) + 1)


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


def _kept(footers: list[Footer], name: str) -> Column:
    parts = [
        (group.size, None if stored is None else GroupColumn(group, name, stored))
        for footer in footers
        for stored in [footer.types.get(name)]
        for group in footer.groups
    ]
    return kept.JoinedColumn(parts, name)


def open_parquet(location: str, files: list[str], options: ReadOptions) -> DenseSource:
    if not files:
        raise InputError(f"{options.name} holds no Parquet files.")
    with ThreadPoolExecutor(16) as pool:
        footers = (pool.map if is_url(files[0]) else map)(_read_footer, files)
        parts = list(zip(footers, partition_keys(location, files), strict=True))
    return open_footers(parts, options, None if files == [location] else files)


def open_footers(
    parts: list[tuple[Footer, dict[str, Any]]],
    options: ReadOptions,
    files: list[str] | None = None,
    copied: list[str] | None = None,
) -> DenseSource:
    """Each part comes with its partition keys. `copied` are the columns of a temporary copy."""
    if not (parts := [(footer, keys) for footer, keys in parts if footer.groups]):
        raise EmptyError(f"{options.name} has no rows.")
    footers = [footer for footer, _ in parts]
    stored = copied or [name for name in footers[0].types if name not in footers[0].implied]
    options = replace(options, unnamed=table.are_positions(stored))
    for footer, keys in parts:
        for name, value in keys.items():
            if name not in footer.types:
                known = {int: pa.int64(), str: pa.string()}
                footer.imply(name, known.get(type(value), pa.null()), value)
    types = _unified(footers)
    roles = _roles(footers, types, stored, options)
    notes = _add_absent_columns(footers, types, roles)
    lengths = {n: _length(footers, roles.names[n]) for n in roles.vectors}
    rows = ParquetArray(footers, {roles.names[n]: lengths.get(n) for n in roles.features})
    ids = None if roles.id is None else _ids(footers, roles.names[roles.id], options)
    weights: Any = None
    if roles.weights is not None:
        weights = ParquetArray(footers, {roles.names[roles.weights]: None})
    arrays: list[Array] = [rows]
    row_bytes = rows.shape[1] * rows.dtype.itemsize
    travels = copied and rows.shape[0] * row_bytes <= options.buffer_bytes  # with the tasks
    if travels or not options.fits_in_block(rows.longest * row_bytes):
        arrays = list(rows.spilled(options))
        weights = weights and next(weights.spilled(options))
    source = table.table_source(roles, options, *arrays, lengths=lengths, ids=ids, weights=weights)
    source.known_notes += notes
    source.kept = {name: _kept(footers, name) for name in options.kept_among(types)}
    if files:
        sizes = {redact(f.location): sum(group.size for group in f.groups) for f in footers}
        shapes = [(sizes.get(redact(file), 0),) for file in files]
        listed = Files(list(map(redact, files)), shapes, source.shape, 0, _no_grid)
        source.description = replace(source.description, files=listed)
    return source


def _no_grid(n: int) -> InputDescription:
    return InputDescription()


def _read_footer(location: str) -> Footer:
    opener = partial(_opened, location)
    with opener() as file:
        schema = file.schema_arrow
        implied: dict[str, tuple[pa.DataType, Any]] = {}
        stored = [file.metadata.row_group(n) for n in range(file.num_row_groups)]
        firsts = list(accumulate((group.num_rows for group in stored), initial=0))
        groups = [
            RowGroup(location, opener, n, firsts[n], group.num_rows, group.total_byte_size, implied)
            for n, group in enumerate(stored)
            if group.num_rows
        ]
        nullable = _nullable_integers(file.schema, stored)
    return footer_of(Footer(location, opener, groups, {}, nullable, implied, [], {}), schema)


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


def _nullable_integers(schema: pq.ParquetSchema, groups: list[pq.RowGroupMetaData]) -> set[str]:
    names = set()
    for n, leaf in enumerate(schema):
        if leaf.max_definition_level and leaf.physical_type.startswith(("INT", "BOOLEAN")):
            nulls = (getattr(group.column(n).statistics, "null_count", None) for group in groups)
            if any(count != 0 for count in nulls):
                names.add(re.sub(r"\.list\.\w+$", "", leaf.path))
    return names


def _unified(footers: list[Footer]) -> dict[str, pa.DataType]:
    """Every file's columns. A writer that has only nulls to go by may give a column any type."""
    found: dict[str, dict[pa.DataType, None]] = {}
    for footer in footers:
        for name, column in footer.types.items():
            found.setdefault(name, {})[column] = None
    types = {}
    for name, (first, *others) in found.items():
        types[name] = first
        if any(first == pa.null() or arrow.kind_of(o) != arrow.kind_of(first) for o in others):
            filled = (f.types[name] for f in footers if name in f.types and not _is_empty(f, name))
            types[name] = next(filled, first)
    return types


def _is_empty(footer: Footer, name: str) -> bool:
    return all(cell in (None, []) for part in _column([footer], name) for cell in part.to_pylist())


def _roles(
    footers: list[Footer], types: dict[str, pa.DataType], stored: list[str], options: ReadOptions
) -> table.Roles:
    """As in PyArrow, the first file says which columns a table has. The others can be named."""
    names, saved = list(types), footers[0].pandas_types
    kinds = [
        table.OTHER if saved.get(name, "").startswith("period") else arrow.kind_of(column)
        for name, column in types.items()
    ]
    labels = {name for footer in footers for name in footer.index}
    everywhere = {name for name in labels if all(name in footer.types for footer in footers)}
    index = [n for n, name in enumerate(names) if name in everywhere]
    default = {name for name in stored if saved.get(name) != "category"} - labels
    keys = {n for n, name in enumerate(names) if name not in default}

    def batches(position: int, most: int = _ID_BATCH_ROWS) -> Iterator[pa.Array]:
        name = names[position]
        return _column([footer for footer in footers if name in footer.types], name, most)

    def head(position: int, count: int) -> list[Any]:
        if not (kinds[position] == table.NUMBER or arrow.may_hold_numbers(types[names[position]])):
            return []
        parts = (part for part in batches(position) if part.null_count < len(part))
        return list(islice((c.as_py() for part in parts for c in part if c.is_valid), count))

    def is_id(position: int) -> bool:
        return table.IdCheck(map(arrow.present_values, batches(position))).passed()

    roles = table.assign_roles(names, kinds, options, head, is_id, index, keys)
    if not roles.chosen and not roles.vectors:
        for n in roles.left_out:
            if n not in keys and arrow.is_text(types[names[n]]):
                cells = chain.from_iterable(p.to_pylist() for p in batches(n, table.PEEKED_ROWS))
                table.check_left_out(names[n], list(islice(cells, table.PEEKED_ROWS)), options)
    return roles


def _add_absent_columns(
    footers: list[Footer], types: dict[str, pa.DataType], roles: table.Roles
) -> tuple[str, ...]:
    """Give each file the columns in use, with nulls for those it lacks. Returns what to say."""
    notes = {}
    for n in (n for n in (*roles.features, roles.weights, roles.id) if n is not None):
        name = roles.names[n]
        for footer in footers:
            if (column := footer.types.get(name)) is types[name]:
                continue
            where = redact(footer.location)
            if column is None:
                if not roles.chosen or n not in roles.features:
                    raise InputError(f"{where} lacks the column {name!r}.")
                notes[name] = f"Column {name!r} is missing in some files, such as {where}."
            elif n == roles.id or arrow.kind_of(column) == arrow.kind_of(types[name]):
                continue
            elif not _is_empty(footer, name):
                raise InputError(
                    f"Column {name!r} is {column} in {where}, but {types[name]} in an earlier file."
                )
            footer.imply(name, types[name], None)
    names = (roles.names[n] for n in roles.left_out)
    if later := [name for name in names if name not in footers[0].types]:
        notes[""] = f"Only later files have {listing(later)}: left out, unless in --columns."
    return tuple(notes.values())


def _dtype(footers: list[Footer], names: list[str]) -> np.dtype:
    found = {footer.types[name] for footer in footers for name in names}
    nullable = any(not footer.nullable.isdisjoint(names) for footer in footers)
    return table.common_dtype([arrow.dtype_of(column) for column in found], nullable=nullable)


def _ids(footers: list[Footer], name: str, options: ReadOptions) -> Array:
    whole = all(pa.types.is_integer(f.types[name]) and name not in f.nullable for f in footers)
    saved = footers[0].pandas_types.get(name, "")
    dtype = _dtype(footers, [name]) if whole and not saved.startswith("period") else np.dtype("O")
    size = sum(group.size for footer in footers for group in footer.groups)
    return LazySpill(partial(_id_batches, footers, name, saved, dtype), size, dtype, options)


def _id_batches(footers: list[Footer], name: str, saved: str, dtype: np.dtype) -> Iterator[Any]:
    for column in _column(footers, name):
        yield arrow.as_text(column, saved) if dtype.kind == "O" else arrow.numbers(column, dtype)


def _length(footers: list[Footer], name: str) -> int:
    for column in _column(footers, name, 16):
        if length := arrow.first_length(column):
            return length
    raise InputError(f"Every list in column {name!r} is empty.")
