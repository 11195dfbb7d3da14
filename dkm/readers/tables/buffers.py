"""Arrow arrays to and from plain values. PyArrow's own ways import pandas, which takes longer than
a small fit, and costs every worker memory."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa


def strings(values: Iterable[str]) -> pa.Array:
    encoded = [value.encode() for value in values]
    ends = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(
        len(encoded), pa.py_buffer(ends), pa.py_buffer(b"".join(encoded))
    )


def numbers(array: pa.Array, dtype: Any = np.float64) -> np.ndarray:
    """The array cast to `dtype`, with whatever lies under its nulls."""
    dtype = np.dtype(dtype)
    array = array.cast(pa.from_numpy_dtype(dtype))
    return np.frombuffer(
        array.buffers()[1] or b"", dtype, len(array), array.offset * dtype.itemsize
    )


def flags(array: pa.Array) -> np.ndarray:
    return numbers(array, np.uint8).view(bool)
