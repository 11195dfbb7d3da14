"""Apply a finished model to rows: labels and distances, written by workers or handed back."""

import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dkm.engine.describing import describe
from dkm.errors import InputError
from dkm.kernels.arrays import padded
from dkm.kernels.exact import to_float
from dkm.kernels.inspection import FaultyRowsError
from dkm.kernels.tables import tabulate
from dkm.kernels.tracker import nearest_unchecked
from dkm.model import Clusters, Model
from dkm.passes.base import label as label_block
from dkm.passes.blocks import Block, Reading, read_block
from dkm.passes.dataset import Dataset, Runner, demand_of, format_fingerprint, reading_for
from dkm.passes.filling import ArraySink, Fill
from dkm.passes.labelling import Label, Sink
from dkm.runtime.executors import active_client, find_machines
from dkm.runtime.plan import Demand, Plan, make_plan
from dkm.settings import Settings
from dkm.storage.source import Box, Source

PerRow = Callable[[Block, np.ndarray], None]


@dataclass(frozen=True)
class Labelled:
    n_rows: int
    n_skipped: int
    inertia: float
    counts: np.ndarray
    store_reads: float
    fingerprint: str


def _demand(source: Source, model: Model) -> Demand:
    k, d = model.centers.shape
    if source.n_features != d:
        raise InputError(f"The data has {source.n_features} features, but the model has {d}.")
    return demand_of(source, [k], sample_size=0)


def label(
    source: Source,
    model: Model,
    settings: Settings,
    make_sink: Callable[[tuple[int, ...]], Sink] | None = None,
) -> Labelled:
    """Label all rows in one read. `make_sink` is given the shape of the blocks that it will get."""
    with closing(Runner(source, _demand(source, model), settings.memory)) as runner:
        sink = make_sink(runner.plan.block_shape) if make_sink else None
        reading = reading_for(source, settings, model.space)
        census = runner.run(reading, {0: Label(padded(model.centers), sink, sink is not None)})[0]
    n_rows = int(census.counts.sum())
    return Labelled(
        n_rows,
        source.n_rows - n_rows,
        to_float(census.total_cost) * model.space.cost_scale,
        census.counts,
        runner.store_reads,
        format_fingerprint(source, census.fingerprint),
    )


def describe_with_labels(data: Dataset, model: Model) -> tuple[Clusters, Any]:
    """Labels are a NumPy array for data in memory, and a lazy Dask array for other data."""
    if not data.source.in_memory:
        clusters = describe(data, [model])[0]
        return clusters, _lazily(data.source, data.runner.plan, data.reading, _labels_by(model))
    if active_client() is not None:
        settings = Settings(missing="skip", memory=data.runner.plan.budget)
        return describe(data, [model])[0], predict(data.source, model, settings)
    sink = ArraySink(np.empty(data.source.shape, np.int32))
    return describe(data, [model], [sink])[0], sink.labels


@dataclass(frozen=True)
class _Output:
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


def _write_labels(centers: np.ndarray, block: Block, out: np.ndarray) -> None:
    out[:] = label_block(block, centers)


def _write_unchecked(centers: np.ndarray, block: Block, out: np.ndarray) -> None:
    out[:] = nearest_unchecked(block.rows, centers)


def _write_distances(centers: np.ndarray, block: Block, out: np.ndarray) -> None:
    tabulate(block.rows, centers, block.space.metric == "manhattan", out)


def _labels_by(model: Model) -> _Output:
    return _Output(partial(_write_labels, padded(model.centers)), (), np.int32, -1)


def predict(source: Source, model: Model, settings: Settings) -> Any:
    """Each row's nearest centre, or -1 for a skipped row."""
    space, reading = model.space, reading_for(source, settings, model.space)
    if (
        source.in_memory
        and not source.sparse
        and space.metric == "euclidean"
        and space.offset is None
    ):
        output = _Output(partial(_write_unchecked, padded(model.centers)), (), np.int32, -1)
        with suppress(FaultyRowsError):
            return _apply(source, model, settings, replace(reading, trusts_values=True), output)
    return _apply(source, model, settings, reading, _labels_by(model))


def transform(source: Source, model: Model, settings: Settings) -> Any:
    """Each row's distance to every centre: float32 for float32 rows, and otherwise float64."""
    dtype = np.float32 if source.dtype == np.float32 else np.float64
    compute = partial(_write_distances, padded(model.centers))
    output = _Output(compute, (len(model.centers),), dtype, np.nan)
    return _apply(source, model, settings, reading_for(source, settings, model.space), output)


def _apply(
    source: Source, model: Model, settings: Settings, reading: Reading, output: _Output
) -> Any:
    demand = _demand(source, model)
    if not source.in_memory:
        row_bytes = demand.row_bytes + 8 * int(np.prod(output.shape))
        machines = find_machines(active_client(), settings.memory)
        return _lazily(
            source, make_plan(replace(demand, row_bytes=row_bytes), machines), reading, output
        )
    out = np.empty((*source.shape, *output.shape), output.dtype)
    # Rows and answers are both in this process, so a cluster would only add two journeys.
    with closing(Runner(source, demand, settings.memory, local=True)) as runner:
        runner.run(reading, {0: Fill(output, out)})
    return out


def _compute_box(
    source: Source,
    box: Box,
    reading: Reading,
    output: _Output,
    keys: tuple[Any, ...],
    *results: Any,
) -> np.ndarray:
    if keys:
        source = source.resolve(dict(zip(keys, results, strict=True)))
    block = read_block(source, box, reading)
    out = np.empty((*(edge.stop - edge.start for edge in box), *output.shape), output.dtype)
    output(block, out.reshape(-1, *output.shape))
    return out


def _lazily(source: Source, plan: Plan, reading: Reading, output: _Output) -> Any:
    import dask.array
    from dask.task_spec import DataNode, Task

    name, blocks = f"dkm-rows-{uuid.uuid4().hex}", plan.blocks
    shared = DataNode(f"{name}-model", output)
    graph: dict[Any, Any] = {shared.key: shared}
    for number, place in enumerate(np.ndindex(*map(len, blocks.starts))):
        box, key = blocks.box(number), (name, *place, *[0] * len(output.shape))
        part = source.restrict(box)
        needs = part.dependencies()
        graph[key] = Task(
            key, _compute_box, part, box, reading, shared.ref(), tuple(needs), *needs.values()
        )
    chunks = [
        tuple(np.diff([*starts, size]).tolist())
        for starts, size in zip(blocks.starts, source.shape, strict=True)
    ]
    return dask.array.Array(
        graph, name, (*chunks, *((size,) for size in output.shape)), dtype=output.dtype
    )
