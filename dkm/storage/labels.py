"""The labels of a result, written by the workers so that each stored chunk has one writer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

from dkm.storage.place import Place
from dkm.storage.result import get_array
from dkm.storage.source import Box

# Labels use few of their bits, so shuffled bit planes compress both well and fast.
_CODECS = (BloscCodec(cname="lz4", clevel=5, shuffle="bitshuffle"), Crc32cCodec())


class Fragment(NamedTuple):
    """Consecutive rows of a one-dimensional input that do not yet fill their stored chunk."""

    start: int
    columns: tuple[np.ndarray, ...]  # labels, and distances if they are wanted

    @property
    def stop(self) -> int:
        return self.start + len(self.columns[0])

    def cut(self, start: int, stop: int) -> "Fragment":
        part = slice(start - self.start, stop - self.start)
        return Fragment(start, tuple(column[part].copy() for column in self.columns))


@dataclass
class LabelSink:
    arrays: tuple[zarr.Array, ...]
    wants_distances: bool

    @classmethod
    def create(
        cls,
        group: zarr.Group,
        shape: tuple[int, ...],
        block_shape: tuple[int, ...],
        dims: tuple[str, ...],
        attributes: dict[str, Any],
        distances: bool,
    ) -> "LabelSink":
        fills = {"labels": np.int32(-1)} | ({"distances": np.float64("nan")} if distances else {})
        arrays = [
            group.create_array(
                name,
                shape=shape,
                chunks=tuple(max(size, 1) for size in block_shape),
                dtype=fill.dtype,
                fill_value=fill,
                compressors=_CODECS,
                dimension_names=dims,
                attributes=attributes,
                config={"write_empty_chunks": True},  # then an absent chunk is a lost one
            )
            for name, fill in fills.items()
        ]
        return cls(tuple(arrays), distances)

    def write(self, box: Box, labels: np.ndarray, distances: np.ndarray | None) -> list[Fragment]:
        columns = (labels,) if distances is None else (labels, distances)
        if len(box) == 1:
            return list(self._write_whole_chunks(Fragment(box[0].start, columns)))
        shape = tuple(axis.stop - axis.start for axis in box)
        for array, column in zip(self.arrays, columns, strict=False):
            array[box] = column.reshape(shape)
        return []

    def merge(self, left: list[Fragment] | None, right: list[Fragment] | None) -> list[Fragment]:
        if not left or not right or left[-1].stop != right[0].start:
            return [*(left or ()), *(right or ())]
        pairs = zip(left[-1].columns, right[0].columns, strict=True)
        joined = Fragment(left[-1].start, tuple(np.concatenate(pair) for pair in pairs))
        return [*left[:-1], *self._write_whole_chunks(joined), *right[1:]]

    def _write_whole_chunks(self, rows: Fragment) -> Iterator[Fragment]:
        """Write the chunks that `rows` cover, and yield what is left over at each end."""
        (size,), (total,) = self.arrays[0].chunks, self.arrays[0].shape
        start = -(-rows.start // size) * size
        stop = total if rows.stop == total else rows.stop // size * size
        ends = [(rows.start, rows.stop)]
        if start < stop:
            for array, column in zip(self.arrays, rows.columns, strict=False):
                array[start:stop] = column[start - rows.start : stop - rows.start]
            ends = [(rows.start, start), (stop, rows.stop)]
        yield from (rows.cut(*end) for end in ends if end[0] < end[1])


def lacks_labels(root: Place, group: zarr.Group) -> bool:
    """Whether any chunk of a group's labels or distances is absent from the store at `root`."""
    arrays = (get_array(group, name) for name in ("labels", "distances") if name in group)
    # Zarr's own count takes time that grows with the square of the chunks.
    return any(len((root / array.path / "c").files()) < array.nchunks for array in arrays)
