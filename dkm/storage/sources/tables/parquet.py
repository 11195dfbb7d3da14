"""Parquet files, alone or as a folder. Workers read their own row groups."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dkm.errors import InputError
from dkm.storage.boxes import Box, extent, pieces, touched, within
from dkm.storage.location import is_url, open_filesystem, redact
from dkm.storage.sources.grids.grid import Grid, changed
from dkm.storage.sources.grids.spill import Spill
from dkm.storage.sources.request import Request
from dkm.storage.sources.rows.dense import DenseSource
from dkm.storage.sources.tables import arrow, table

_BATCH_VALUES = 2**18
_FEWEST_COLUMNS = 4
_BUFFER_BYTES = 2**16  # with a buffer, a large column is not read into memory whole
_PEEKED_ROWS = 1000


class RowGroup(NamedTuple):
    location: str
    number: int
    first: int  # the number of its first row within its file
    size: int

    def fill(self, out: np.ndarray, batch: Any, columns: dict[str, int | None], row: int) -> None:
        arrow.fill_columns(out, batch, columns, self.first + row, redact(self.location))


@dataclass(frozen=True)
class Footer:
    location: str
    groups: list[RowGroup]  # those that have rows
    types: dict[str, pa.DataType]
    nullable: set[str]  # columns of integers that have nulls, or do not say


@contextmanager
def _opened(location: str) -> Iterator[pq.ParquetFile]:
    filesystem, path = open_filesystem(location)
    try:
        with (
            filesystem.open(path, "rb") if is_url(location) else pa.OSFile(path) as raw,
            pq.ParquetFile(
                raw, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            ) as file,
        ):
            yield file
    except FileNotFoundError:
        raise InputError(f"{redact(location)} does not exist.") from None
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise InputError(f"{redact(location)} is not sound Parquet: {error}") from None


class Columns(Grid):
    """Some columns of a run of row groups: rows of features, or one column of IDs or weights."""

    starts: tuple[Any, ...]

    def __init__(
        self, footers: list[Footer], columns: dict[str, int | None], dtype: np.dtype, *, flat: bool
    ) -> None:
        self.groups = [group for footer in footers for group in footer.groups]
        self.columns, self.dtype = columns, dtype
        self.width = table.width_of(columns)
        *starts, count = accumulate((group.size for group in self.groups), initial=0)
        self.shape = (count,) if flat else (count, self.width)
        self.starts = (starts,) if flat else (starts, [0])
        self.longest = max(group.size for group in self.groups)

        # The reader holds a few pages of each column that it reads, so it takes a few at a time.
        step = max(_FEWEST_COLUMNS, _BATCH_VALUES // self.longest)
        items = list(columns.items())
        self.bundles = [dict(items[n : n + step]) for n in range(0, len(items), step)]

    def read(self, box: Box) -> np.ndarray:
        order: Any = "C" if any(self.columns.values()) else "F"
        out = np.empty((extent(box)[0], self.width), self.dtype, order)
        for (n,), (part,) in pieces(box[:1], self.starts[:1]):
            first = self.starts[0][n]
            wanted = range(part.start - first, part.stop - first)
            self._read_group(self.groups[n], wanted, out[within((part,), box[:1])])
        return out[:, 0] if len(box) == 1 else out[:, box[1]]

    def _read_group(self, group: RowGroup, wanted: range, out: np.ndarray) -> None:
        with _opened(group.location) as file:
            for bundle in self.bundles:
                target, out = np.hsplit(out, [table.width_of(bundle)])
                for row, batch in _batches(file, group, bundle, wanted):
                    group.fill(target[row - wanted.start :][: len(batch)], batch, bundle, row)

    def spilled(self, request: Request) -> list[Grid]:
        """A row group can only be read from its start, so one that is too large is copied."""
        return [self._spill(bundle, request) for bundle in self.bundles]

    def _spill(self, bundle: dict[str, int | None], request: Request) -> Grid:
        width = table.width_of(bundle)
        row_shape = () if len(self.shape) == 1 else (width,)
        spill = Spill(request, self.dtype, row_shape, share=len(self.bundles))
        for group in self.groups:
            with _opened(group.location) as file:
                for row, batch in _batches(file, group, bundle, range(group.size)):
                    out = np.empty((len(batch), width), self.dtype)
                    group.fill(out, batch, bundle, row)
                    spill.append(out)
        return spill.finish()

    def restrict(self, box: Box) -> Self:
        span = touched(self.starts[0], box[0])
        kept = slice(span.start, span.stop)
        return changed(
            self, groups=self.groups[kept], starts=(self.starts[0][kept], *self.starts[1:])
        )


def _batches(
    file: pq.ParquetFile, group: RowGroup, columns: dict[str, int | None], wanted: range
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """The wanted rows of a row group, each batch with the number of its first."""
    size = max(1, _BATCH_VALUES // table.width_of(columns))
    row = 0
    for batch in file.iter_batches(size, [group.number], list(columns), use_threads=False):
        start = max(row, wanted.start)
        if start < row + len(batch):
            yield start, batch[start - row : wanted.stop - row]
        row += len(batch)
        if row >= wanted.stop:
            return


def find_files(location: str) -> list[str]:
    """The Parquet files in a folder or matching a pattern, with part.2 before part.10."""
    filesystem, path = open_filesystem(location)
    is_pattern = "*" in path and not filesystem.exists(path)
    if not is_pattern and not filesystem.isdir(path):
        return [location]
    root = path.partition("*")[0].rpartition("/")[0] if is_pattern else path
    found = [
        file
        for file in (filesystem.glob(path) if is_pattern else filesystem.find(path))
        if not re.search("/[._]", file[len(root) :])  # _SUCCESS, _metadata, checksums
    ]
    named = [file for file in found if file.lower().endswith((".parquet", ".parq", ".pq"))]
    files = named or (found if path.lower().endswith(".parquet") else [])
    files.sort(key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(30), file))
    return [filesystem.unstrip_protocol(file) if is_url(location) else file for file in files]


def open_parquet(files: list[str], request: Request) -> DenseSource:
    if not files:
        raise InputError(f"{request.name} holds no Parquet files.")
    with ThreadPoolExecutor(16 if is_url(files[0]) else 1) as pool:
        footers = [footer for footer in pool.map(_read_footer, files) if footer.groups]
    if not footers:
        raise InputError(f"{request.name} has no rows.")
    request = replace(request, unnamed=table.are_positions(list(footers[0].types)))
    roles = _roles(footers, request)
    lengths = {
        position: _length(footers, roles.names[position])
        for position in roles.features
        if arrow.kind_of(footers[0].types[roles.names[position]]) == table.VECTOR
    }
    columns = {roles.names[position]: lengths.get(position) for position in roles.features}
    rows = Columns(footers, columns, _dtype(footers, list(columns)), flat=False)
    ids = None if roles.id is None else _ids(footers, roles.names[roles.id])
    weights: Any = None
    if roles.weights is not None:
        name = roles.names[roles.weights]
        weights = Columns(footers, {name: None}, _dtype(footers, [name]), flat=True)
    grids: list[Grid] = [rows]
    if not request.holds(rows.longest * rows.width * rows.dtype.itemsize):
        grids = rows.spilled(request)
        weights = weights and weights.spilled(request)[0]
    return table.table_source(roles, request, *grids, lengths=lengths, ids=ids, weights=weights)


def _read_footer(location: str) -> Footer:
    with _opened(location) as file:
        sizes = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
        firsts = list(accumulate(sizes, initial=0))
        groups = [RowGroup(location, n, firsts[n], size) for n, size in enumerate(sizes) if size]
        types = {column.name: column.type for column in file.schema_arrow}
        return Footer(location, groups, types, _nullable_integers(file))


def _nullable_integers(file: pq.ParquetFile) -> set[str]:
    groups = [file.metadata.row_group(n) for n in range(file.num_row_groups)]
    names = set()
    for n, leaf in enumerate(file.schema):
        if leaf.max_definition_level and leaf.physical_type.startswith(("INT", "BOOLEAN")):
            nulls = (getattr(group.column(n).statistics, "null_count", None) for group in groups)
            if any(count != 0 for count in nulls):
                names.add(re.sub(r"\.list\.\w+$", "", leaf.path))
    return names


def _roles(footers: list[Footer], request: Request) -> table.Roles:
    types = footers[0].types
    names = list(types)
    with _opened(footers[0].location) as file:
        saved = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        index = [names.index(name) for name in saved if isinstance(name, str) and name in types]
        roles = table.assign_roles(
            names, [arrow.kind_of(t) for t in types.values()], request, index
        )
        texts = [n for n in roles.left_out if arrow.is_text(types[names[n]]) and n not in index]
        if (
            texts
            and not roles.chosen
            and arrow.kind_of(types[names[roles.features[0]]]) != table.VECTOR
        ):
            head = next(file.iter_batches(_PEEKED_ROWS, columns=[names[n] for n in texts]))
            arrow.check_left_out(roles, {n: head[names[n]].to_pylist() for n in texts}, request)
    return roles


def _types(footers: list[Footer], name: str) -> list[pa.DataType]:
    for footer in footers:
        if name not in footer.types:
            raise InputError(f"{redact(footer.location)} lacks the column {name!r}.")
    return [footer.types[name] for footer in footers]


def _dtype(footers: list[Footer], names: list[str]) -> np.dtype:
    found = set()
    for name in names:
        types = _types(footers, name)
        for footer, column in zip(footers, types, strict=True):
            if column != types[0] and arrow.kind_of(column) != arrow.kind_of(types[0]):
                raise InputError(
                    f"Column {name!r} is {column} in {redact(footer.location)}, but {types[0]} in "
                    f"{redact(footers[0].location)}."
                )
        found.update(types)
    nullable = any(not footer.nullable.isdisjoint(names) for footer in footers)
    return table.common_dtype([arrow.dtype_of(column) for column in found], nullable=nullable)


def _ids(footers: list[Footer], name: str) -> Columns:
    types = set(_types(footers, name))
    whole = all(map(pa.types.is_integer, types)) and not any(name in f.nullable for f in footers)
    dtype = _dtype(footers, [name]) if whole else np.dtype(object)
    return Columns(footers, {name: None}, dtype, flat=True)


def _length(footers: list[Footer], name: str) -> int:
    for footer in footers:
        with _opened(footer.location) as file:
            for batch in file.iter_batches(16, columns=[name]):
                if length := arrow.first_length(batch.column(0)):
                    return length
    raise InputError(f"Every list in column {name!r} is empty.")
