"""A Dask array, read inside a task by running its own graph for the chunks of one box."""

import itertools
import math
import sys
from typing import Any, Self

import dask.array as da
import numpy as np
from dask.base import get_scheduler
from dask.core import flatten, get_dependencies, toposort
from dask.local import get_sync
from dask.sizeof import sizeof
from dask.task_spec import DataNode, Task, TaskRef

from dkm.boxes import Box, extent, pieces, within
from dkm.errors import InputError
from dkm.readers.arrays import Array, copy_with
from dkm.readers.shuffles import after_shuffles

_MOST_REPEATS = 8  # overlaps and rechunks share a chunk among neighbours; reductions, more
_SHARED_BYTES = 2**26


class DaskArray(Array):
    starts: tuple[list[int], ...]
    _as_chunk: Any = staticmethod(np.asanyarray)

    def __init__(self, array: da.Array) -> None:
        if any(math.isnan(size) for size in array.shape):
            array = array.copy().compute_chunk_sizes()
        self.shape = tuple(map(int, array.shape))
        self.dtype, self.name, self.own_chunks = array.dtype, array.name, array.chunks
        self.masked = isinstance(empty_chunk(array), np.ma.MaskedArray)
        # Empty chunks are left out.
        self.numbers = tuple([n for n, size in enumerate(axis) if size] for axis in array.chunks)
        edges = ([0, *itertools.accumulate(axis)] for axis in array.chunks)
        self.starts = tuple([e[n] for n in ns] for e, ns in zip(edges, self.numbers, strict=True))
        self.stops = self.shape
        keys = list(flatten(array.__dask_keys__()))
        graph = dict(array.__dask_optimize__(array.__dask_graph__(), keys))
        graph = after_shuffles(graph, keys)
        distributed = sys.modules.get("distributed")  # if it is not imported, there are no futures
        futures = distributed.futures_of([array, graph]) if distributed else ()
        self.futures = {future.key: future for future in futures}
        self.graph = {key: task for key, task in graph.items() if key not in self.futures}
        graph.update(self.futures)  # the optimizer drops some
        self.needs = {key: get_dependencies(graph, key) for key in self.graph}
        if len(keys) > 1:
            self._compute_shared(keys)

    def _compute_shared(self, keys: list[Any]) -> None:
        """Compute once what many chunks need, as in `x - x.mean(0)`, so that a pass is linear."""
        users: dict[Any, set[Any]] = {key: set() for key in [*self.graph, *self.futures]}
        users |= {key: {key} for key in keys}
        many = min(_MOST_REPEATS + 1, len(keys))
        needs = {key: self.needs.get(key, set()) for key in users}
        shared = []
        for key in reversed(toposort(needs, dependencies=needs)):
            if len(users[key]) >= many and needs[key]:
                shared.append(key)
                continue
            for needed in needs[key]:
                if len(users[needed]) < many:
                    users[needed] |= users[key]
        if not shared:
            return
        limit = _SHARED_BYTES // len(shared)
        probes = [Task(("shared", k), _if_small, TaskRef(k), limit) for k in shared]
        graph = {**self._cull(shared), **self.futures, **{probe.key: probe for probe in probes}}
        scheduler = get_scheduler(cls=da.Array)
        for key, kept in zip(shared, scheduler(graph, [p.key for p in probes]), strict=True):
            if kept:
                self.graph[key] = DataNode(key, kept[0])
                self.needs[key] = set()

    def _cull(self, keys: list[Any]) -> dict[Any, Any]:
        """The tasks that `keys` need; a future's key maps to the future."""
        graph = {}
        pending = list(keys)
        while pending:
            if (key := pending.pop()) not in graph:
                graph[key] = self.graph[key] if key in self.graph else self.futures[key]
                pending.extend(self.needs.get(key, ()))
        return graph

    def _key(self, position: tuple[int, ...]) -> tuple[Any, ...]:
        return (self.name, *(ns[n] for ns, n in zip(self.numbers, position, strict=True)))

    def _chunk_box(self, position: tuple[int, ...]) -> Box:
        return tuple(
            slice(starts[n], starts[n + 1] if n + 1 < len(starts) else stop)
            for starts, stop, n in zip(self.starts, self.stops, position, strict=True)
        )

    def read_parts(self, box: Box) -> list[tuple[Box, Any]]:
        """The parts of a box, each with its values."""
        found = list(pieces(box, self.starts))
        keys = [self._key(position) for position, _ in found]
        graph = self._cull(keys)
        for key in graph.keys() - self.graph.keys():
            graph[key] = DataNode(key, self.futures[key].result())
        chunks = get_sync(graph, keys, callbacks=[])  # not the caller's progress bar
        parts = []
        for (position, part), chunk in zip(found, map(self._as_chunk, chunks), strict=True):
            place = self._chunk_box(position)
            if chunk.shape != extent(place) or not np.can_cast(chunk.dtype, self.dtype):
                raise InputError(
                    f"A block of the Dask array is {chunk.dtype} of shape {chunk.shape}, but the "
                    f"array declares {self.dtype} of shape {extent(place)}. Correct its dtype= or "
                    "chunks=."
                )
            parts.append((part, chunk if part == place else chunk[within(part, place)]))
        return parts

    def read(self, box: Box) -> np.ndarray:
        parts = self.read_parts(box)
        if len(parts) == 1:
            return np.asanyarray(parts[0][1], self.dtype)
        masked = any(np.ma.isMaskedArray(chunk) for _, chunk in parts)
        out = (np.ma.empty if masked else np.empty)(extent(box), self.dtype)
        for part, chunk in parts:
            out[within(part, box)] = chunk
        return out

    def restrict(self, box: Box) -> Self:
        positions = [position for position, _ in pieces(box, self.starts)]
        graph = self._cull([self._key(position) for position in positions])
        kept = [slice(a, b + 1) for a, b in zip(positions[0], positions[-1], strict=True)]
        return copy_with(
            self,
            graph={key: task for key, task in graph.items() if key in self.graph},
            needs={key: self.needs[key] for key in graph if key in self.graph},
            futures={key: task for key, task in graph.items() if key not in self.graph},
            own_chunks=None,
            starts=tuple(starts[part] for starts, part in zip(self.starts, kept, strict=True)),
            numbers=tuple(ns[part] for ns, part in zip(self.numbers, kept, strict=True)),
            stops=tuple(part.stop for part in self._chunk_box(positions[-1])),
        )

    def dependencies(self) -> dict[Any, Any]:
        return self.futures

    def resolve(self, results: dict[Any, Any]) -> Self:
        values = {key: DataNode(key, results[key]) for key in self.futures}
        return copy_with(self, graph={**self.graph, **values}, futures={})


class DaskCsr(DaskArray):
    sparse = True

    @property
    def per_row(self) -> float:
        """Judged by the first, middle and last chunks."""
        edges = [*self.starts[0], self.shape[0]]
        picked = {0, (len(edges) - 1) // 2, len(edges) - 2}
        chunks = (self.read((slice(*edges[n : n + 2]), slice(0, self.shape[1]))) for n in picked)
        return max(chunk.nnz / chunk.shape[0] for chunk in chunks)

    def _as_chunk(self, chunk: Any) -> Any:
        import scipy.sparse

        return scipy.sparse.csr_array(chunk.tocsr() if hasattr(chunk, "tocsr") else chunk)

    def read(self, box: Box) -> Any:
        import scipy.sparse

        parts = [values for _, values in self.read_parts(box)]
        if len(parts) == 1:
            return parts[0]
        across = len(self.starts[1])
        nested = [parts[n : n + across] for n in range(0, len(parts), across)]
        return scipy.sparse.block_array(nested, format="csr")


def empty_chunk(array: da.Array) -> Any:
    """An empty array of the chunks' type, which Dask has no public name for."""
    return array._meta


def _if_small(value: Any, limit: int) -> tuple[Any, ...]:
    return (value,) if sizeof(value) <= limit else ()
