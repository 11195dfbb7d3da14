"""Files of row groups as one table: their columns' types and roles, and their IDs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from dkm.errors import EmptyError, InputError
from dkm.files import Files
from dkm.readers import arrow, kept, table
from dkm.readers.arrays import Array
from dkm.readers.options import ReadOptions, listing
from dkm.readers.row_groups import (
    ID_BATCH_ROWS,
    Footer,
    GroupColumn,
    ParquetArray,
    column_batches,
    dtype_of,
)
from dkm.readers.rows import DenseSource
from dkm.readers.spill import LazySpill
from dkm.source import Column, InputDescription
from dkm.storage.location import redact


def _kept(footers: list[Footer], name: str) -> Column:
    parts = [
        (group.size, None if stored is None else GroupColumn(group, name, stored))
        for footer in footers
        for stored in [footer.types.get(name)]
        for group in footer.groups
    ]
    return kept.JoinedColumn(parts, name)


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
    types |= _blank_features(types, options)
    roles = _roles(footers, types, stored, options)
    notes = _add_absent_columns(footers, types, roles)
    lengths = {n: _length(footers, roles.names[n], options) for n in roles.vectors}
    rows = ParquetArray(footers, {roles.names[n]: lengths.get(n) for n in roles.features})
    ids = None if roles.id is None else _ids(footers, roles.names[roles.id], options)
    weights: Any = None
    if roles.weights is not None:
        weights = ParquetArray(footers, {roles.names[roles.weights]: None})
    arrays: list[Array] = [rows]
    row_bytes = rows.shape[1] * rows.dtype.itemsize
    travels = copied and rows.shape[0] * row_bytes <= options.buffer_bytes  # with the tasks
    if travels or not options.fits_in_block(rows.longest * row_bytes):
        arrays = list(rows.spilled(options)) or arrays  # metadata has no features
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


def _blank_features(types: dict[str, pa.DataType], options: ReadOptions) -> dict[str, pa.DataType]:
    """Types for columns of nulls alone, which the model or the other files have as features."""
    if not (options.features or options.one_of_many):
        return {}
    wanted = dict.fromkeys(table.list_lengths(options.features), pa.list_(pa.float32()))
    wanted |= dict.fromkeys(options.wanted or (), pa.float32())
    return {name: column for name, column in wanted.items() if types.get(name) == pa.null()}


def _is_empty(footer: Footer, name: str) -> bool:
    return all(
        cell in (None, []) for part in column_batches([footer], name) for cell in part.to_pylist()
    )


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

    def batches(position: int, most: int = ID_BATCH_ROWS) -> Iterator[pa.Array]:
        name = names[position]
        return column_batches([footer for footer in footers if name in footer.types], name, most)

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


def _ids(footers: list[Footer], name: str, options: ReadOptions) -> Array:
    whole = all(pa.types.is_integer(f.types[name]) and name not in f.nullable for f in footers)
    saved = footers[0].pandas_types.get(name, "")
    dtype = dtype_of(footers, [name]) if whole and not saved.startswith("period") else np.dtype("O")
    size = sum(group.size for footer in footers for group in footer.groups)
    return LazySpill(partial(_id_batches, footers, name, saved, dtype), size, dtype, options)


def _id_batches(footers: list[Footer], name: str, saved: str, dtype: np.dtype) -> Iterator[Any]:
    for column in column_batches(footers, name):
        yield arrow.as_text(column, saved) if dtype.kind == "O" else arrow.numbers(column, dtype)


def _length(footers: list[Footer], name: str, options: ReadOptions) -> int:
    for column in column_batches(footers, name, 16):
        if length := arrow.first_length(column):
            return length
    if length := table.list_lengths(options.features).get(name):
        return length
    raise InputError(f"Every list in column {name!r} is empty.")
