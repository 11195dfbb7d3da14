"""The Zarr arrays that dkm writes. Every chunk is stored, and has a checksum and one writer."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import google_crc32c
import numcodecs
import numpy as np
import zarr
from zarr.buffer import cpu
from zarr.codecs import BloscCodec, Crc32cCodec, ZstdCodec
from zarr.core.sync import sync  # private: the readers take it from here

from dkm.boxes import Box, extent, pieces, regular_starts, whole, within
from dkm.storage.paths import StoragePath

# Shuffled, the bytes that all labels or values share lie side by side, which even LZ4 finds.
_BLOSC: dict[str, Any] = {"cname": "lz4", "clevel": 5}
ROW_ARRAYS = "labels", "distances", "nearest"
NEAREST_DIM = "nearest_rank"
_NEAREST_CHUNK = 1 << 23  # values, beyond which the last axis is cut too


def is_text(dtype: Any) -> bool:
    return np.dtype(dtype).kind in "OSTU"


def create_array(
    group: zarr.Group, name: str, shape: tuple[int, ...], dtype: Any, **options: Any
) -> zarr.Array:
    """`options` are those of Zarr's `create_array`."""
    compressor = ZstdCodec() if is_text(dtype) else BloscCodec(**_BLOSC, shuffle="shuffle")
    return group.create_array(
        name,
        shape=shape,
        dtype=str if is_text(dtype) else dtype,
        compressors=(compressor, Crc32cCodec()),
        config={"write_empty_chunks": True},  # so that an absent chunk is a lost one
        **options,
    )


def write_chunks(array: zarr.Array, box: Box, values: np.ndarray) -> None:
    """Write a box of whole chunks to an array of numbers from `create_array`.

    This takes half the time of `array[box] = values`, which copies each chunk several times, and
    does so on one thread for all callers.
    """
    box = (*box, *whole(array.shape[len(box) :]))
    values = values.reshape(extent(box))
    for position, part in pieces(box, regular_starts(array.shape, array.chunks)):
        chunk = values[within(part, box)]
        if chunk.shape != array.chunks:  # a chunk at the edge is stored at its full size
            padded = np.full(array.chunks, array.fill_value, array.dtype)
            padded[whole(chunk.shape)] = chunk
            chunk = padded
        encoded = _encode(np.ascontiguousarray(chunk, array.dtype))
        stored = array.store_path / array.metadata.encode_chunk_key(position)
        sync(stored.set(cpu.Buffer.from_bytes(encoded)))


def _encode(chunk: np.ndarray) -> bytes:
    body = numcodecs.Blosc(**_BLOSC, shuffle=numcodecs.Blosc.SHUFFLE).encode(chunk)
    return body + google_crc32c.value(body).to_bytes(4, "little")


def get_array(group: zarr.Group, name: str) -> zarr.Array:
    array = group[name]
    if not isinstance(array, zarr.Array):
        raise KeyError(name)
    return array


def read_array(group: zarr.Group, name: str) -> np.ndarray:
    array = get_array(group, name)
    # Zarr would read a lost chunk as fill values.
    keys = map(array.metadata.encode_chunk_key, np.ndindex(array.cdata_shape))
    if array.size and not all(sync((array.store_path / key).exists()) for key in keys):
        raise ValueError(f"part of {array.path} is missing")
    return np.asarray(array[...])


class Fragment(NamedTuple):
    """Consecutive rows of a one-dimensional input that do not yet fill their stored chunk."""

    start: int
    columns: tuple[np.ndarray, ...]  # one for each of the sink's arrays

    @property
    def stop(self) -> int:
        return self.start + len(self.columns[0])

    def between(self, start: int, stop: int) -> tuple[np.ndarray, ...]:
        return tuple(column[start - self.start : stop - self.start] for column in self.columns)

    def cut(self, start: int, stop: int) -> "Fragment":
        """A copy, which does not keep the whole block alive."""
        return Fragment(start, tuple(column.copy() for column in self.between(start, stop)))


@dataclass
class LabelSink:
    arrays: tuple[zarr.Array, ...]
    wants_distances: bool
    n_nearest: int

    @classmethod
    def create(
        cls,
        group: zarr.Group,
        shape: tuple[int, ...],
        block_shape: tuple[int, ...],
        dims: tuple[str, ...],
        attributes: dict[str, Any],
        distances: bool,
        nearest: int = 0,
    ) -> "LabelSink":
        fills = {"labels": np.int32(-1)} | ({"distances": np.float64("nan")} if distances else {})
        chunks = tuple(max(size, 1) for size in block_shape)
        layouts = {name: (fill, shape, chunks, dims) for name, fill in fills.items()}
        if nearest:
            parts = -(-nearest * math.prod(chunks) // _NEAREST_CHUNK)
            last = (*shape, nearest), (*chunks, -(-nearest // parts)), (*dims, NEAREST_DIM)
            layouts["nearest"] = fills["labels"], *last
        arrays = [
            create_array(
                group,
                name,
                shape,
                fill.dtype,
                chunks=chunks,
                fill_value=fill,
                dimension_names=dims,
                attributes=attributes,
            )
            for name, (fill, shape, chunks, dims) in layouts.items()
        ]
        return cls(tuple(arrays), distances, nearest)

    def write(self, box: Box, labels: np.ndarray, *wanted: np.ndarray) -> list[Fragment]:
        columns = labels, *wanted
        if len(box) == 1:
            return self._write_whole_chunks(Fragment(box[0].start, columns))
        self._write(box, columns)
        return []

    def merge(self, left: list[Fragment] | None, right: list[Fragment] | None) -> list[Fragment]:
        if not left or not right or left[-1].stop != right[0].start:
            return [*(left or ()), *(right or ())]
        pairs = zip(left[-1].columns, right[0].columns, strict=True)
        joined = Fragment(left[-1].start, tuple(np.concatenate(pair) for pair in pairs))
        return [*left[:-1], *self._write_whole_chunks(joined), *right[1:]]

    def _write_whole_chunks(self, rows: Fragment) -> list[Fragment]:
        """Write the chunks that `rows` cover, and return what is left over at each end."""
        (size,), (total,) = self.arrays[0].chunks, self.arrays[0].shape
        start = -(-rows.start // size) * size
        stop = total if rows.stop == total else rows.stop // size * size
        ends = [(rows.start, rows.stop)]
        if start < stop:
            self._write((slice(start, stop),), rows.between(start, stop))
            ends = [(rows.start, start), (stop, rows.stop)]
        return [rows.cut(first, last) for first, last in ends if first < last]

    def _write(self, box: Box, columns: tuple[np.ndarray, ...]) -> None:
        for array, column in zip(self.arrays, columns, strict=False):
            write_chunks(array, box, column)


def lacks_labels(root: StoragePath, group: zarr.Group) -> bool:
    """Whether any chunk of a group's `ROW_ARRAYS` is absent from the store at `root`."""
    arrays = (get_array(group, name) for name in ROW_ARRAYS if name in group)
    # Zarr's own count takes time that grows with the square of the chunks.
    return any(len((root / array.path / "c").files()) < array.nchunks for array in arrays)
