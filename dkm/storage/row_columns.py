"""What a table says about each row beside its label: which row it is, and the kept columns."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import zarr

from dkm.boxes import Box, extent, split_box, whole
from dkm.errors import InputError
from dkm.files import Files
from dkm.source import Column, InputDescription
from dkm.storage.arrays import get_array, is_text
from dkm.storage.attributes import decode_times, has_times

# Both are fixed, so that a file's bytes do not depend on the budget.
BATCH_ROWS = 2**16
BATCH_BYTES = 2**21  # of text and lists

Kept = Mapping[str, Column]


def check_dates(description: InputDescription, output: object) -> None:
    """A Zarr cube is read without xarray, but the dates that name its rows are decoded by it."""
    keys = (description.coordinates.get(name) for name in description.key_names)
    if any(key and has_times(key.attrs) for key in keys) and not find_spec("xarray"):
        raise InputError(f"To write the dates in {output}, install dkm[cubes].")


class RowColumns:
    """The IDs or coordinates that a result stores, each row's file, then the kept columns."""

    def __init__(self, result: zarr.Group, kept: Kept, files: Files | None = None) -> None:
        stored: Any = result.attrs["row_keys"]
        self.shape = get_array(result, "labels").shape
        self.keys: dict[str, zarr.Array | None] = {}
        for name, array in stored["columns"]:
            while not array and name in kept:  # a position, and not the input's own column
                name = f"input_{name}"
            self.keys[name] = array and get_array(result, array)
        self.kept: dict[str, Any] = {}
        for name, column in _file_columns(files).items():
            while name in kept or name in self.keys:
                name = f"input_{name}"
            self.kept[name] = column
        self.kept |= {name: column for name, column in kept.items() if name not in self.keys}

    def names(self, *own: str) -> list[str]:
        """With those of further columns, which give way to the input's."""
        names = [*self.keys, *self.kept]
        for name in own:
            while name in names:
                name = f"cluster_{name}"
            names.append(name)
        return names

    def types(self) -> list[pa.DataType]:
        keys = next(self._keys((slice(0, 1),) * len(self.shape)))
        return [column.type for column in (*keys, *self.kept.values())]

    def batches(self, box: Box) -> Iterator[list[pa.Array]]:
        """The rows of a box, in C order."""
        kept = [Cursor([part] for part in column.batches(box)) for column in self.kept.values()]
        return _beside(self._keys(box), kept)

    def _keys(self, box: Box) -> Iterator[list[pa.Array]]:
        arrays = list(self.keys.values())
        # Long IDs lie in short chunks, and are read one chunk at a time.
        chunks = [array.chunks[0] for array in arrays if array is not None and array.nchunks > 1]
        for part in split_box(box, tuple(map(range, self.shape)), min([BATCH_ROWS, *chunks])):
            along = [_key(array, axis) for array, axis in zip(arrays, part, strict=True)]
            if len(part) == 1:
                yield along
                continue
            # In a cube each key is repeated for many rows.
            longest = sum(int(varying_bytes([key]).max()) for key in along)
            count = math.prod(extent(part))
            step = max(1, BATCH_BYTES // longest) if longest else count
            for start in range(0, count, step):
                at = np.unravel_index(np.arange(start, min(count, start + step)), extent(part))
                yield [key.take(positions) for key, positions in zip(along, at, strict=True)]


@dataclass(frozen=True)
class _FileColumn:
    """The name of each row's file, or without `names` its number in that file."""

    files: Files
    names: pa.Array | None = None

    @property
    def type(self) -> pa.DataType:
        return pa.int64() if self.names is None else pa.string()

    def batches(self, box: Box) -> Iterator[pa.Array]:
        shape = self.files.shape
        for part in split_box(box, tuple(map(range, shape)), BATCH_ROWS):
            places: Any = np.ix_(*(np.arange(axis.start, axis.stop) for axis in part))
            numbers, rows = self.files.locate(np.ravel_multi_index(places, shape).ravel())
            yield pa.array(rows) if self.names is None else self.names.take(numbers)


def _file_columns(files: Files | None) -> dict[str, _FileColumn]:
    if files is None:
        return {}
    names = pa.array([name.encode(errors="replace") for name in files.names], pa.string())
    files = replace(files, describe=None)  # which cannot be sent to a worker
    return {"file": _FileColumn(files, names), "row_in_file": _FileColumn(files)}


def _key(coordinate: zarr.Array | None, axis: slice) -> pa.Array:
    if coordinate is None:
        return pa.array(np.arange(axis.start, axis.stop))
    values = decode_times(np.asarray(coordinate[axis]), coordinate.attrs.asdict())
    if is_text(values.dtype):
        return pa.array([str(value) for value in values.tolist()], pa.string())
    return pa.array(values)


def digest_of(kept: Kept, shape: tuple[int, ...]) -> list[str]:
    """Kept values are no part of a job's identity, so only a read shows that they have changed."""

    def digest(name: str) -> str:
        hashed = hashlib.sha256(f"{name}: {kept[name].type}".encode())
        for table in regroup(pa.table([part], [name]) for part in kept[name].batches(whole(shape))):
            # A copy has nothing of the neighbouring rows in its buffers.
            hashed.update(table.take(np.arange(len(table))).to_batches()[0].serialize())
        return hashed.hexdigest()

    return [digest(name) for name in kept]


class Cursor:
    """Hands out so many rows at a time, from batches of columns that are cut anywhere."""

    def __init__(self, batches: Iterable[list[pa.Array]]) -> None:
        self._batches = iter(batches)
        self._unread: list[pa.Array] = []

    def take(self, count: int) -> Iterator[list[pa.Array]]:
        while count:
            batch = self._unread or next(self._batches)
            size = min(count, len(batch[0]))
            self._unread = [column[size:] for column in batch] if size < len(batch[0]) else []
            count -= size
            if size:
                yield [column[:size] for column in batch]


def _beside(batches: Iterable[list[pa.Array]], others: list[Cursor]) -> Iterator[list[pa.Array]]:
    if not others:
        yield from batches
        return
    for batch in _beside(batches, others[:-1]):
        start = 0
        for part in others[-1].take(len(batch[0])):
            stop = start + len(part[0])
            yield [*(column[start:stop] for column in batch), *part]
            start = stop


def regroup(
    tables: Iterable[pa.Table], rows: int = BATCH_ROWS, size: int = 0
) -> Iterator[pa.Table]:
    """The same rows, cut where the rows alone decide: at so many, or at `size` varying bytes."""
    held: list[pa.Table] = []
    size, count, used = size or BATCH_BYTES, 0, 0
    for table in tables:
        ends = np.cumsum(varying_bytes(table.columns))
        start, before = 0, -used
        while True:
            stop = min(start + rows - count, int(np.searchsorted(ends, before + size, "right")))
            stop = max(stop, start + (not count))
            if stop >= len(table):
                break
            yield pa.concat_tables([*held, table[start:stop]]).combine_chunks()
            held, count, start, before = [], 0, stop, int(ends[stop - 1]) if stop else 0
        held.append(table[start:])
        count, used = count + len(table) - start, (int(ends[-1]) if len(table) else 0) - before
    if held:
        yield pa.concat_tables(held).combine_chunks()


def varying_bytes(columns: list[Any]) -> np.ndarray:
    """The bytes of text and lists in each row."""
    varying = (_cell_bytes(column) for column in columns if not pa.types.is_primitive(column.type))
    return sum(varying, np.zeros(len(columns[0]), np.int64))


def _cell_bytes(column: Any) -> Any:
    """Of each cell, or one number for all."""
    kind = column.type
    if pa.types.is_null(kind) or not len(column):
        return 0
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return pc.binary_length(column).fill_null(0).to_numpy()
    if not pa.types.is_nested(kind):
        return 4 if pa.types.is_dictionary(kind) else -(-kind.bit_width // 8)
    if isinstance(column, pa.ChunkedArray):
        return np.concatenate([np.broadcast_to(_cell_bytes(c), len(c)) for c in column.chunks])
    if pa.types.is_struct(kind):
        return sum(map(_cell_bytes, column.flatten()))
    if pa.types.is_map(kind):
        column = column.cast(pa.list_(kind.field(0).type))
    lengths = pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)
    if np.ndim(inner := _cell_bytes(column.flatten())) == 0:
        return lengths * inner
    return np.diff(np.append(0, np.cumsum(inner))[np.append(0, np.cumsum(lengths))])
