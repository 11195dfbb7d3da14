"""Time each row's M nearest centres beside `predict`, through Python and the command line.

The centres are those of three iterations from Forgy.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import real_rows
from benchmarks.measure import hardware, print_header, print_row, timed
from benchmarks.workloads import BANDS, EMBEDDINGS, TABLE, Mixture, Workload, uniform_noise


def sparse_counts(n_rows: int) -> Any:
    from scipy import sparse

    return sparse.random_array((n_rows, 5000), density=0.01, format="csr", dtype=np.float32, rng=0)


CASES = {
    "bands": Workload(BANDS, 4_000_000, k=16),
    "points": Workload(Mixture(3, 2000, seed=6, separation=2.0), 1_000_000, k=10_000),
    "table": Workload(TABLE, 1_000_000, k=64),
    "noise": Workload(uniform_noise, 1_000_000, k=128),
    "sift": Workload(real_rows.sift, 1_000_000, k=256),
    "sift-4096": Workload(real_rows.sift, 1_000_000, k=4096),
    "sift-16384": Workload(real_rows.sift, 1_000_000, k=16_384),
    "embeddings": Workload(EMBEDDINGS, 100_000, k=1024),
    "tokens": Workload(real_rows.tokens, 500_000, k=1000),
    "tokens-4096": Workload(real_rows.tokens, 500_000, k=4096),
    "sparse": Workload(sparse_counts, 200_000, k=256),
    "manhattan": Workload(TABLE, 500_000, k=256),
}


def time_commands(model: Any, rows: Any, count: int) -> list[float]:
    """`dkm predict` without the option, and with it."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        if isinstance(rows, np.ndarray):
            np.save(file := folder / "rows.npy", rows)
        else:
            from anndata import AnnData

            AnnData(rows).write_h5ad(file := folder / "rows.h5ad")
        np.save(centers := folder / "centers.npy", model.cluster_centers_)
        job = [sys.executable, "-m", "dkm", "predict", centers, file, "--metric", model.metric]

        def run(*more: str) -> None:
            output = Path(tempfile.mkdtemp(dir=folder), "labels.zarr")
            subprocess.run([*job, "-o", output, *more], check=True, capture_output=True)

        return [timed(partial(run, *more), 2)[0] for more in ((), ("--nearest", str(count)))]


def main() -> None:
    from dkm import KMeans

    parser = argparse.ArgumentParser("python -m benchmarks.nearest", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="|".join(CASES), help="default: all")
    parser.add_argument("--nearest", type=int, default=8, metavar="M")
    parser.add_argument("--scale", type=float, default=1.0, help="a share of the rows")
    parser.add_argument("--python-only", action="store_true")
    options = parser.parse_args()
    print(hardware())
    titles = "`predict`, s", "`nearest`, s", "Ratio", "`dkm predict`, s", "`--nearest`, s", "Ratio"
    print_header("Rows", "k", *titles[: 3 if options.python_only else 6])
    for name in options.cases or CASES:
        case, metric = CASES[name], "manhattan" if name == "manhattan" else "euclidean"
        rows = case.rows()[: round(case.n_rows * options.scale)]
        model = KMeans(case.k, init="forgy", max_iter=3, metric=metric, random_state=0)
        model.fit(rows[: 16 * case.k + 10_000])
        calls = partial(model.predict, rows), partial(model.nearest, rows, options.nearest)
        pairs = [np.min([[timed(call)[0] for call in calls] for _ in range(3)], axis=0)]
        if not options.python_only:
            pairs.append(time_commands(model, rows, options.nearest))
        cells = [text for a, b in pairs for text in (f"{a:.3f}", f"{b:.3f}", f"{b / a:.2f}")]
        print_row(f"{name}: {rows.shape[0]:,} x {rows.shape[1]:,}", f"{case.k:,}", *cells)


if __name__ == "__main__":
    main()
