"""xarray objects, and the files that xarray reads: NetCDF and GeoTIFF."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import xarray

from dkm.errors import InputError
from dkm.storage.boxes import Box
from dkm.storage.location import is_url, open_filesystem
from dkm.storage.sources.cubes import cube, dataset
from dkm.storage.sources.cubes.cube import Variable, Variables
from dkm.storage.sources.grids.grid import Grid, MemoryGrid, SlicedGrid
from dkm.storage.sources.grids.spill import Folder
from dkm.storage.sources.objects import as_grid
from dkm.storage.sources.request import Request
from dkm.storage.sources.rows.layered import LayeredSource

_GDAL_CACHE_BYTES = 2**22  # its default is a twentieth of the machine's memory
_NETCDF_SETTINGS = threading.Lock()  # the library reads on one thread at a time in any case


class LazyGrid(SlicedGrid):
    """A variable that xarray has opened and not loaded."""

    def __init__(self, variable: xarray.Variable, name: str) -> None:
        stored = variable.encoding.get("preferred_chunks")
        super().__init__(variable, stored and tuple(stored.get(dim, 1) for dim in variable.dims))
        self.name = name
        self.small_cache: Any = nullcontext
        if "rasterio_dtype" in variable.encoding:
            self.small_cache = _small_gdal_cache
        elif variable.encoding.get("chunksizes"):
            self.small_cache = _no_netcdf_cache

    def read(self, box: Box) -> np.ndarray:
        try:
            with self.small_cache():
                return super().read(box)
        except (OSError, RuntimeError) as error:
            raise InputError(f"Cannot read {self.name}: {error.__cause__ or error}") from None


def _small_gdal_cache() -> Any:
    import rasterio

    return rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_BYTES)


@contextmanager
def _no_netcdf_cache() -> Iterator[None]:
    """A file opened in here keeps no chunks. By default each variable keeps up to 64 MB."""
    if find_spec("netCDF4") is None:
        yield
        return
    import netCDF4 as library

    with _NETCDF_SETTINGS:
        before = library.get_chunk_cache()
        library.set_chunk_cache(0)
        try:
            yield
        finally:
            library.set_chunk_cache(*before)


def open_xarray(data: xarray.DataArray | xarray.Dataset, request: Request) -> LayeredSource:
    stacked = [dim for dim, index in data.indexes.items() if index.nlevels > 1 and dim in data.dims]
    data = data.reset_index(stacked) if stacked else data
    coordinates: Variables = {
        str(name): _variable(_encoded(coordinate.variable), request)
        for name, coordinate in data.coords.items()
    }
    if isinstance(data, xarray.DataArray):
        names: Any = data.attrs.get("long_name")  # rioxarray keeps band descriptions here
        named = isinstance(names, tuple) and all(names) and len(names) == data.sizes.get("band")
        if named and set(request.wanted or ()) <= set(names):
            coordinates["band"] = Variable(MemoryGrid(np.array(names, object)), ("band",))
        return cube.open_array(_variable(data.variable, request), request, coordinates)
    variables = {str(name): _variable(array.variable, request) for name, array in data.items()}
    return dataset.open_dataset(variables | coordinates, set(coordinates), request)


def open_netcdf(location: str, request: Request, inside: str = "") -> LayeredSource:
    """`inside` is a variable or a group."""
    filesystem, path = open_filesystem(location)
    group, _, name = inside.rpartition("/")
    # Values are unpacked a block at a time, and times stay as they are stored.
    options: Any = {"mask_and_scale": False, "decode_times": False, "decode_timedelta": False}

    def opened(group: str) -> xarray.Dataset:
        file = filesystem.open(path, "rb") if is_url(location) else path
        where: Any = {"group": group} if group else {}
        with _no_netcdf_cache():
            return xarray.open_dataset(file, cache=False, **options, **where)

    try:
        data = opened(group)
        if not name:
            return open_xarray(data, request)
        return open_xarray(data[name] if name in data else opened(inside), request)
    except InputError:
        raise
    except ValueError:
        raise InputError(f"{request.name} is not a NetCDF file that xarray can read.") from None


def open_geotiff(location: str, request: Request) -> LayeredSource:
    import rasterio
    import rioxarray
    from rasterio.enums import MaskFlags

    filesystem, path = open_filesystem(location)
    download = None
    if is_url(location):
        # Closing a file that GDAL reads through a Python opener can crash the process.
        download = Folder(request.scratch)
        copy = str(download.path / PurePosixPath(path).name)
        filesystem.get_file(path, copy)
        path = copy
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(path) as file:
            masked = MaskFlags.per_dataset in file.mask_flag_enums[0]  # a mask or an alpha band
        image: Any = rioxarray.open_rasterio(path, masked=masked, cache=False, lock=False)
    image.encoding["download"] = download  # which lasts as long as the image does
    if masked:
        image.attrs["_FillValue"] = np.nan
    return open_xarray(image, request)


def _variable(variable: xarray.Variable, request: Request) -> Variable:
    attrs = dict(variable.attrs)
    if "grid_mapping" in variable.encoding:
        attrs["grid_mapping"] = variable.encoding["grid_mapping"]
    if any(variable.encoding.get(key) is not None for key in ("_FillValue", "missing_value")):
        attrs.setdefault("_FillValue", np.nan)  # xarray has already put NaN in their place
    return Variable(_grid(variable, request), tuple(map(str, variable.dims)), attrs)


def _grid(variable: xarray.Variable, request: Request) -> Grid:
    if variable.chunks is None and not variable._in_memory:
        return LazyGrid(variable, request.name)
    if variable.chunks is None and variable.dtype.kind not in "biuf":
        return MemoryGrid(variable.values)
    return as_grid(variable.data, request)


def _encoded(coordinate: xarray.Variable) -> xarray.Variable:
    """Times and durations as numbers with units, which is how a store holds them."""
    if coordinate.dtype.kind not in "MmO":
        return coordinate
    plain = xarray.Variable(coordinate.dims, coordinate.values, coordinate.attrs)
    return xarray.coders.CFTimedeltaCoder().encode(xarray.coders.CFDatetimeCoder().encode(plain))
