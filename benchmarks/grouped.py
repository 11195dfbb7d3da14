"""Measure --grouped on rows that are 8 and 16 times the memory budget. Needs Linux, for /proc.

dkm      added to a finished job, through the command line, beside a plain rewrite as Parquet
engines  other sorts of the same rows, from Parquet that already has the labels and distances
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from dask.utils import parse_bytes

from benchmarks import measure
from benchmarks.measure import in_new_process, print_header, print_row, timed

# Features and clusters.
CASES = {"embeddings": (384, 100), "one cluster": (32, 1), "narrow": (4, 20), "small": (32, 20_000)}
BATCH_BYTES = 2**24
KEY = ["label", "distance", "row"]


def write_rows(path: Path, size: int, d: int) -> int:
    random, n = np.random.default_rng(0), size // (4 * d)
    rows = np.lib.format.open_memmap(path, "w+", np.float32, (n, d))
    for part in np.array_split(rows, size // BATCH_BYTES + 1):
        random.standard_normal(dtype=np.float32, out=part)
    rows.flush()
    return n


def rewrite(path: Path, target: Path, k: int = 0) -> None:
    """With PyArrow's defaults, and synced as dkm's files are. `k` adds random keys."""
    rows, random, writer = np.load(path, mmap_mode="r"), np.random.default_rng(0), None
    step = BATCH_BYTES // rows[0].nbytes
    for start in range(0, len(rows), step):
        n, d = (part := rows[start : start + step]).shape
        offsets = np.arange(n + 1, dtype=np.int32) * d
        columns = {"features": pa.ListArray.from_arrays(offsets, part.ravel())}
        if k:
            keys = random.integers(k, size=n), random.random(n), np.arange(start, start + n)
            columns |= dict(zip(KEY, keys, strict=True))
        table = pa.table(columns)
        writer = writer or pq.ParquetWriter(target, table.schema)
        writer.write_table(table)
    writer.close()
    with target.open("rb+") as file:
        os.fsync(file.fileno())


def command(*words: Any) -> tuple[float, int]:
    """Seconds, and the peak memory."""
    line = [sys.executable, "-m", "benchmarks.measured_command", "warm", *map(str, words)]
    seconds, done = timed(lambda: subprocess.run(line, capture_output=True, text=True))
    if done.returncode:
        raise SystemExit(done.stderr)
    return seconds, json.loads(done.stdout.splitlines()[-1])["peak"]


def dkm(options: argparse.Namespace) -> None:
    titles = "Rewrite", "Without", "With --grouped", "Added / rewrite", "All / rewrite", "Peak"
    print_header("Case", "Rows", "k", *titles)
    for case in options.cases:
        d, k = CASES[case]
        for times in (8, 16):
            with tempfile.TemporaryDirectory(dir=options.folder) as name:
                rows, folder = Path(name, "rows.npy"), Path(name)
                n = write_rows(rows, times * options.budget, d)
                job = "fit", rows, "-k", k, "--init=forgy", "--max-iter=1", "-o", folder / "r.zarr"
                command(*job)
                job = *job, "--memory", options.budget
                without, _ = command(*job)
                measure.touch_memory(times * options.budget)
                plain, _ = timed(lambda: rewrite(rows, folder / "plain.parquet"))  # noqa: B023
                measure.touch_memory(3 * times * options.budget)
                seconds, peak = command(*job, "--grouped", folder / "grouped")
            ratios = (f"{each / plain:.2f}" for each in (seconds - without, seconds))
            spent = (f"{each:.1f} s" for each in (plain, without, seconds))
            print_row(case, f"{n:,} x {d}", f"{k:,}", *spent, *ratios, f"{peak / 1e6:.0f} MB")


def sort_duckdb(source: Path, target: Path, budget: int) -> None:
    import duckdb

    budget += 250_000_000  # what is left of the allowance for the interpreter
    config = {"memory_limit": f"{budget}B", "temp_directory": f"{target}.tmp"}
    duckdb.connect(config=config).read_parquet(str(source)).order(",".join(KEY)).to_parquet(
        str(target)
    )


def sort_polars(source: Path, target: Path, budget: int) -> None:
    import polars

    polars.scan_parquet(source).sort(KEY).sink_parquet(target, compression="snappy")


def sort_dask(source: Path, target: Path, budget: int) -> None:
    import dask
    import dask.dataframe
    import pandas

    with dask.config.set({"dataframe.convert-string": False, "temporary-directory": source.parent}):
        types = {"types_mapper": pandas.ArrowDtype}
        frame = dask.dataframe.read_parquet(source, split_row_groups=1, arrow_to_pandas=types)
        frame.sort_values(KEY).to_parquet(target, write_index=False)


def sort_arrow(source: Path, target: Path, budget: int) -> None:
    pq.write_table(pq.read_table(source).sort_by([(name, "ascending") for name in KEY]), target)


def run_engine(name: str, *arguments: Any) -> tuple[str, str]:
    from benchmarks.measured_command import own_counter

    try:
        outcome = f"{timed(lambda: globals()[f'sort_{name}'](*arguments))[0]:.1f} s"
    except Exception as error:
        outcome = type(error).__name__
    return outcome, f"{own_counter('status', 'VmHWM') * 1024 / 1e6:.0f} MB"


def engines(options: argparse.Namespace) -> None:
    print_header("Case", "Engine", "Time", "Peak")
    for case in options.cases:
        d, k = CASES[case]
        with tempfile.TemporaryDirectory(dir=options.folder) as name:
            rows, source = Path(name, "rows.npy"), Path(name, "keyed.parquet")
            write_rows(rows, 8 * options.budget, d)
            rewrite(rows, source, k)
            for engine in ("arrow", *filter(find_spec, ("duckdb", "polars", "dask"))):
                (folder := Path(name, engine)).mkdir()
                found = in_new_process(run_engine, engine, source, folder / "out", options.budget)
                print_row(case, engine, *found)
                shutil.rmtree(folder)


if __name__ == "__main__":
    parser = measure.section_parser("grouped", __doc__)
    parser.add_argument("--budget", type=parse_bytes, default="100MB")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES)[:3])
    parser.add_argument("--folder", type=Path, help="for the data (default: the temporary folder)")
    measure.run_sections({"dkm": dkm, "engines": engines}, parser.parse_args())
