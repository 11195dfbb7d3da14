"""An output for each row of stored data, as a Dask array."""

import uuid
from typing import Any

import numpy as np

from dkm.engine.outputs import Output
from dkm.passes.reading import Reading, read_block
from dkm.runtime.plan import Plan
from dkm.source import Box, Source


def _compute_box(
    source: Source,
    box: Box,
    reading: Reading,
    checksum: int | None,
    output: Output,
    keys: tuple[Any, ...],
    *results: Any,
) -> np.ndarray:
    if keys:
        source = source.resolve(dict(zip(keys, results, strict=True)))
    block = read_block(source, box, reading, checksum)
    out = np.empty((*(edge.stop - edge.start for edge in box), *output.shape), output.dtype)
    output(block, out.reshape(-1, *output.shape))
    return out


def lazily(
    source: Source,
    plan: Plan,
    reading: Reading,
    output: Output,
    checksums: np.ndarray | None = None,
) -> Any:
    import dask.array
    from dask.task_spec import DataNode, Task

    name, blocks = f"dkm-rows-{uuid.uuid4().hex}", plan.blocks
    shared = DataNode(f"{name}-model", output)
    graph: dict[Any, Any] = {shared.key: shared}
    for number, place in enumerate(np.ndindex(*map(len, blocks.starts))):
        box, key = blocks.box(number), (name, *place, *[0] * len(output.shape))
        part = source.restrict(box)
        needs = part.dependencies()
        checksum = None if checksums is None else int(checksums[number])
        graph[key] = Task(
            key,
            _compute_box,
            part,
            box,
            reading,
            checksum,
            shared.ref(),
            tuple(needs),
            *needs.values(),
        )
    chunks = [
        tuple(np.diff([*starts, size]).tolist())
        for starts, size in zip(blocks.starts, source.shape, strict=True)
    ]
    return dask.array.Array(
        graph, name, (*chunks, *((size,) for size in output.shape)), dtype=output.dtype
    )
