"""A sweep of k = 2 to 20 beside a scikit-learn loop with a sampled silhouette.

out-of-core  `dkm sweep` on a Zarr store 8 times the budget, labels for every k included
in-memory    `dkm.sweep` on arrays of several shapes

scikit-learn always gets the whole array in memory, and its time leaves out the reading.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from dask.utils import parse_bytes

from benchmarks.matrix_runs import run_dkm
from benchmarks.measure import hardware, in_new_process, print_header, print_row, timed, write_store
from benchmarks.workloads import WORKLOADS, Mixture

KS = range(2, 21)
SILHOUETTE_ROWS = 2_000  # as many as dkm uses
SHAPES = ("2000x16", "5000x2", "20000x8", "200000x4", "200000x32", "5000x768")


def sklearn_loop(rows: np.ndarray) -> float:
    from sklearn.cluster import KMeans
    from sklearn.metrics import silhouette_score

    def loop() -> None:
        for k in KS:
            labels = KMeans(k, random_state=0).fit_predict(rows)
            silhouette_score(rows, labels, sample_size=SILHOUETTE_ROWS, random_state=0)

    return timed(loop)[0]


def dkm_sweep(rows: np.ndarray) -> float:
    import dkm

    dkm.sweep(rows[:500], KS)  # loads the compiled kernels
    return timed(lambda: dkm.sweep(rows, KS), repeats=2)[0]


def in_memory(options: argparse.Namespace) -> None:
    print_header("Rows x features", "dkm, s", "scikit-learn, s", "Faster by")
    for shape in options.shapes:
        n_rows, d = map(int, shape.split("x"))
        rows = Mixture(d, 12, seed=0, separation=2.0, decay=0.5 if d > 4 else 0.0)(n_rows)
        ours, theirs = in_new_process(dkm_sweep, rows), in_new_process(sklearn_loop, rows)
        print_row(f"{n_rows:,} x {d}", f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.1f}x")


def out_of_core(options: argparse.Namespace) -> None:
    titles = "Reads: sweep", "Reads: fit, k=10", "dkm, s", "scikit-learn, s", "Faster by"
    print_header("Rows x features", *titles)
    for name in options.workloads:
        mixture = WORKLOADS[name].generate
        rows = mixture(8 * options.budget // (4 * mixture.n_features))
        with tempfile.TemporaryDirectory() as folder:
            store = Path(folder, "rows.zarr")
            write_store(store, [rows], len(rows), options.budget // 32)
            words = [store, "--memory", options.budget, "--json", "-o"]
            fit = json.loads(run_dkm("fit", *words, Path(folder, "fit.zarr"), "-k", 10))
            words = ["sweep", *words, Path(folder, "sweep.zarr"), "-k", f"{KS[0]}:{KS[-1]}"]
            ours, text = timed(lambda words=words: run_dkm(*words))
        theirs = in_new_process(sklearn_loop, rows)
        reads = (f"{summary['store_reads']:.1f}" for summary in (json.loads(text), fit))
        times = f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.1f}x"
        print_row(f"{len(rows):,} x {rows.shape[1]} ({name})", *reads, *times)


def main() -> None:
    parts = {"out-of-core": out_of_core, "in-memory": in_memory}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", nargs="?", choices=parts, help="default: both")
    parser.add_argument("--budget", type=parse_bytes, default="64MB")
    parser.add_argument("--workloads", nargs="+", default=["bands", "table"])
    parser.add_argument("--shapes", nargs="+", default=SHAPES)
    options = parser.parse_args()
    print(hardware())
    for part in [options.part] if options.part else parts:
        parts[part](options)


if __name__ == "__main__":
    main()
