"""The same rows in any number of files, of each kind."""

import anndata
import h5py
import numpy as np
import pandas as pd
import rasterio
import scipy.sparse
import xarray as xr
import zarr

X = np.random.default_rng(0).integers(1, 999, (1200, 3)).astype(np.float32) / 4


def write_tiff(path, bands, left=0, crs=32633, **options):
    count, height, width = bands.shape
    layout = width, height, count, f"EPSG:{crs}", rasterio.Affine(10, 0, left, 0, -10, 500)
    with rasterio.open(path, "w", "GTiff", *layout, bands.dtype, **options) as file:
        file.write(bands)


def _write_hdf5(path, rows):
    with h5py.File(path, "w") as file:
        file["x"] = rows


def _frame(rows):
    return pd.DataFrame(rows, columns=["a", "b", "c"])


WRITERS = {
    "npy": np.save,
    "zarr": lambda path, rows: zarr.create_array(path, data=rows, chunks=(200, 3)),
    "csv": lambda path, rows: _frame(rows).to_csv(path, index=False),
    "parquet": lambda path, rows: _frame(rows).to_parquet(path),
    "arrow": lambda path, rows: _frame(rows).to_feather(path),
    "jsonl": lambda path, rows: _frame(rows).to_json(path, orient="records", lines=True),
    "h5": _write_hdf5,
    "nc": lambda path, rows: xr.Dataset({"v": (("row", "band"), rows)}).to_netcdf(path),
    "h5ad": lambda path, rows: anndata.AnnData(scipy.sparse.csr_matrix(rows)).write_h5ad(path),
    "tif": lambda path, rows: len(rows) and write_tiff(path, rows.T[:, None]),  # none is empty
}


def write_parts(folder, kind, count, rows=X):
    folder.mkdir(exist_ok=True)
    cuts = np.sort(np.random.default_rng(count).integers(0, len(rows), count - 1))
    cuts[:1], cuts[3:4] = 0, cuts[2:3]  # empty files
    for n, part in enumerate(np.split(rows, cuts)):
        WRITERS[kind](folder / f"part{n}.{kind}", part)
    return folder
