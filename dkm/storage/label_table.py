"""`--table`: the labels of a finished result as Parquet or CSV, one row per input row, streamed."""

import io
import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import zarr

from dkm.boxes import extent, split_in_order
from dkm.errors import InputError
from dkm.storage.arrays import get_array, is_text
from dkm.storage.attributes import decode_times
from dkm.storage.extras import Extra, Finished
from dkm.storage.location import is_transient
from dkm.storage.paths import StoragePath

# Both are fixed, so that the file's bytes do not depend on the budget.
BATCH_ROWS = 2**16
BATCH_BYTES = 2**21  # of text
READ_ROWS = 2**23
_BUDGET_PER_ROW = 64  # a label and a distance, their copies, and room to spare

# A spreadsheet runs these, quoted or not. A negative number is only a number.
_FORMULA = r"^(\s*[=+\-@＝＋－＠]|[\t\r\n])"
_NEGATIVE_NUMBER = r"^-\d+(\.\d+)?$"


class LabelTable(Extra):
    option = "--table"

    def __init__(self, location: str, memory: int | None = None) -> None:
        super().__init__(location)
        self._read_rows = READ_ROWS if memory is None else min(READ_ROWS, memory // _BUDGET_PER_ROW)
        suffix = Path(self.path.name).suffix.lower()
        if suffix not in (".csv", ".parquet"):
            raise InputError(f"--table must end in .parquet or .csv, but is {self.path}.")
        self._is_csv = suffix == ".csv"

    def fill(self, draft: StoragePath, job: Finished) -> None:
        import pyarrow.csv
        import pyarrow.parquet

        tables = self._tables(job.result, job.options.distances)
        first = next(tables)
        writer_type = pyarrow.csv.CSVWriter if self._is_csv else pyarrow.parquet.ParquetWriter
        with draft.open("wb") as file, writer_type(file, first.schema) as writer:
            for table in itertools.chain([first], tables):
                writer.write_table(table)

    def recipe(self, job: Finished) -> Any:
        return job.options.distances

    def recognises(self, result: zarr.Group | None) -> bool:
        """A table of version 0.1.0 has no receipt, but it has just the labels of its result."""
        with suppress(KeyError, ValueError, RuntimeError):  # a damaged result shows nothing
            return result is not None and self._holds_distances(result) is not None
        return False

    def suffices(self, job: Finished) -> bool:
        held = self._holds_distances(job.result)
        return held is not None and (held or not job.options.distances)

    def _tables(self, result: zarr.Group, distances: bool) -> Iterator[pa.Table]:
        keys: Any = result.attrs["row_keys"]
        names = [name for name, _ in keys["columns"]]
        for name in ("label", "distance") if distances else ("label",):
            while name in names:
                name = f"cluster_{name}"
            names.append(name)
        batches = _batches(result, distances, self._read_rows)
        if self._is_csv:
            names = _as_text(pa.array(names)).to_pylist()
            batches = ([_as_text(column) for column in batch] for batch in batches)
        return _regroup(pa.table(batch, names) for batch in batches)

    def _holds_distances(self, result: zarr.Group) -> bool | None:
        """Whether the file is the result's table with distances, or without. None if neither."""
        holds = _csv_holds if self._is_csv else _parquet_holds
        for distances in (False, True) if "distances" in result else (False,):
            with self.path.open() as file:
                if holds(file, self._tables(result, distances)):
                    return distances
        return None


def _csv_holds(file: IO[bytes], tables: Iterator[pa.Table]) -> bool:
    texts = (_as_csv(table, header=not n) for n, table in enumerate(tables))
    return all(file.read(len(text)) == text for text in texts) and not file.read(1)


def _parquet_holds(file: IO[bytes], tables: Iterator[pa.Table]) -> bool:
    """Whether the file has just these rows, in whatever row groups."""
    import pyarrow.parquet

    first = next(tables)
    try:
        stored = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        if stored.schema_arrow.names != first.column_names or stored.schema_arrow.metadata:
            return False
        batches = stored.iter_batches(min(len(first), 2**12), use_threads=False)
        found = _regroup(pa.table(batch).cast(first.schema) for batch in batches)
        pairs = itertools.zip_longest(itertools.chain([first], tables), found)
        return all(ours is not None and theirs and ours.equals(theirs) for ours, theirs in pairs)
    except (ValueError, OSError, pa.ArrowNotImplementedError) as error:  # not such a table
        if is_transient(error):
            raise
        return False


def _as_csv(table: pa.Table, header: bool) -> bytes:
    import pyarrow.csv

    text = io.BytesIO()
    pyarrow.csv.write_csv(table, text, pyarrow.csv.WriteOptions(include_header=header))
    return text.getvalue()


def _regroup(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The same rows, cut where the rows alone decide: at `BATCH_ROWS` or `BATCH_BYTES`."""
    rest = None
    for table in tables:
        rest = table if rest is None else pa.concat_tables([rest, table])
        ends = np.cumsum(_text_bytes(rest.columns))
        while True:
            count = min(BATCH_ROWS, max(1, int(np.searchsorted(ends, BATCH_BYTES, "right"))))
            if count >= len(rest):
                break
            yield rest[:count].combine_chunks()
            rest, ends = rest[count:], ends[count:] - ends[count - 1]
    if rest is not None:
        yield rest.combine_chunks()


def _text_bytes(columns: list[Any]) -> np.ndarray:
    """The bytes of text in each row."""
    texts = (column for column in columns if pa.types.is_string(column.type))
    lengths = (pc.binary_length(text).fill_null(0).to_numpy() for text in texts)
    return sum(lengths, np.zeros(len(columns[0]), np.int64))


def _as_text(column: pa.Array) -> pa.Array:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    if not pa.types.is_string(column.type):
        return column
    formula = pc.match_substring_regex(column, _FORMULA)
    risky = pc.and_not(formula, pc.match_substring_regex(column, _NEGATIVE_NUMBER))
    return pc.if_else(risky, pc.binary_join_element_wise("'", column, ""), column)


def _batches(group: zarr.Group, distances: bool, read_rows: int) -> Iterator[list[pa.Array]]:
    names = ("labels", "distances") if distances else ("labels",)
    arrays = [get_array(group, name) for name in names]
    readers = [_RowReader(array, read_rows) for array in arrays]
    keys: Any = group.attrs["row_keys"]
    key_arrays = [name and get_array(group, name) for _, name in keys["columns"]]
    # Long IDs lie in short chunks, and are read one chunk at a time.
    chunks = [array.chunks[0] for array in key_arrays if array is not None and array.nchunks > 1]
    for box in split_in_order(arrays[0].shape, min([BATCH_ROWS, *chunks])):
        count = math.prod(extent(box))
        along = [_key(array, axis) for array, axis in zip(key_arrays, box, strict=True)]
        # In a cube each key is repeated for many rows.
        longest = sum(int(_text_bytes([key]).max()) for key in along) if len(box) > 1 else 0
        step = max(1, BATCH_BYTES // longest) if longest else count
        for start in range(0, count, step):
            rows = np.arange(start, min(count, start + step))
            positions = np.unravel_index(rows, extent(box))
            yield [
                *(key.take(at) for key, at in zip(along, positions, strict=True)),
                *(pa.array(reader.take(len(rows)), from_pandas=True) for reader in readers),
            ]


def _key(coordinate: zarr.Array | None, axis: slice) -> pa.Array:
    if coordinate is None:
        return pa.array(np.arange(axis.start, axis.stop))
    values = decode_times(np.asarray(coordinate[axis]), coordinate.attrs.asdict())
    if is_text(values.dtype):
        return pa.array([str(value) for value in values.tolist()], pa.string())
    return pa.array(values)


class _RowReader:
    """Hands out an array's values in row order, from reads far larger than a batch."""

    def __init__(self, array: zarr.Array, rows: int) -> None:
        self._reads = (
            np.ravel(array[box]) for box in split_in_order(array.shape, max(rows, BATCH_ROWS))
        )
        self._unread = np.empty(0, array.dtype)

    def take(self, count: int) -> np.ndarray:
        while len(self._unread) < count:
            self._unread = np.concatenate([self._unread, next(self._reads)])
        taken, self._unread = self._unread[:count], self._unread[count:]
        return taken
