"""Fit the same values kept in each kind of input, at 8 times the memory budget. Needs Linux.

Prints the time beside that of 2-D Zarr, the peak memory, and whether the centres and the inertia
have the bits of a fit on the NumPy array. `sparse` instead races scikit-learn at 1% density.
"""

import argparse
import io
import json
import tempfile
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from dask.utils import parse_bytes

from benchmarks.measure import CHUNK_BYTES, hardware, in_new_process, print_header, print_row, timed
from benchmarks.measured_command import INTERPRETER_BYTES, own_counter
from benchmarks.workloads import WORKLOADS

WIDTH = 2048  # of the cubes, in pixels


def as_cube(rows: np.ndarray) -> Any:
    import xarray

    image = rows.reshape(-1, WIDTH, rows.shape[1]).transpose(2, 0, 1)
    coordinates = {"y": np.arange(image.shape[1]), "x": np.arange(WIDTH)}
    return xarray.DataArray(image, coordinates, ("band", "y", "x"), "image")


def write_rows(rows: np.ndarray, path: Path) -> None:
    zarr.create_array(path, data=rows, chunks=(CHUNK_BYTES // rows[0].nbytes, rows.shape[1]))


def write_cube(rows: np.ndarray, path: Path, side: int | None) -> None:
    cube = as_cube(rows)
    chunks = (1, side, side) if side else (1, *cube.shape[1:])
    zarr.create_array(path, data=cube.values, chunks=chunks, dimension_names=cube.dims)


def write_geotiff(rows: np.ndarray, path: Path) -> None:
    import rioxarray  # noqa: F401

    as_cube(rows).rio.to_raster(path, tiled=True)


def write_netcdf(rows: np.ndarray, path: Path) -> None:
    variables = as_cube(rows).assign_coords(band=[f"b{n}" for n in range(rows.shape[1])])
    dataset = variables.to_dataset("band")
    dataset.to_netcdf(path, encoding={name: {"chunksizes": (256, 256)} for name in dataset})


def write_anndata(rows: np.ndarray, path: Path, layout: str | None = None) -> None:
    import anndata
    import scipy.sparse

    matrix = scipy.sparse.csr_matrix(rows).asformat(layout) if layout else rows
    anndata.AnnData(matrix).write_zarr(path)


def as_table(rows: np.ndarray, *, lists: bool = False) -> Any:
    import pyarrow as pa

    if lists:
        return pa.table({"e": pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])})
    return pa.table({f"f{n}": column for n, column in enumerate(rows.T)})


def write_parquet(rows: np.ndarray, path: Path, *, lists: bool, files: int) -> None:
    import pyarrow.parquet

    path.mkdir()
    for n, part in enumerate(np.array_split(rows, files)):
        table = as_table(part, lists=lists)
        pyarrow.parquet.write_table(table, path / f"{n}.parquet", row_group_size=len(part))


def write_csv(rows: np.ndarray, path: Path) -> None:
    import pyarrow.csv

    pyarrow.csv.write_csv(as_table(rows.astype(np.float64)), path)


WRITERS: dict[str, Callable[[np.ndarray, Path], None]] = {
    "rows.zarr": write_rows,
    "rows.npy": lambda rows, path: np.save(path, rows),
    "tiled-bands.zarr": partial(write_cube, side=256),
    "whole-bands.zarr": partial(write_cube, side=None),
    "tiles.tif": write_geotiff,
    "variables.nc": write_netcdf,
    "anndata.zarr": write_anndata,
    "csr.zarr": partial(write_anndata, layout="csr"),
    "csc.zarr": partial(write_anndata, layout="csc"),
    "columns.parquet": partial(write_parquet, lists=False, files=64),
    "lists.parquet": partial(write_parquet, lists=True, files=64),
    "one-group.parquet": partial(write_parquet, lists=True, files=1),
    "rows.csv": write_csv,
}


def make_rows(workload: str, budget: int) -> np.ndarray:
    generate = WORKLOADS[workload].generate
    return generate(8 * budget // generate(1).nbytes // WIDTH * WIDTH)


def write(kind: str, path: Path, workload: str, budget: int) -> None:
    warnings.simplefilter("ignore")
    WRITERS[kind](make_rows(workload, budget), path)


def fit_array(options: argparse.Namespace) -> bytes:
    from dkm import KMeans

    k = WORKLOADS[options.workload].k
    model = KMeans(k, init="forgy", max_iter=options.iterations, tol=0, random_state=0)
    model.fit(make_rows(options.workload, options.budget))
    return np.append(model.cluster_centers_, model.inertia_).tobytes()


def fit_path(path: Path, options: argparse.Namespace) -> tuple[float, int, bytes]:
    """The seconds, the peak memory and the bits of the result of `dkm fit`."""
    from dkm.cli import main

    flags = [f"-k{WORKLOADS[options.workload].k}", f"--max-iter={options.iterations}", "--tol=0"]
    flags += ["--init=forgy", "--json", *([] if options.fits else [f"--memory={options.budget}"])]
    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(io.StringIO()) as summary,
        redirect_stderr(io.StringIO()) as log,
    ):
        seconds, status = timed(lambda: main(["fit", str(path), *flags, f"-o{folder}/r"]))
        if status:
            raise RuntimeError(log.getvalue())
        centers = zarr.open_array(f"{folder}/r/centers")[:]
    bits = np.append(centers, json.loads(summary.getvalue())["inertia"]).tobytes()
    return seconds, 1024 * own_counter("status", "VmHWM"), bits


def compare(kinds: list[str], folder: Path, options: argparse.Namespace) -> None:
    expected = in_new_process(fit_array, options)  # also compiles
    limit = (options.budget + INTERPRETER_BYTES) / 1e6
    print_header("Input", "Seconds", "Times 2-D Zarr", f"Peak RSS (MB; limit {limit:.0f})", "Bits")
    baseline = None
    for kind in dict.fromkeys(["rows.zarr", *kinds]):
        path = folder / f"{options.workload}-{options.budget}-{kind}"
        if not path.exists():
            in_new_process(write, kind, path, options.workload, options.budget)
        seconds, peak, bits = in_new_process(fit_path, path, options)
        baseline = baseline or seconds
        verdict = "same" if bits == expected else "**differ**"
        print_row(kind, f"{seconds:.1f}", f"{seconds / baseline:.2f}", f"{peak / 1e6:.0f}", verdict)


def sparse_rows(topical: float) -> Any:
    """200,000 x 20,000 at 1% density. A share of each row's entries follows its topic."""
    import scipy.sparse

    n, d, per_row = 200_000, 20_000, 200
    random = np.random.default_rng(0)
    columns = random.integers(0, d, (n, per_row), np.int32)
    count = int(topical * per_row)
    topics = random.integers(0, d - 1000, 80)
    columns[:, :count] = random.choice(topics, (n, 1)) + random.integers(0, 1000, (n, count))
    values = random.random(columns.size, np.float32)
    ends = np.arange(n + 1, dtype=np.int32) * per_row
    matrix = scipy.sparse.csr_array((values, columns.ravel(), ends), shape=(n, d))
    matrix.sum_duplicates()
    return matrix


def race_sparse(iterations: int) -> None:
    from sklearn.cluster import KMeans as Peer

    from dkm import KMeans

    k = 50
    print_header("Sparse rows", "Library", "Seconds", "Iterations", "Inertia")
    for title, topical in (("uniform", 0.0), ("topics", 0.2)):
        matrix = sparse_rows(topical)
        # Single rows would be poor starts: the shortest of them would take all the others.
        start = np.array([matrix[n * 100 : (n + 1) * 100].mean(axis=0) for n in range(k)])
        options: Any = {"init": start, "n_init": 1, "max_iter": iterations, "tol": 0}
        KMeans(k, **options).fit(matrix[:5000])  # compiles
        for name, estimator in (("dkm", KMeans), ("scikit-learn", Peer)):
            seconds, model = timed(partial(estimator(k, **options).fit, matrix))
            print_row(title, name, f"{seconds:.1f}", model.n_iter_, f"{model.inertia_:.8g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=[*WRITERS, "sparse"], help=", ".join(WRITERS))
    parser.add_argument("--budget", type=parse_bytes, default="100MB")
    parser.add_argument("--fits", action="store_true", help="give the fit all of the memory")
    parser.add_argument("--workload", choices=("bands", "table", "embeddings"), default="table")
    parser.add_argument("--iterations", type=int, default=20)
    parser.add_argument("--folder", type=Path, help="keep the inputs here, and reuse them")
    options = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        if kinds := [kind for kind in options.kinds if kind != "sparse"]:
            compare(kinds, options.folder or Path(folder), options)
    if "sparse" in options.kinds:
        race_sparse(options.iterations)


if __name__ == "__main__":
    main()
