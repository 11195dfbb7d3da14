"""xarray objects, and NetCDF files, which xarray reads."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import xarray

from dkm.boxes import Box
from dkm.errors import InputError
from dkm.readers import cf, cube
from dkm.readers.arrays import Array, MemoryArray, SlicedArray, open_seekable
from dkm.readers.cube_dataset import linked_from, open_dataset
from dkm.readers.objects import as_array
from dkm.readers.options import ReadOptions
from dkm.readers.raster_masks import file_mask, with_file_mask
from dkm.readers.rows import ArraySource, storable
from dkm.readers.variables import Variable, Variables, band_names, feature_dims
from dkm.storage.attributes import unpack

_NETCDF_SETTINGS = threading.Lock()  # the library reads on one thread at a time in any case
_FROM_FILE = {"dtype", "source", "rasterio_dtype"}  # keys of an encoding
_UNLIKELY = 999  # arithmetic does not hit a nodata value of this size by chance
_MOST_FEATURES = 2**20
_NO_BAND_NUMBERS = (
    "The array has lost its band coordinate, so which of the file's bands it holds is unknown. "
    "Keep the coordinate, or give the bands' numbers with assign_coords(band=...)."
)


class XarrayVariable(SlicedArray):
    """A variable that xarray has opened and not loaded."""

    library_bytes = 50_000_000

    def __init__(self, variable: xarray.Variable, options: ReadOptions) -> None:
        stored = variable.encoding.get("preferred_chunks")
        super().__init__(variable, stored and tuple(stored.get(dim, 1) for dim in variable.dims))
        self.name, self.one_of_many = options.name, options.one_of_many
        self.small_cache: Any = nullcontext
        if "rasterio_dtype" in variable.encoding:
            from dkm.readers.raster import small_gdal_cache

            self.small_cache = small_gdal_cache
        elif variable.encoding.get("chunksizes") or self.one_of_many:
            self.small_cache = _no_netcdf_cache

    def read(self, box: Box) -> np.ndarray:
        try:
            with self.small_cache():
                return super().read(box)
        except (OSError, RuntimeError) as error:
            raise InputError(f"Cannot read {self.name}: {error.__cause__ or error}") from None

    def close(self) -> None:
        """xarray closes a file with its last reference, but only if no thread is reading."""
        if self.one_of_many:
            with _NETCDF_SETTINGS:
                self.array = None


@contextmanager
def _no_netcdf_cache() -> Iterator[None]:
    """A file opened in here keeps no chunks. By default each variable keeps up to 64 MB."""
    if find_spec("netCDF4") is None:
        yield
        return
    import netCDF4

    with _NETCDF_SETTINGS:
        before = netCDF4.get_chunk_cache()
        netCDF4.set_chunk_cache(0)
        try:
            yield
        finally:
            netCDF4.set_chunk_cache(*before)


def open_xarray(
    data: xarray.DataArray | xarray.Dataset, options: ReadOptions, beside: Variables | None = None
) -> ArraySource:
    coordinates = coordinates_of(data, options, is_object=options.file is None)
    if isinstance(data, xarray.DataArray):
        mask = file_mask(data) if "band" in data.indexes else None
        alpha = np.flatnonzero(data["band"].isin(mask.alpha)).tolist() if mask else []
        labels = [t or "alpha" * (n in alpha) for n, t in enumerate(_descriptions(data, options))]
        if names := band_names(labels, options):
            coordinates["band"] = Variable(MemoryArray(np.array(names, object)), ("band",))
        array = _data_variable(data, options)
        if alpha and (
            len(alpha) == data.sizes["band"] or feature_dims(array, options) != ("band",)
        ):
            alpha = []
        return cube.open_array(array, options, coordinates, beside=beside, optional=alpha)
    variables = {str(name): _data_variable(array, options) for name, array in data.items()}
    return open_dataset(variables | coordinates, set(coordinates), options)


def open_netcdf(location: str, options: ReadOptions, inside: str = "") -> ArraySource:
    """`inside` is a variable or a group."""
    group, _, name = inside.rpartition("/")
    options = replace(options, file=location)
    # Values are unpacked a block at a time, and times stay as they are stored.
    keywords: Any = {"mask_and_scale": False, "decode_times": False, "decode_timedelta": False}

    def opened(group: str) -> xarray.Dataset:
        file = open_seekable(location)
        where: Any = {"group": group} if group else {}
        try:
            with _no_netcdf_cache():
                data = xarray.open_dataset(file, cache=False, **keywords, **where)
        except ValueError as error:
            cause = str(error).partition(". ")[0]
            message = f"{options.name} is not a NetCDF file that xarray can read: {cause}."
            raise InputError(message) from None
        for variable in data.variables.values():  # SciPy's reader leaves out this mark of NetCDF
            variable.encoding["original_shape"] = variable.shape
        return data

    data = opened(group)
    if name not in data:
        return open_xarray(opened(inside) if name else data, options)
    linked = linked_from(_variable(data[name].variable, options))
    data = data.set_coords([other for other in linked if other in data and other != name])
    beside = {n: _data_variable(data[n], options) for n in options.named if n in data}
    return open_xarray(data[name], options, beside)


def coordinates_of(
    data: xarray.DataArray | xarray.Dataset, options: ReadOptions, is_object: bool = False
) -> Variables:
    indexes = {dim: i for dim, i in data.indexes.items() if i.nlevels > 1 and dim in data.dims}
    levels = {level for index in indexes.values() for level in index.names}
    if is_object and not options.features:  # a model's names say which are levels
        levels.update(*(_former_levels(data, dim) for dim in data.dims if dim not in data.coords))
    return {
        str(name): replace(_variable(_encoded(c.variable), options), is_level=name in levels)
        for name, c in data.coords.items()
        if name not in indexes
    }


def _former_levels(data: xarray.DataArray | xarray.Dataset, dim: Any) -> list[Any]:
    """After `reset_index`: several coordinates that together tell a dimension's steps apart."""
    along = [c for c in data.coords.values() if c.dims == (dim,) and c.size <= _MOST_FEATURES]
    steps = set(zip(*(c.values.tolist() for c in along), strict=True)) if along[1:] else ()
    return [c.name for c in along] if len(steps) == data.sizes[dim] else []


def _descriptions(image: xarray.DataArray, options: ReadOptions) -> Sequence[str]:
    """rioxarray keeps those of the whole file, whichever of its bands were selected."""
    names = image.attrs.get("long_name")
    if not isinstance(names, tuple) or "band" not in image.dims:
        return ()
    if image["band"].dtype.kind in "OSTU":  # the caller's own names
        return ()
    if "band" not in image.coords and _was_read(image) and not _were_rewritten(names, image):
        if options.features and set(options.features) <= set(names):
            raise InputError(_NO_BAND_NUMBERS)
        return ()
    numbers = image["band"].values.tolist()
    in_order = names if len(names) == len(numbers) else ()
    if "band" not in image.coords or not set(numbers) <= set(range(1, len(names) + 1)):
        return in_order
    if in_order and numbers != sorted(numbers) and _were_rewritten(names, image):
        return in_order
    return [names[int(number) - 1] for number in numbers]


def _were_rewritten(descriptions: tuple[str, ...], image: xarray.DataArray) -> bool:
    path = image.encoding.get("source", "")
    if "rasterio_dtype" not in image.encoding or not Path(path).is_file():
        return False
    import rasterio

    with rasterio.open(path) as file:
        return descriptions != file.descriptions


def _data_variable(array: xarray.DataArray, options: ReadOptions) -> Variable:
    """With only those attributes for missing and packed values that still describe its values."""
    variable, encoding = _variable(array.variable, options), array.encoding
    if not encoding.keys() & _FROM_FILE:
        return _not_from_file(variable, array, options)
    attrs, origin = dict(variable.attrs), None
    stored = np.dtype(encoding.get("dtype", array.dtype))
    if "rasterio_dtype" in encoding:
        attrs = cf.without(attrs, *cf.RANGES)
        for key in {"scales", "offsets"} & attrs.keys():
            if "band" in array.coords and array["band"].isin(range(1, len(attrs[key]) + 1)).all():
                attrs[key] = np.array(attrs[key])[array["band"].values.astype(int) - 1]
            elif "band" not in array.coords and len(set(attrs[key])) > 1:
                raise InputError(_NO_BAND_NUMBERS)
        return replace(variable, data=with_file_mask(variable.data, array), attrs=attrs)
    has_fill = array.attrs.get("_FillValue", encoding.get("_FillValue")) is not None
    is_netcdf = "original_shape" in encoding and find_spec("netCDF4")
    if is_netcdf and not has_fill and stored.kind in "iuf" and stored.itemsize > 1:
        from netCDF4 import default_fillvals

        attrs["_FillValue"], origin = default_fillvals[stored.str[1:]], "NetCDF's default fill"
    if encoding.keys() & set(cf.PACKING):  # xarray has unpacked the values, but not these
        attrs = _unpacked_attrs(attrs, stored, array)
    return replace(variable, attrs=attrs, fill_origin=origin)


def _unpacked_attrs(
    attrs: dict[str, Any], stored: np.dtype, array: xarray.DataArray
) -> dict[str, Any]:
    how = {key: value for key, value in array.encoding.items() if key in cf.PACKING}

    def unpacked(values: Sequence[Any]) -> np.ndarray:
        return unpack(np.array(values).astype(stored), how, array.dtype)

    kept = cf.without(attrs, *cf.RANGES)
    for key in cf.NODATA:
        if values := storable(cf.declared(attrs, (key,)), stored):
            kept[key] = unpacked(values)
    keys = ("valid_min", "valid_max")[:: -1 if how.get("scale_factor", 1) < 0 else 1]
    limits = zip(keys, cf.valid_range(attrs | how, stored), strict=True)
    return kept | {key: unpacked([limit]) for key, limit in limits if limit is not None}


def _was_read(array: xarray.DataArray) -> bool:
    """Whether it has marks of a file that outlast arithmetic."""
    # A file's variable has a name, and its attributes are of NumPy's types.
    is_variable = array.name is not None and isinstance(array.attrs.get("nodata"), np.generic)
    return (
        is_variable
        or "AREA_OR_POINT" in array.attrs
        or any(
            c.encoding.keys() & _FROM_FILE or "crs_wkt" in c.attrs for c in array.coords.values()
        )
    )


def _not_from_file(variable: Variable, array: xarray.DataArray, options: ReadOptions) -> Variable:
    """Arithmetic keeps an array's attributes, which no longer hold, but drops its encoding."""
    was_read = not array.encoding and _was_read(array)
    declared = [value for value in cf.declared(variable.attrs) if not np.isnan(value)]
    is_raw = array.dtype.kind in "iu" and not was_read  # the caller has described raw counts
    computed = was_read or array.dtype.kind == "b"
    kept = [v for v in declared if is_raw or (abs(v) >= _UNLIKELY if computed else v != 0)]
    is_named = not array.encoding and array.name is not None  # all that a Zarr store may leave
    if declared and (was_read or is_named or kept != declared):
        _warn_of_nodata(declared[0], bool(kept), options)
    if is_raw:
        return variable
    attrs = cf.without(variable.attrs, *cf.NODATA, *cf.RANGES, *cf.PACKING)
    if cf.declared(variable.attrs):  # NaN in their place is still missing
        attrs["_FillValue"] = [*kept, np.nan]
    ignored = [f"nodata {value}" for value in declared if value not in kept]
    neutral = {"scale_factor": 1, "add_offset": 0}
    ignored += [key for key, n in neutral.items() if np.any(array.attrs.get(key, n) != n)]
    note = f"The array seems computed, so its attributes are ignored: {', '.join(ignored)}."
    notes = (note,) if ignored else ()
    return replace(variable, attrs=attrs, fill_origin="the array's nodata", notes=notes)


def _warn_of_nodata(value: Any, is_kept: bool, options: ReadOptions) -> None:
    """`astype` keeps the missing cells' value and `- 1` does not, but the arrays look alike."""
    if options.settings.nodata is None and not options.ignores_declared:
        logging.getLogger("dkm").warning(
            "The array declares the nodata value %s, but its values may have been computed since. "
            '%s Pass nodata= with the value that missing cells have now, or nodata="none".',
            value,
            "Only cells that still have it are missing." if is_kept else "It counts as data.",
        )


def _variable(variable: xarray.Variable, options: ReadOptions) -> Variable:
    # xarray moves the links that it has followed to the encoding.
    links = {key: variable.encoding.get(key) for key in (*cf.DESCRIBING, "grid_mapping")}
    attrs = dict(variable.attrs) | {key: link for key, link in links.items() if link}
    if any(variable.encoding.get(key) is not None for key in ("_FillValue", "missing_value")):
        attrs.setdefault("_FillValue", np.nan)  # xarray has already put NaN in their place
    return Variable(_as_array(variable, options), tuple(map(str, variable.dims)), attrs)


def _as_array(variable: xarray.Variable, options: ReadOptions) -> Array:
    if variable.chunks is None and not variable._in_memory:
        return XarrayVariable(variable, options)
    if variable.chunks is None and variable.dtype.kind not in "biuf":
        return MemoryArray(variable.values)
    return as_array(variable.data, options)


def _encoded(coordinate: xarray.Variable) -> xarray.Variable:
    """Times and durations as numbers with units, which is how a store holds them."""
    if coordinate.dtype.kind not in "MmO":
        return coordinate
    plain = xarray.Variable(coordinate.dims, coordinate.values, coordinate.attrs)
    return xarray.coders.CFTimedeltaCoder().encode(xarray.coders.CFDatetimeCoder().encode(plain))
