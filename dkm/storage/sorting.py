"""Sort more rows than memory holds, by label, distance and row number.

Workers write sorted runs, in small batches. The batches' first keys show where to cut all the runs
into ranges that fit in memory, and each range is then read from every run and sorted on its own.
"""

import itertools
import secrets
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dkm.errors import RunError
from dkm.storage.paths import StoragePath
from dkm.storage.row_columns import varying_bytes

KEY_COLUMNS = ("label", "distance", "row")
FAN_IN = 64  # runs that are merged at once
_SORT_BYTES = 16  # for each row, while it is sorted

# A row's key is its three numbers in big-endian order, so keys compare as bytes.
KEY = np.dtype("S20")
_KEY_PARTS = np.dtype([("label", ">u4"), ("distance", ">f8"), ("row", ">u8")])
LOWEST, HIGHEST = np.bytes_(b""), np.bytes_(b"\xff")

# A run is an array of these, in order. `weight` is the memory that a batch takes to sort.
_BATCH = np.dtype(
    [
        ("first", KEY),
        ("last", KEY),
        ("file", "u8"),
        ("start", "u4"),
        ("stop", "u4"),
        ("weight", "u4"),
    ]
)
Run = np.ndarray


def keys_at(table: pa.Table, positions: np.ndarray) -> np.ndarray:
    keys = np.empty(len(positions), _KEY_PARTS)
    for name in KEY_COLUMNS:
        keys[name] = table[name].to_numpy()[positions]
    return keys.view(KEY)


def labels_in(keys: np.ndarray) -> np.ndarray:
    return keys.view(_KEY_PARTS)["label"]


def cluster_starts(keys: np.ndarray) -> np.ndarray:
    """The least key with each one's label."""
    return keys.astype("S4").astype(KEY)


def weights(table: pa.Table) -> np.ndarray:
    fixed = sum(t.bit_width if pa.types.is_primitive(t) else 32 for t in table.schema.types) // 8
    return varying_bytes(table.columns) + (fixed + _SORT_BYTES)


def sort_order(table: pa.Table) -> np.ndarray:
    """NumPy sorts one 64-bit word for each row, and Arrow settles what those leave open.

    The word holds the label, the distance as finely as there is room for, and the position.
    """
    labels, distances, rows = (table[name].to_numpy() for name in KEY_COLUMNS)
    position_bits = len(table).bit_length()
    labels = labels - labels.min()
    distance_bits = 63 - position_bits - int(labels.max()).bit_length()
    # The bits of a float that is not negative rise with it.
    words = distances.view(np.int64)
    words = np.maximum(words - words.min(initial=words.max(), where=words > 0), 0)
    words >>= max(0, int(words.max()).bit_length() - distance_bits)
    words |= labels.astype(np.int64) << distance_bits
    words <<= position_bits
    words |= np.arange(len(table))
    words.sort()
    order = words & (2**position_bits - 1)
    words >>= position_bits
    tied = np.flatnonzero(words[1:] == words[:-1])
    a, b = order[tied], order[tied + 1]
    wrong = np.where(distances[a] == distances[b], rows[a] > rows[b], distances[a] > distances[b])
    if wrong.any():
        unsettled = np.unique(words[tied[wrong]])
        starts, stops = (np.searchsorted(words, unsettled, side) for side in ("left", "right"))
        at = np.repeat(stops - np.cumsum(stops - starts), stops - starts)
        at += np.arange(len(at))
        some = table.select(KEY_COLUMNS).take(order[at])
        order[at] = order[at][pc.sort_indices(some, [(n, "ascending") for n in KEY_COLUMNS])]
    return order


def cuts(runs: Sequence[Run], weight: float, low: bytes, high: bytes) -> list[bytes]:
    """Keys from `low` to `high`, between which lies about so much weight."""
    batches = np.concatenate(runs)
    batches = batches[np.argsort(batches["first"], kind="stable")]
    ranges = (np.cumsum(batches["weight"], dtype=np.int64) - batches["weight"]) // weight
    inner = batches["first"][1:][np.diff(ranges) > 0]
    return [low, *inner[(inner > low) & (inner < high)], high]


def between(runs: Sequence[Run], low: bytes, high: bytes) -> list[Run]:
    """The batches that may hold keys from `low` up to `high`."""
    parts = (run[bisect_left(run["last"], low) : bisect_left(run["first"], high)] for run in runs)
    return [part for part in parts if len(part)]


@dataclass(frozen=True)
class Sorter:
    folder: StoragePath  # of the runs, which every worker reaches
    schema: pa.Schema
    weight: int  # of the rows that a thread sorts at once
    limit: int | None  # only so many rows of each label are wanted

    def write_run(self, tables: list[pa.Table]) -> Run:
        """Empties `tables`, so that their memory is free for the sorted copy."""
        return self._write(next(self._sorted([tables], [LOWEST, HIGHEST])))

    def merge_runs(self, runs: Sequence[Run], low: bytes, high: bytes) -> Run:
        written = map(self._write, self.merged(runs, low, high))
        return np.concatenate([np.empty(0, _BATCH), *written])

    def merged(self, runs: Sequence[Run], low: bytes, high: bytes) -> Iterator[pa.Table]:
        """The rows from `low` up to `high`, in order. `limit` counts from `low`."""
        bounds = cuts(runs, self.weight, low, high) if runs else []
        ranges = (between(runs, *pair) for pair in itertools.pairwise(bounds))
        return self._sorted(([t for run in r for t in self._read(run)] for r in ranges), bounds)

    def remove(self, runs: Sequence[Run]) -> None:
        for file in np.unique(np.concatenate([run["file"] for run in runs])):
            self._path(file).remove()

    def _sorted(self, ranges: Iterable[list[pa.Table]], bounds: list[bytes]) -> Iterator[pa.Table]:
        label, count = -1, 0  # the last so far, and its rows
        for tables, edges in zip(ranges, itertools.pairwise(bounds), strict=True):
            if not tables:
                continue
            table = pa.concat_tables(tables).combine_chunks()
            tables.clear()
            order = _within(table, sort_order(table), *edges)
            if self.limit is not None and len(order):
                labels = table["label"].to_numpy()[order]
                starts = np.flatnonzero(np.diff(labels, prepend=-1))
                ranks = np.arange(len(order)) - np.repeat(starts, np.diff([*starts, len(order)]))
                ranks[labels == label] += count
                label, count, order = labels[-1], ranks[-1] + 1, order[ranks < self.limit]
            if len(order):
                table = table.take(order)
                yield table
            del table

    def _path(self, file: int) -> StoragePath:
        return self.folder / f"{file:016x}"

    def _write(self, table: pa.Table) -> Run:
        """In batches so small that a range reads little beyond its own rows."""
        ends = np.cumsum(weights(table))
        marks = np.arange(0, ends[-1], max(1, self.weight // (4 * FAN_IN)))
        starts = np.unique(np.searchsorted(ends, marks, "right"))
        stops = np.append(starts[1:], len(table))
        run = np.empty(len(starts), _BATCH)
        run["first"], run["last"] = keys_at(table, starts), keys_at(table, stops - 1)
        run["weight"] = np.diff(ends[stops - 1], prepend=0)
        run["file"] = name = secrets.randbits(64)  # a task may run twice
        (rows,) = table.to_batches()
        with self._path(name).open("wb") as file:
            sizes = [file.write(rows[a:b].serialize()) for a, b in zip(starts, stops, strict=True)]
        run["stop"] = np.cumsum(sizes)
        run["start"] = run["stop"] - sizes
        return run

    def _read(self, run: Run) -> Iterator[pa.Table]:
        for part in np.split(run, np.flatnonzero(np.diff(run["file"])) + 1):
            path, start, stop = self._path(part["file"][0]), part["start"][0], part["stop"][-1]
            try:
                data = path.filesystem.cat_file(path.path, int(start), int(stop))
            except FileNotFoundError:
                raise RunError(f"{path} is gone. All workers must share {self.folder}.") from None
            messages = pa.ipc.MessageReader.open_stream(data)
            yield pa.Table.from_batches(pa.ipc.read_record_batch(m, self.schema) for m in messages)


def _within(table: pa.Table, order: np.ndarray, *bounds: bytes) -> np.ndarray:
    def key(position: int) -> bytes:
        return keys_at(table, np.array([position]))[0]

    return order[slice(*(bisect_left(order, bound, key=key) for bound in bounds))]
