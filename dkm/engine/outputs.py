"""What `predict` and `transform` work out for each row, at once or as a Dask array."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dkm.errors import InputError, RowError
from dkm.kernels.base.decoding import working_type
from dkm.kernels.distance_matrix import fill_distance_matrix
from dkm.kernels.nearest.finder import Finder
from dkm.kernels.nearest.priced import priced_labels
from dkm.model import Model, Prices
from dkm.passes.blocks import Block
from dkm.passes.reading import Reading, SharedChunks, read_block
from dkm.passes.runner import by_blocks
from dkm.runtime.plan import Plan
from dkm.settings import python_errors
from dkm.source import Box, Source

PerRow = Callable[[Block, np.ndarray], None]


@dataclass(frozen=True)
class RowOutput:
    """Something that is computed for each row."""

    compute: PerRow
    shape: tuple[int, ...]
    dtype: type[np.generic]
    missing: float

    def __call__(self, block: Block, out: np.ndarray) -> None:
        if block.places is None:
            return self.compute(block, out)
        usable = np.empty((len(block), *self.shape), self.dtype)
        self.compute(block, usable)
        out[:] = self.missing
        out[block.places] = usable
        return None


def _write_labels(finder: Finder, block: Block, out: np.ndarray) -> None:
    out[:] = block.nearest(finder)


def _write_priced(centers: np.ndarray, prices: Prices, block: Block, out: np.ndarray) -> None:
    out[:] = priced_labels(block.rows, block.numbers(), centers, prices)


def _write_unchecked(finder: Finder, block: Block, out: np.ndarray) -> None:
    out[:] = finder.nearest_unchecked(block.rows)


def _write_nearest(finder: Finder, block: Block, out: np.ndarray) -> None:
    block.find(finder, out)


def _write_nearest_unchecked(finder: Finder, block: Block, out: np.ndarray) -> None:
    finder.find_unchecked(block.rows, out)


def _write_distances(centers: np.ndarray, block: Block, out: np.ndarray) -> None:
    fill_distance_matrix(block.rows, centers, block.space.metric == "manhattan", out)


def labels_by(model: Model, unchecked: bool = False) -> RowOutput:
    """With `unchecked` rows it may raise FaultyRowsError."""
    if model.prices:
        return RowOutput(partial(_write_priced, model.centers, model.prices), (), np.int32, -1)
    write = _write_unchecked if unchecked else _write_labels
    return RowOutput(partial(write, Finder(model.centers)), (), np.int32, -1)


def nearest_by(model: Model, count: int, unchecked: bool = False) -> RowOutput:
    write = _write_nearest_unchecked if unchecked else _write_nearest
    return RowOutput(partial(write, Finder(model.centers, count)), (count,), np.int32, -1)


def distances_to(model: Model, stored: np.dtype) -> RowOutput:
    compute = partial(_write_distances, model.centers)
    return RowOutput(compute, (len(model.centers),), working_type(stored).type, np.nan)


def _resolved(source: Source, keys: tuple[Any, ...], *results: Any) -> Source:
    """Always a new object if chunks are shared, so that none is held once its tasks have run."""
    if keys or isinstance(source, SharedChunks):
        return source.resolve(dict(zip(keys, results, strict=True)))
    return source


def _opening(key: Any, source: Source, box: Box) -> Any:
    """A task that gives the source of a box."""
    from dask.task_spec import Task

    part = source.restrict(box)
    needs = part.dependencies()
    return Task(key, _resolved, part, tuple(needs), *needs.values())


@python_errors()  # only Python users get lazy results
def _compute_box(
    source: Source,
    number: int,
    box: Box,
    reading: Reading,
    checksum: int | None,
    output: RowOutput,
    location: str | None,
) -> np.ndarray:
    try:
        block, _ = read_block(source, number, box, reading, checksum)
    except RowError as error:  # a task has no IDs, which would have to be sent with it
        raise InputError(f"{error} It is in {location}." if location else str(error)) from None
    out = np.empty((*(edge.stop - edge.start for edge in box), *output.shape), output.dtype)
    output(block, out.reshape(-1, *output.shape))
    return out


def lazily(
    source: Source,
    plan: Plan,
    reading: Reading,
    output: RowOutput,
    checksums: np.ndarray | None = None,
) -> Any:
    import dask.array
    from dask.task_spec import DataNode, Task

    name, blocks = f"dkm-rows-{uuid.uuid4().hex}", plan.blocks
    readable = by_blocks(source, plan)
    shared = DataNode(f"{name}-model", output)
    how = DataNode(f"{name}-reading", reading)  # which may hold principal components
    graph: dict[Any, Any] = {shared.key: shared, how.key: how}
    for number, place in enumerate(np.ndindex(*map(len, blocks.starts))):
        box, key = blocks.box(number), (name, *place, *[0] * len(output.shape))
        checksum = None if checksums is None else int(checksums[number])
        if isinstance(readable, SharedChunks):  # a worker's tasks then decode a chunk once
            chunk = f"{name}-chunk", readable.touched(box).start
            graph[chunk] = graph.get(chunk) or _opening(chunk, readable, box)
            opened = graph[chunk].ref()
        else:
            opened = _opening(None, readable, box)
        graph[key] = Task(
            key,
            _compute_box,
            opened,
            number,
            box,
            how.ref(),
            checksum,
            shared.ref(),
            source.description.location,
        )
    chunks = [
        tuple(np.diff([*starts, size]).tolist())
        for starts, size in zip(blocks.starts, source.shape, strict=True)
    ]
    last = [(size,) for size in output.shape]
    array = dask.array.Array(graph, name, (*chunks, *last), dtype=output.dtype)
    own = source.own_chunks
    return array if own is None else array.rechunk((*own, *last), method="tasks")
