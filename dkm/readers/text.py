"""CSV and TSV files, cut into batches of cells and parsed once into a temporary copy."""

import csv
import io
import lzma
import zlib
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dkm.errors import EmptyError, InputError
from dkm.readers import table
from dkm.readers.arrow import present_values, strings
from dkm.readers.kept import TextColumn
from dkm.readers.numerals import CellSample, DecimalMarks, matches, parse, tidy
from dkm.readers.options import ReadOptions
from dkm.readers.rows import DenseSource
from dkm.readers.spill import Spill, TextSpill
from dkm.readers.table import NUMBER, OTHER, IdCheck, Roles
from dkm.readers.text_layout import TextLayout
from dkm.storage.location import open_filesystem

_LONGEST_BLOCK = 2**26
_FILLER = " \t`\x1a"  # blanks, a Markdown fence, and the mark with which DOS ends a file
_SERIAL_DATE = r"^(3[6-9]|4\d)\d{3}$"  # days from 1900 to between 1998 and 2036
_WITH_UNIT = r"^[+-]?\d[\d.,]* ?[\pL°][\pL°/]{0,5}[23]?$"
_TOTAL = r"(?i)^\W*(grand )?(totals?|totale|totaal|sum|summe|somme|gesamt)\W*$"


class RestartError(Exception):
    """Something far down a file changes how it must be read."""


class _Cleaned:
    closed = False  # PyArrow asks

    def __init__(self, file: io.TextIOWrapper, layout: TextLayout) -> None:
        self.file, self.layout, self.rest = file, layout, b""

    def read(self, size: int) -> bytes:
        while len(self.rest) < size and (text := self.file.read(size) + self.file.readline()):
            self.rest += self.layout.clean(text).encode()
        block, self.rest = self.rest[:size], self.rest[size:]
        return block


class TextFile:
    def __init__(self, location: str, options: ReadOptions) -> None:
        self.location, self.name = location, options.name
        with self._open() as file:
            head = [*islice(file, 20), *file.readlines(2**16)]
        self.block = min(max(2**20, 16 * max(map(len, head), default=0)), _LONGEST_BLOCK)
        self.layout = TextLayout("".join(head), ".txt" in location[-8:].lower(), options)
        # What a parse has learnt, for the next one after a `RestartError`.
        self.marks = DecimalMarks(len(self.layout.names), self.layout.separator)
        self.late: set[int] = set()  # columns of numbers that begin empty
        self.not_ids: set[int] = set()  # columns that only begin like IDs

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

        def on_ragged(row: pyarrow.csv.InvalidRow) -> str:
            if row.text.strip(layout.separator + _FILLER) and not row.text.startswith("# "):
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

    def _adapt(self, error: str, row: pyarrow.csv.InvalidRow | None) -> None:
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


class TextParser:
    """Turns batches of text into spills of features, weights and IDs."""

    def __init__(self, file: TextFile, roles: Roles, options: ReadOptions) -> None:
        self.file, self.roles, self.marks, self.options = file, roles, file.marks, options
        self.columns = roles.features + ([] if roles.weights is None else [roles.weights])
        self.rows = Spill(options, np.float64, (len(roles.features),))
        self.weights = Spill(options, np.float64, (1,), share=4)
        self.ids = TextSpill(options)
        kept = options.find(options.kept_among(roles.names), roles.names)
        self.kept = {n: TextColumn(options) for n in kept}
        self.seen, self.sums = 0, np.zeros(len(roles.features))
        self.notes: list[str] = []
        self.ambiguous = ""  # the first cell with two readings, which a later cell may settle

    @np.errstate(all="ignore")
    def add(self, batch: pa.RecordBatch, *, last: bool) -> None:
        values = self._numbers(batch)
        self.seen += batch.num_rows
        kept = self._records(batch, values)
        self.sums += np.nansum(features := values[: len(self.sums)], axis=1)
        if last and kept.any():
            row = np.flatnonzero(kept)[-1]
            kept[row] = not self._is_total(batch[row : row + 1], features[:, row])
        if not kept.all():
            values, batch = values[:, kept], batch.filter(pa.array(kept))
        self.rows.append(values[: len(self.sums)].T)
        if self.roles.weights is not None:
            self.weights.append(values[-1])
        if self.roles.id is not None:
            self.ids.append(pc.utf8_trim_whitespace(batch.column(self.roles.id)))
        for n, column in self.kept.items():
            cells = batch.column(n)
            column.append(pc.utf8_trim(cells, " ") if self.file.layout.is_padded else cells)

    def _numbers(self, batch: pa.RecordBatch) -> np.ndarray:
        """(columns, rows). Columns that share a decimal mark are parsed in one go."""
        before = self.marks.of(self.columns)
        self.marks.add(batch, self.columns)
        marks = self.marks.of(self.columns)
        if self.seen and (marks != before).any():
            raise RestartError
        values = np.empty((len(self.columns), batch.num_rows))
        for mark in sorted(set(marks)):
            group = np.flatnonzero(marks == mark).tolist()
            cells = pa.concat_arrays([batch.column(self.columns[n]) for n in group])
            parsed, wrong = parse(cells, mark or ".")
            if wrong is not None:
                raise InputError(
                    f"{self._cell(cells, wrong, group)}, which is not a number like the rest. "
                    "Correct or empty it, or pick other columns with --columns."
                )
            if not mark and not self.ambiguous and (marked := matches(cells, "[.,]")).any():
                self.ambiguous = self._cell(cells, int(marked.argmax()), group)
            values[group] = parsed.reshape(len(group), -1)
        return values

    def _cell(self, cells: pa.Array, at: int, group: list[int]) -> str:
        n, row = divmod(at, len(cells) // len(group))
        place = self.file.place(self.seen + row, self.roles.names[self.columns[group[n]]])
        return f"{place} is {cells[at].as_py()[:60]!r}"

    def _records(self, batch: pa.RecordBatch, values: np.ndarray) -> np.ndarray:
        """Bare separators are an empty row. Among numbers alone, they are a row of gaps."""
        empty = np.isnan(values).all(axis=0)
        if len(self.columns) == batch.num_columns or not empty.any():
            return np.ones(batch.num_rows, bool)
        for column in batch.columns:
            empty &= matches(column, r"^\s*$")
        return ~empty

    def _is_total(self, row: pa.RecordBatch, values: np.ndarray) -> bool:
        sums = np.isclose(2 * values, self.sums, rtol=1e-4, atol=0) & (values != 0)
        if sums.any() and any(matches(cell, _TOTAL)[0] for cell in row.columns):
            self.notes.append("The last row holds totals, and is left out.")
            return True
        if sums.all() and len(sums) > 1 and self.seen > 10:
            raise InputError(
                f"The last row of {self.options.name} is the sum of the rows above it. If it holds "
                "totals, delete it; if it is data, move it up."
            )
        return False

    def finish(self) -> DenseSource:
        if self.ambiguous:
            raise InputError(
                f"{self.ambiguous}, and nothing in the file tells a decimal mark from a thousands "
                "separator. Save it with decimal points and no thousands separators."
            )
        rows, ids, weights = self.rows.finish(), self.ids.finish(), self.weights.finish()
        source = table.table_source(self.roles, self.options, rows, ids=ids, weights=weights)
        mark = "," if "," in self.marks.of(self.columns) else "."
        source.kept = {self.roles.names[n]: column.finish(mark) for n, column in self.kept.items()}
        layout = self.file.layout
        if layout.titles:
            self.notes.append(f"{layout.titles} line(s) of titles or units are left out.")
        if not layout.has_header:
            self.notes.append("The first row is read as data, not as a header.")
        elif CellSample(strings(layout.names), 1).number.any():
            self.notes.append("The first row is read as a header, not as data.")
        source.known_notes += tuple(self.notes)
        return source


def open_text(location: str, options: ReadOptions) -> DenseSource:
    try:
        file = TextFile(location, options)
        options = replace(options, any_case=True, unnamed=not file.layout.has_header)
        while True:
            with suppress(RestartError):
                return _parse(file, options)
    except UnicodeError:
        raise InputError(f"{options.name} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except (EOFError, zlib.error, lzma.LZMAError, csv.Error) as error:
        raise InputError(f"{options.name} is damaged: {error}") from None


def _parse(file: TextFile, options: ReadOptions) -> DenseSource:
    with closing(file.batches()) as batches:
        if (first := next(batches, None)) is None:
            raise EmptyError(f"{options.name} has a header and no rows.")
        count = max(100, 2**17 // first[0].num_columns)
        survey = CellSample(pa.concat_arrays(first[0][:count].columns), first[0].num_columns)
        numeric = file.late.union(np.flatnonzero(survey.numeric()).tolist())
        roles = _roles(file, first[0], numeric, options)
        blank = [] if roles.chosen else [n for n in roles.left_out if survey.missing[n].all()]
        parser = TextParser(file, roles, options)
        parser.notes += [] if roles.chosen else _column_notes(roles, survey)
        checks = {n: IdCheck() for n in roles.likely_ids}
        for batch, is_last in chain([first], batches):
            for n, check in checks.items():
                check.add(present_values(batch.column(n)))
            begun = {n: cells for n in blank if len(cells := _filled(batch.column(n)))}
            file.late.update(n for n, cells in begun.items() if CellSample(cells, 1).numeric()[0])
            if file.late - numeric:
                raise RestartError
            table.refuse_printed_vectors(roles.names, list(begun), options, partial(_head, batch))
            blank = [n for n in blank if n not in begun]
            parser.add(batch, last=is_last)
    if failed := {n for n, check in checks.items() if not check.passed()}:
        file.not_ids |= failed
        raise RestartError
    source, names = parser.finish(), file.layout.names
    last = max(roles.features, default=0)
    blank = [n for n in blank if n < last or (file.layout.has_header and names[n])]
    source.description = replace(source.description, blank=tuple(roles.names[n] for n in blank))
    return source


def _filled(cells: pa.Array) -> pa.Array:
    return cells.filter(pc.invert(pc.match_substring_regex(tidy(cells), "^nan$")))


def _column_notes(roles: Roles, survey: CellSample) -> list[str]:
    """Columns that may have been taken as features, or left out, against the user's intent."""
    filled = ~survey.missing.all(axis=1)
    notes = []
    for pattern, note, columns in (
        (_SERIAL_DATE, "could be a spreadsheet's dates. If so, use --columns.", roles.features),
        (_WITH_UNIT, "is left out, since its numbers have units. Remove them.", roles.left_out),
    ):
        alike = (survey.where(pattern) | survey.missing).all(axis=1) & filled
        notes += [f"Column {roles.names[n]!r} {note}" for n in columns if alike[n]][:5]
    return notes


def _head(batch: pa.RecordBatch, n: int, count: int) -> list[str]:
    cells = batch.column(n)
    return (_filled(cells[:count]) or _filled(cells)[:count]).to_pylist()


def _roles(file: TextFile, batch: pa.RecordBatch, numeric: set[int], options: ReadOptions) -> Roles:
    names, head = file.layout.names, partial(_head, batch)
    # pandas and R leave the column of row labels without a name.
    index = [0] if not names[0] and len(names) > 1 and head(0, batch.num_rows) else []
    names = [x or ("index" if [n] == index else f"column {n + 1}") for n, x in enumerate(names)]
    asked = {options.spelling(name, names) for name in options.wanted or ()}
    # A column that is asked for is parsed, so that an error can name the cell at fault.
    kinds = [NUMBER if n in numeric or name in asked else OTHER for n, name in enumerate(names)]
    return table.assign_roles(names, kinds, options, head, lambda n: n not in file.not_ids, index)
