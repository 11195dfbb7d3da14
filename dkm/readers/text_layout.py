"""How a CSV or TSV file is laid out: its separator, its header, and where its rows begin."""

import csv
import io
import re
import unicodedata
from collections import Counter
from itertools import islice, pairwise

import numpy as np

from dkm.errors import EmptyError, InputError
from dkm.readers.arrow import strings
from dkm.readers.numerals import CellSample
from dkm.readers.options import ReadOptions

_FLOAT = re.compile(r"(?i)\s*[-+]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|nan|inf)\s*")
_ONE_NUMBER = re.compile(r'-?\d+( \d{3})*([.,]\d+)?([eE][-+]\d+)?|""|NA|NaN')
# A comment follows nothing but numbers, and is no cell such as `#DIV/0!`, or in CSV `#7,`.
_TXT_COMMENT = re.compile(r"(?m)^((?:[-+\d \t.,;eE]|nan)*)#(?!N/A|[A-Z/0]+[!?]).*")
_CSV_COMMENT = re.compile(_TXT_COMMENT.pattern.replace("(?!", r"(?![^ \n]*[,;]|\t|"))
_CELL = {" ": re.compile(r'(?:"[^"]*")+|[^ \t]+'), "\t": re.compile(r'(?:"[^"]*")+|[^\t]+')}


class TextLayout:
    def __init__(self, head: str, is_txt: bool, options: ReadOptions) -> None:
        """From the first whole lines of a file."""
        head = head.replace("\0", "")
        csv.field_size_limit(max(csv.field_size_limit(), len(head)))
        is_csv = not is_txt or head[:2] == "#\t" or re.search("[,;]", _TXT_COMMENT.sub(r"\1", head))
        self.comment = _CSV_COMMENT if is_csv else _TXT_COMMENT
        lines = _lines(self.comment.sub(r"\1", head)) or _lines(head) or [""]
        self.separator, self.is_numeric = _separator(lines, is_txt)  # then # begins a comment
        self.is_aligned = False
        widths = {len(row) for row in csv.reader(map(self.clean, lines), delimiter=self.separator)}
        spaced = {len(self.cells(line)) for line in lines}
        # A run of blanks is one separator, unless the rows need it to hold empty cells.
        self.is_aligned = widths != spaced and (
            len(spaced) == 1 or len(widths) > 1
            if self.separator == " "
            else self.separator == "\t" and len(spaced) == 1 < len(widths)
        )
        reader = csv.reader(io.StringIO(self.clean(head)), delimiter=self.separator)
        records = ((reader.line_num, row) for row in reader if "".join(row).strip())
        if not (found := list(islice(records, max(50, 2**15 // max(1, *widths))))):
            raise EmptyError(f"{options.name} is empty, but for any separators and comments.")
        ends, rows = zip(*found, strict=True)
        width = Counter(map(len, rows)).most_common(1)[0][0]
        asked = {*options.weights_and_ids, *(options.wanted or ())}
        if (at := _header_row(list(rows), width, asked, options.name)) is not None:
            header = rows[at]
            self.titles = at + (at + 2 < len(rows) and _holds_units(rows[at + 1], rows[at + 2]))
            self.skipped_lines = ends[self.titles]
        else:  # np.savetxt writes its header as a comment
            self.titles = next((n for n, r in enumerate(rows) if not _is_title(r, rows[-1])), 0)
            self.skipped_lines = (0, *ends)[self.titles]
            comment = ["", *_lines("\n".join(head.split("\n")[: ends[0] - 1]))][-1]
            header = self.cells(comment.lstrip("# "))
            fits = len(header) == width and header[0].strip() and not _FLOAT.fullmatch(header[0])
            header = [comment[: comment.index(header[0])] + header[0], *header[1:]] if fits else []
        names = (unicodedata.normalize("NFC", name.strip()) for name in header)
        self.has_header = bool(header)
        self.is_padded = len(header) > 1 and all(name[:1] == " " for name in header[1:])  # a, b, c
        self.names = [n if n in asked else re.sub(r"^# (?!of )", "", n) for n in names]
        self.names[:0] = ["" if header else str(n) for n in range(width - len(header))]

    def cells(self, line: str) -> list[str]:
        if self.separator not in _CELL:
            return line.split(self.separator)
        return line.split() if self.is_numeric else _CELL[self.separator].findall(line)

    def clean(self, text: str) -> str:
        """Whole lines, less their comments and alignment."""
        text = self.comment.sub(r"\1", text) if self.is_numeric and "#" in text else text
        if not self.is_aligned:
            return text.replace("\t", " ") if self.separator == " " and self.is_numeric else text
        return "\n".join(self.separator.join(self.cells(line)) for line in text.split("\n"))


def _lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if line.strip()][:200]


def _separator(lines: list[str], is_txt: bool) -> tuple[str, bool]:
    """And whether it parts numbers alone, as in the files of np.savetxt."""
    first, *others = lines
    if others and all(map(_ONE_NUMBER.fullmatch, others)) and not re.search("[,;\t|]", first):
        widths = {len(line.replace(",", " ").split()) for line in others}
        is_name = not _ONE_NUMBER.fullmatch(first) and (len(widths) > 1 or "," in "".join(others))
        if widths != {1} and (is_name or len(first.split()) == 1):
            return "|", False  # one column, whose commas and spaces belong to its numbers
    for separator in ",;\t ":
        rows = [line.split(separator.strip(" ") or None) for line in lines[len(lines) // 2 :]]
        cells = [cell for row in rows for cell in row]
        filled = [cell for cell in cells if cell.strip()]
        if len(cells) > len(rows) and all(map(_FLOAT.fullmatch, filled)):
            return separator, is_txt or len(filled) == len(cells)
    sample = "\n".join(lines[: max(10, 2**13 // max(1, *map(len, lines)))])
    separator, rivals = ",", ";\t|" + " " * is_txt
    if any(each in sample for each in rivals):
        import clevercsv  # which takes a tenth of a small job to load

        dialect = clevercsv.Sniffer().sniff(sample, delimiters=[",", *rivals])
        separator = (dialect and dialect.delimiter) or ","
    return separator, all(map(_FLOAT.fullmatch, others or lines))


def _is_title(row: list[str], last: list[str]) -> bool:
    is_lone = len(last) > 2 and not "".join(row[1:]).strip()
    is_out_of_place = len(row) < len(last) or bool(_FLOAT.fullmatch(last[0]))
    return is_lone and is_out_of_place and CellSample(strings(row), 1).word[0, 0]


def _holds_units(row: list[str], below: list[str]) -> bool:
    """With no first cell and no number it is no record, so its words are not strays."""
    if len(row) != len(below) or row[0].strip():
        return False
    survey = CellSample(strings([*row, *below]), 2)
    return not survey.number[0].any() and (survey.word[0] & survey.number[1]).sum() > 1


def _header_row(rows: list[list[str]], width: int, asked: set[str], name: str) -> int | None:
    """The fullest row above the data that has words where the data has numbers."""
    full = [n for n, row in enumerate(rows) if len(row) == width]
    survey = CellSample(strings(rows[n][j] for j in range(width) for n in full), width)
    numeric = survey.numeric(slice(len(full) // 2, None)) | survey.numeric()
    if not numeric.any():
        return full[0]
    worded = survey.name[numeric].any(axis=0)
    is_data = survey.number[numeric].mean(axis=0) > 0.5
    is_data[0] &= ~worded[0]
    start = int(is_data.argmax()) if is_data.any() else len(full)
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    above = [n for n in np.compress(worded[:start], full) if not _is_title(rows[n], rows[-1])]
    best = max(map(int, above), key=filled.__getitem__, default=None)
    if start == len(full):
        return best
    first = full[start]
    if best is None or filled[best] < filled[first]:
        if any(cell.strip() in asked and not cell.strip().isdecimal() for cell in rows[first]):
            return first
        table = [[rows[n][j].strip() for j in np.flatnonzero(numeric)] for n in full[start:]]
        if _is_numbered(table, not numeric.all(), name):
            return first
    # R writes no name for the column of row names.
    lacks_one_name = first > 0 and filled[first - 1] == len(rows[first - 1]) == width - 1
    return first - 1 if best is None and lacks_one_name and (width > 2 or not numeric[0]) else best


def _is_numbered(table: list[list[str]], has_text: bool, name: str) -> bool:
    """Whether a first row of numbers holds names: positions, years or wavelengths."""
    is_indexed = not table[0][0]
    head, *rows = (row[is_indexed:] for row in table)
    if not _are_labels(head) or any(map(_are_labels, rows)):
        return False
    values = _values([cell for row in rows for cell in row])
    stands_out = _values(head)[0] / 10 > np.nanmax(np.abs([0, *values]))
    if is_indexed or stands_out or not "".join(head).isdecimal():
        return is_indexed or stands_out
    could_be_data = len(head) < 3 or len(head) in values[:1] if head[0] == "0" else not has_text
    if could_be_data and all(cell.lstrip("-").isdecimal() for row in rows for cell in row):
        raise InputError(
            f"The first row of {name}, {','.join(head)[:60]}, could be a header or data. Give the "
            "columns names that are not numbers."
        )
    return True


def _values(cells: list[str]) -> list[float]:
    return [float(cell.replace(",", ".")) if _FLOAT.fullmatch(cell) else np.nan for cell in cells]


def _are_labels(cells: list[str]) -> bool:
    if cells == [str(n) for n in range(len(cells))]:
        return bool(cells)
    years = len(cells) > 1 and all(cell.isdecimal() and 1800 <= int(cell) < 2200 for cell in cells)
    return (years or len(cells) >= 12) and all(a < b for a, b in pairwise(_values(cells)))
