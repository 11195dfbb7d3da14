"""Time `dkm fit` on many files beside the same values in one Zarr array, and on tiny files.

`shards`: 1,000 .npy files. `tiles`: 100 GeoTIFFs. `small`: 100,000 files of 10 rows, with 256 open
files allowed; it has started when its first pass over the rows is done. Needs Linux.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from benchmarks.inputs import WRITERS, as_table, write_rows
from benchmarks.measure import print_header, print_row, run_sections, section_parser
from benchmarks.workloads import WORKLOADS


def fit(data: Path, k: int) -> tuple[float, float, float, bytes]:
    """Seconds until the rows are surveyed and in all, the peak in MB, and the centres' bits."""

    def limit_files() -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.measured_command", "warm", "fit", str(data)]
        command += [f"-k{k}", "--max-iter=20", "--tol=0", "--json", f"-o{folder}/r"]
        began, started, lines = time.perf_counter(), 0.0, []
        pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, preexec_fn=limit_files, **pipes) as process:
            for line in process.stdout or ():
                lines.append(line)
                started = time.perf_counter() - began if " Clustering " in line else started
        seconds = time.perf_counter() - began
        if process.returncode:
            raise RuntimeError("".join(lines))
        centers = np.asarray(zarr.open_array(f"{folder}/r/centers")[:])
    return started, seconds, json.loads(lines[-1])["peak"] / 1e6, centers.tobytes()


def compare(title: str, rows: np.ndarray, folder: Path, k: int, repeats: int) -> None:
    write_rows(rows, store := folder.parent / "rows.zarr")
    runs = [(fit(store, k), fit(folder, k)) for _ in range(repeats)]
    one, many = (min(each, key=lambda run: run[1]) for each in zip(*runs, strict=True))
    print_header("Input", "Seconds", "One Zarr array", "Ratio", "Bits")
    bits = "same" if one[3] == many[3] else "**differ**"
    print_row(title, f"{many[1]:.1f}", f"{one[1]:.1f}", f"{many[1] / one[1]:.2f}", bits)


def shards(options: Any) -> None:
    workload = WORKLOADS["table"]
    rows = workload.generate(options.megabytes * 10**6 // workload.generate(1).nbytes)
    with tempfile.TemporaryDirectory() as root:
        (folder := Path(root, "shards")).mkdir()
        for n, part in enumerate(np.array_split(rows, 1000)):
            np.save(folder / f"{n}.npy", part)
        compare("1,000 .npy shards", rows, folder, workload.k, options.repeats)


def tiles(options: Any) -> None:
    import rasterio

    workload = WORKLOADS["bands"]
    side = int((options.megabytes * 10**6 / workload.generate(1).nbytes / 100) ** 0.5)
    rows = workload.generate(100 * side**2)
    with tempfile.TemporaryDirectory() as root:
        (folder := Path(root, "tiles")).mkdir()
        for n, tile in enumerate(rows.reshape(100, side, side, -1)):
            place = rasterio.Affine(10, 0, n % 10 * 10 * side, 0, -10, -(n // 10) * 10 * side)
            layout = side, side, rows.shape[1], "EPSG:32633", place, rows.dtype
            with rasterio.open(folder / f"{n}.tif", "w", "GTiff", *layout, tiled=True) as file:
                file.write(np.moveaxis(tile, -1, 0))
        compare("100 GeoTIFF tiles", rows, folder, workload.k, options.repeats)


def small(options: Any) -> None:
    import pyarrow.parquet

    writers = {
        "npy": WRITERS["rows.npy"],
        "csv": WRITERS["rows.csv"],
        "parquet": lambda rows, path: pyarrow.parquet.write_table(as_table(rows), path),
    }
    rows = np.random.default_rng(0).random((options.files, 10, 8), np.float32)
    print_header("Input", "Seconds to start", "Seconds", "Peak RSS (MB)")
    for kind in options.kinds:
        with tempfile.TemporaryDirectory() as folder:
            for n, part in enumerate(rows):
                writers[kind](part, Path(folder, f"{n}.{kind}"))
            started, seconds, peak, _ = fit(Path(folder), 8)
        print_row(f"{len(rows):,} .{kind} files", f"{started:.1f}", f"{seconds:.1f}", f"{peak:.0f}")


def main() -> None:
    parser = section_parser("many_files", __doc__)
    parser.add_argument("--megabytes", type=int, default=400, help="of the shards or the tiles")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--files", type=int, default=100_000, help="of the small ones")
    parser.add_argument("--kinds", nargs="+", default=["npy"], choices=("npy", "csv", "parquet"))
    run_sections({"shards": shards, "tiles": tiles, "small": small}, parser.parse_args())


if __name__ == "__main__":
    main()
