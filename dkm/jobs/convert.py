"""Rewrite any input as Zarr that dkm reads fast and xarray opens."""

import math
from typing import Any

import numpy as np
import zarr
from dask.system import CPU_COUNT

from dkm.boxes import Box, extent, pieces, regular_starts, split_box, whole
from dkm.errors import InputError
from dkm.jobs import Job, Monitor
from dkm.jobs.identity import identify, settings_record
from dkm.jobs.outputs import JobOutputs
from dkm.jobs.results import describe_input
from dkm.monitor import count_rows, counting
from dkm.polling import Pool
from dkm.readers import open_source
from dkm.settings import DATA, Settings
from dkm.source import Coordinate, Source
from dkm.storage.arrays import create_array, write_chunks
from dkm.storage.attributes import encode_fill
from dkm.storage.coordinates import array_name, distinct_names, write_coordinate, write_coordinates

_CHUNK_BYTES = 2**23
_BUFFERS = 64_000_000  # working space that counts as the interpreter's own
_COPIES = 4  # of a box, at the peak of reading and compressing it


def run_convert(job: Job, monitor: Monitor) -> dict[str, Any]:
    outputs = JobOutputs(job, kinds=("data",))
    with (
        outputs.claimed() as temporary,
        open_source(job.input, job.settings, temporary=temporary) as source,
    ):
        if source.nodata_value is None and not source.sparse:  # a gap must not blank its whole row
            source = source.with_gaps()
        identity = identify("convert", settings_record(job.settings, (DATA,)), source)
        outputs.check(identity, source)
        monitor.say(f"Converting {source.n_rows:,} rows of {source.n_features:,} features.")
        draft = outputs.workspace.new_path("draft")
        group = draft.open_group("w-")
        summary = describe_input(source)
        summary |= write_source(source, group, job.settings, identity["coordinates"])
        # Comparing takes a read of both, so it is left until there is an output to compare with.
        chunks = "as stored" if outputs.workspace.holds(draft) else "other"
        if outputs.is_done(identity | {"chunks": chunks}):
            monitor.say(f"{outputs.workspace.output} already holds this data.")
        else:
            group.attrs["job"] = identity | {"chunks": "as stored"}
            outputs.publish(draft, "data")
    return summary


def write_source(
    source: Source, group: zarr.Group, settings: Settings, expected: str | None = None
) -> dict[str, Any]:
    """The values go to `X`, with the features last. `expected` is the coordinates' digest."""
    description = distinct_names(source.description)
    # To some disks, `X` and a coordinate `x` are one folder.
    names = [
        *description.coordinates,
        *(description.field.coordinates if description.field else ()),
    ]
    arrays = {array_name(name).casefold() for name in names}
    name, along, weights_name = (
        _unused(word, description.dims, arrays) for word in ("X", "feature", "weights")
    )
    links = write_coordinates(group, source.description, expected=expected)
    attrs: dict[str, Any] = {"feature_dim": along, **links}
    features = {along: source.n_features}
    if description.id_name:
        attrs["id_column"] = array_name(description.id_name)
    if (field := description.field) and len(field.sizes) > 1:
        features, attrs["feature_dim"] = field.sizes, list(field.sizes)
        for key in sorted(field.coordinates.keys() - description.coordinates.keys()):
            write_coordinate(group, key, field.coordinates[key])
            if key not in features:
                attrs["coordinates"] = f"{attrs.get('coordinates', '')} {array_name(key)}".strip()
    elif source.feature_names:
        write_coordinate(group, along, Coordinate((along,), np.array(source.feature_names, object)))
    chunk_bytes = min(_CHUNK_BYTES, settings.memory // 64) if settings.memory else _CHUNK_BYTES
    chunk, box = _plan(source, rows=max(1, int(chunk_bytes / source.row_bytes)))
    weights = None
    if source.weighted:
        attrs["coordinates"] = f"{attrs.get('coordinates', '')} {weights_name}".strip()
        layout = {"chunks": chunk, "dimension_names": description.dims}
        weights = create_array(group, weights_name, source.shape, np.float64, **layout)
    boxes = [part for _, part in pieces(whole(source.shape), regular_starts(source.shape, box))]
    dims = (*description.dims, *features)
    if source.sparse:
        matrix = group.create_group(name, attributes=attrs | {"dims": dims})
        with counting(source.n_rows):
            _write_sparse(source, matrix, weights, boxes, chunk_bytes)
    else:
        values = _create_dense(source, group, name, chunk, dims, attrs, features)
        with counting(source.n_rows), Pool(_threads(source, box, settings)) as pool:
            list(pool.map(lambda box: _copy_box(source, box, values, weights), boxes))
    return {
        "n_rows": source.n_rows,
        "n_features": source.n_features,
        "array": name,
        "shape": [*source.shape, *features.values()],
        "chunks": [*chunk, *features.values()],
        "weights": weights_name if source.weighted else None,
        "left_out": list(description.left_out),
        "notes": source.notes(),
    }


def _unused(name: str, dims: tuple[str, ...], arrays: set[str]) -> str:
    while name in dims or name.casefold() in arrays:
        name += "_"
    return name


def _plan(source: Source, rows: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape of an output chunk, and of a box of whole ones that covers an input chunk."""
    stored = [max(sizes) for sizes in source.chunks] if source.chunks else [1] * len(source.shape)
    box = extent(next(split_box(whole(source.shape), regular_starts(source.shape, stored), rows)))
    chunk = list(box)
    for axis, size in enumerate(box):  # an input chunk of far more than `rows` is cut up
        fewest = min(size, max(1, math.prod(chunk) // rows))
        divisors = (n for n in range(fewest, 2 * fewest) if size % n == 0)
        chunk[axis] = math.ceil(size / next(divisors, fewest))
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
    if source.dtype.kind == "f":
        return source.dtype, np.nan
    return np.promote_types(source.dtype, np.float32), np.nan


def _create_dense(
    source: Source,
    group: zarr.Group,
    name: str,
    chunk: tuple[int, ...],
    dims: tuple[str, ...],
    attrs: dict[str, Any],
    features: dict[str, int],
) -> zarr.Array:
    dtype, fill = _storage(source)
    if fill is not None:
        attrs = attrs | {"_FillValue": encode_fill(fill, dtype)}
    shape, chunks = (*source.shape, *features.values()), (*chunk, *features.values())
    return create_array(
        group, name, shape, dtype, chunks=chunks, dimension_names=dims, attributes=attrs
    )


def _copy_box(source: Source, box: Box, values: zarr.Array, weights: zarr.Array | None) -> None:
    found = source.read(box)
    rows = found.rows.astype(values.dtype, copy=False)
    write_chunks(values, (*box, *whole(values.shape[len(box) :])), rows)
    if weights is not None and found.weights is not None:
        write_chunks(weights, box, found.weights)
    count_rows(math.prod(extent(box)))


def _write_sparse(
    source: Source, group: zarr.Group, weights: Any, boxes: list[Box], chunk_bytes: int
) -> None:
    """In AnnData's encoding. Each box's place depends on those before it, so they go in order."""
    if source.declares_nodata:
        raise InputError("A sparse input is converted as it is. Give --nodata to the fit instead.")
    shape = [source.n_rows, source.n_features]
    group.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": shape})
    chunks = (max(1, chunk_bytes // 32),)  # short: a block of rows may begin anywhere in a chunk
    data = create_array(group, "data", (0,), source.dtype, chunks=chunks)
    indices = create_array(group, "indices", (0,), np.int32, chunks=chunks)
    indptr = create_array(group, "indptr", (0,), np.int64, chunks=chunks)
    indptr.append(np.zeros(1, np.int64))
    for box in boxes:
        found = source.read(box)
        indptr.append(found.rows.indptr[1:].astype(np.int64) + data.shape[0])
        data.append(found.rows.data)
        indices.append(found.rows.indices)
        if weights is not None:
            weights[box] = found.weights
        count_rows(math.prod(extent(box)))
