"""Open any supported input as a `Source`. Each kind's library is imported only when needed.

`files` and `objects` tell what kind an input is. `cubes` and `tables` find its features. They give
`rows` the `grids` that hold the values, and `rows` reads them as a `Source`.
"""

import os
from dataclasses import replace
from typing import Any

from dkm.errors import InputError
from dkm.readers.cubes import cube
from dkm.readers.objects import as_grid, is_instance
from dkm.readers.request import Request, tell_apart
from dkm.readers.rows.dense import DenseSource
from dkm.readers.rows.layered import LayeredSource
from dkm.readers.weights import given_weights, named_weights
from dkm.settings import Settings
from dkm.source import Source
from dkm.storage.location import Location, absolute, redact

_DEFAULTS = Settings()


def open_source(
    data: Any,
    settings: Settings = _DEFAULTS,
    *,
    weights: Any = None,
    features: tuple[str, ...] | None = None,
    picked: bool = True,
    scratch: Location | None = None,
) -> Source:
    """Open a path, a URL or an object.

    `weights` is an array with one value per row, and takes the place of `settings.weights`.
    `features` are a model's feature names, to be found by name if the input has names.
    `picked` says that `--columns` chose them, so that numbers among them may be positions.
    `scratch` is a folder for temporary files, which every worker must be able to read.
    """
    if weights is not None and settings.weights is not None:
        settings = replace(settings, weights=None)
    ignores_declared = settings.nodata == "none"
    request = Request(
        replace(settings, nodata=None) if ignores_declared else settings,
        tuple(features) if features and tell_apart(features) else None,
        absolute(scratch) if scratch else None,
        ignores_declared=ignores_declared,
        picked=picked,
    )
    if isinstance(data, str | os.PathLike):
        from dkm.readers.files import open_location

        if not os.fspath(data):
            raise InputError("The input's path is empty.")
        source = open_location(absolute(data), replace(request, name=redact(data)))
        source.description = replace(source.description, location=redact(absolute(data)))
    else:
        source = _open_object(data, request)
    if weights is not None:
        source.weigh(given_weights(weights, source, request))
    elif settings.weights is not None and not source.weighted:
        source.weigh(named_weights(settings.weights, source, request))
    found = source.description.id_name or ""
    if settings.id_column and settings.id_column.strip().casefold() != found.casefold():
        raise InputError(f"The input has no column {settings.id_column!r} to take IDs from.")
    if isinstance(source, DenseSource) and not source.in_memory:
        from dkm.readers.rows.staging import staged

        return staged(source, request)
    return source


def _open_object(data: Any, request: Request) -> LayeredSource:
    if is_instance(data, "zarr", "Array", "Group"):
        from dkm.readers.cubes.zarr_store import open_zarr

        return open_zarr(data, request)
    if is_instance(data, "xarray", "DataArray", "Dataset"):
        from dkm.readers.cubes.labelled import open_xarray

        return open_xarray(data, request)
    if is_instance(data, "anndata", "AnnData"):
        from dkm.readers.cubes.single_cell import open_object

        return open_object(data, request)
    if is_instance(data, "dask.dataframe", "DataFrame"):
        from dkm.readers.tables.frames import open_dask_frame

        return open_dask_frame(data, request)
    is_arrow = is_instance(data, "pyarrow", "Table") or is_instance(data, "polars", "DataFrame")
    if is_arrow or is_instance(data, "pandas", "DataFrame"):
        from dkm.readers.tables.frames import open_pandas

        return open_pandas(data.to_pandas() if is_arrow else data, request)
    return cube.open_array(cube.Variable(as_grid(data, request)), request)
