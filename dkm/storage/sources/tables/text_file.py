"""A CSV or TSV file as batches of text cells."""

import csv
import io
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.csv

from dkm.errors import InputError
from dkm.storage.location import open_filesystem
from dkm.storage.sources.request import Request
from dkm.storage.sources.tables.text_layout import find_layout

_BLOCK_BYTES = 2**20
_LONGEST_BLOCK = 2**26
_NO_DATA = " \t`\x1a"  # blanks, a Markdown fence, and the mark with which DOS ends a file
_RECOUNTED_ROWS = 10**6  # to name the line of an error


class LongRowError(Exception):
    """A row is longer than a block."""


class TextFile:
    def __init__(self, location: str, request: Request) -> None:
        self.location, self.name = location, request.name
        with self._open() as file:
            head = list(_first_lines(file))
        self.block = min(max(_BLOCK_BYTES, 16 * max(map(len, head), default=0)), _LONGEST_BLOCK)
        separators = ",;\t| " if ".txt" in location[-8:].lower() else ",;\t|"
        self.layout = find_layout("".join(head), separators, request)

    def widen(self) -> None:
        """Make room for a row that was longer than a block."""
        if self.block == _LONGEST_BLOCK:
            raise InputError(
                f"{self.name} has a quote that is never closed, or a row of over 64 MB."
            )
        self.block = min(8 * self.block, _LONGEST_BLOCK)

    def _open(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(self._bytes(), "utf-8-sig", newline="")

    def _bytes(self) -> BinaryIO:
        filesystem, path = open_filesystem(self.location)
        return filesystem.open(path, "rb", compression="infer")

    def batches(self) -> Generator[tuple[pa.RecordBatch, bool], None, None]:
        """The rows of data, as text, each batch with whether it is the last.

        Another thread cuts the next batch into cells while the caller works on this one.
        """
        filled = (batch for batch in self._split() if batch.num_rows)
        with ThreadPoolExecutor(1) as pool:
            batch = next(filled, None)
            coming = pool.submit(next, filled, None)
            while batch is not None:
                following = coming.result()
                coming = pool.submit(next, filled, None)
                yield batch, following is None
                batch = following

    def _split(self) -> Iterator[pa.RecordBatch]:
        layout = self.layout
        ragged = []
        keys = [str(n) for n in range(len(layout.names))]

        def on_ragged(row: Any) -> str:
            if row.text.strip(layout.separator + _NO_DATA):
                ragged.append(row)
            return "error" if ragged else "skip"

        with self._bytes() as file:
            try:
                yield from pyarrow.csv.open_csv(
                    file,
                    pyarrow.csv.ReadOptions(
                        use_threads=False,
                        block_size=self.block,
                        skip_rows=layout.skipped_lines,
                        column_names=keys,
                    ),
                    pyarrow.csv.ParseOptions(
                        delimiter=layout.separator,
                        newlines_in_values=True,
                        invalid_row_handler=on_ragged,
                    ),
                    pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
                )
            except pa.ArrowInvalid as error:
                if "straddl" in str(error):
                    raise LongRowError from None
                if "invalid UTF8" in str(error):
                    raise UnicodeError from None
                if not ragged:
                    raise InputError(f"Cannot read {self.name}: {error}") from None
                row = ragged[0]
                raise InputError(
                    f"Row {row.number} of {self.name} has {row.actual_columns} field(s) where the "
                    f"others have {row.expected_columns}: {row.text[:80]!r}."
                ) from None

    def place(self, row: int) -> str:
        """A row of data, counted from 0, in words that let a user find it."""
        with self._open() as file:
            skipped = self.layout.skipped_lines
            reader = csv.reader(islice(file, skipped, None), delimiter=self.layout.separator)
            lines = (reader.line_num for cells in reader if len(cells) == len(self.layout.names))
            line = next(islice(lines, row, None), None) if row < _RECOUNTED_ROWS else None
        return f"data row {row + 1}" + ("" if line is None else f" (line {line + skipped})")


def _first_lines(file: io.TextIOWrapper) -> Iterator[str]:
    size = 0
    for count, line in enumerate(file):
        yield line
        size += len(line)
        if size > 2**16 and count > 20:
            return
