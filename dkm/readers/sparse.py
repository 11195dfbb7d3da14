"""Sparse matrices, in memory, in Dask or stored as three arrays. Rows are never made dense."""

from itertools import pairwise
from typing import Any, Self

import numpy as np
import scipy.sparse

from dkm.boxes import Box, within
from dkm.errors import InputError
from dkm.readers.arrays import Array, MemoryArray, copy_with
from dkm.readers.options import ReadOptions
from dkm.readers.rows import ArraySource, ColumnGroup, storable
from dkm.readers.spill import Spill
from dkm.source import Values

_BYTES_TO_TRANSPOSE = 48  # per value: it is held as read, as rows, and on its way out


class SparseSource(ArraySource):
    sparse = True
    as_nan = False

    def __init__(self, array: Any, chosen: list[int] | None, nodata: float | None) -> None:
        self.groups = [ColumnGroup(array, (0, None), slice(0, array.shape[1]))]
        self.shape, self.chosen = array.shape[:1], chosen
        self.n_features = len(chosen) if chosen else array.shape[1]
        self.dtype, self.in_memory = self.groups[0].dtype, array.in_memory
        self.per_row = array.per_row
        self.nodata = storable([nodata], self.dtype)

    @property
    def row_bytes(self) -> float:
        return self.per_row * (self.dtype.itemsize + 4) + 8 + 8 * self.weighted

    def _select(self, chosen: list[int]) -> None:
        self.chosen = [self.chosen[j] for j in chosen] if self.chosen else chosen

    def with_gaps(self) -> Self:
        if not self.nodata:
            return self
        if self.nodata == (0,):
            raise InputError("Filling the zeros of a sparse input would make it dense.")
        return copy_with(self, as_nan=True, dtype=np.promote_types(self.dtype, np.float32))

    def read(self, box: Box) -> Values:
        group = self.groups[0]
        rows: Any = group.data.read(group.data_box(box))
        rows = (rows[:, self.chosen] if self.chosen else rows).astype(self.dtype, copy=False)
        if not rows.has_canonical_format:
            rows = rows.copy()
            rows.sum_duplicates()
        if self.as_nan:
            data = np.where(rows.data == self.nodata[0], np.nan, rows.data)
            return Values(copy_with(rows, data=data), self.read_weights(box))
        return Values(rows, self.read_weights(box), self._missing_rows(rows))

    def _missing_rows(self, rows: Any) -> np.ndarray | None:
        if not self.nodata:
            return None
        (value,) = self.nodata
        hits = np.r_[0, np.cumsum(rows.data == value)][rows.indptr]
        unstored = np.diff(rows.indptr) < self.n_features
        return (np.diff(hits) > 0) | (unstored & (value == 0))


class MemoryCsr(MemoryArray):
    sparse = True

    def __init__(self, matrix: Any) -> None:
        super().__init__(matrix.tocsr() if matrix.ndim == 2 else matrix)
        self.per_row = matrix.nnz / max(1, self.shape[0])

    def cut(self, box: Box) -> Any:
        rows = within(box, self.held)[0]
        ends = self.array.indptr[rows.start : rows.stop + 1]
        values = slice(ends[0], ends[-1])
        # The constructor would copy a view that is much smaller than its base.
        cut = scipy.sparse.csr_array((len(ends) - 1, self.shape[1]), dtype=self.dtype)
        cut.data, cut.indices = self.array.data[values], self.array.indices[values]
        cut.indptr = ends - ends[0]
        return cut


class StoredCsr(Array):
    sparse = True

    def __init__(self, data: Array, indices: Array, indptr: Array, width: int, name: str) -> None:
        self.parts, self.name = (data, indices, indptr), name
        self.shape, self.dtype = (indptr.shape[0] - 1, width), data.dtype
        self.per_row = data.shape[0] / max(1, self.shape[0])

    def read(self, box: Box) -> Any:
        data, indices, indptr = self.parts
        ends = indptr[box[0].start : box[0].stop + 1].astype(np.int64)
        span = slice(int(ends[0]), int(ends[-1]))
        width = self.shape[1]
        # The kernels trust these, and a chunk that is absent reads as zeros.
        if (np.diff(ends) < 0).any() or not 0 <= span.start <= span.stop <= indices.shape[0]:
            raise self._damaged("its index pointer decreases, or points outside its values")
        columns, values = indices[span], data[span]
        if columns.size and not 0 <= columns.min() <= columns.max() < width:
            raise self._damaged("an index is outside its shape")
        if values.dtype == np.float16:  # which SciPy cannot hold
            values = values.astype(np.float32)
        index = np.int32 if max(len(values), width) < 2**31 else np.int64
        arrays = values, columns.astype(index, copy=False), (ends - ends[0]).astype(index)
        return scipy.sparse.csr_array(arrays, shape=(len(ends) - 1, width))

    def _damaged(self, fault: str) -> InputError:
        return InputError(f"The sparse matrix {self.name} is damaged: {fault}.")

    def restrict(self, box: Box) -> Self:
        data, indices, indptr = self.parts
        if not any(isinstance(part, MemoryArray) for part in self.parts):
            return self
        rows = slice(box[0].start, box[0].stop + 1)
        ends = indptr[rows]
        values = (slice(int(ends[0]), int(ends[-1])),)
        parts = data.restrict(values), indices.restrict(values), indptr.restrict((rows,))
        return copy_with(self, parts=parts)

    def notes(self) -> list[str]:
        return [note for part in self.parts for note in part.notes()]

    def close(self) -> None:
        for part in self.parts:
            part.close()


def transposed(columns: StoredCsr, options: ReadOptions) -> StoredCsr:
    """The rows of a matrix stored by columns: turn a slab of columns at a time, then join them."""
    width, height = columns.shape
    most = max(1, options.buffer_bytes * 4 // _BYTES_TO_TRANSPOSE)
    edges = _cuts(columns.parts[2][:], most, width)
    counts = np.zeros(height, np.int64)
    slabs = []
    for first, last in pairwise(edges):
        slab = columns.read((slice(first, last),)).T.tocsr()
        counts += np.diff(slab.indptr)
        slabs.append(_spilled([slab], last - first, columns, options, share=4 * len(edges)))
    if len(slabs) == 1:
        return slabs[0]
    blocks = (
        scipy.sparse.hstack([slab.read((slice(a, b),)) for slab in slabs], format="csr")
        for a, b in pairwise(_cuts(np.cumsum(counts), most, height))
    )
    return _spilled(blocks, width, columns, options, share=4)


def _cuts(totals: np.ndarray, most: int, stop: int) -> list[int]:
    """From 0 to `stop`, where a running total has grown by about `most`."""
    inner = np.searchsorted(totals, np.arange(most, totals[-1], most))
    return sorted({0, *inner.tolist(), stop})


def _spilled(
    blocks: Any, width: int, like: StoredCsr, options: ReadOptions, share: int
) -> StoredCsr:
    data, indices, indptr = (
        Spill(options, dtype, share=share) for dtype in (like.dtype, np.int32, np.int64)
    )
    indptr.append(np.zeros(1))
    for block in blocks:
        indptr.append(block.indptr[1:].astype(np.int64) + data.count)
        data.append(block.data)
        indices.append(block.indices)
    return StoredCsr(data.finish(), indices.finish(), indptr.finish(), width, like.name)
