"""Open any supported input as a `Source`. Each kind's library is imported only when needed."""

import os
from dataclasses import replace
from typing import Any

from dkm.errors import InputError
from dkm.settings import Settings
from dkm.storage.location import Location, absolute, redact
from dkm.storage.source import Source
from dkm.storage.sources import cube
from dkm.storage.sources.layered import LayeredSource
from dkm.storage.sources.objects import as_grid, is_instance
from dkm.storage.sources.request import Request
from dkm.storage.sources.weights import given_weights, named_weights

_DEFAULTS = Settings()


def open_source(
    data: Any,
    settings: Settings = _DEFAULTS,
    *,
    weights: Any = None,
    features: tuple[str, ...] | None = None,
    scratch: Location | None = None,
) -> Source:
    """Open a path, a URL or an object.

    `weights` is an array with one value per row, and takes the place of `settings.weights`.
    `features` are a model's feature names, to be found by name if the input has names.
    `scratch` is a folder for temporary files, which every worker must be able to read.
    """
    if weights is not None and settings.weights is not None:
        settings = replace(settings, weights=None)
    request = Request(
        settings, features and tuple(features), absolute(scratch) if scratch else None
    )
    if isinstance(data, str | os.PathLike):
        source = _open_location(absolute(data), replace(request, name=redact(data)))
        source.description = replace(source.description, location=redact(absolute(data)))
    else:
        source = _open_object(data, request)
    if weights is not None:
        source.weigh(given_weights(weights, source, request))
    elif settings.weights is not None and not source.weighted:
        source.weigh(named_weights(settings.weights, source, request))
    if settings.id_column not in (None, source.description.id_name):
        raise InputError(f"The input has no column {settings.id_column!r} to take IDs from.")
    return source


def _open_location(location: str, request: Request) -> LayeredSource:
    from dkm.storage.sources.raw_file import open_npy
    from dkm.storage.sources.zarr_store import open_node, open_zarr

    try:
        if location.lower().endswith(".npy"):
            return cube.open_array(cube.Variable(open_npy(location)), request)
        return open_zarr(open_node(location), request)
    except FileNotFoundError:
        raise InputError(f"{request.name} does not exist.") from None
    except OSError as error:
        raise InputError(f"Cannot read {request.name}: {redact(str(error))}") from None


def _open_object(data: Any, request: Request) -> LayeredSource:
    if is_instance(data, "zarr", "Array") or is_instance(data, "zarr", "Group"):
        from dkm.storage.sources.zarr_store import open_zarr

        return open_zarr(data, request)
    return cube.open_array(cube.Variable(as_grid(data, request)), request)
