"""Numbers as people and spreadsheets write them. Cells are PyArrow string arrays."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dkm.readers.arrow import flags, numbers, strings

_MISSING = ("", "na", "n/a", "nan", "-nan", "null", "none", "<na>", "#n/a")
_GAP = "[ '’]"  # between thousands, in any convention
_EXPONENT = r"(e[+-]?\d+)?"
_PLACEHOLDER = r"^([-–—.?*]+|[<>≤≥] ?[\d.,]+|#.*[!?])$"  # no number, but written in place of one


def _pattern(mark: str, group: str) -> str:
    thousands = rf"[1-9]\d{{0,2}}(({group}|{_GAP})\d{{3}})+"
    lakhs = rf"[1-9]\d?({group}\d\d)+{group}\d{{3}}"
    digits = rf"(\d+|{thousands}|{lakhs})({mark}\d*)?|{mark}\d+"
    return rf"^[+-]?(({digits}){_EXPONENT}%?|inf|infinity)$"


_NUMBER = {".": _pattern(r"\.", ","), ",": _pattern(",", r"\.")}
_SPELLINGS = (
    (f"^({'|'.join(_MISSING)})$", "nan"),
    ("^true$", "1"),
    ("^false$", "0"),
    (r"^([(+-]?)\p{Sc} ?|(\d) ?\p{Sc}$", r"\1\2"),  # a currency sign
    (r"^\(([\d.,' ]+)\)$|^([\d.,' ]+)-$", r"-\1\2"),  # (3) and 3-
    (" %$", "%"),
)


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return flags(pc.match_substring_regex(cells, pattern))


def tidy(cells: pa.Array) -> pa.Array:
    """Lower case, with one way to write a sign, no currency, and "nan" for any missing value."""
    if not flags(pc.string_is_ascii(cells)).all():
        cells = pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "−", "-")
    cells = pc.utf8_lower(pc.utf8_trim_whitespace(cells))
    for pattern, replacement in _SPELLINGS:
        if matches(cells, pattern).any():
            cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


class CellSample:
    """What a sample of cells, of shape (columns, rows), looks like."""

    def __init__(self, cells: pa.Array, n_columns: int) -> None:
        self.cells = tidy(cells)
        self.shape = (n_columns, len(cells) // n_columns)
        self.missing, self.point, self.comma = map(self.where, ("^nan$", *_NUMBER.values()))
        self.number = self.point | self.comma
        self.word = ~self.number & ~self.missing
        self.name = self.word & ~self.where(_PLACEHOLDER)  # a word that stands for no number

    def where(self, pattern: str) -> np.ndarray:
        return matches(self.cells, pattern).reshape(self.shape)

    def numeric(self, rows: slice = slice(None)) -> np.ndarray:
        """Which columns are mostly numbers. A fraction is stronger evidence than a code."""
        weight = (self.number * np.where(self.where("[.,]"), 4, 1))[:, rows].sum(axis=1)
        return (weight > 0) & (weight >= self.name[:, rows].sum(axis=1))


class DecimalMarks:
    """What all the cells seen so far say about the decimal mark of each column."""

    def __init__(self, n_columns: int, separator: str) -> None:
        self.separator = separator
        # Cells that need a point, that need a comma, that have a point, a comma, or only digits.
        self.counts = np.zeros((5, n_columns), int)

    def add(self, batch: pa.RecordBatch, columns: list[int]) -> None:
        """Points alone need no survey, since a point is the default."""
        if not (unsure := [n for n in columns if not self.counts[0, n] + self.counts[1, n]]):
            return
        cells = pa.concat_arrays([batch.column(n) for n in unsure])
        text = bytes(cells.buffers()[2] or b"")
        if self.separator == ";":
            digits = flags(pc.ascii_is_decimal(pc.ascii_trim(cells, " +-")))
            self.counts[4, unsure] += digits.reshape(len(unsure), -1).sum(axis=1)
        if b"," in text or (b"." in text and (self.separator == ";" or self.counts[3].any())):
            seen = CellSample(cells, len(unsure))
            needs = seen.point & ~seen.comma, seen.comma & ~seen.point
            self.counts[:4, unsure] += np.sum([*needs, seen.where(r"\."), seen.where(",")], axis=2)

    def of(self, columns: list[int]) -> np.ndarray:
        """Each column's mark, or "" where 1,234 could be read either way."""
        points, commas, has_point, has_comma, whole = self.counts[:, columns]
        if points.any() != commas.any():
            return np.full(len(columns), "." if points.any() else ",")
        usual = {",": ".", ";": ","}.get(self.separator, "")
        cases = [commas > points, points > 0, has_comma > 0, has_point * whole > 0]
        return np.select(cases, [",", ".", usual, ""], ".")


def parse(cells: pa.Array, mark: str) -> tuple[np.ndarray, int | None]:
    """The cells' values, and the position of the first that is no number, if there is one."""
    if mark == "." or not matches(cells, r"\.").any():
        plain = cells if mark == "." else pc.replace_substring(cells, ",", ".")
        if (pc.min(pc.binary_length(plain)).as_py() or 0) <= len("NA"):  # far quicker than a search
            plain = pc.if_else(pc.is_in(plain, strings(["", "NA"])), strings(["nan"])[0], plain)
        with suppress(pa.ArrowInvalid):
            return numbers(plain), None
    cells = tidy(cells)
    wrong = ~matches(cells, f"{_NUMBER[mark]}|^nan$")
    if wrong.any():
        return np.empty(0), int(wrong.argmax())
    group = "," if mark == "." else r"\."
    ungrouped = pc.replace_substring_regex(cells, f"{group}|{_GAP}|%", "")
    digits = pc.replace_substring(ungrouped, ",", ".")
    return numbers(digits) / np.where(matches(cells, "%"), 100, 1), None
