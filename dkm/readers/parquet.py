"""Open Parquet files, and read their footers."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dkm.errors import InputError
from dkm.readers.options import ReadOptions
from dkm.readers.parquet_files import partition_keys
from dkm.readers.row_group_table import (
    open_footers,
)
from dkm.readers.row_groups import (
    Footer,
    RowGroup,
    footer_of,
    raise_unless_damage,
)
from dkm.readers.rows import DenseSource
from dkm.storage.location import is_url, open_filesystem, redact

_BUFFER_BYTES = 2**16  # with a buffer, a large column is not read into memory whole


@contextmanager
def _opened(location: str) -> Iterator[pq.ParquetFile]:
    filesystem, path = open_filesystem(location) if is_url(location) else (None, location)
    try:
        with (
            filesystem.open(path, "rb") if filesystem else pa.OSFile(path) as raw,
            pq.ParquetFile(
                raw, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            ) as file,
        ):
            yield file
    except (pa.ArrowException, OSError) as error:
        raise_unless_damage(error, location)
        raise InputError(f"{redact(location)} is not sound Parquet: {error}") from None


def open_parquet(location: str, files: list[str], options: ReadOptions) -> DenseSource:
    if not files:
        raise InputError(f"{options.name} holds no Parquet files.")
    with ThreadPoolExecutor(16) as pool:
        footers = (pool.map if is_url(files[0]) else map)(_read_footer, files)
        parts = list(zip(footers, partition_keys(location, files), strict=True))
    return open_footers(parts, options, None if files == [location] else files)


def _read_footer(location: str) -> Footer:
    opener = partial(_opened, location)
    with opener() as file:
        schema = file.schema_arrow
        implied: dict[str, tuple[pa.DataType, Any]] = {}
        stored = [file.metadata.row_group(n) for n in range(file.num_row_groups)]
        firsts = list(accumulate((group.num_rows for group in stored), initial=0))
        groups = [
            RowGroup(location, opener, n, firsts[n], group.num_rows, group.total_byte_size, implied)
            for n, group in enumerate(stored)
            if group.num_rows
        ]
        nullable = _nullable_integers(file.schema, stored)
    return footer_of(Footer(location, opener, groups, {}, nullable, implied, [], {}), schema)


def _nullable_integers(schema: pq.ParquetSchema, groups: list[pq.RowGroupMetaData]) -> set[str]:
    names = set()
    for n, leaf in enumerate(schema):
        if leaf.max_definition_level and leaf.physical_type.startswith(("INT", "BOOLEAN")):
            nulls = (getattr(group.column(n).statistics, "null_count", None) for group in groups)
            if any(count != 0 for count in nulls):
                names.add(re.sub(r"\.list\.\w+$", "", leaf.path))
    return names
