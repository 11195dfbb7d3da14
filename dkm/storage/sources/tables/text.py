"""CSV and TSV files, parsed once into a spill."""

import csv
import lzma
import zlib
from contextlib import closing
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dkm.errors import InputError
from dkm.storage.sources.grids.spill import Spill, TextSpill
from dkm.storage.sources.request import Request
from dkm.storage.sources.rows.dense import DenseSource
from dkm.storage.sources.tables import numerals
from dkm.storage.sources.tables.numerals import Survey, matches
from dkm.storage.sources.tables.table import NUMBER, OTHER, Roles, assign_roles, table_source
from dkm.storage.sources.tables.text_file import LongRowError, TextFile

_SURVEYED_CELLS = 2**17
_MOST_DOUBTS = 5
_SERIAL_DATE = r"^(3[6-9]|4\d)\d{3}$"  # days from 1900 to between 1998 and 2036
_WITH_UNIT = r"^[+-]?\d[\d.,]* ?[\pL°][\pL°/]{0,5}[23]?$"
_TOTAL = r"(?i)^\W*(grand )?(totals?|totale|totaal|sum|summe|somme|gesamt)\W*$"


class Parser:
    """Turns batches of text into spills of features, weights and IDs."""

    def __init__(self, file: TextFile, roles: Roles, survey: Survey, request: Request) -> None:
        self.file, self.roles, self.request = file, roles, request
        self.columns = roles.features + ([] if roles.weights is None else [roles.weights])
        self.marks = survey.decimal_marks(self.columns, file.layout.separator)
        for column, mark in zip(self.columns, self.marks, strict=True):
            if mark is None:
                row = int(survey.where("[.,]")[column].argmax())
                cell = survey.cells[column * survey.shape[1] + row]
                raise InputError(
                    f"{self._cell(row, column)} is {cell}, "
                    "and nothing in the file tells a decimal mark from a thousands separator. Save "
                    "it with decimal points and no thousands separators."
                )
        self.rows = Spill(request, np.float64, (len(roles.features),))
        self.weights = Spill(request, np.float64, share=4)
        self.ids = TextSpill(request)
        self.seen = 0
        self.sums = np.zeros(len(roles.features))
        self.remarks = [] if roles.chosen else _doubts(roles, survey)

    def add(self, batch: pa.RecordBatch, *, last: bool) -> None:
        values = self._numbers(batch)
        self.seen += batch.num_rows
        kept = self._records(batch, values)
        features = values[: len(self.sums)]
        with np.errstate(all="ignore"):
            self.sums += np.nansum(features, axis=1)
        if last and kept.any():
            row = np.flatnonzero(kept)[-1]
            kept[row] = not self._is_total(batch, features, row)
        if not kept.all():
            values = values[:, kept]
            batch = batch.filter(pa.array(kept))
        self.rows.append(values[: len(self.sums)].T)
        if self.roles.weights is not None:
            self.weights.append(values[-1])
        if self.roles.id is not None:
            self.ids.append(pc.utf8_trim_whitespace(batch.column(self.roles.id)))

    def _numbers(self, batch: pa.RecordBatch) -> np.ndarray:
        """(columns, rows). Columns that share a decimal mark are parsed in one go."""
        values = np.empty((len(self.columns), batch.num_rows))
        for mark in {str(mark) for mark in self.marks}:
            group = [n for n, other in enumerate(self.marks) if other == mark]
            cells = pa.concat_arrays([batch.column(self.columns[n]) for n in group])
            parsed, wrong = numerals.parse(cells, mark)
            if wrong is not None:
                n, row = divmod(wrong, batch.num_rows)
                raise InputError(
                    f"{self._cell(self.seen + row, self.columns[group[n]])} is "
                    f"{cells[wrong].as_py()[:60]!r}, which is not a number like the rest. Correct "
                    "or empty it, or pick other columns with --columns."
                )
            values[group] = parsed.reshape(len(group), -1)
        return values

    def _records(self, batch: pa.RecordBatch, values: np.ndarray) -> np.ndarray:
        """Bare separators are an empty row. Among numbers alone, they are a row of gaps."""
        empty = np.isnan(values).all(axis=0)
        if len(self.columns) == batch.num_columns or not empty.any():
            return np.ones(batch.num_rows, bool)
        for column in batch.columns:
            empty &= matches(column, r"^\s*$")
        return ~empty

    def _is_total(self, batch: pa.RecordBatch, features: np.ndarray, row: int) -> bool:
        values = features[:, row]
        with np.errstate(all="ignore"):
            sums = np.isclose(2 * values, self.sums, rtol=1e-4, atol=0) & (values != 0)
        cells = batch[row : row + 1].columns
        if sums.any() and any(matches(cell, _TOTAL)[0] for cell in cells):
            self.remarks.append("The last row holds totals, and is left out.")
            return True
        if sums.all() and len(sums) > 1 and self.seen > 10:
            raise InputError(
                f"The last row of {self.request.name} is the sum of the rows above it. If it holds "
                "totals, delete it; if it is data, move it up."
            )
        return False

    def _cell(self, row: int, column: int) -> str:
        return (
            f"In {self.request.name}, {self.file.place(row)} of column {self.roles.names[column]!r}"
        )

    def finish(self) -> DenseSource:
        weights = None if self.roles.weights is None else self.weights.finish()
        source = table_source(
            self.roles, self.request, self.rows.finish(), ids=self.ids.finish(), weights=weights
        )
        layout = self.file.layout
        if layout.titles:
            self.remarks.append(f"{layout.titles} line(s) of titles or units are left out.")
        if not layout.has_header:
            self.remarks.append("The first row is read as data, not as a header.")
        elif all(name.isdecimal() for name in source.feature_names or ()):
            self.remarks.append("The first row is read as a header, not as data.")
        source.remarks = tuple(self.remarks)
        return source


def open_text(location: str, request: Request) -> DenseSource:
    try:
        file = TextFile(location, request)
        request = replace(request, any_case=True, unnamed=not file.layout.has_header)
        late: dict[int, pa.Array] = {}
        while True:
            try:
                if (source := _parse(file, request, late)) is not None:
                    return source
            except LongRowError:
                file.widen()
    except UnicodeError:
        raise InputError(f"{request.name} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except (EOFError, zlib.error, lzma.LZMAError, csv.Error) as error:
        raise InputError(f"{request.name} is damaged: {error}") from None


def _parse(file: TextFile, request: Request, late: dict[int, pa.Array]) -> DenseSource | None:
    """None if a column that began empty has numbers further down: `late` then has some of them."""
    with closing(file.batches()) as batches:
        if (first := next(batches, None)) is None:
            raise InputError(f"{request.name} has a header and no rows.")
        survey = _survey(first[0], late)
        roles = _roles(file.layout.names, survey, request)
        blank = [] if roles.chosen else [n for n in roles.left_out if survey.missing[n].all()]
        parser = Parser(file, roles, survey, request)
        for batch, is_last in chain([first], batches):
            begun = {n: cells for n in blank if len(cells := _filled(batch.column(n)))}
            numeric = {n: cells for n, cells in begun.items() if Survey(cells, 1).numeric()[0]}
            if numeric:
                late.update(numeric)
                return None
            blank = [n for n in blank if n not in begun]
            parser.add(batch, last=is_last)
    return parser.finish()


def _filled(cells: pa.Array) -> pa.Array:
    return cells.filter(pc.invert(pc.match_substring_regex(numerals.tidy(cells), "^nan$")))


def _survey(batch: pa.RecordBatch, late: dict[int, pa.Array]) -> Survey:
    count = min(batch.num_rows, max(100, _SURVEYED_CELLS // batch.num_columns))
    columns = [
        pa.concat_arrays([late[n], column])[:count] if n in late else column[:count]
        for n, column in enumerate(batch.columns)
    ]
    return Survey(pa.concat_arrays(columns), batch.num_columns)


def _doubts(roles: Roles, survey: Survey) -> list[str]:
    """Columns that may have been taken as features, or left out, against the user's intent."""

    def all_like(pattern: str, columns: list[int]) -> list[str]:
        alike = (survey.where(pattern) | survey.missing).all(axis=1) & ~survey.missing.all(axis=1)
        return [roles.names[n] for n in columns if alike[n]][:_MOST_DOUBTS]

    dates = [
        f"Column {name!r} could be a spreadsheet's dates. If so, leave it out with --columns."
        for name in all_like(_SERIAL_DATE, roles.features)
    ]
    units = [
        f"Column {name!r} is left out, since its numbers have units. To use it, remove them."
        for name in all_like(_WITH_UNIT, roles.left_out)
    ]
    return dates + units


def _roles(names: list[str], survey: Survey, request: Request) -> Roles:
    # pandas and R leave the column of row labels without a name.
    index = [0] if not names[0] and len(names) > 1 and not survey.missing[0].all() else []
    names = [
        name or ("index" if [n] == index else f"column {n + 1}") for n, name in enumerate(names)
    ]
    numeric = survey.numeric()
    asked = {request.spelling(name, names) for name in request.wanted or ()}
    # A column that is asked for is parsed, so that an error can name the cell at fault.
    kinds = [NUMBER if numeric[n] or name in asked else OTHER for n, name in enumerate(names)]
    return assign_roles(names, kinds, request, index)
