"""A CSV or TSV file as batches of text cells."""

import csv
import io
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.csv

from dkm.errors import InputError
from dkm.readers.request import Request
from dkm.readers.tables.text_layout import Layout
from dkm.storage.location import open_filesystem

_LONGEST_BLOCK = 2**26
_NO_DATA = " \t`\x1a"  # blanks, a Markdown fence, and the mark with which DOS ends a file


class RestartError(Exception):
    """Something far down a file changes how it must be read."""


class _Cleaned:
    closed = False  # PyArrow asks

    def __init__(self, file: io.TextIOWrapper, layout: Layout) -> None:
        self.file, self.layout, self.rest = file, layout, b""

    def read(self, size: int) -> bytes:
        while len(self.rest) < size and (text := self.file.read(size) + self.file.readline()):
            self.rest += self.layout.clean(text).encode()
        block, self.rest = self.rest[:size], self.rest[size:]
        return block


class TextFile:
    def __init__(self, location: str, request: Request) -> None:
        self.location, self.name = location, request.name
        with self._open() as file:
            head = [*islice(file, 20), *file.readlines(2**16)]
        self.block = min(max(2**20, 16 * max(map(len, head), default=0)), _LONGEST_BLOCK)
        self.layout = Layout("".join(head), ".txt" in location[-8:].lower(), request)

    def _open(self) -> io.TextIOWrapper:
        filesystem, path = open_filesystem(self.location)
        return io.TextIOWrapper(filesystem.open(path, "rb", compression="infer"), "utf-8-sig")

    def batches(self) -> Generator[tuple[pa.RecordBatch, bool], None, None]:
        """Each with whether it is the last. A thread cuts the next into cells meanwhile."""
        filled = (batch for batch in self._split() if batch.num_rows)
        with ThreadPoolExecutor(1) as pool:
            batch = next(filled, None)
            coming = pool.submit(next, filled, None)
            while batch is not None:
                following, coming = coming.result(), pool.submit(next, filled, None)
                yield batch, following is None
                batch = following

    def _split(self) -> Iterator[pa.RecordBatch]:
        layout, ragged = self.layout, []
        keys = [str(n) for n in range(len(layout.names))]

        def on_ragged(row: Any) -> str:
            if row.text.strip(layout.separator + _NO_DATA) and not row.text.startswith("# "):
                ragged.append(row)
            return "error" if ragged else "skip"

        read = pyarrow.csv.ReadOptions(use_threads=False, block_size=self.block, column_names=keys)
        parse = pyarrow.csv.ParseOptions(delimiter=layout.separator, newlines_in_values=True)
        read.skip_rows, parse.invalid_row_handler = layout.skipped_lines, on_ragged
        convert = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string()))
        with self._open() as file:
            text = _Cleaned(file, layout) if layout.is_numeric or layout.is_aligned else file.buffer
            try:
                yield from pyarrow.csv.open_csv(text, read, parse, convert)
            except pa.ArrowInvalid as error:
                self._adapt(str(error), ragged[0] if ragged else None)
                raise RestartError from None

    def _adapt(self, error: str, row: Any) -> None:
        """To a row that is longer than a block, or the first that is aligned."""
        if "invalid UTF8" in error:
            raise UnicodeError
        if "straddl" in error and self.block < _LONGEST_BLOCK:
            self.block = min(8 * self.block, _LONGEST_BLOCK)
        elif row is None:
            cause = "a quote never closes, or a row is over 64 MB" if "straddl" in error else error
            raise InputError(f"Cannot read {self.name}: {cause}.")
        elif self.layout.is_aligned or len(self.layout.cells(row.text)) != row.expected_columns:
            raise InputError(
                f"Row {row.number} of {self.name} has {row.actual_columns} field(s) where the "
                f"others have {row.expected_columns}: {row.text[:80]!r}."
            )
        else:
            self.layout.is_aligned = True

    def place(self, row: int, column: str) -> str:
        """A cell, by its row of data from 0, in words that let a user find it."""
        layout = self.layout
        with self._open() as file:
            text = map(layout.clean, islice(file, layout.skipped_lines, 10**6))
            reader = csv.reader(text, delimiter=layout.separator)
            lines = (reader.line_num for cells in reader if len(cells) == len(layout.names))
            line = next(islice(lines, row, None), None)
        where = "" if line is None else f" (line {line + layout.skipped_lines})"
        return f"In {self.name}, data row {row + 1}{where} of column {column!r}"
