"""GeoTIFF and other rasters. GDAL says which pixels are missing."""

import threading
import warnings
from contextlib import suppress
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.windows import Window

from dkm.boxes import Box, regular_starts
from dkm.errors import InputError
from dkm.readers import cf, cube
from dkm.readers.arrays import Array, MemoryArray
from dkm.readers.options import ReadOptions
from dkm.readers.rows import ArraySource, storable
from dkm.readers.spill import TemporaryFolder
from dkm.readers.variables import Variable, band_names, names_along
from dkm.storage.location import is_url, open_filesystem

_GDAL_CACHE_BYTES = 2**22  # its default is a twentieth of the machine's memory


def small_gdal_cache() -> Any:
    # GDAL would list the folder for each file that it opens, to find the files beside it.
    return rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_BYTES, GDAL_DISABLE_READDIR_ON_OPEN=True)


class RasterArray(Array):
    """The bands of a raster, with NaN where a pixel is missing.

    Integers that have no mask and one nodata value stay integers, and `fill` is that value.
    """

    library_bytes = 100_000_000

    def __init__(self, file: Any, options: ReadOptions, download: TemporaryFolder | None) -> None:
        self.path, self.name, self.download = file.name, options.name, download
        self.shape = (file.count, file.height, file.width)
        self.starts = regular_starts(self.shape, (1, *file.block_shapes[0]))
        self.local = threading.local()  # a GDAL handle serves one thread
        # GDAL's mask of a band is only the first there is of: a mask, nodata, an alpha band.
        self.alpha, self.shared_mask = alpha_bands(file), has_shared_mask(file)
        self.own_masks = {n for n, flags in enumerate(file.mask_flag_enums) if not flags}
        self.nodata = [None if options.ignores_declared else value for value in file.nodatavals]
        stored = np.result_type(*(name.replace("complex_int16", "c8") for name in file.dtypes))
        self.fill: float | None = self.nodata[0]
        self.dtype = stored
        has_masks = self.alpha or self.shared_mask or self.own_masks
        if has_masks or len(set(self.nodata)) > 1 or (stored.kind == "f" and self.fill is not None):
            self.dtype, self.fill = np.promote_types(stored, np.float32), np.nan

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "local": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, local=threading.local())

    def read(self, box: Box) -> np.ndarray:
        try:
            with small_gdal_cache():
                if not hasattr(self.local, "file"):
                    self.local.file = open_quietly(self.path)
                bands = range(box[0].start, box[0].stop)
                return self._read(self.local.file, bands, Window.from_slices(*box[1:]))
        except OSError as error:
            raise InputError(f"Cannot read {self.name}: {error.__cause__ or error}") from None

    def _read(self, file: Any, bands: range, window: Window) -> np.ndarray:
        if len(set(file.dtypes)) == 1:
            stored = file.read([n + 1 for n in bands], window=window)
        else:
            stored = [file.read(n + 1, window=window) for n in bands]
        values = np.asarray(stored, self.dtype)
        if self.dtype.kind != "f":
            return values
        for n, band, out in zip(bands, stored, values, strict=True):
            if (nodata := self.nodata[n]) is not None:
                _blank_nodata(band, nodata, out)
            if n in self.own_masks:
                out[file.read_masks(n + 1, window=window) == 0] = np.nan
        masks = [file.read(n + 1, window=window) for n in self.alpha]
        masks += [file.read_masks(1, window=window)] if self.shared_mask else []
        for mask in masks:
            np.copyto(values, np.nan, where=mask == 0)
        return values

    def notes(self) -> list[str]:
        declared = [value for value in self.nodata if value is not None]
        return cf.note(declared, "the raster's nodata") if self.dtype.kind == "f" else []

    def close(self) -> None:
        if self.download:
            self.download.close()


def alpha_bands(file: Any) -> list[int]:
    alpha = [n for n, color in enumerate(file.colorinterp) if color == ColorInterp.alpha]
    return alpha if len(alpha) < file.count else []


def has_shared_mask(file: Any) -> bool:
    flags = file.mask_flag_enums[0]
    return MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags


def open_raster(location: str, options: ReadOptions) -> ArraySource:
    # Closing a file that GDAL reads through a Python opener can crash the process.
    download = TemporaryFolder(options.temporary) if is_url(location) else None
    path = _download(location, download) if download else location
    with small_gdal_cache(), open_quietly(path) as file:
        if file.subdatasets:
            raise InputError(
                f"{options.name} has {len(file.subdatasets)} pages, and dkm reads a TIFF of one. "
                "Make the pages the bands of one image, or read them into an array."
            )
        array = RasterArray(file, options, download)
        labels = [text or "alpha" * (n in array.alpha) for n, text in enumerate(file.descriptions)]
        attrs = {"scales": file.scales, "offsets": file.offsets, "_FillValue": array.fill}
        is_tile = options.one_of_many and not download and "NETCDF_DIM_EXTRA" not in file.tags()
        # A field's cells are named by their coordinates.
        is_tile = is_tile and not file.gcps[0] and options.settings.feature_dim in (None, "band", 0)
        along, coordinates = ("band", _place(file)) if is_tile else _coordinates(path, options)
    numbers = [str(n + 1) for n in range(len(labels))]
    names = names_along(along, coordinates, options) or numbers
    if along == "band" and len(labels) > len(array.alpha) + 1:
        names = band_names(labels, options) or names
    image = Variable(
        array, (along, "y", "x"), attrs | {"feature_dim": along}, "the raster's nodata"
    )
    return cube.open_array(image, options, coordinates, names=names, optional=array.alpha)


def open_quietly(path: str) -> Any:
    with warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning):
        return rasterio.open(path)


def _download(location: str, download: TemporaryFolder) -> str:
    """Download a raster, and the files beside it that hold its mask, nodata or position."""
    filesystem, path = open_filesystem(location)
    name = PurePosixPath(path)
    filesystem.get_file(path, str(download.path / name.name))
    others = f"{name.name}.msk", f"{name.name}.MSK", f"{name.name}.aux.xml", f"{name.stem}.tfw"
    for other in others:
        beside = f"{path.removesuffix(name.name)}{other}"
        with suppress(PermissionError):  # S3's answer for a missing key, without the right to list
            if filesystem.exists(beside):
                filesystem.get_file(beside, str(download.path / other))
    return str(download.path / name.name)


def _place(file: Any) -> cube.Variables:
    """Where a raster lies, which is far quicker to find than its coordinates."""
    attrs = {"GeoTransform": " ".join(map(repr, file.transform.to_gdal()))}
    if file.crs:
        attrs |= {"crs_wkt": file.crs.wkt, "crs_name": _crs_name(file.crs.wkt)}
    return {"spatial_ref": Variable(MemoryArray(np.array(0)), (), attrs)}


@lru_cache(256)
def _crs_name(wkt: str) -> str:
    """Programs spell one CRS in several ways."""
    return str(rasterio.crs.CRS.from_wkt(wkt))


def _coordinates(path: str, options: ReadOptions) -> tuple[str, cube.Variables]:
    """The dimension of the bands, which GDAL keeps from NetCDF, and the coordinates."""
    import rioxarray

    from dkm.readers import labelled

    keywords: Any = {"cache": False, "lock": False, "decode_times": False}
    image: Any
    with warnings.catch_warnings(action="ignore"):  # about values, which rioxarray does not read
        try:
            image = rioxarray.open_rasterio(path, **keywords)
            along = str(image.dims[0])
        except ValueError:  # the bands differ in type, or lie along several dimensions
            image, along = rioxarray.open_rasterio(path, band_as_variable=True, **keywords), "band"
    with image:
        return along, labelled.coordinates_of(image, options)


def _blank_nodata(band: np.ndarray, nodata: float, out: np.ndarray) -> None:
    for value in storable([nodata], band.dtype):
        out[band == value] = np.nan
    if band.dtype.kind != "f" or not nodata or np.isnan(nodata):
        return
    # GDAL allows for rounding. Its mask costs half a read, so it is asked only about near misses.
    with np.errstate(over="ignore"):
        low, high = np.sort(np.array([0.99 * nodata, 1.01 * nodata], band.dtype))
    if ((out > low) & (out < high)).any():
        height, width = band.shape
        layout = {"dtype": band.dtype, "nodata": nodata, "transform": rasterio.Affine.scale(2)}
        with rasterio.open("", "w+", "MEM", width, height, 1, **layout) as copy:
            copy.write(band, 1)
            out[copy.read_masks(1) == 0] = np.nan
