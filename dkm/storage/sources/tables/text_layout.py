"""How a CSV or TSV file is laid out: its separator, its header, and where its rows begin."""

import csv
import io
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from itertools import islice, pairwise

import clevercsv
import numpy as np

from dkm.errors import InputError
from dkm.storage.sources.request import Request
from dkm.storage.sources.tables.buffers import strings
from dkm.storage.sources.tables.numerals import Survey

_SNIFFED_CHARACTERS = 2**13
_SURVEYED_CELLS = 2**15
_ONE_NUMBER = re.compile(r"-?\d+(,\d+)?")
_YEARS = range(1800, 2200)


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]  # positions, if there is no header
    has_header: bool
    skipped_lines: int  # those above the first row of data, the header's included
    titles: int  # lines of titles or units around the header


def find_layout(head: str, separators: str, request: Request) -> Layout:
    """From the first whole lines of a file."""
    head = head.replace("\0", "")
    lines = [line for line in head.splitlines()[:200] if line.strip()]
    if not lines:
        raise InputError(f"{request.name} is empty.")
    separator = _separator(lines, separators)
    reader = csv.reader(io.StringIO(head, newline=""), delimiter=separator)
    csv.field_size_limit(max(csv.field_size_limit(), len(head)))
    records = ((reader.line_num, row) for row in reader if "".join(row).strip())
    most = max(50, _SURVEYED_CELLS // (lines[-1].count(separator) + 1))
    found = list(islice(records, most))
    if not found:
        raise InputError(f"{request.name} has separators and nothing between them.")
    ends, rows = zip(*found, strict=True)
    width = Counter(map(len, rows)).most_common(1)[0][0]
    at = _header_row(list(rows), width, request)
    if at is None:
        return Layout(separator, [str(n) for n in range(width)], False, 0, 0)
    names = [unicodedata.normalize("NFC", name.strip()) for name in rows[at]]
    unnamed = [""] * (width - len(names))
    has_units = at + 2 < len(rows) and _holds_units(rows[at + 1], rows[at + 2])
    last = at + 1 if has_units else at
    return Layout(separator, unnamed + names, True, ends[last], titles=last)


def _separator(lines: list[str], choices: str) -> str:
    few = max(10, _SNIFFED_CHARACTERS // max(map(len, lines)))
    dialect = clevercsv.Sniffer().sniff("\n".join(lines[:few]), delimiters=list(choices))
    separator = dialect.delimiter if dialect and dialect.delimiter else ","
    if "," not in lines[0] and all(map(_ONE_NUMBER.fullmatch, lines[1:])) and separator == ",":
        return ";"  # one column, whose commas are decimal marks
    return separator


def _holds_units(row: list[str], below: list[str]) -> bool:
    """With no first cell and no number it is no record, so its words are not strays."""
    if len(row) != len(below) or row[0].strip():
        return False
    survey = Survey(strings([*row, *below]), 2)
    return not survey.number[0].any() and (survey.word[0] & survey.number[1]).sum() > 1


def _header_row(rows: list[list[str]], width: int, request: Request) -> int | None:
    """The fullest row above the data that has words where the data has numbers."""
    full = [n for n, row in enumerate(rows) if len(row) == width]
    survey = Survey(strings(rows[n][j] for j in range(width) for n in full), width)
    numeric = survey.numeric(slice(len(full) // 2, None)) | survey.numeric()
    if not numeric.any():
        return full[0]
    worded = survey.word[numeric].any(axis=0)
    is_data = survey.number[numeric].mean(axis=0) > 0.5
    is_data[0] &= ~worded[0]
    start = int(is_data.argmax()) if is_data.any() else len(full)
    above = [full[n] for n in range(start) if worded[n]]
    best = max(above, key=lambda n: _filled(rows[n]), default=None)
    if start == len(full):
        return best
    first = full[start]
    table = [[rows[n][j].strip() for j in np.flatnonzero(numeric)] for n in full[start:]]
    is_fullest = best is None or _filled(rows[best]) < _filled(rows[first])
    if is_fullest and _is_numbered(rows[first], table, request):
        return first
    # R writes no name for the column of row names.
    lacks_one_name = first > 0 and len(rows[first - 1]) == width - 1
    if best is None and lacks_one_name and (width > 2 or not numeric[0]):
        return first - 1
    return best


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _is_numbered(row: list[str], table: list[list[str]], request: Request) -> bool:
    """Whether a first row of numbers holds names: positions, years or wavelengths."""
    settings = request.settings
    asked = {settings.id_column, settings.weights, *(request.wanted or ())}
    if any(name and not name.isdecimal() for name in asked & {cell.strip() for cell in row}):
        return True
    if not _are_labels(table[0]) or any(map(_are_labels, table[1:])):
        return False
    if len(table[0]) < 3 and table[0][0] == "0" and all(c.isdecimal() for r in table for c in r):
        raise InputError(
            f"The first row of {request.name}, {','.join(row)}, could be a header or data. Give "
            "the columns names that are not numbers."
        )
    return True


def _are_labels(cells: list[str]) -> bool:
    cells = cells[1:] if not cells[0] else cells
    if cells == [str(n) for n in range(len(cells))]:
        return bool(cells)
    try:
        values = [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        return False
    years = len(cells) > 1 and all(cell.isdecimal() and int(cell) in _YEARS for cell in cells)
    return (years or len(cells) >= 12) and all(a < b for a, b in pairwise(values))
