"""The mask and alpha band of the file behind a rioxarray object, which rioxarray leaves out."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dkm.boxes import Box, whole
from dkm.errors import InputError
from dkm.readers.arrays import Array, MemoryArray, Wrapped


@dataclass(frozen=True)
class FileMask:
    path: str
    alpha: list[int]  # band numbers
    is_stored: bool  # the file has a mask band too

    def hidden(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        from dkm.readers.raster import open_quietly, small_gdal_cache

        window = tuple((int(axis.min()), int(axis.max()) + 1) for axis in (rows, columns))
        with small_gdal_cache(), open_quietly(self.path) as file:
            masks = [file.read(n, window=window) for n in self.alpha]
            masks += [file.read_masks(1, window=window)] if self.is_stored else []
        hidden = np.logical_or.reduce([mask == 0 for mask in masks])
        return hidden[np.ix_(rows - rows.min(), columns - columns.min())]


class MaskedImage(Wrapped):
    """`pixels` are the file's rows and columns that lie along the axes "y" and "x" of `dims`."""

    masked = True

    def __init__(self, image: Array, dims: tuple[Any, ...], mask: FileMask, pixels: Any) -> None:
        super().__init__(image)
        self.dtype, self.dims, self.mask, self.pixels = image.dtype, dims, mask, pixels

    def read(self, box: Box) -> np.ndarray:
        values, (y, x) = self.inner.read(box), map(self.dims.index, "yx")
        hidden = self.mask.hidden(self.pixels[0][box[y]], self.pixels[1][box[x]])
        others = [n for n in range(len(box)) if n not in (y, x)]
        hidden = np.expand_dims(hidden if y < x else hidden.T, others)
        return np.ma.masked_array(values, np.broadcast_to(hidden, values.shape))


def file_mask(image: Any) -> FileMask | None:
    path = image.encoding.get("source", "")
    if "rasterio_dtype" not in image.encoding or not Path(path).is_file():
        return None
    from dkm.readers.raster import alpha_bands, has_shared_mask, open_quietly

    with open_quietly(path) as file:
        alpha, is_stored = [n + 1 for n in alpha_bands(file)], has_shared_mask(file)
    return FileMask(str(Path(path).absolute()), alpha, is_stored) if alpha or is_stored else None


def with_file_mask(data: Array, image: Any) -> Array:
    """`data` are the values of the DataArray `image`."""
    if (mask := file_mask(image)) is None or not image.size:
        return data
    if (pixels := _pixels(image, mask.path)) is not None:
        masked = MaskedImage(data, image.dims, mask, pixels)
        return MemoryArray(masked.read(whole(data.shape))) if data.in_memory else masked
    if "dtype" in image.encoding:  # opened with masked=True
        return data
    raise InputError(
        f"{mask.path} has a mask or an alpha band, and this array no longer lies on its grid. Open "
        "it with masked=True, or ignore the mask with .drop_encoding()."
    )


def _pixels(image: Any, path: str) -> list[np.ndarray] | None:
    """None unless the image is a selection of the file's own pixels."""
    from dkm.readers.raster import open_quietly

    if not {"y", "x"} <= set(image.indexes) & set(image.dims) <= set(image.dims) <= {"band", *"yx"}:
        return None
    with open_quietly(path) as file:
        grid, shape = file.transform, file.shape
    found = [(image["y"].values - grid.f) / grid.e, (image["x"].values - grid.c) / grid.a]
    pixels = [np.floor(axis).astype(int) for axis in found]
    for axis, numbers, size in zip(found, pixels, shape, strict=True):
        if abs(axis - numbers - 0.5).max() > 0.01 or numbers.min() < 0 or numbers.max() >= size:
            return None
    return pixels
