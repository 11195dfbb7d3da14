"""Many files as further rows. Each is opened for a read, and closed after it."""

import io
import math
import pickle
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from dkm.boxes import Box, extent, pieces, split_span, touched, whole
from dkm.readers.arrays import copy_with
from dkm.readers.options import ReadOptions
from dkm.readers.rows import ArraySource, counting_notes
from dkm.readers.spill import Spill, TemporaryFolder
from dkm.source import Column, Readable, Values

_WRITTEN_BYTES = _CONVERTED_BYTES = 2**20  # at a time


class Packer(pickle.Pickler):
    """Pickles an opened file. That drops its handles, and keeps what its header said."""

    def __init__(self) -> None:
        super().__init__(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        self.buffer = buffer
        self.folders: set[TemporaryFolder] = set()  # which would go with the original

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, TemporaryFolder):
            self.folders.add(value)
        return NotImplemented

    def pack(self, value: Any) -> bytes:
        self.dump(value)
        self.clear_memo()
        packed = self.buffer.getvalue()
        self.buffer.seek(0)
        self.buffer.truncate()
        return packed


class Pickles(Readable):
    """An object for each file, appended in order. They go to a temporary copy if they are many."""

    def __init__(self, options: ReadOptions) -> None:
        self.spill, self.packer = Spill(options, np.uint8), Packer()
        self.ends: Any = [0]
        self.pending = bytearray()

    def append(self, value: Any) -> None:
        self.pending += self.packer.pack(value)
        self.ends.append(self.spill.count + len(self.pending))
        if len(self.pending) > _WRITTEN_BYTES:
            self._flush()

    def _flush(self) -> None:
        self.spill.append(np.frombuffer(self.pending, np.uint8))
        self.pending = bytearray()

    def finish(self) -> Self:
        self._flush()
        self.data, self.folders = self.spill.finish(), self.packer.folders
        self.ends = np.array(self.ends)
        del self.spill, self.packer
        return self

    def __getitem__(self, n: int) -> Any:
        return pickle.loads(self.data.read((slice(*self.ends[n : n + 2].tolist()),)).data)

    def cut(self, span: range) -> Self:
        ends = self.ends[span.start : span.stop + 1]
        data = self.data.restrict((slice(int(ends[0]), int(ends[-1])),))
        return copy_with(self, ends=ends, data=data)

    def close(self) -> None:
        self.data.close()
        for folder in self.folders:
            folder.close()


class Parts(Readable):
    """The objects of files that lie one after another along an axis."""

    def __init__(self, objects: Pickles, starts: list[int], axis: int) -> None:
        self.objects, self.starts, self.axis = objects, starts, axis

    def within(self, box: Box) -> Iterator[tuple[Any, Box]]:
        """Each file that a box touches, with that part of the box from the file's own corner."""
        axis = self.axis
        for (n,), (part,) in pieces((box[axis],), (self.starts,)):
            own = slice(part.start - self.starts[n], part.stop - self.starts[n])
            yield self.objects[n], (*box[:axis], own, *box[axis + 1 :])

    def boxes(self, box: Box) -> Iterator[tuple[Any, Box]]:
        """As `within`, for sources. A stretch of a tile's rows takes a few of its boxes."""
        for file, part in self.within(box):
            is_flat = len(part) < len(file.shape)
            for own in split_span(file.shape, part[0].start, part[0].stop) if is_flat else [part]:
                yield file, own
            file.close()

    def restrict(self, box: Box) -> Self:
        span = touched(self.starts, box[self.axis])
        starts = self.starts[span.start : span.stop]
        return copy_with(self, objects=self.objects.cut(span), starts=starts)

    def close(self) -> None:
        self.objects.close()


class JoinedSource(ArraySource):
    """Files along one of their axes, or else in one dimension, each in C order."""

    as_nan = False

    def __init__(self, parts: Parts, shape: tuple[int, ...], row_bytes: float) -> None:
        self.parts, self.shape, self.groups, self.unweighted_bytes = parts, shape, [], row_bytes

    @property
    def row_bytes(self) -> float:
        return self.unweighted_bytes + 8 * self.weighted

    def with_gaps(self) -> Self:
        if not self.declares_nodata:
            return self
        dtype = np.promote_types(self.dtype, np.float32)
        row_bytes = self.unweighted_bytes * dtype.itemsize / self.dtype.itemsize
        return copy_with(
            self, as_nan=True, dtype=dtype, nodata_value=None, unweighted_bytes=row_bytes
        )

    def read(self, box: Box) -> Values:
        shape = extent(box)
        rows = weights = nodata = None
        matrices = []
        for file, own, place in self._pieces(box):
            values = (file.with_gaps() if self.as_nan else file).read(own)
            size = extent(place)
            if self.sparse:
                matrices.append(_as_sparse(values.rows.astype(self.dtype, copy=False)))
            elif size == shape:
                rows = values.rows.astype(self.dtype, copy=False)
            else:
                rows = np.empty((*shape, self.n_features), self.dtype) if rows is None else rows
                rows[place] = values.rows.reshape(*size, -1)
            if values.weights is not None:
                weights = np.empty(shape) if weights is None else weights
                weights[place] = values.weights.reshape(size)
            if values.nodata is not None:
                nodata = np.zeros(shape, bool) if nodata is None else nodata
                nodata[place] = values.nodata.reshape(size)
        if rows is None:
            import scipy.sparse

            rows = scipy.sparse.vstack(matrices, format="csr")
        return Values(
            rows.reshape(-1, self.n_features),
            super().read_weights(box) if weights is None else weights.ravel(),
            None if nodata is None else nodata.ravel(),
        )

    def read_weights(self, box: Box) -> np.ndarray | None:
        if self.weights is not None or not self.weighted:
            return super().read_weights(box)
        weights = np.empty(extent(box))
        for file, own, place in self._pieces(box):
            weights[place] = file.read_weights(own).reshape(extent(place))
        return weights.ravel()

    def _pieces(self, box: Box) -> Iterator[tuple[Any, Box, Box]]:
        """Boxes of files, in order, each with its place in `box`."""
        place, axis, at = list(whole(extent(box))), self.parts.axis, 0
        for file, own in self._boxes(box):
            length = extent(own)[axis] if len(own) == len(box) else math.prod(extent(own))
            place[axis], at = slice(at, at + length), at + length
            yield file, own, tuple(place)

    def _boxes(self, box: Box) -> Iterator[tuple[Any, Box]]:
        """Dense rows among sparse ones are converted a few at a time."""
        for file, own in self.parts.boxes(box):
            if file.sparse == self.sparse:
                yield file, own
            else:
                step = max(1, int(_CONVERTED_BYTES / file.row_bytes))
                yield from ((file, part) for _, part in pieces(own, (range(0, file.n_rows, step),)))

    def restrict(self, box: Box) -> Self:
        return copy_with(super().restrict(box), parts=self.parts.restrict(box))

    def notes(self) -> list[str]:
        return super().notes() + ([] if self.sparse else counting_notes(self))

    def close(self) -> None:
        super().close()
        self.parts.close()


def _as_sparse(rows: Any) -> Any:
    import scipy.sparse

    return rows if scipy.sparse.issparse(rows) else scipy.sparse.csr_array(rows)


class JoinedKept(Column):
    """A kept column of each file, or nulls where a file has none."""

    def __init__(self, parts: Parts, name: str, types: list[Any]) -> None:
        from dkm.readers.kept import common_type

        self.parts, self.name, self.type = parts, name, common_type(types, name)

    def batches(self, box: Box) -> Iterator[Any]:
        import pyarrow as pa

        # The files take turns, unless they join along the first axis.
        axis = self.parts.axis
        for _, outer in pieces(box[:axis], tuple(range(part.stop) for part in box[:axis])):
            for file, own in self.parts.boxes((*outer, *box[axis:])):
                if (column := file.kept.get(self.name)) is None:
                    yield pa.nulls(math.prod(extent(own)), self.type)
                else:
                    yield from (batch.cast(self.type, safe=False) for batch in column.batches(own))

    def restrict(self, box: Box) -> Self:
        return copy_with(self, parts=self.parts.restrict(box))
