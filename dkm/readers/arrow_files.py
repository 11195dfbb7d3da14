"""Arrow's files and streams, Feather, and tables that come in batches."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dkm.errors import InputError
from dkm.readers import arrow, table
from dkm.readers.arrays import open_seekable
from dkm.readers.options import ReadOptions
from dkm.readers.refusals import HEAD_BYTES, recognise
from dkm.readers.row_group_table import open_footers
from dkm.readers.row_groups import Footer, RowGroup, footer_of, raise_unless_damage
from dkm.readers.rows import DenseSource
from dkm.readers.spill import SpilledArray, TemporaryFolder
from dkm.storage.location import is_url, open_filesystem, redact

_GROUP_BYTES = 2**22
_MAPPED_BATCHES = 64  # touched pages count against a memory limit, until their map is closed


class Span(NamedTuple):
    """Consecutive record batches, or some rows of one."""

    at: int  # the first batch's number in a file, or its position in a stream; 0 is the start
    skipped: int = 0
    size: int = 0
    replays: bool = False  # a stream has changed a dictionary, so earlier batches bear on these


@dataclass(frozen=True)
class IpcFile:
    """A file, or a stream from `start` on."""

    location: str
    start: int = 0
    folder: TemporaryFolder | None = None  # kept for as long as a copy in it is needed
    is_mapped: bool = False  # any rows and columns can then be read alone, with no copy

    @contextmanager
    def reader(self) -> Iterator["_Reader"]:
        filesystem, path = open_filesystem(self.location)
        name = redact(self.location)
        if self.folder and not self.folder.file.exists():
            raise InputError(f"{name} is not there. {SpilledArray.missing_advice}")
        try:
            new = pa.memory_map if self.is_mapped else pa.OSFile
            with open_seekable(self.location) if is_url(self.location) else new(path) as raw:
                yield _Reader(raw, self.start)
        except (pa.ArrowException, OSError) as error:
            raise_unless_damage(error, self.location)
            known = recognise(name, head := filesystem.cat_file(path, 0, HEAD_BYTES))
            if head.startswith(b"FEA1"):
                raise InputError(f"{name} is Feather version 1. Save it as version 2.") from None
            problem = f"{name} is not a sound Arrow file: {error}"
            raise InputError(known if known and "Arrow" not in known else problem) from None

    def iter_batches(
        self, size: int, spans: list[Span], columns: list[str], use_threads: bool
    ) -> Iterator[pa.RecordBatch]:
        """As a Parquet file gives a row group."""
        (span,), left = spans, spans[0].size
        with self.reader() as reader:
            for _, batch in reader.batches(span, columns):
                batch = batch[span.skipped : span.skipped + left]
                yield from (batch[n : n + size] for n in range(0, len(batch), size))
                if not (left := left - len(batch)):
                    return
            raise pa.ArrowInvalid("it has fewer rows than when it was opened")


class _Reader:
    def __init__(self, raw: Any, start: int) -> None:
        self.raw, self.start = raw, start
        self.is_stream = bool(start) or raw.read(6) != b"ARROW1"
        self.schema = self._open([]).schema

    def _open(self, columns: list[str]) -> Any:
        self.raw.seek(self.start)
        fields = list(map(self.schema.get_field_index, columns)) if columns else []
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        new = pa.ipc.open_stream if self.is_stream else pa.ipc.open_file
        return new(self.raw, options=options, memory_pool=pa.system_memory_pool())  # it hoards less

    def batches(self, span: Span, columns: list[str]) -> Iterator[tuple[Span, pa.RecordBatch]]:
        """From a span's first batch on, each with its own place."""
        at, replays = span.at, span.replays
        columns = columns or self.schema.names[:1]
        # Asked for some columns of a file, PyArrow copies them, even from a map.
        is_whole = isinstance(self.raw, pa.MemoryMappedFile) and not self.is_stream
        reader = self._open([] if is_whole else columns)
        if not self.is_stream:
            for n in range(at, reader.num_record_batches):
                yield Span(n), reader.get_batch(n).select(columns)
            return
        if at and _has_dictionary(self.schema):
            reader.read_next_batch()  # the first dictionaries come before it
            while replays and _has_dictionary(reader.schema) and self.raw.tell() < at:
                reader.read_next_batch()
        if at:
            self.raw.seek(at)
        for batch in reader:
            replays |= bool(reader.stats.num_replaced_dictionaries)
            replays |= bool(reader.stats.num_dictionary_deltas)
            yield Span(at, replays=replays), batch
            at = self.raw.tell()


def _has_dictionary(fields: Iterable[pa.Field]) -> bool:
    return any("dictionary<" in str(getattr(f.type, "storage_type", f.type)) for f in fields)


def _scan(file: IpcFile, columns: list[str]) -> Iterator[tuple[Span, pa.RecordBatch]]:
    start, seen = Span(0), 0
    while True:
        with file.reader() as reader:
            for count, (place, batch) in enumerate(reader.batches(start, columns)):
                if count >= seen:
                    yield place, batch
                if file.is_mapped and count == _MAPPED_BATCHES:
                    start, seen = place, 1
                    break
            else:
                return


def _mapped_if_plain(file: IpcFile) -> IpcFile:
    """A batch that is compressed, or remote, is read whole."""
    if is_url(file.location):
        return file
    with (mapped := replace(file, is_mapped=True)).reader() as reader:
        batches = (batch for _, batch in reader.batches(Span(0), reader.schema.names) if len(batch))
        buffers = (b for batch in islice(batches, 1) for c in batch.columns for b in c.buffers())
        return file if any(buffer.is_mutable for buffer in buffers if buffer) else mapped


def read_footer(file: IpcFile, name: str) -> Footer:
    """Arrow lists neither the sizes of its batches nor their nulls, so this visits each."""
    with file.reader() as reader:
        schema = reader.schema
    if len(set(schema.names)) < len(schema):
        repeated = max(schema.names, key=schema.names.count)
        raise InputError(f"{name} has more than one column called {repeated!r}.")
    file = _mapped_if_plain(file)
    numbers = [f.name for f in schema if arrow.kind_of(f.type) != table.OTHER]
    whole = [key for key in numbers if arrow.dtype_of(schema.field(key).type).kind != "f"]
    opener = partial(nullcontext, file)  # each group has a map of its own
    footer = Footer(name, opener, [], {}, set(), {}, [], {})
    groups, first, room = footer.groups, 0, 0
    for place, batch in _scan(file, numbers) if schema.names else ():
        footer.nullable.update(key for key in whole if _has_gaps(batch.column(key)))
        count, size = len(batch), batch.get_total_buffer_size()
        if count and size < room:
            last, total = groups[-1], groups[-1].size + count
            groups[-1] = last._replace(number=last.number._replace(size=total), size=total)
            room -= size
        elif count:
            step = max(1, _GROUP_BYTES * count // max(1, size)) if file.is_mapped else count
            for n in range(0, count, step):
                span = place._replace(skipped=n, size=(rows := min(step, count - n)))
                groups.append(RowGroup(name, opener, span, first + n, rows, 0, footer.implied))
            room = _GROUP_BYTES - size
        first += count
    footer = footer_of(footer, schema)
    saved = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    for key, feature in saved.get("info", {}).get("features", {}).items():
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            footer.pandas_types[key] = "category"
    return footer


def _has_gaps(column: pa.Array) -> bool:
    if column.null_count or arrow.kind_of(column.type) == table.NUMBER:
        return bool(column.null_count)
    lists = getattr(column, "storage", column)
    return bool(lists.flatten().null_count) or pc.min(pc.list_value_length(lists)).as_py() == 0


def open_arrow(files: list[str], options: ReadOptions) -> DenseSource:
    parts: list[Any] = [(read_footer(IpcFile(file), redact(file)), {}) for file in files]
    return open_footers(parts, options, files if len(files) > 1 else None)


class TemporaryTable:
    """A table that can be read only from start to end, copied as Arrow streams."""

    def __init__(self, options: ReadOptions) -> None:
        self.options, self.folder = options, TemporaryFolder(options.temporary)
        self.footers: list[Footer] = []
        self.end = 0

    def append(self, part: pa.Table, name: str) -> None:
        """Parts may differ in their columns and types."""
        if not len(part):
            return
        stream = pa.BufferOutputStream(pa.system_memory_pool())
        with pa.ipc.new_stream(stream, part.schema) as writer:
            writer.write_table(part)
        self.folder.write(self.end, data := stream.getvalue())
        footer = read_footer(IpcFile(str(self.folder.file), self.end, self.folder), name)
        self.footers.append(footer)
        self.end += len(data)

    def finish(self) -> DenseSource:
        """A part that lacks a column has nulls there."""
        names = list(dict.fromkeys(name for footer in self.footers for name in footer.types))
        first = 0
        for footer in self.footers:
            for name in names:
                if name not in footer.types:
                    footer.imply(name, pa.null(), None)
            footer.groups[:] = [g._replace(first=first + g.first) for g in footer.groups]
            first += sum(group.size for group in footer.groups)
        return open_footers([(footer, {}) for footer in self.footers], self.options, copied=names)


def open_batches(
    batches: Iterable[Any], options: ReadOptions, keys: Collection[str] = ()
) -> DenseSource:
    """Arrow tables or record batches, read once. `keys` are features only if asked for."""
    copy, held, size = TemporaryTable(options), [], 0
    for batch in chain(batches, [None]):
        if batch is not None:
            held.append(pa.table(batch))
            size += held[-1].nbytes
        if held and (batch is None or size > _GROUP_BYTES):
            copy.append(pa.concat_tables(held), options.name)
            held, size = [], 0
    for footer in copy.footers:
        footer.pandas_types.update(dict.fromkeys(keys, "category"))
    return copy.finish()
