"""A sweep of k = 2 to 20 beside a scikit-learn loop with a sampled silhouette.

out-of-core  `dkm sweep` on a Zarr store 8 times the budget, labels for every k included
in-memory    `dkm.sweep` on arrays of several shapes: the fits alone, and with the choice of k

scikit-learn always gets the whole array in memory, and its time leaves out the reading.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from dask.utils import parse_bytes

from benchmarks import measure
from benchmarks.matrix_runs import run_dkm
from benchmarks.measure import in_new_process, print_header, print_row, timed, write_store
from benchmarks.workloads import WORKLOADS, Mixture

KS = range(2, 21)
SILHOUETTE_ROWS = 2_000  # as many as dkm uses
SHAPES = ("2000x16", "5000x2", "20000x8", "200000x4", "200000x32", "5000x768")


def sklearn_loop(rows: np.ndarray) -> tuple[float, float]:
    """Seconds for the fits alone, and with their silhouettes."""
    from sklearn.cluster import KMeans
    from sklearn.metrics import silhouette_score

    def score(labels: np.ndarray) -> float:
        return silhouette_score(rows, labels, sample_size=SILHOUETTE_ROWS, random_state=0)

    score(np.arange(len(rows)) % 2)  # starts the thread pools
    KMeans(2).fit(rows[:500])
    fitting, labellings = timed(lambda: [KMeans(k, random_state=0).fit_predict(rows) for k in KS])
    scoring, _ = timed(lambda: [score(labels) for labels in labellings])
    return fitting, fitting + scoring


def dkm_sweep(rows: np.ndarray) -> tuple[float, float]:
    """Seconds for the sweep alone, and with its indices."""
    import dkm

    def clock() -> tuple[float, float]:
        fitting, found = timed(lambda: dkm.sweep(rows, KS))
        choosing, _ = timed(lambda: found.best_k)
        return fitting, fitting + choosing

    clock()  # loads the compiled kernels
    return clock()


def in_memory(options: argparse.Namespace) -> None:
    titles = "Fits: dkm, s", "scikit-learn, s", "With the choice: dkm, s", "scikit-learn, s"
    print_header("Rows x features", *titles)
    for shape in options.shapes:
        n_rows, d = map(int, shape.split("x"))
        rows = Mixture(d, 12, seed=0, separation=2.0, decay=0.5 if d > 4 else 0.0)(n_rows)
        pairs = zip(
            in_new_process(dkm_sweep, rows), in_new_process(sklearn_loop, rows), strict=True
        )
        print_row(f"{n_rows:,} x {d}", *(f"{seconds:.2f}" for pair in pairs for seconds in pair))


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
        _, theirs = in_new_process(sklearn_loop, rows)
        reads = (f"{summary['store_reads']:.1f}" for summary in (json.loads(text), fit))
        times = f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.1f}x"
        print_row(f"{len(rows):,} x {rows.shape[1]} ({name})", *reads, *times)


def main() -> None:
    parser = measure.section_parser("sweep", __doc__)
    parser.add_argument("--budget", type=parse_bytes, default="64MB")
    parser.add_argument("--workloads", nargs="+", default=["bands", "table"])
    parser.add_argument("--shapes", nargs="+", default=SHAPES)
    measure.run_sections({"out-of-core": out_of_core, "in-memory": in_memory}, parser.parse_args())


if __name__ == "__main__":
    main()
