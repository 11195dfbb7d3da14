"""What dkm does not read, by its right name, and what to do about it."""

import re
from collections.abc import Collection
from typing import Any

from dkm.errors import InputError

HEAD_BYTES = 64
_TO_PARQUET = "Export it to Parquet."
_TO_NPY = "Save the array with numpy.save."
_FROM_TORCH = "Load it in Python and pass the tensor, or save that with numpy.save."
_UNPACK = "Unpack it."
_TO_GEOTIFF = "Convert it to GeoTIFF with gdal_translate."

# What it is, its suffixes, how it starts, and the advice.
_FILES = (
    ("a spreadsheet", "xls[xmb]?|ods|numbers", rb"\xd0\xcf\x11\xe0", "Save it as CSV UTF-8."),
    ("a safetensors file", "safetensors", rb'.{4}\0{4}\{"', _FROM_TORCH),
    ("a PyTorch file", "pt|pth|ckpt", rb"PK.*data\.pkl", _FROM_TORCH),
    ("a pickle, which can run code", "pkl|pickle|joblib", rb"\x80[\x02-\x05]", _TO_NPY),
    ("a NumPy archive (.npz)", "npz", rb"PK.*\.npy", "Unzip it, and name one of its .npy files."),
    ("an SQLite database", "sqlite3?", rb"SQLite format 3", _TO_PARQUET),
    ("a DuckDB database", "duckdb", rb".{8}DUCK", _TO_PARQUET),
    ("an ORC table", "orc", rb"ORC", _TO_PARQUET),
    ("an Avro table", "avro", rb"Obj\x01", _TO_PARQUET),
    ("a Lance table", "lance", None, _TO_PARQUET),
    ("a TFRecord file", "tfrecords?", None, _TO_PARQUET),
    ("an R data file", "rds|rda|rdata", rb"RD[XA]\d\n", _TO_PARQUET),
    ("a SAS, SPSS or Stata table", "sas7bdat|xpt|sav|dta", None, _TO_PARQUET),
    ("a vector layer", "shp|gpkg|geojson|fgb", None, "Export its attributes to Parquet."),
    ("a MATLAB file", "mat", rb"MATLAB", f"Load it in Python. {_TO_NPY}"),
    ("a Matrix Market file", "mtx", rb"%%MatrixMarket", "Pass the result of scipy.io.mmread."),
    ("a Loom or Seurat file", "loom|h5seurat", None, "Convert it to .h5ad."),
    ("a vector benchmark file", "[bfi]vecs|[fi]bin|[ui]8bin", None, _TO_NPY),
    ("a FAISS index", "faiss", None, f"Get its vectors with reconstruct_n. {_TO_NPY}"),
    ("a GRIB file", "gri?b2?", rb"GRIB", "Open it with xarray, or convert it to NetCDF."),
    ("an HDF4 file", "h4|hdf4", rb"\x0e\x03\x13\x01", "Convert it with h4toh5."),
    ("a picture", "png|jpe?g|gif|bmp|webp", rb"\x89PNG|\xff\xd8\xff", _TO_GEOTIFF),
    ("a sound file", "wav|flac|mp3|ogg", rb"fLaC|OggS|RIFF.{4}WAVE", "Extract its features first."),
    ("a tar archive", "tar|tgz", None, _UNPACK),
    # These are read, but only under their own suffix.
    ("a NumPy file", None, rb"\x93NUMPY", "End its name in .npy."),
    ("a Parquet file", None, rb"PAR1", "End its name in .parquet."),
    ("an Arrow file", None, rb"ARROW1|\xff{4}", "End its name in .arrow."),
    ("an HDF5 file", None, rb"\x89HDF", "End its name in .h5, .h5ad or .nc."),
    ("a NetCDF file", None, rb"CDF[\x01\x02\x05]", "End its name in .nc."),
    ("a TIFF", None, rb"II[*+]\0|MM\0[*+]", "End its name in .tif."),
    ("a compressed file", None, rb"\x1f\x8b|BZh\d|\xfd7zXZ|\(\xb5/\xfd|7z\xbc|PK\x03", _UNPACK),
)  # fmt: skip
# By the package that defines the type.
_OBJECTS = {
    "cupy": "a CuPy array, on a GPU. Pass its .get()",
    "cupyx": "a CuPy matrix, on a GPU. Pass its .get()",
    "cudf": "a cuDF frame, on a GPU. Pass its .to_arrow()",
    "dask_cudf": 'a Dask cuDF frame, on a GPU. Pass its .to_backend("pandas")',
    "pyspark": "a Spark frame. Write it as Parquet, and pass the path",
    "ray": "a Ray dataset. Write it as Parquet, and pass the path",
    "sqlite3": "an SQLite connection or cursor. Export the table to Parquet",
    "datasets": "a Hugging Face object other than a Dataset. Pass one split, not streamed",
}
_KINDS = "Zarr, .npy, .csv, .tsv, .jsonl, .parquet, .arrow, .feather, .tif, .nc, .h5 or .h5ad"


def recognise(name: str, head: bytes) -> str | None:
    """What a file is and what to do, by its suffix or else by its first bytes."""
    for kind, suffixes, _, advice in _FILES:
        if suffixes and re.search(rf"(?i)\.({suffixes})(\.(gz|bz2|xz|zst))?$", name):
            return f"{name} is {kind}. dkm does not read these. {advice}"
    for kind, suffixes, start, advice in _FILES:
        if start and re.match(start, head, re.DOTALL):
            return f"{name} is {kind}.{' dkm does not read these.' * bool(suffixes)} {advice}"
    return None


def why_not_read(name: str, head: bytes) -> str:
    return recognise(name, head) or f"{name} is not of a kind that dkm reads: {_KINDS}."


def why_not_folder(name: str, inside: Collection[str]) -> str | None:
    if "_versions" in inside:
        return f"{name} is a Lance table. dkm does not read these. {_TO_PARQUET}"
    return next(filter(None, (recognise(f"{name}/{each}", b"") for each in inside)), None)


def refuse_object(data: Any, name: str) -> None:
    kind = _OBJECTS.get(type(data).__module__.partition(".")[0])
    # JAX has this attribute on any device, and copies by itself.
    if (
        kind is None
        and not hasattr(data, "__array__")
        and hasattr(data, "__cuda_array_interface__")
    ):
        kind = "an array on a GPU. Copy it to a NumPy array"
    if kind:
        raise InputError(f"{name} is {kind}.")
