"""The tasks of `--grouped`: sort a partition's rows into runs, and write a file from all runs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

from dkm.errors import InputError
from dkm.files import Files
from dkm.monitor import count_rows, expect_rows
from dkm.passes.blocks import Block, size_of
from dkm.passes.labelling import as_distances
from dkm.passes.partition import Partition
from dkm.passes.reading import Reading, read_stored, usable_rows
from dkm.polling import poll
from dkm.runtime.executors import TaskContext
from dkm.source import Source
from dkm.storage.arrays import get_array
from dkm.storage.paths import StoragePath
from dkm.storage.row_columns import Cursor, RowColumns, regroup
from dkm.storage.sorting import KEY_COLUMNS, Run, Sorter, keys_at, weights

CHANGED = "The input changed after it was labelled. Run the job again once nothing writes to it."
_GROUP_VALUES, _GROUP_ROWS, _GROUP_BYTES = 2**20, 2**17, 2**22  # the most in a row group


@dataclass(frozen=True)
class Layout:
    """The columns while rows are sorted: the key, the features as stored, and the input's own."""

    schema: pa.Schema
    names: list[str]  # in the files
    n_features: int
    dtype: np.dtype
    sparse: bool
    numbered: bool  # the first column is the row's number, which the key has already

    @classmethod
    def of(cls, source: Source, columns: RowColumns) -> "Layout":
        fields = dict(zip(KEY_COLUMNS, (pa.int32(), pa.float64(), pa.int64()), strict=True))
        if source.sparse:
            fields["values"] = pa.list_(pa.from_numpy_dtype(source.dtype))
            fields["indices"] = pa.list_(pa.int32())
        else:  # which Arrow moves with one copy for each row
            fields["values"] = pa.binary(source.n_features * source.dtype.itemsize)
        numbered = len(source.shape) == 1 and next(iter(columns.keys.values())) is None
        fields |= {str(n): kind for n, kind in enumerate(columns.types()[numbered:])}
        names = columns.names("label", "distance", "features")
        return cls(
            pa.schema(fields), names, source.n_features, source.dtype, source.sparse, numbered
        )

    def packed(self, values: Any) -> list[pa.Array]:
        if self.sparse:
            offsets = pa.array(values.indptr, pa.int32())
            parts = values.data, values.indices.astype(np.int32, copy=False)
            return [pa.ListArray.from_arrays(offsets, part) for part in parts]
        buffers = [None, pa.py_buffer(np.ascontiguousarray(values))]
        return [pa.Array.from_buffers(self.schema.field("values").type, len(values), buffers)]

    def unpacked(self, rows: pa.RecordBatch) -> pa.Table:
        """As the files hold them."""
        d, values = self.n_features, rows["values"]
        if self.sparse:
            dense = np.zeros((len(rows), d), self.dtype)
            owners = np.repeat(np.arange(len(rows)), values.value_lengths().to_numpy())
            dense[owners, rows["indices"].flatten().to_numpy()] = values.flatten().to_numpy()
        else:
            offset = values.offset * values.type.byte_width
            dense = np.frombuffer(values.buffers()[1] or b"", self.dtype, len(rows) * d, offset)
        offsets = np.arange(len(rows) + 1, dtype=np.int32) * d
        features = pa.ListArray.from_arrays(offsets, dense.ravel())
        own = rows.columns[len(KEY_COLUMNS) + 1 + self.sparse :]
        own = [rows["row"], *own] if self.numbered else own
        return pa.table([*own, rows["label"], rows["distance"], features], self.names)


@dataclass(frozen=True)
class Sorted:
    runs: list[Run]
    samples: list[np.ndarray]  # the keys of evenly spaced rows
    weight: int  # of all rows
    fingerprint: int

    def __add__(self, other: "Sorted") -> "Sorted":
        return Sorted(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )


@dataclass(frozen=True)
class SortRows:
    """Labels come from the result, so this takes no longer for a large k."""

    result: zarr.Group
    files: Files | None
    reading: Reading
    centers: np.ndarray
    layout: Layout
    sorter: Sorter
    spacing: int  # of the sampled rows

    def __call__(self, partition: Partition, _: None, context: TaskContext) -> tuple[Sorted, None]:
        source, blocks, sorter = partition.source, partition.blocks, self.sorter
        columns = RowColumns(self.result, source.kept, self.files)
        # A kept column may be readable only from its start, so consecutive blocks share one read.
        shared = Cursor(columns.batches(blocks.hull(partition.numbers)))
        runs, samples, held = [], [], []
        total = written = fingerprint = 0
        expect_rows(sum(size_of(blocks.box(number)) for number in partition.numbers))
        for number in partition.numbers:
            poll()
            box = blocks.box(number)
            stored, _checksum = read_stored(source, number, box, self.reading)
            block = usable_rows(stored, self.reading)
            stored = stored.take_as(block) if self.reading.preparation else block
            fingerprint += block.fingerprint()
            cursor = shared if len(box) == 1 else Cursor(columns.batches(box))
            for table in self._tables(block, stored, cursor):
                sampled = np.flatnonzero(table["row"].to_numpy() % self.spacing == 0)
                samples += [keys_at(table, sampled)] if len(sampled) else []
                held.append(table)
                total += int(weights(table).sum())
                if total - written >= sorter.weight:
                    runs.append(sorter.write_run(held))
                    written = total
            # What is held would keep a large block alive beside the next.
            if held and (stored.nbytes > sorter.weight or number == partition.numbers[-1]):
                runs.append(sorter.write_run(held))
                written = total
            count_rows(size_of(box))
            block = stored = table = None  # type: ignore[assignment]
        return Sorted(runs, samples, total, fingerprint), None

    def _tables(self, block: Block, stored: Block, cursor: Cursor) -> Iterator[pa.Table]:
        """The block's usable rows, a few at a time. `cursor` has all the rows of its box."""
        labels = np.ravel(get_array(self.result, "labels")[block.box])
        places = block.places
        labels = labels if places is None else labels[places]
        if labels.min(initial=0) < 0:
            raise InputError(CHANGED)
        distances = as_distances(block.space, block.costs(labels, self.centers))
        rows, count = block.index(), size_of(block.box)
        step = math.ceil(self.sorter.weight / 8 / (100 + stored.nbytes / max(1, len(block))))
        start = 0
        for first in range(0, count, step):
            for own in cursor.take(min(step, count - first)):
                part = slice(start, start + len(own[0]))
                if places is not None:
                    part = slice(*np.searchsorted(places, (part.start, part.stop)))
                    usable = pa.array(places[part].astype(np.int64) - start)
                start += len(own[0])
                if part.start < part.stop:
                    own = own[self.layout.numbered :]
                    own = own if places is None else [column.take(usable) for column in own]
                    key = labels[part], distances[part], rows[part]
                    values = self.layout.packed(stored.values[part])
                    yield pa.table([*key, *values, *own], schema=self.layout.schema)


def write_file(
    sorter: Sorter, layout: Layout, runs: Sequence[Run], low: bytes, high: bytes, path: StoragePath
) -> None:
    """Its bytes depend on the rows alone."""
    rows = max(1, min(_GROUP_ROWS, _GROUP_VALUES // layout.n_features))
    size = _GROUP_BYTES + (0 if layout.sparse else rows * layout.n_features * layout.dtype.itemsize)
    groups = regroup(sorter.merged(runs, low, high) if runs else [], rows, size)
    tables = (layout.unpacked(*group.to_batches()) for group in groups)
    if (table := next(tables, None)) is None:  # every row was skipped
        table = layout.unpacked(pa.RecordBatch.from_pylist([], layout.schema))
    *own, label, distance, features = layout.names
    # A dictionary is slow to give up on values that never repeat.
    repeating = [label, *(name for name in own if table[name].type != pa.int64())]
    if layout.sparse or layout.dtype.itemsize == 1:
        repeating.append(f"{features}.list.element")
    options = {"use_dictionary": repeating, "write_statistics": [*own, label, distance]}
    with (
        path.replacing() as file,
        pq.ParquetWriter(file, table.schema, write_page_checksum=True, **options) as writer,
    ):
        while table is not None:
            poll()
            writer.write_table(table)
            table = next(tables, None)
