"""The slower methods and the start-up, beside another checkout.

methods  Manhattan, MacQueen and Hartigan-Wong from one start, and whether the bits agree
first    the first fit on a machine, which compiles the kernels
warm     a warm `dkm fit` of iris, beside a script that imports scikit-learn and fits it
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import print_header, print_row, run_sections, section_parser, timed
from benchmarks.workloads import BANDS, TABLE, WORKLOADS, forgy_start

HERE = Path(__file__).parents[1]
METHODS = {
    "Manhattan, 20 iterations": {"metric": "manhattan", "max_iter": 20, "tol": 0},
    "MacQueen": {"algorithm": "macqueen"},
    "Hartigan-Wong": {"algorithm": "hartigan-wong"},
}
TIMED_FIT = """
import sys, time, zlib, numpy as np, dkm
rows, start, settings = np.load("rows.npy"), np.load("start.npy"), eval(sys.argv[1])
dkm.KMeans(len(start), init=start, **settings | {"max_iter": 3}).fit(rows[:200_000])
began = time.perf_counter()
model = dkm.KMeans(len(start), init=start, **settings).fit(rows)
seconds = time.perf_counter() - began
print(seconds, zlib.crc32(model.cluster_centers_.tobytes() + model.labels_.tobytes()))
"""
SKLEARN_FIT = """
import numpy as np
from sklearn.cluster import KMeans
KMeans(3).fit(np.loadtxt("iris.csv", delimiter=",", skiprows=1))
"""


def python(checkout: Path, folder: str, *arguments: str, **variables: str) -> str:
    environment = os.environ | variables | {"PYTHONPATH": str(checkout.resolve())}
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=folder, env=environment, check=True, capture_output=True, text=True
    ).stdout


def fit_file(checkout: Path, folder: str, file: str, k: int, **variables: str) -> None:
    with tempfile.TemporaryDirectory() as output:
        arguments = "fit", file, "-k", str(k), "-o", f"{output}/result.zarr"
        python(checkout, folder, "-m", "dkm", *arguments, **variables)


def write_iris(folder: str) -> None:
    from sklearn.datasets import load_iris

    load_iris(as_frame=True).data.to_csv(Path(folder, "iris.csv"), index=False)


def print_times(title: str, theirs: float, ours: float, *more: object) -> None:
    print_row(title, f"{theirs:.2f}", f"{ours:.2f}", f"{theirs / ours:.1f}x", *more)


def methods(options: argparse.Namespace) -> None:
    print_header("Fit", "Other (s)", "This (s)", "Lead", "Same bits")
    sift = WORKLOADS["sift"].rows()[::5]
    for rows, k in ((TABLE(1_000_000), 64), (BANDS(2_000_000), 16), (sift, 128)):
        with tempfile.TemporaryDirectory() as folder:
            np.save(Path(folder, "rows"), rows)
            np.save(Path(folder, "start"), forgy_start(rows, k))
            for name, settings in METHODS.items():
                theirs, ours = (
                    python(checkout, folder, "-c", TIMED_FIT, repr(settings)).split()
                    for checkout in (options.other, HERE)
                )
                title = f"{name}, {len(rows):,} x {rows.shape[1]}, k={k}"
                print_times(title, float(theirs[0]), float(ours[0]), theirs[1] == ours[1])


def first(options: argparse.Namespace) -> None:
    print_header("First `dkm fit`", "Other (s)", "This (s)", "Lead")
    with tempfile.TemporaryDirectory() as folder:
        write_iris(folder)
        np.save(Path(folder, "table"), TABLE(100_000))
        for file, k in (("iris.csv", 3), ("table.npy", 16)):
            seconds = []
            for checkout in (options.other, HERE):
                with tempfile.TemporaryDirectory() as empty:
                    fit = partial(fit_file, checkout, folder, file, k, NUMBA_CACHE_DIR=empty)
                    seconds.append(timed(fit)[0])
            print_times(file, *seconds)


def warm(options: argparse.Namespace) -> None:
    print_header("Iris, best of five", "Seconds")
    with tempfile.TemporaryDirectory() as folder:
        write_iris(folder)
        for title, action in {
            "`dkm fit`": partial(fit_file, HERE, folder, "iris.csv", 3),
            "The other's": partial(fit_file, options.other, folder, "iris.csv", 3),
            "scikit-learn": partial(python, HERE, folder, "-c", SKLEARN_FIT),
        }.items():
            print_row(title, f"{timed(action, 5)[0]:.2f}")


def main() -> None:
    parser = section_parser("corners", __doc__)
    parser.add_argument("--other", type=Path, required=True, help="the other checkout")
    run_sections({"methods": methods, "first": first, "warm": warm}, parser.parse_args())


if __name__ == "__main__":
    main()
