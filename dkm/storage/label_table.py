"""`--table`: the labels of a finished result as Parquet or CSV, one row per input row, streamed."""

import io
import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import zarr

from dkm.boxes import extent, split_in_order
from dkm.errors import InputError
from dkm.storage.arrays import get_array, is_text
from dkm.storage.attributes import decode_times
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


class LabelTable:
    def __init__(self, location: str) -> None:
        self.path = StoragePath.at(location)
        self._format = Path(self.path.name).suffix.lower()
        if self._format not in (".csv", ".parquet"):
            raise InputError(f"--table must end in .parquet or .csv, but is {self.path}.")

    def check_replaceable(self, *possible_keys: tuple[str, ...]) -> None:
        """Refuse a path that holds anything but a table of labels with one of these keys."""
        if not self.path.exists():
            return
        if not self.path.is_file() or not any(
            self._has_columns(keys, distances)
            for keys in possible_keys
            for distances in (False, True)
        ):
            raise InputError(
                f"{self.path} already holds something that is not a table of these labels, and "
                "that is never replaced. Choose another --table."
            )

    def write(
        self, group: zarr.Group, distances: bool, overwrite: bool, memory: int | None
    ) -> None:
        """Write the table, unless it is already there."""
        rows = READ_ROWS if memory is None else min(READ_ROWS, memory // _BUDGET_PER_ROW)
        if self.path.exists():
            keys = _stored_keys(group)
            has_distances = self._has_columns(keys, distances=True)
            same = self._holds(self._tables(group, has_distances and "distances" in group, rows))
            if same and (has_distances or not distances):
                return
            if not same and not overwrite:
                raise InputError(f"{self.path} holds other labels. Add --overwrite to replace it.")
        self._write(self._tables(group, distances, rows))

    def _names(self, keys: tuple[str, ...], distances: bool) -> list[str]:
        names = list(keys)
        for name in ("label", "distance") if distances else ("label",):
            while name in names:
                name = f"cluster_{name}"
            names.append(name)
        return _as_text(pa.array(names)).to_pylist() if self._format == ".csv" else names

    def _has_columns(self, keys: tuple[str, ...], distances: bool) -> bool:
        """Whether the file begins as dkm writes it. A user's labels may have the same names."""
        import pyarrow.parquet

        names = self._names(keys, distances)
        with self.path.open() as file:
            if self._format == ".csv":
                header = _as_csv(pa.table([[]] * len(names), names), header=True)
                return file.read(len(header)) == header
            try:
                schema = pyarrow.parquet.read_schema(file)
            except (ValueError, OSError) as error:
                if is_transient(error):
                    raise
                return False
        return (
            schema.names == names and schema.types[len(keys)] == pa.int32() and not schema.metadata
        )

    def _tables(self, group: zarr.Group, distances: bool, read_rows: int) -> Iterator[pa.Table]:
        names = self._names(_stored_keys(group), distances)
        batches = _batches(group, distances, read_rows)
        if self._format == ".csv":
            batches = ([_as_text(column) for column in batch] for batch in batches)
        return _regroup(pa.table(batch, names) for batch in batches)

    def _holds(self, tables: Iterator[pa.Table]) -> bool:
        """Whether the file has just these rows, in whatever row groups."""
        import pyarrow.parquet

        with self.path.open() as file:
            if self._format == ".csv":
                texts = (_as_csv(table, header=not n) for n, table in enumerate(tables))
                return all(file.read(len(text)) == text for text in texts) and not file.read(1)
            first = next(tables)
            stored = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            if stored.schema_arrow.names != first.column_names:
                return False
            batches = stored.iter_batches(min(len(first), 2**12), use_threads=False)
            found = _regroup(pa.table(batch).cast(first.schema) for batch in batches)
            pairs = itertools.zip_longest(itertools.chain([first], tables), found)
            try:
                return all(
                    ours is not None and theirs and ours.equals(theirs) for ours, theirs in pairs
                )
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # keys of another type
                return False

    def _write(self, tables: Iterator[pa.Table]) -> None:
        import pyarrow.csv
        import pyarrow.parquet

        is_csv = self._format == ".csv"
        writer_type = pyarrow.csv.CSVWriter if is_csv else pyarrow.parquet.ParquetWriter
        first = next(tables)
        self.path.parent.make_folder()
        with self.path.replacing() as file, writer_type(file, first.schema) as writer:
            for table in itertools.chain([first], tables):
                writer.write_table(table)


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


def _stored_keys(group: zarr.Group) -> tuple[str, ...]:
    keys: Any = group.attrs["row_keys"]
    return tuple(name for name, _ in keys["columns"])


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
