"""Write GeoTIFFs, and see the coordinates that labels get."""

import numpy as np
import rasterio
import xarray as xr
import zarr

from dkm.storage.coordinates import write_coordinates


def as_labels(source):
    """What xarray makes of an array written with the source's coordinates."""
    group = zarr.create_group(store := zarr.storage.MemoryStore())
    attrs = write_coordinates(group, source.description)
    dims = source.description.dims
    group.create_array("labels", data=np.ones(source.shape), dimension_names=dims, attributes=attrs)
    return xr.open_zarr(store, consolidated=False).labels


def write_tiff(path, image, **options):
    count, height, width = image.shape
    transform = rasterio.Affine(30, 0, 5e5, 0, -30, 4e6)
    with rasterio.open(
        path, "w", "GTiff", width, height, count, "EPSG:32633", transform, image.dtype, **options
    ) as file:
        file.write(image)
    return rasterio.open(path, "r+")
