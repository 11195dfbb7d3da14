"""Tables and series that the caller holds, in other libraries than pandas and Dask."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np

from dkm.readers.objects import is_instance
from dkm.readers.options import ReadOptions
from dkm.readers.rows import DenseSource

_BATCH_ROWS = 2**10
_UNNAMED = "features"


def open_table(data: Any, options: ReadOptions) -> DenseSource | None:
    """None if `data` is no table. A series of vectors is a table of one list column."""
    data = _series_as_table(data)
    if is_instance(data, "dask.dataframe", "DataFrame"):
        from dkm.readers.frames import open_dask_frame

        return open_dask_frame(data, options)
    is_arrow = is_instance(data, "pyarrow", "Table", "RecordBatch")
    if (is_arrow or is_instance(data, "polars", "DataFrame")) and find_spec("pandas"):
        data = data.to_pandas()  # without pandas they are Arrow streams, like any other
    if is_instance(data, "pandas", "DataFrame"):
        from dkm.readers.frames import open_pandas

        return open_pandas(data, options)
    if (batches := _batches(data)) is None:
        return None
    from dkm.readers.arrow_files import open_batches

    return open_batches(batches, options)


def _series_as_table(data: Any) -> Any:
    if is_instance(data, "pyarrow", "Array", "ChunkedArray") and _is_vector(data.type):
        import pyarrow as pa

        return pa.table({_UNNAMED: data})
    if is_instance(data, "polars", "Series") and data.dtype.is_nested():
        return data.to_frame(data.name or _UNNAMED)
    if is_instance(data, "pandas", "Series") and data.dtype.kind == "O":
        holds_vectors = any(np.ndim(cell) for cell in data.dropna().iloc[:1])
    else:  # Dask may have turned them into text, which the table's reader explains
        holds_vectors = is_instance(data, "dask.dataframe", "Series") and data.dtype.kind in "OU"
    return data.to_frame(_UNNAMED if data.name is None else data.name) if holds_vectors else data


def _is_vector(column: Any) -> bool:
    from dkm.readers import arrow, table

    return arrow.kind_of(column) == table.VECTOR


def _batches(data: Any) -> Iterator[Any] | None:
    """A table that is computed, or stored, a part at a time."""
    if is_instance(data, "polars", "LazyFrame"):
        return (frame.to_arrow() for frame in data.collect_batches(chunk_size=_BATCH_ROWS * 8))
    if is_instance(data, "datasets", "Dataset"):
        return iter(data.with_format("arrow").iter(_BATCH_ROWS))
    if is_instance(data, "pyarrow.dataset", "Dataset"):
        return data.to_batches(batch_size=_BATCH_ROWS * 8, batch_readahead=1, fragment_readahead=1)
    is_column = hasattr(data, "dtype") or is_instance(data, "pyarrow", "ChunkedArray")
    if hasattr(data, "__arrow_c_stream__") and not is_column:
        import pyarrow as pa

        return iter(pa.RecordBatchReader.from_stream(data))
    return None
