"""Delta Lake. Most tables are read as the Parquet files that their log lists."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

from dkm.errors import InputError
from dkm.readers.options import ReadOptions
from dkm.readers.rows import DenseSource
from dkm.storage.location import is_folder, redact

_PLAIN_FEATURES = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}
_IN_ORDER = {"datafusion.execution.target_partitions": "1"}


@contextmanager
def _opened(url: str) -> Iterator[Any]:
    try:
        import deltalake
    except ImportError:
        raise InputError(
            f"To read the Delta Lake table {redact(url)}, install dkm[delta]."
        ) from None
    import pyarrow as pa

    try:
        yield deltalake.DeltaTable(url)
    except (deltalake.exceptions.DeltaError, pa.ArrowInvalid) as error:
        raise InputError(redact(f"Cannot read the Delta Lake table {url}: {error}")) from None


def _special_feature(table: Any) -> str | None:
    """One that makes the rows differ from those in the files."""
    protocol = table.protocol()
    features = set(protocol.reader_features or ()) - _PLAIN_FEATURES
    return min(features, default="columnMapping" if protocol.min_reader_version == 2 else None)


def live_paths(url: str) -> set[str]:
    """Within the table."""
    with _opened(url) as table:
        if feature := _special_feature(table):
            raise InputError(
                f"The Delta Lake table {redact(url)} uses {feature}, so its files alone do not "
                "give its rows. Name the table's own folder as the only input."
            )
        return set(map(unquote, table.get_add_actions().column("path").to_pylist()))


def scan_if_needed(url: str, options: ReadOptions) -> DenseSource | None:
    """A table with deletion vectors or column mapping, which only its own library can read."""
    if not (is_folder(url) and is_folder(f"{url}/_delta_log")):
        return None
    import pyarrow as pa

    from dkm.readers.arrow_files import open_batches

    with _opened(url) as table:
        if _special_feature(table) is None:
            return None
        batches = pa.RecordBatchReader.from_stream(table.scan(session_config=_IN_ORDER))
        return open_batches(batches, options, table.metadata().partition_columns)
