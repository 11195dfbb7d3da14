"""`--table`: the labels of a finished result as Parquet or CSV, one row per input row, streamed."""

import io
import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import zarr

from dkm.boxes import split_in_order, whole
from dkm.errors import InputError
from dkm.files import Files
from dkm.monitor import count_rows, counting
from dkm.source import Source
from dkm.storage.arrays import get_array
from dkm.storage.extras import Extra, Finished
from dkm.storage.location import is_transient
from dkm.storage.paths import StoragePath
from dkm.storage.row_columns import BATCH_ROWS, Kept, RowColumns, check_dates, digest_of, regroup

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
        self._files: Files | None = None
        self._is_csv = suffix == ".csv"

    def fill(self, draft: StoragePath, job: Finished) -> None:
        import pyarrow.csv
        import pyarrow.parquet

        tables = self._tables(job.result, job.options.distances, job.source.kept, self._files)
        first = next(tables)
        writer_type = pyarrow.csv.CSVWriter if self._is_csv else pyarrow.parquet.ParquetWriter
        with (
            draft.open("wb") as file,
            writer_type(file, first.schema) as writer,
            counting(job.source.n_rows),
        ):
            for table in itertools.chain([first], tables):
                writer.write_table(table)
                count_rows(len(table))

    def recipe(self, job: Finished) -> Any:
        files = self._files and [self._files.names, self._files.edges.tolist()]
        return [job.options.distances, digest_of(job.source.kept, job.source.shape), files]

    def check_input(self, source: Source) -> None:
        check_dates(source.description, self.path)
        self._files = source.description.files
        for name, column in source.kept.items():
            if self._is_csv and (pa.types.is_nested(column.type) or "binary" in str(column.type)):
                raise InputError(
                    f"Column {name!r} holds {column.type}, which a CSV file cannot. Leave it out "
                    "of --keep, or write the table as .parquet."
                )

    def recognises(self, result: zarr.Group | None) -> bool:
        """A table of version 0.1.0 has no receipt, but it has just the labels of its result."""
        with suppress(KeyError, ValueError, RuntimeError):  # a damaged result shows nothing
            forms = (None, self._files) if self._files else (None,)
            return result is not None and any(
                self._holds_distances(result, files) is not None for files in forms
            )
        return False

    def suffices(self, job: Finished) -> bool:
        held = None if job.source.kept else self._holds_distances(job.result, self._files)
        return held is not None and (held or not job.options.distances)

    def _tables(
        self, result: zarr.Group, distances: bool, kept: Kept, files: Files | None
    ) -> Iterator[pa.Table]:
        columns = RowColumns(result, kept, files)
        names = columns.names(*("label", "distance")[: 1 + distances])
        arrays = (get_array(result, name) for name in ("labels", "distances")[: 1 + distances])
        readers = [RowReader(array, self._read_rows) for array in arrays]
        batches = (
            [*batch, *(pa.array(each.take(len(batch[0])), from_pandas=True) for each in readers)]
            for batch in columns.batches(whole(columns.shape))
        )
        if self._is_csv:
            names = as_text(pa.array(names)).to_pylist()
            batches = ([as_text(column) for column in batch] for batch in batches)
        return regroup(pa.table(batch, names) for batch in batches)

    def _holds_distances(self, result: zarr.Group, files: Files | None) -> bool | None:
        """Whether the file is the result's table with distances, or without. None if neither."""
        holds = _csv_holds if self._is_csv else _parquet_holds
        for distances in (False, True) if "distances" in result else (False,):
            with self.path.open() as file:
                if holds(file, self._tables(result, distances, {}, files)):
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
        found = regroup(pa.table(batch).cast(first.schema) for batch in batches)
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


def as_text(column: pa.Array) -> pa.Array:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    if not pa.types.is_string(column.type):
        return column
    formula = pc.match_substring_regex(column, _FORMULA)
    risky = pc.and_not(formula, pc.match_substring_regex(column, _NEGATIVE_NUMBER))
    return pc.if_else(risky, pc.binary_join_element_wise("'", column, ""), column)


class RowReader:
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
