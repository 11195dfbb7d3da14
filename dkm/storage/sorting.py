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
from dkm.polling import poll
from dkm.storage.paths import StoragePath
from dkm.storage.row_columns import varying_bytes

KEY_COLUMNS = ("label", "distance", "row")
FAN_IN = 128  # runs that are merged at once
_COPIED_BYTES = 2**21  # of sorted rows at once, which the CPU's cache holds
_SORT_BYTES = 8  # for each row, while it is sorted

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
        ("start", "u8"),
        ("stop", "u8"),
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
    batch_weight: int  # a range also reads the batch of each run that crosses its start
    limit: int | None  # only so many rows of each label are wanted

    def write_run(self, tables: list[pa.Table]) -> Run:
        """Empties `tables`, to free their memory."""
        return self._write(self._sorted([tables], [LOWEST, HIGHEST]))

    def merge_runs(self, runs: Sequence[Run], low: bytes, high: bytes) -> Run:
        return self._write(self.merged(runs, low, high))

    def merged(self, runs: Sequence[Run], low: bytes, high: bytes) -> Iterator[pa.Table]:
        """The rows from `low` up to `high`, in order. `limit` counts from `low`."""
        bounds = cuts(runs, self.weight, low, high)
        spans: list[list[tuple[int, int, int]]] = [[] for _ in bounds[1:]]
        for run in runs:
            for part in np.split(run, np.flatnonzero(np.diff(run["file"])) + 1):
                firsts = np.searchsorted(part["last"], bounds[:-1])
                stops = np.searchsorted(part["first"], bounds[1:])
                some = np.flatnonzero(firsts < stops)
                found = part["start"][firsts[some]].tolist(), part["stop"][stops[some] - 1].tolist()
                for n, start, stop in zip(some.tolist(), *found, strict=True):
                    spans[n].append((int(part["file"][0]), start, stop))
        return self._sorted(map(self._read, spans), bounds)

    def remove(self, runs: Sequence[Run]) -> None:
        for file in np.unique(np.concatenate([run["file"] for run in runs])):
            (self.folder / str(file)).remove()

    def _sorted(self, ranges: Iterable[list[pa.Table]], bounds: list[bytes]) -> Iterator[pa.Table]:
        label, count = -1, 0  # the last so far, and its rows
        for tables, edges in zip(ranges, itertools.pairwise(bounds), strict=True):
            table = pa.concat_tables(tables).combine_chunks()
            tables.clear()
            order = _within(table, sort_order(table), edges) if len(table) else np.empty(0)
            if self.limit is not None and len(order):
                labels = table["label"].to_numpy()[order]
                starts = np.flatnonzero(np.diff(labels, prepend=-1))
                sizes = np.diff(starts, append=len(order))
                ranks = np.arange(len(order)) - np.repeat(starts, sizes)
                ranks[labels == label] += count
                label, count, order = labels[-1], ranks[-1] + 1, order[ranks < self.limit]
            step = 1 + len(table) * _COPIED_BYTES // (1 + table.nbytes)
            for start in range(0, len(order), step):
                poll()
                yield pc.take(table, order[start : start + step], boundscheck=False)
            del table

    def _write(self, tables: Iterable[pa.Table]) -> Run:
        """As one stream of Arrow batches."""
        name, index = secrets.randbits(64), [np.empty(0, _BATCH)]  # a task may run twice
        with (
            (self.folder / str(name)).open("wb") as file,
            pa.output_stream(file, compression=None, buffer_size=2**18) as sink,
            pa.ipc.new_stream(sink, self.schema) as writer,
        ):
            writer.write_batch(pa.RecordBatch.from_pylist([], self.schema))  # so, the schema too
            for table in tables:
                poll()
                ends = np.cumsum(weights(table))
                marks = np.arange(0, ends[-1], self.batch_weight)
                edges = np.append(np.unique(np.searchsorted(ends, marks, "right")), len(table))
                offsets, (rows,) = [sink.tell()], table.to_batches()
                for start, stop in itertools.pairwise(edges.tolist()):
                    writer.write_batch(rows.slice(start, stop - start))
                    offsets.append(sink.tell())
                index.append(run := np.empty(len(edges) - 1, _BATCH))
                run["first"], run["last"] = (
                    keys_at(table, edges[:-1]),
                    keys_at(table, edges[1:] - 1),
                )
                run["file"], run["start"], run["stop"] = name, offsets[:-1], offsets[1:]
                run["weight"] = np.diff(ends[edges[1:] - 1], prepend=0)
        return np.concatenate(index)

    def _read(self, spans: list[tuple[int, int, int]]) -> list[pa.Table]:
        """Stretches of bytes, each given by its file, start and stop, as one stream."""
        folder, schema = self.folder, self.schema.serialize()
        paths = [f"{folder.path}/{file}" for file, _, _ in spans]
        try:
            if folder.local:
                data = pa.allocate_buffer(len(schema) + sum(b - a for _, a, b in spans))
                view, at = memoryview(data).cast("B"), len(schema)
                view[:at] = schema.to_pybytes()
                for path, (_, start, stop) in zip(paths, spans, strict=True):
                    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (twice as fast)
                        file.seek(start)
                        at += file.readinto(view[at : at + stop - start])
                if at < len(data):
                    raise FileNotFoundError
            else:
                _, starts, stops = map(list, zip(*spans, strict=True)) if spans else ([], [], [])
                parts = folder.filesystem.cat_ranges(paths, starts, stops, on_error="raise")
                data = b"".join([schema, *parts])
        except FileNotFoundError:
            raise RunError(
                f"Sorted rows are gone from {folder}, or not all workers share it."
            ) from None
        return [pa.ipc.open_stream(data).read_all()]


def _within(table: pa.Table, order: np.ndarray, bounds: tuple[bytes, bytes]) -> np.ndarray:
    columns = [table[name].to_numpy() for name in KEY_COLUMNS]

    def key(position: int) -> tuple[float, ...]:
        return tuple(column[position].item() for column in columns)

    low, high = np.array(bounds, KEY).view(_KEY_PARTS).tolist()
    return order[bisect_left(order, low, key=key) : bisect_left(order, high, key=key)]
