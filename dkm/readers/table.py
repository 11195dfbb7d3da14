"""What all tables share: the role of each column, and the source that their arrays make."""

import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dkm.errors import InputError
from dkm.readers.arrays import Array
from dkm.readers.options import ReadOptions, listing
from dkm.readers.rows import ColumnGroup, DenseSource, check_size, storable
from dkm.source import Coordinate, InputDescription

NUMBER, VECTOR, OTHER = "number", "vector", "other"
PEEKED_ROWS = 1000

# Gives the first values of a column that are not null, by its position and their number.
Head = Callable[[int, int], list[Any]]

ELEMENT = re.compile(r"\[(\d+)\]$")  # the features of a list column are `name[0]`, `name[1]`, ...
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(u?u?id|idx)|id[\W_].*|index|key|row([\W_]?names?)?|n[or]\.?|#|\.\.\.1"
    r"|(row|record|case|serial|s[lr]?\.)[\W_]?(number|num|no\.?)"
    r"|(row|record|object|user|customer|client|patient|subject|sample|item|product|order|f)id"
    r"|unnamed: [\d.]+|level_\d+|__index_level_\d+__|__null_dask_index__)|.*[a-z\d]I[dD]"
)
_INTEGER = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}([^\w.]\d{3})+)([.,]0*)?")
_EXPONENT = re.compile(r"(?i)[-+]?\d+(\.\d*)?e[-+]?\d+")
_THOUSANDS_POINT = re.compile(r"\.(?=\d{3}\b)")
_KEPT_HASHES = 2**20
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)  # odd, so that distinct numbers stay distinct
_NUMBERS = r"([-+\d.e,;\s\[\]()]|nan|np\.[a-z]+)*"
# As Python, NumPy, JSON and SQL print a vector, bare fractions, and Spark's struct.
_PRINTED_VECTOR = re.compile(
    rf"(?is)(?=.*\d[\d.)]*[,;\s]+[-+.\dn])([a-z]+\()?(\[{_NUMBERS}\]|\({_NUMBERS}\)|\{{{_NUMBERS}\}})"
    r"((, dtype.*)?\))?|([-+]?\d+\.\d[-+\de]*([,;|\s]+|$)){3,}|\{.*'values': (array\()?\[.*"
)


@dataclass(frozen=True)
class Roles:
    """Positions among a table's columns."""

    names: Sequence[str]
    features: list[int]
    vectors: list[int]  # those of the features that are list columns
    id: int | None
    weights: int | None
    chosen: bool  # the features were asked for by name
    likely_ids: list[int]  # left out, since their names and values are those of IDs
    notes: tuple[str, ...]

    @property
    def left_out(self) -> list[int]:
        used = {*self.features, self.id, self.weights}
        return [position for position in range(len(self.names)) if position not in used]


class IdCheck:
    """Whether a column holds distinct whole numbers, judged a batch at a time in fixed memory.

    Of a long column, only the values with the lowest hashes are compared. Equal values are then
    kept or dropped together, and the order of the rows does not matter.
    """

    def __init__(self, batches: Iterable[np.ndarray] = ()) -> None:
        self.hashes, self.highest, self.is_whole = bytearray(), np.uint64(2**64 - 1), True
        for batch in batches:
            self.add(batch)

    def add(self, values: np.ndarray) -> None:
        if values.dtype.kind == "f":
            values = values[np.isfinite(values)]
            self.is_whole &= not (values % 1).any()
            values = np.fmod(values, 2.0**63, dtype=float).astype(np.int64)
        elif values.dtype.kind not in "biu":
            texts = (_THOUSANDS_POINT.sub("", str(value).strip()) for value in values)
            numerals = [text for text in texts if any(map(str.isdecimal, text))]
            self.is_whole &= not any(map(_is_fraction, numerals))
            values = np.fromiter(map(_as_uint64, numerals), np.uint64)
        hashes = values.astype(np.uint64) * _SCRAMBLE
        self.hashes += hashes[hashes <= self.highest].tobytes()
        if len(self.hashes) > 2 * _KEPT_HASHES * hashes.itemsize:
            lowest = self._lowest()
            self.hashes, self.highest = bytearray(lowest.data), lowest[-1]

    def _lowest(self) -> np.ndarray:
        return np.sort(np.frombuffer(self.hashes, np.uint64))[:_KEPT_HASHES]

    def passed(self) -> bool:
        return self.is_whole and bool(self.hashes) and bool(np.diff(self._lowest()).all())


def _as_uint64(text: str) -> int:
    if text.removeprefix("-").isdecimal() and len(text) < 20:
        return int(text) % 2**64
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def width_of(columns: dict[Any, int | None]) -> int:
    """The features in some columns, given the length of each list column."""
    return sum(length or 1 for length in columns.values())


def list_lengths(features: Sequence[str] | None) -> dict[str, int]:
    """The least that a model's features imply for each list column."""
    found = filter(None, map(ELEMENT.search, features or ()))
    return dict(sorted((each.string[: each.start()], int(each[1]) + 1) for each in found))


def are_positions(names: Sequence[Any]) -> bool:
    return all(str(name) == str(n) for n, name in enumerate(names))


def assign_roles(
    names: Sequence[str],
    kinds: Sequence[str],
    options: ReadOptions,
    head: Head,
    is_id: Callable[[int], bool],
    index: Sequence[int] = (),
    keys: Collection[int] = (),
) -> Roles:
    """`index` are columns that label the rows, such as a frame's index.

    `keys` are features only if asked for, as categories and the keys of partitions are.
    `is_id` gives the `IdCheck` of a whole column, and is asked only if its start would pass.
    """
    settings = options.settings
    id_column = weights = None
    if (name := settings.id_column) and (
        options.needs_ids or options.spelling(name, names) in names
    ):
        id_column = options.find([name], names)[0]
    if settings.weights and options.spelling(settings.weights, names) in names:
        weights = options.find([settings.weights], names)[0]
    features = [] if options.is_metadata else _wanted(names, options)
    chosen = features is not None
    ids: list[int] = []
    notes: tuple[str, ...] = ()
    if features is None:
        excluded = {options.spelling(name, names) for name in settings.exclude or ()}
        taken = {id_column, weights, *index, *keys}
        free = [n for n, name in enumerate(names) if n not in taken and name not in excluded]
        features = _default_features(names, kinds, free, options, head)
        ids, notes = _likely_ids(names, [n for n in features if kinds[n] == NUMBER], head, is_id)
        features = [n for n in features if n not in ids]
        if not features and names:
            problem = f"{options.name} has no column of numbers. It has {listing(names)}."
            raise InputError(" ".join([problem, *notes]))
        options.find([names[n] for n in features], [names[n] for n in free])  # refuses repeats
    elif id_column in features:
        raise InputError(f"Column {names[id_column]!r} cannot be both the ID and a feature.")
    unfit = [position for position in features if kinds[position] == OTHER]
    if weights is not None and kinds[weights] != NUMBER:
        unfit.append(weights)
    if unfit:
        raise InputError(f"Column {names[unfit[0]]!r} of {options.name} does not hold numbers.")
    if id_column is None and len(index) == 1 and index[0] not in features:
        id_column = index[0]
    vectors = [position for position in features if kinds[position] == VECTOR]
    return Roles(names, features, vectors, id_column, weights, chosen, ids, notes)


def _wanted(names: Sequence[str], options: ReadOptions) -> list[int] | None:
    wanted, known = options.wanted, set(names)
    if wanted is None or (options.features and options.unnamed and not set(wanted) <= known):
        return None
    columns = dict.fromkeys(name if name in known else ELEMENT.sub("", name) for name in wanted)
    return options.find(list(columns), names)


def _default_features(
    names: Sequence[str], kinds: Sequence[str], free: list[int], options: ReadOptions, head: Head
) -> list[int]:
    vectors = [position for position in free if kinds[position] == VECTOR]
    if len(vectors) > 1:
        choices = listing([names[position] for position in vectors])
        raise InputError(
            f"{options.name} has several list columns. Pick with --columns: {choices}."
        )
    if vectors:  # beside an embedding, a year or a word count would swamp the distances
        return vectors
    refuse_printed_vectors(names, [n for n in free if kinds[n] == OTHER], options, head)
    return [position for position in free if kinds[position] == NUMBER]


def _likely_ids(
    names: Sequence[str], columns: list[int], head: Head, is_id: Callable[[int], bool]
) -> tuple[list[int], tuple[str, ...]]:
    """The columns of distinct whole numbers under the name of an ID, and notes for the summary."""
    ids, notes = [], []
    for n in (n for n in columns if _ID_NAME.fullmatch(names[n])):
        # Compared as text, since a float cannot tell long IDs apart.
        texts = [str(c).strip() for c in head(n, PEEKED_ROWS) if c is not None and c == c]
        if any(map(_is_fraction, texts)):
            continue
        if len(texts) == len(set(texts)) and is_id(n):
            ids.append(n)
            notes.append(
                f"Column {names[n]!r} looks like an ID, and is left out. Name it in --id-column to "
                "keep it with the labels, or in --columns to make it a feature."
            )
        else:
            notes.append(
                f"Column {names[n]!r} has the name of an ID, but is a feature, since its values "
                "are not distinct whole numbers. Leave it out with --id-column or --columns."
            )
    return ids, tuple(notes)


def _is_fraction(text: str) -> bool:
    """A word among IDs, such as `17b` or `Total`, is none."""
    if _EXPONENT.fullmatch(text):
        return float(text) % 1 != 0
    return not _INTEGER.fullmatch(text) and not any(map(str.isalpha, text))


def refuse_printed_vectors(
    names: Sequence[str], columns: list[int], options: ReadOptions, head: Head
) -> None:
    """Left out like other text, they would leave the clusters to the columns beside them."""
    for n in columns:
        for count in (20, PEEKED_ROWS):  # cells may be large, so look further only past empty ones
            if cells := [t for c in head(n, count) if c is not None and (t := str(c).strip())]:
                break
        if 2 * sum(bool(_PRINTED_VECTOR.fullmatch(cell)) for cell in cells) > len(cells):
            raise InputError(
                f"Column {names[n]!r} of {options.name} holds vectors, but not as flat lists of "
                f"numbers: {cells[0][:60]!r}. Store them as lists in Parquet (in Spark, with "
                "vector_to_array; in Dask, with dataframe.convert-string off), or pick other "
                "features with --columns."
            )


def check_left_out(name: str, cells: Sequence[str | None], options: ReadOptions) -> None:
    """A stray word makes a writer type a whole column as text. Do not drop it in silence.

    Whole numbers alone are no sign of that, since they are how IDs and postcodes are written.
    """
    from dkm.readers.arrow import strings
    from dkm.readers.numerals import CellSample

    survey = CellSample(strings(cell or "" for cell in cells), 1)
    odd = survey.word[0] if survey.word.any() else survey.where("[.,]")[0]
    if survey.numeric()[0] and odd.any() and name not in (options.settings.exclude or ()):
        raise InputError(
            f"{options.name} has numbers stored as text in column {name!r}: row {odd.argmax()} "
            f"(from 0) is {cells[odd.argmax()]!r}. Convert the column, or pick the features with "
            "--columns."
        )


def table_source(
    roles: Roles,
    options: ReadOptions,
    *arrays: Array,
    lengths: dict[int, int] | None = None,
    ids: Array | None = None,
    weights: Array | None = None,
) -> DenseSource:
    """`arrays` lie side by side, and `weights` is one column. `lengths` are the list columns'."""
    shape = arrays[0].shape[:1]
    nodata = options.settings.nodata
    check_size(shape, arrays[0].shape[1] or options.is_metadata, options.name)
    missing = storable([nodata], arrays[0].dtype)
    groups = [ColumnGroup(a, (0, None), slice(0, a.shape[1]), nodata=missing) for a in arrays]
    source = DenseSource(shape, groups)
    source.known_notes = roles.notes
    source.declares_nodata = nodata is not None
    source.feature_names = _feature_names(roles, lengths or {}, options)
    if weights is not None and roles.weights is not None:
        source.set_weights(ColumnGroup(weights, (0, None)))
    id_name = None if roles.id is None else roles.names[roles.id]
    source.description = InputDescription(
        coordinates={} if id_name is None else {id_name: Coordinate(("row",), ids)},
        id_name=id_name,
        left_out=tuple(roles.names[position] for position in roles.left_out),
    )
    return source


def _feature_names(
    roles: Roles, lengths: dict[int, int], options: ReadOptions
) -> tuple[str, ...] | None:
    if options.unnamed and not roles.chosen and not roles.left_out and not lengths:
        return None
    names: list[str] = []
    for n in roles.features:
        name = roles.names[n]
        names += [f"{name}[{j}]" for j in range(lengths[n])] if n in lengths else [name]
    matched = options.features and roles.chosen and len(options.features) == len(names)
    return options.features if matched else tuple(names)


def common_dtype(dtypes: Sequence[np.dtype], *, nullable: bool) -> np.dtype:
    dtype = np.result_type(*set(dtypes) or [np.uint8])
    if nullable and dtype.kind != "f":
        return np.promote_types(dtype, np.float32)
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype
