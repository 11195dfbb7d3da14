"""Paths and URLs: tell the kind of input from its name."""

import re
from dataclasses import replace

from dkm.errors import InputError
from dkm.readers.cubes import cube
from dkm.readers.request import Request
from dkm.readers.rows.layered import LayeredSource
from dkm.storage.location import is_folder, is_transient, reaching, redact

_TEXT = re.compile(r"\.(csv|tsv|tab|txt)(\.(gz|bz2|xz))?$")
_CONTAINER = re.compile(r"(?i)(.*\.(h5ad|nc|nc4|cdf))(?:/(.*))?")  # a path may go on inside these
_EXTRAS = {
    **dict.fromkeys(("anndata", "h5py"), "anndata"),
    **dict.fromkeys(("h5netcdf", "rasterio", "rioxarray", "xarray"), "cubes"),
}


def open_location(location: str, request: Request) -> LayeredSource:
    with reaching(f"Cannot read {request.name}"):
        try:
            return _open(location, request)
        except FileNotFoundError as error:
            if is_transient(error):  # to fsspec, a web server that is down has no such file
                raise
            raise InputError(f"{request.name} does not exist.") from None
        except ModuleNotFoundError as error:
            if (extra := _EXTRAS.get(error.name or "")) is None:
                raise
            raise InputError(f"To read {request.name}, install dkm[{extra}].") from None


def _open(location: str, request: Request) -> LayeredSource:
    name = redact(location).lower()
    if _TEXT.search(name):
        from dkm.readers.tables.text import open_text

        return open_text(location, request)
    if name.endswith((".parquet", ".parq", ".pq")):
        from dkm.readers.tables.parquet import open_parquet
        from dkm.readers.tables.parquet_files import find_files

        return open_parquet(location, find_files(location), request)
    if name.endswith(".npy"):
        from dkm.readers.grids.raw_file import open_npy

        return cube.open_array(cube.Variable(open_npy(location)), request)
    if name.endswith((".tif", ".tiff", ".vrt", ".jp2")):
        from dkm.readers.cubes.raster import open_raster

        return open_raster(location, request)
    if (found := _CONTAINER.fullmatch(location)) and not is_folder(found[1]):
        return _open_container(found[1], found[3] or "", request)
    return _open_folder(location, request)


def _open_container(file: str, inside: str, request: Request) -> LayeredSource:
    if file.lower().endswith(".h5ad"):
        from dkm.readers.cubes.single_cell import is_anndata, open_element
        from dkm.readers.grids.hdf5 import open_hdf5

        if not is_anndata(root := open_hdf5(file)):
            raise InputError(f"{request.name} is an HDF5 file, but not AnnData.")
        return open_element(root, inside or "X", replace(request, file=file))
    from dkm.readers.cubes.labelled import open_netcdf

    return open_netcdf(file, request, inside)


def _open_folder(location: str, request: Request) -> LayeredSource:
    from dkm.readers.cubes.zarr_store import open_zarr
    from dkm.readers.grids.zarr_nodes import find_node, why_not_zarr

    if (node := find_node(location)) is not None:
        return open_zarr(node, request)
    if ".zarr" not in location and is_folder(location):
        from dkm.readers.tables.parquet import open_parquet
        from dkm.readers.tables.parquet_files import find_files

        if files := find_files(location):
            return open_parquet(location, files, request)
    raise InputError(why_not_zarr(location))
