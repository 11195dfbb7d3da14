"""Write any input as Zarr that dkm reads fast and xarray opens."""

import math
from typing import Any

import dask
import numpy as np
import zarr
from dask.system import CPU_COUNT
from dask.task_spec import Task, TaskRef
from zarr.codecs import BloscCodec, Crc32cCodec

from dkm.errors import InputError
from dkm.settings import Settings
from dkm.storage.boxes import extent, pieces, regular_starts, tiles, whole, within
from dkm.storage.coordinates import array_name, fill_attribute, write_coordinate, write_coordinates
from dkm.storage.source import Box, Coordinate, Source

_CHUNK_BYTES = 2**23
_BUFFERS = 64_000_000  # working space that counts as the interpreter's own
_COPIES = 4  # of a box, at the peak of reading and compressing it


def write_source(source: Source, group: zarr.Group, settings: Settings) -> dict[str, Any]:
    """The values go to `X`, with the features last. Returns a summary."""
    description = source.description
    taken = {*description.dims, *map(array_name, description.coordinates)}
    name, along, weights_name = (_unused(word, taken) for word in ("X", "feature", "weights"))
    attrs: dict[str, Any] = {"feature_dim": along, **write_coordinates(group, description)}
    if description.id_name:
        attrs["id_column"] = array_name(description.id_name)
    if source.feature_names:
        write_coordinate(group, along, Coordinate((along,), np.array(source.feature_names, object)))
    size = min(_CHUNK_BYTES, (settings.memory or 2**62) // 64)
    chunk, box = _plan(source, max(1, int(size / source.row_bytes)))
    weights = None
    if source.weighted:
        attrs["coordinates"] = f"{attrs.get('coordinates', '')} {weights_name}".strip()
        weights = _create(group, weights_name, source.shape, chunk, np.float64, description.dims)
    boxes = [part for _, part in pieces(whole(source.shape), regular_starts(source.shape, box))]
    dims = (*description.dims, along)
    if source.sparse:
        _write_sparse(
            source, group.create_group(name), {**attrs, "dims": dims}, boxes, weights, size
        )
    else:
        dtype, fill = _storage(source)
        if fill is not None:
            attrs["_FillValue"] = fill_attribute(fill, dtype)
        shape = (*source.shape, source.n_features)
        values = _create(group, name, shape, (*chunk, source.n_features), dtype, dims, attrs)
        _write_dense(source, values, weights, boxes, _threads(source, box, settings))
    return {
        "n_rows": source.n_rows,
        "n_features": source.n_features,
        "array": name,
        "shape": [*source.shape, source.n_features],
        "chunks": [*chunk, source.n_features],
        "weights": weights_name if source.weighted else None,
        "left_out": list(description.left_out),
        "notes": source.notes(),
    }


def _unused(name: str, taken: set[str]) -> str:
    return name if name not in taken else _unused(f"{name}_", taken)


def _plan(source: Source, rows: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape of an output chunk, and of a box of whole ones that covers an input chunk."""
    stored = [max(sizes) for sizes in source.chunks] if source.chunks else [1] * len(source.shape)
    box = extent(next(tiles(whole(source.shape), regular_starts(source.shape, stored), rows)))
    chunk = list(box)
    for axis, size in enumerate(box):
        parts = min(size, max(1, math.prod(chunk) // rows))
        even = (n for n in range(parts, 2 * parts) if size % n == 0)
        chunk[axis] = math.ceil(size / next(even, parts))
    return tuple(chunk), tuple(math.ceil(b / c) * c for b, c in zip(box, chunk, strict=True))


def _threads(source: Source, box: tuple[int, ...], settings: Settings) -> int:
    needed = math.ceil(math.prod(box) * source.row_bytes * _COPIES)
    if not settings.memory:
        return CPU_COUNT
    if needed > settings.memory + _BUFFERS:
        raise InputError(
            "The memory budget is too small for one stored chunk of the input. "
            f"{math.ceil((needed - _BUFFERS) / 1e6)}MB would do."
        )
    return min(CPU_COUNT, (settings.memory + _BUFFERS) // needed)


def _storage(source: Source) -> tuple[np.dtype, Any]:
    """The type to store, and the value that marks a missing row, if any is declared."""
    if not source.declares_nodata:
        return source.dtype, None
    if source.nodata_value is not None:
        return source.dtype, source.nodata_value
    is_float = source.dtype.kind == "f"
    return source.dtype if is_float else np.promote_types(source.dtype, np.float32), np.nan


def _create(
    group: zarr.Group,
    name: str,
    shape: tuple[int, ...],
    chunks: tuple[int, ...],
    dtype: Any,
    dims: tuple[str, ...] | None = None,
    attrs: dict[str, Any] | None = None,
) -> zarr.Array:
    return group.create_array(
        name,
        shape=shape,
        chunks=chunks,
        dtype=dtype,
        compressors=(BloscCodec(cname="lz4", shuffle="shuffle"), Crc32cCodec()),
        dimension_names=dims,
        attributes=attrs,
        config={"write_empty_chunks": True},  # so that an absent chunk is a sign of damage
    )


def _write_dense(
    source: Source, values: zarr.Array, weights: zarr.Array | None, boxes: list[Box], threads: int
) -> None:
    """On the active cluster, if there is one. Each box covers its chunks whole."""
    graph, keys = dict(source.dependencies()), []
    run = dask.base.tokenize(str(values.store_path), id(values))
    for n, box in enumerate(boxes):
        part = source.restrict(box)
        needed = list(part.dependencies())
        keys.append(key := (f"convert-{run}", n))
        graph[key] = Task(key, _copy_box, part, box, values, weights, needed, *map(TaskRef, needed))
    scheduler = dask.base.get_scheduler() or dask.threaded.get
    scheduler(graph, keys, num_workers=threads)


def _copy_box(
    source: Source, box: Box, values: zarr.Array, weights: Any, needed: list[Any], *results: Any
) -> None:
    found = source.resolve(dict(zip(needed, results, strict=True))).read(box)
    rows = found.rows.astype(values.dtype, copy=False)
    if found.nodata is not None and rows.dtype.kind == "f":
        rows = np.where(found.nodata[:, None], np.nan, rows)
    rows = rows.reshape(*extent(box), -1)
    # A chunk at a time, since Zarr would compress them all at once.
    for _, part in pieces(box, regular_starts(source.shape, values.chunks[:-1])):
        values[part] = rows[within(part, box)]
    if weights is not None:
        weights[box] = found.weights.reshape(extent(box))  # type: ignore[union-attr]


def _write_sparse(
    source: Source,
    group: zarr.Group,
    attrs: dict[str, Any],
    boxes: list[Box],
    weights: Any,
    size: int,
) -> None:
    """In AnnData's encoding. Each box's place depends on those before it, so they go in order."""
    shape = [source.n_rows, source.n_features]
    group.attrs.update(
        {**attrs, "encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": shape}
    )
    if source.declares_nodata:
        raise InputError("A sparse input is converted as it is. Give --nodata to the fit instead.")
    length = max(1, size // 32)  # short, because a block of rows may begin anywhere in a chunk
    types = {"data": source.dtype, "indices": np.int32, "indptr": np.int64}
    data, indices, indptr = (_create(group, n, (0,), (length,), t) for n, t in types.items())
    indptr.append(np.zeros(1, np.int64))
    for box in boxes:
        found = source.read(box)
        indptr.append(found.rows.indptr[1:].astype(np.int64) + data.shape[0])
        data.append(found.rows.data)
        indices.append(found.rows.indices)
        if weights is not None:
            weights[box] = found.weights
