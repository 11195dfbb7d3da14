"""The columns that `--keep` carries from an input to its tables. They never affect a fit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dkm.boxes import Box, extent, pieces, split_box, touched, within
from dkm.errors import InputError, suggestion
from dkm.readers.arrays import copy_with
from dkm.readers.numerals import matches
from dkm.readers.options import ReadOptions, listing
from dkm.readers.rows import ColumnGroup
from dkm.readers.spill import TextSpill
from dkm.source import Column, Source
from dkm.storage.arrays import is_text
from dkm.storage.attributes import decode_times, has_times

_BATCH_ROWS, _TEXT_ROWS, _BATCH_BYTES = 2**18, 2**13, 2**22
_GAP = r"(?i)^(na|nan|null)?$"
# By the decimal mark, if any. Leading zeros, or more digits than the type holds, make a code.
_NUMBERS = {"": r"^(0|-?[1-9]\d{0,17})$"} | {
    mark: rf"^-?(0|[1-9]\d{{0,14}})([{mark}]\d+)?([eE][-+]\d\d?)?$" for mark in ".,"
}


def in_order(source: Source, options: ReadOptions) -> dict[str, Column]:
    """The source's kept columns as they were asked for. Refuses a name that it lacks."""
    names = [replace(options, any_case=True).spelling(name, source.kept) for name in options.keep]
    if missing := [name for name in names if name not in source.kept]:
        described = source.description
        known = [*described.annotations, *described.left_out, *described.coordinates]
        known += [name for name in source.feature_names or () if not name.endswith("]")]
        has = f"{suggestion(missing[0], known)} It has {listing(known)}." if known else ""
        raise InputError(f"There is no column {listing(missing)} to keep.{has}")
    return {name: source.kept[name] for name in names}


def plain(column: pa.DataType) -> pa.DataType:
    """The type of a column's values, without its encoding."""
    column = getattr(column, "storage_type", column)
    if pa.types.is_dictionary(column):
        return plain(column.value_type)
    is_string = pa.types.is_large_string(column) or pa.types.is_string_view(column)
    return pa.string() if is_string else pa.binary() if pa.types.is_binary_view(column) else column


class ArrayColumn(Column):
    """A variable or a band. One that lacks a dimension is repeated along it."""

    def __init__(self, group: ColumnGroup, attrs: dict[str, Any], rank: int) -> None:
        """`rank` is the number of row axes."""
        times = ("units", "calendar") if has_times(attrs) else ()
        self.group, self.time_attrs = group, {key: attrs[key] for key in times if key in attrs}
        self.type = self._read((slice(0, 1),) * rank).type

    def batches(self, box: Box) -> Iterator[pa.Array]:
        rows = _TEXT_ROWS if self.type == pa.string() else _BATCH_ROWS
        data = self.group.data
        if data.sparse:  # which is read in whole rows
            rows = 1 + int(_BATCH_BYTES // (1 + 8 * data.per_row))  # type: ignore[attr-defined]
        return map(self._read, split_box(box, tuple(range(edge.stop) for edge in box), rows))

    def _read(self, box: Box) -> pa.Array:
        if (group := self.group).data.sparse:
            rows: Any = group.data.read((box[0], slice(0, group.data.shape[1])))
            return pa.array(rows[:, group.span].toarray().ravel())
        values, missing = group.read(box)
        if self.time_attrs:
            known = values if missing is None else np.where(missing[..., None], 0, values)
            values = decode_times(known.ravel(), self.time_attrs).reshape(values.shape)
        values = np.broadcast_to(values[..., 0], extent(box)).ravel()
        if is_text(values.dtype):
            return pa.array(map(_as_text, values.tolist()), pa.string())
        mask = None if missing is None else np.broadcast_to(missing, extent(box)).ravel()
        return pa.array(values.astype(values.dtype.newbyteorder("=")), mask=mask, from_pandas=True)

    def restrict(self, box: Box) -> "ArrayColumn":
        return copy_with(self, group=self.group.restrict(box))


def _as_text(cell: Any) -> str | None:
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    return None if cell is None or type(cell).__name__ == "NAType" or cell != cell else str(cell)


class TextColumn(Column):
    """Cells of a text file: numbers if all are written plainly, and otherwise text as it is."""

    def __init__(self, options: ReadOptions) -> None:
        self.spill = TextSpill(options, share=4 * len(options.keep))
        self.possible = list(_NUMBERS)
        self.is_empty = self.is_all_gaps = True

    def append(self, cells: pa.Array) -> None:
        self.spill.append(cells)
        self.is_empty = self.is_empty and not matches(cells, "(?s).").any()
        if self.possible and len(filled := _without_gaps(cells).drop_null()):
            self.possible = [t for t in self.possible if matches(filled, _NUMBERS[t]).all()]
            self.is_all_gaps = False

    def finish(self, mark: str) -> "TextColumn":
        """`mark` is the file's decimal mark."""
        self.spill.finish()
        self.type = pa.null() if self.is_empty else pa.string()  # null lets other files decide
        if not self.is_all_gaps and {"", mark} & {*self.possible}:
            self.type = pa.int64() if "" in self.possible else pa.float64()
        return self

    def batches(self, box: Box) -> Iterator[pa.Array]:
        step = min(_BATCH_ROWS, 1 + _BATCH_BYTES // (1 + self.spill.cell_bytes))
        for start in range(box[0].start, box[0].stop, step):
            cells = self.spill.strings(start, min(start + step, box[0].stop)).cast(pa.string())
            if self.is_empty:
                yield pa.nulls(len(cells))
            elif self.type == pa.string():
                yield cells
            else:
                yield pc.replace_substring(_without_gaps(cells), ",", ".").cast(self.type)

    def close(self) -> None:
        self.spill.close()


def _without_gaps(cells: pa.Array) -> pa.Array:
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.match_substring_regex(cells, _GAP), None, cells)


class JoinedColumn(Column):
    """The columns of consecutive parts, each given with its rows. None stands for nulls."""

    def __init__(self, parts: Sequence[tuple[int, Column | None]], name: str) -> None:
        self.columns = [column for _, column in parts]
        self.starts = list(accumulate((size for size, _ in parts), initial=0))
        self.type = common_type([column.type for column in self.columns if column], name)

    def batches(self, box: Box) -> Iterator[pa.Array]:
        for (n,), part in pieces(box, (self.starts,)):
            (rows,) = within(part, (slice(self.starts[n], None),))
            if column := self.columns[n]:
                yield from (batch.cast(self.type, safe=False) for batch in column.batches((rows,)))
            else:
                for start in range(rows.start, rows.stop, _TEXT_ROWS):
                    yield pa.nulls(min(_TEXT_ROWS, rows.stop - start), self.type)

    def restrict(self, box: Box) -> "JoinedColumn":
        span = touched(self.starts, box[0])
        starts = self.starts[span.start : span.stop + 1]
        return copy_with(self, columns=self.columns[span.start : span.stop], starts=starts)


def common_type(types: list[pa.DataType], name: str) -> pa.DataType:
    types = list(dict.fromkeys(types)) or [pa.null()]
    try:
        schemas = [pa.schema({name: each}) for each in types]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        if pa.string() in types and not any(map(pa.types.is_nested, types)):
            return pa.string()  # as for codes, of which only some files have any with a letter
        shown = " and ".join(map(str, types))
        raise InputError(f"Cannot keep {name!r}, since the files hold it as {shown}.") from None
