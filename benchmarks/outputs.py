"""Add each `--labels` output to a finished job whose labels are 8 times the budget. Needs Linux.

Each runs in a new process. The first row of an input adds nothing, and so shows what the rest of a
rerun costs: start-up, and the read that shows the values to be the same.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from dask.utils import parse_bytes

from benchmarks.measure import hardware, print_header, print_row, timed
from benchmarks.measured_command import INTERPRETER_BYTES

TILES = 10  # along each side


def write_image(path: Path, side: int, row: int = 0, column: int = 0) -> None:
    """Noise, whose labels compress the least."""
    import rasterio

    image = np.random.default_rng([row, column]).integers(1, 255, (2, side, side), np.uint8)
    transform = rasterio.Affine(10, 0, 5e5 + 10 * side * column, 0, -10, 4e6 - 10 * side * row)
    layout = {"crs": "EPSG:32633", "transform": transform, "dtype": "uint8", "tiled": True}
    with rasterio.open(path, "w", "GTiff", side, side, len(image), nodata=0, **layout) as file:
        file.write(image)


def write_inputs(folder: Path, rows: int) -> dict[str, list[str]]:
    """The outputs to try for each input."""
    side = math.isqrt(rows)
    write_image(folder / "scene.tif", side)
    for name in ("tiles", "shards"):
        (folder / name).mkdir()
    for row, column in np.ndindex(TILES, TILES):
        write_image(folder / f"tiles/{row}-{column}.tif", side // TILES, row, column)
    for n in range(1000):
        shard = np.random.default_rng(n).integers(255, size=(rows // 1000, 2), dtype=np.uint8)
        np.save(folder / f"shards/{n}.npy", shard)
    return {"scene.tif": ["L.npy", "L.tif", "L.nc"], "tiles": ["maps"], "shards": ["units"]}


def run(*words: object) -> int:
    """The command's peak memory."""
    command = [sys.executable, "-m", "benchmarks.measured_command", "warm", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])["peak"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.outputs", description=__doc__)
    parser.add_argument("inputs", nargs="*", metavar="scene.tif|tiles|shards", help="default: all")
    parser.add_argument("--memory", type=parse_bytes, default="64MB")
    options = parser.parse_args()
    print(hardware())
    print(f"The limit is {(options.memory + INTERPRETER_BYTES) / 1e6:.0f} MB.")
    print_header("Input", "--labels", "Seconds", "Peak, MB", "Written, MB")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        outputs = write_inputs(folder, 8 * options.memory // 4)
        for name in options.inputs or outputs:
            job = "fit", folder / name, "-k", 12, "--init", "forgy", "--max-iter", 1
            job += "--memory", options.memory, "-o", folder / f"{name}.zarr"
            run(*job)
            for output in ("", *outputs[name]):
                path = folder / (output or "nothing")
                words = (*job, "--labels", path) if output else job
                seconds, peak = timed(lambda words=words: run(*words))
                size = sum(
                    file.stat().st_size for file in [path, *path.glob("*")] if file.is_file()
                )
                print_row(name, output, f"{seconds:.2f}", f"{peak / 1e6:.0f}", f"{size / 1e6:.0f}")


if __name__ == "__main__":
    main()
