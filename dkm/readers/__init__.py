"""Open any supported input as a `Source`. Each kind's library is imported only when needed.

A reader has three parts, from the bottom up:

- An `Array` gives the stored values of a box: `arrays`, `dask_array`, `zarr_array` and `spill`.
- `rows` and `sparse` read one or more arrays as rows of features, with weights and missing values.
- `cube` (N-D arrays), `cube_dataset` and `table` decide what the features, IDs and weights are.
  The other modules open one format each for these.

Above the readers, `files` lists many files, and `many` and `stacked` make one input of them.
"""

import os
import re
from dataclasses import replace
from typing import Any

from dask import is_dask_collection

from dkm.boxes import chunk_sizes
from dkm.errors import InputError
from dkm.files import common_folder
from dkm.readers import cube, delta
from dkm.readers.arrays import open_hdf5, open_npy
from dkm.readers.files import (
    ARROW,
    NETCDF,
    PARQUET,
    TABLES,
    ZARR,
    find_files,
    is_pattern,
    kind_of,
    list_files,
    saved_dataset_files,
)
from dkm.readers.objects import as_array, given_weights, is_instance, named_weights
from dkm.readers.options import ReadOptions, can_match_by
from dkm.readers.rows import ArraySource, DenseSource
from dkm.readers.table import ELEMENT
from dkm.readers.table_objects import open_table
from dkm.readers.variables import Variable
from dkm.settings import FILLINGS, Settings
from dkm.source import Source
from dkm.storage.location import (
    Location,
    absolute,
    is_absent,
    is_folder,
    reaching,
    redact,
    split_query,
)

_DEFAULTS = Settings()
_TEXT = re.compile(r"\.(csv|tsv|tab|txt)(\.(gz|bz2|xz))?$")
_JSON = re.compile(r"\.(jsonl?|ndjson)(\.(gz|bz2|xz|zst))?$")
# A path may go on inside these.
_CONTAINER = re.compile(r"(?i)(.*\.(h5ad|nc|nc4|cdf|h5|hdf5?|he5))(?:/(.*))?")
_EXTRAS = {
    "anndata": "anndata",
    **dict.fromkeys(("h5netcdf", "h5py", "rasterio", "rioxarray", "xarray"), "cubes"),
}


def open_source(
    data: Any,
    settings: Settings = _DEFAULTS,
    *,
    weights: Any = None,
    features: tuple[str, ...] | None = None,
    picked: bool = True,
    temporary: Location | None = None,
    keep: tuple[str, ...] | None = None,
) -> Source:
    """Open a path, a URL, a list of them, or an object.

    `weights` is an array with one value per row, and takes the place of `settings.weights`.
    `features` are a model's feature names, to be found by name if the input has names.
    `picked` says that `--columns` chose them, so that numbers among them may be positions.
    `temporary` is the folder for temporary copies, which every worker must be able to read.
    `keep` names the columns of `Source.kept`.
    """
    if weights is not None and settings.weights is not None:
        settings = replace(settings, weights=None)
    ignores_declared = settings.nodata == "none"
    options = ReadOptions(
        replace(settings, nodata=None if ignores_declared else settings.nodata, metadata=None),
        tuple(features) if features and can_match_by(features) else None,
        absolute(temporary) if temporary else None,
        ignores_declared=ignores_declared,
        picked=picked,
        keep=keep or (),
        needs_ids=settings.metadata is None,
    )
    source = _excluding(_open_data(data, options), options)
    if settings.metadata is not None:
        from dkm.readers.metadata import add_metadata, metadata_options

        add_metadata(source, _open_data(settings.metadata, metadata_options(options)), options)
    if weights is not None:
        source.set_weights(given_weights(weights, source, options))
    elif settings.weights is not None and not source.weighted and _names_files(settings.weights):
        from dkm.readers.metadata import add_weights

        bare = ReadOptions(Settings(memory=settings.memory), None, options.temporary, as_band=True)
        add_weights(source, _open_data(settings.weights, bare))
    elif settings.weights is not None and not source.weighted:
        source.set_weights(named_weights(settings.weights, source))
    found = source.description.id_name or ""
    if settings.id_column and settings.id_column.strip().casefold() != found.casefold():
        raise InputError(f"The input has no column {settings.id_column!r} to take IDs from.")
    if keep:
        from dkm.readers.kept import in_order

        source.kept = in_order(source, options)
    source = _decoded(source, options)
    has_gaps = settings.missing in FILLINGS or source.description.field
    return source.with_gaps() if has_gaps else source


def _names_files(weights: str) -> bool:
    """Whether it is a table, a pattern or a folder of files, rather than one array."""
    from dkm.readers.zarr_store import find_node

    if "*" in redact(weights) or kind_of(location := absolute(weights)) in TABLES:
        return True
    return is_folder(location) and find_node(location) is None


def as_paths(data: Any) -> list[Location] | None:
    """The paths that `data` is, or None for an object."""
    paths = data if isinstance(data, list | tuple) else [data]
    return list(paths) if paths and all(isinstance(p, str | os.PathLike) for p in paths) else None


def _open_data(data: Any, options: ReadOptions) -> ArraySource:
    if (paths := as_paths(data)) is None:
        if options.settings.stack:
            raise InputError("stack takes the paths of files, which become the bands.")
        source = _open_object(data, options)
        source.own_chunks = source.own_chunks or _own_chunks(data, source)
        return source
    if not all(map(os.fspath, paths)):
        raise InputError("The input's path is empty.")
    locations = list(map(absolute, paths))
    more = f" and {len(paths) - 1:,} more" if paths[1:] else ""
    options = replace(options, name=redact(paths[0]) + more)
    if more or options.settings.stack or is_pattern(locations[0]):
        root = common_folder([f"{each}/" for each in locations])[:-1] if more else locations[0]
        with reaching(f"Cannot read {options.name}"):
            source = _open_files(root, *find_files(locations), options)
    else:
        source = _open_location(locations[0], options)
    source.description = replace(source.description, location=redact(locations[0]) + more)
    return source


def _open_files(root: str, files: list[str], kind: str | None, options: ReadOptions) -> ArraySource:
    """The columns of Parquet and Arrow files are typed by all of them together."""
    if kind == PARQUET and not options.settings.stack:
        from dkm.readers.parquet import open_parquet

        return open_parquet(root, files, options)
    if kind == ARROW and files[1:] and not options.settings.stack:
        from dkm.readers.arrow_files import open_arrow

        return open_arrow(files, options)
    from dkm.readers import many, stacked

    if options.settings.stack:
        return stacked.stack_bands(files, _open_location, options)
    if kind in (NETCDF, ZARR) and stacked.joins_in_time(files, _open_location, options):
        return stacked.stack_times(files, _open_location, options)
    return many.join_rows(files, _open_rows, options)


def _open_rows(location: str, options: ReadOptions) -> ArraySource:
    return _decoded(_excluding(_open_location(location, options), options), options)


def _decoded(source: ArraySource, options: ReadOptions) -> ArraySource:
    if isinstance(source, DenseSource) and not source.in_memory and source.n_features:
        from dkm.readers.spill import decode_once

        return decode_once(source, options)
    return source


def _excluding(source: ArraySource, options: ReadOptions) -> ArraySource:
    """Tables and datasets have left out whole columns already, so that they are never read."""
    if not (asked := options.settings.exclude):
        return source
    names = source.feature_names or tuple(map(str, range(source.n_features)))
    described = source.description
    columns = [ELEMENT.sub("", name) for name in names]
    others = [*described.left_out, *described.coordinates, *options.weights_and_ids]
    known = list(dict.fromkeys([*names, *columns, *others]))
    excluded = {replace(options, any_case=True).spelling(name, known) for name in asked}
    if not options.one_of_many and not options.features:  # only some files need have a column
        options.find(sorted(excluded), known, "feature")
    if not (chosen := [j for j, name in enumerate(names) if not excluded & {name, columns[j]}]):
        raise InputError(f"--exclude leaves no feature of {options.name}.")
    if len(chosen) < len(names):
        source.select(chosen)
    return source


def _open_object(data: Any, options: ReadOptions) -> ArraySource:
    if is_instance(data, "zarr", "Array", "Group"):
        from dkm.readers.zarr_conventions import open_zarr

        return open_zarr(data, options)
    if is_instance(data, "xarray", "DataArray", "Dataset"):
        from dkm.readers.labelled import open_xarray

        return open_xarray(data, options)
    if is_instance(data, "anndata", "AnnData", "Raw"):
        from dkm.readers.single_cell import open_object

        return open_object(data, options)
    if (source := open_table(data, options)) is not None:
        return source
    return cube.open_array(Variable(as_array(data, options)), options)


def _own_chunks(data: Any, source: ArraySource) -> tuple[tuple[int, ...], ...] | None:
    first = source.groups[0]
    chunks = getattr(first.data, "own_chunks", None)
    if chunks and len(source.shape) == 1 and 0 in first.axes:
        return (chunks[first.axes.index(0)],)
    if not is_dask_collection(data) or source.chunks is None:
        return None
    return tuple(map(chunk_sizes, source.starts, source.shape))


def _open_location(location: str, options: ReadOptions) -> ArraySource:
    with reaching(f"Cannot read {options.name}"):
        try:
            return _open(location, options)
        except FileNotFoundError as error:
            if not is_absent(error):
                raise
            raise InputError(f"{options.name} does not exist.") from None
        except ModuleNotFoundError as error:
            if (extra := _EXTRAS.get(error.name or "")) is None:
                raise
            extra = "anndata" if ".h5ad" in location.lower() else extra  # which has h5py too
            raise InputError(f"To read {options.name}, install dkm[{extra}].") from None


def _open(location: str, options: ReadOptions) -> ArraySource:
    name = redact(location).lower()
    if _TEXT.search(name):
        from dkm.readers.text import open_text

        return open_text(location, options)
    if name.endswith((".parquet", ".parq", ".pq")):
        return _open_listed(location, options, is_parquet=True)
    if _JSON.search(name) and not is_folder(location):
        from dkm.readers.json_lines import open_json_lines

        return open_json_lines(location, options)
    if name.endswith((".arrow", ".arrows", ".feather", ".ipc")) and not is_folder(location):
        from dkm.readers.arrow_files import open_arrow

        return open_arrow([location], options)
    if name.endswith(".npy"):
        return cube.open_array(Variable(open_npy(location)), options)
    if name.endswith((".tif", ".tiff", ".vrt", ".jp2")):
        from dkm.readers.raster import open_raster

        return open_raster(location, options)
    path, query = split_query(location)
    if (found := _CONTAINER.fullmatch(path)) and not is_folder(found[1]):
        return _open_container(found[1] + query, found[2].lower(), found[3] or "", options)
    return _open_folder(location, options)


def _open_container(file: str, suffix: str, inside: str, options: ReadOptions) -> ArraySource:
    if suffix in ("h5", "hdf", "hdf5", "he5"):
        from dkm.readers.hdf5 import open_file

        return open_file(file, inside, options)
    if suffix == "h5ad":
        from dkm.readers.single_cell import is_anndata, open_element

        if not is_anndata(root := open_hdf5(file)):
            raise InputError(f"{options.name} is an HDF5 file, but not AnnData.")
        return open_element(root, inside or "X", replace(options, file=file))
    from dkm.readers.labelled import open_netcdf

    return open_netcdf(file, options, inside)


def _open_folder(location: str, options: ReadOptions) -> ArraySource:
    from dkm.readers.zarr_conventions import open_zarr
    from dkm.readers.zarr_store import find_node, why_not_zarr

    if (node := find_node(location)) is not None:
        return open_zarr(node, options)
    if (saved := saved_dataset_files(location, options.name)) is not None:
        from dkm.readers.arrow_files import open_arrow

        return open_arrow(saved, options)
    if ".zarr" not in location and is_folder(location):
        return _open_listed(location, options)
    raise InputError(why_not_zarr(location))


def _open_listed(location: str, options: ReadOptions, is_parquet: bool = False) -> ArraySource:
    if (scanned := delta.scan_if_needed(location, options)) is not None:
        return scanned
    files, kind = list_files(location)
    if kind is None and is_parquet:
        raise InputError(f"{options.name} holds no Parquet files.")
    if kind is None:
        from dkm.readers.zarr_store import why_not_zarr

        raise InputError(why_not_zarr(location))
    settings = replace(options.settings, stack=False)  # it may be one of the stacked
    return _open_files(location, files, kind, replace(options, settings=settings))
