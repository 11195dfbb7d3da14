"""CSV and TSV files, parsed once into a spill."""

import csv
import lzma
import zlib
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dkm.errors import InputError
from dkm.readers.grids.spill import Spill, TextSpill
from dkm.readers.request import Request
from dkm.readers.rows.dense import DenseSource
from dkm.readers.tables.buffers import strings
from dkm.readers.tables.numerals import DecimalMarks, Survey, matches, parse, tidy
from dkm.readers.tables.table import NUMBER, OTHER, Roles, assign_roles, table_source
from dkm.readers.tables.text_file import RestartError, TextFile

_SERIAL_DATE = r"^(3[6-9]|4\d)\d{3}$"  # days from 1900 to between 1998 and 2036
_WITH_UNIT = r"^[+-]?\d[\d.,]* ?[\pL°][\pL°/]{0,5}[23]?$"
_TOTAL = r"(?i)^\W*(grand )?(totals?|totale|totaal|sum|summe|somme|gesamt)\W*$"


class Parser:
    """Turns batches of text into spills of features, weights and IDs."""

    def __init__(self, file: TextFile, roles: Roles, marks: DecimalMarks, request: Request) -> None:
        self.file, self.roles, self.marks, self.request = file, roles, marks, request
        self.columns = roles.features + ([] if roles.weights is None else [roles.weights])
        self.rows = Spill(request, np.float64, (len(roles.features),))
        self.weights = Spill(request, np.float64, share=4)
        self.ids = TextSpill(request)
        self.seen, self.sums = 0, np.zeros(len(roles.features))
        self.remarks: list[str] = []
        self.doubt = ""  # the first cell with two readings, which a later cell may settle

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
            if not mark and not self.doubt and (marked := matches(cells, "[.,]")).any():
                self.doubt = self._cell(cells, int(marked.argmax()), group)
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
            self.remarks.append("The last row holds totals, and is left out.")
            return True
        if sums.all() and len(sums) > 1 and self.seen > 10:
            raise InputError(
                f"The last row of {self.request.name} is the sum of the rows above it. If it holds "
                "totals, delete it; if it is data, move it up."
            )
        return False

    def finish(self) -> DenseSource:
        if self.doubt:
            raise InputError(
                f"{self.doubt}, and nothing in the file tells a decimal mark from a thousands "
                "separator. Save it with decimal points and no thousands separators."
            )
        rows, ids, weights = self.rows.finish(), self.ids.finish(), self.weights.finish()
        source = table_source(self.roles, self.request, rows, ids=ids, weights=weights)
        layout = self.file.layout
        if layout.titles:
            self.remarks.append(f"{layout.titles} line(s) of titles or units are left out.")
        if not layout.has_header:
            self.remarks.append("The first row is read as data, not as a header.")
        elif Survey(strings(layout.names), 1).number.any():
            self.remarks.append("The first row is read as a header, not as data.")
        source.remarks += tuple(self.remarks)
        return source


def open_text(location: str, request: Request) -> DenseSource:
    try:
        file = TextFile(location, request)
        request = replace(request, any_case=True, unnamed=not file.layout.has_header)
        marks = DecimalMarks(len(file.layout.names), file.layout.separator)
        late: set[int] = set()  # columns of numbers that begin empty
        while True:
            with suppress(RestartError):
                return _parse(file, request, marks, late)
    except UnicodeError:
        raise InputError(f"{request.name} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except (EOFError, zlib.error, lzma.LZMAError, csv.Error) as error:
        raise InputError(f"{request.name} is damaged: {error}") from None


def _parse(file: TextFile, request: Request, marks: DecimalMarks, late: set[int]) -> DenseSource:
    with closing(file.batches()) as batches:
        if (first := next(batches, None)) is None:
            raise InputError(f"{request.name} has a header and no rows.")
        count = max(100, 2**17 // first[0].num_columns)
        survey = Survey(pa.concat_arrays(first[0][:count].columns), first[0].num_columns)
        numeric = late.union(np.flatnonzero(survey.numeric()).tolist())
        roles = _roles(file.layout.names, first[0], numeric, request)
        blank = [] if roles.chosen else [n for n in roles.left_out if survey.missing[n].all()]
        parser = Parser(file, roles, marks, request)
        parser.remarks += [] if roles.chosen else _doubts(roles, survey)
        for batch, is_last in chain([first], batches):
            begun = {n: cells for n in blank if len(cells := _filled(batch.column(n)))}
            late.update(n for n, cells in begun.items() if Survey(cells, 1).numeric()[0])
            if late - numeric:
                raise RestartError
            blank = [n for n in blank if n not in begun]
            parser.add(batch, last=is_last)
    return parser.finish()


def _filled(cells: pa.Array) -> pa.Array:
    return cells.filter(pc.invert(pc.match_substring_regex(tidy(cells), "^nan$")))


def _doubts(roles: Roles, survey: Survey) -> list[str]:
    """Columns that may have been taken as features, or left out, against the user's intent."""
    filled = ~survey.missing.all(axis=1)
    remarks = []
    for pattern, remark, columns in (
        (_SERIAL_DATE, "could be a spreadsheet's dates. If so, use --columns.", roles.features),
        (_WITH_UNIT, "is left out, since its numbers have units. Remove them.", roles.left_out),
    ):
        alike = (survey.where(pattern) | survey.missing).all(axis=1) & filled
        remarks += [f"Column {roles.names[n]!r} {remark}" for n in columns if alike[n]][:5]
    return remarks


def _roles(names: list[str], batch: pa.RecordBatch, numeric: set[int], request: Request) -> Roles:
    def head(n: int, count: int) -> list[str]:
        return _filled(batch.column(n)[:count]).to_pylist()

    # pandas and R leave the column of row labels without a name.
    index = [0] if not names[0] and len(names) > 1 and head(0, batch.num_rows) else []
    names = [x or ("index" if [n] == index else f"column {n + 1}") for n, x in enumerate(names)]
    asked = {request.spelling(name, names) for name in request.wanted or ()}
    # A column that is asked for is parsed, so that an error can name the cell at fault.
    kinds = [NUMBER if n in numeric or name in asked else OTHER for n, name in enumerate(names)]
    return assign_roles(names, kinds, request, head, index)
