"""`--table`: the labels of a finished result as Parquet or CSV, one row per input row, streamed."""

import csv
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import zarr

from dkm.errors import InputError
from dkm.storage.arrays import get_array
from dkm.storage.attributes import decode_times
from dkm.storage.boxes import extent, runs
from dkm.storage.place import UNFINISHED, Place

BATCH_ROWS = 2**16  # fixed, so that the file's bytes do not depend on the budget
READ_ROWS = 2**23
_BUDGET_PER_ROW = 64  # a label and a distance, their copies, and room to spare

# A spreadsheet runs these, quoted or not. A negative number is only a number.
_FORMULA = r"^(\s*[=+\-@＝＋－＠]|[\t\r\n])"
_NEGATIVE_NUMBER = r"^-\d+(\.\d+)?$"


class LabelTable:
    def __init__(self, location: str) -> None:
        self.place = Place.at(location)
        self._format = Path(self.place.name).suffix.lower()
        if self._format not in (".csv", ".parquet"):
            raise InputError(f"--table must end in .parquet or .csv, but is {self.place}.")

    def check_replaceable(self, *possible_keys: tuple[str, ...]) -> None:
        """Refuse a path that holds anything but a table of labels with one of these keys."""
        if not self.place.exists():
            return
        headers = [
            self._names(keys, distances) for keys in possible_keys for distances in (False, True)
        ]
        if not self.place.is_file() or self._header() not in headers:
            raise InputError(
                f"{self.place} already holds something that is not a table of these labels, and "
                "that is never replaced. Choose another --table."
            )

    def write(
        self, group: zarr.Group, distances: bool, overwrite: bool, memory: int | None
    ) -> None:
        """Write the table, unless it is already there."""
        draft = self.place.suffixed(UNFINISHED)
        rows = READ_ROWS if memory is None else min(READ_ROWS, memory // _BUDGET_PER_ROW)
        try:
            if self.place.exists():
                names = self._names(_stored_keys(group), distances=True)
                has_distances = self._header() == names
                self._write(draft, group, has_distances and "distances" in group, rows)
                same = draft.digest() == self.place.digest()
                if same and (has_distances or not distances):
                    return
                if not same and not overwrite:
                    raise InputError(
                        f"{self.place} holds other labels. Add --overwrite to replace it."
                    )
            self._write(draft, group, distances, rows)
            draft.move(self.place)
        finally:
            draft.remove()

    def _names(self, keys: tuple[str, ...], distances: bool) -> list[str]:
        names = list(keys)
        for name in ("label", "distance") if distances else ("label",):
            while name in names:
                name = f"cluster_{name}"
            names.append(name)
        return _as_text(pa.array(names)).to_pylist() if self._format == ".csv" else names

    def _header(self) -> list[str] | None:
        import pyarrow.parquet

        with self.place.open() as file:
            try:
                if self._format == ".parquet":
                    return list(pyarrow.parquet.read_schema(file).names)
                return next(csv.reader([file.read(2**16).partition(b"\n")[0].decode()]))
            except (ValueError, OSError, csv.Error):
                return None

    def _write(self, place: Place, group: zarr.Group, distances: bool, read_rows: int) -> None:
        import pyarrow.csv
        import pyarrow.parquet

        names = self._names(_stored_keys(group), distances)
        writer_type = pyarrow.parquet.ParquetWriter
        batches = _batches(group, distances, read_rows)
        if self._format == ".csv":
            writer_type = pyarrow.csv.CSVWriter
            batches = ([_as_text(column) for column in batch] for batch in batches)
        tables = (pa.table(batch, names) for batch in batches)
        first = next(tables)
        if place.local:
            Path(place.path).parent.mkdir(parents=True, exist_ok=True)
        with (
            place.open("wb") as file,
            writer_type(file, first.schema) as writer,
        ):
            for table in itertools.chain([first], tables):
                writer.write_table(table)


def _stored_keys(group: zarr.Group) -> tuple[str, ...]:
    keys: Any = group.attrs["row_keys"]
    return tuple(name for name, _ in keys["columns"])


def _as_text(column: pa.Array) -> pa.Array:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    if not pa.types.is_string(column.type):
        return column
    formula = pc.match_substring_regex(column, _FORMULA)
    risky = pc.and_not(formula, pc.match_substring_regex(column, _NEGATIVE_NUMBER))
    return pc.if_else(risky, pc.binary_join_element_wise("'", column, ""), column)


def _batches(group: zarr.Group, distances: bool, read_rows: int) -> Iterator[list[pa.Array]]:
    names = ("labels", "distances") if distances else ("labels",)
    arrays = [get_array(group, name) for name in names]
    readers = [_RowReader(array, read_rows) for array in arrays]
    keys: Any = group.attrs["row_keys"]
    key_arrays = [name and get_array(group, name) for _, name in keys["columns"]]
    for box in runs(arrays[0].shape, BATCH_ROWS):
        count = math.prod(extent(box))
        positions = np.unravel_index(np.arange(count), extent(box))
        key_columns = [
            _key(array, axis).take(along)
            for array, axis, along in zip(key_arrays, box, positions, strict=True)
        ]
        yield key_columns + [pa.array(reader.take(count), from_pandas=True) for reader in readers]


def _key(coordinate: zarr.Array | None, axis: slice) -> pa.Array:
    if coordinate is None:
        return pa.array(np.arange(axis.start, axis.stop))
    values = decode_times(np.asarray(coordinate[axis]), coordinate.attrs.asdict())
    if values.dtype.kind in "OSTU":
        return pa.array([str(value) for value in values.tolist()], pa.string())
    return pa.array(values)


class _RowReader:
    """Hands out an array's values in row order, from reads far larger than a batch."""

    def __init__(self, array: zarr.Array, rows: int) -> None:
        self._reads = (np.ravel(array[box]) for box in runs(array.shape, max(rows, BATCH_ROWS)))
        self._unread = np.empty(0, array.dtype)

    def take(self, count: int) -> np.ndarray:
        while len(self._unread) < count:
            self._unread = np.concatenate([self._unread, next(self._reads)])
        taken, self._unread = self._unread[:count], self._unread[count:]
        return taken
