"""Clusters of bounded size.

tables  public tables, beside k-means-constrained with one start, as dkm has. It needs other
        versions of some libraries, so install it apart and name its interpreter with --peer.
sift    whole jobs with and without --size-max 1.05x, in memory and at 8 times the budget
"""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import measure, real_rows
from benchmarks.measure import print_header, print_row, timed
from dkm import KMeans

PEER = """
import json, sys, time, numpy as np
from k_means_constrained import KMeansConstrained
rows, (k, least, most, starts) = np.load(sys.argv[1]), map(int, sys.argv[2:])
began = time.perf_counter()
model = KMeansConstrained(k, size_min=least, size_max=most, n_init=starts, random_state=0).fit(rows)
print(json.dumps([time.perf_counter() - began, model.inertia_]))
"""


def last_line(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout.splitlines()[-1]


def tables(options: argparse.Namespace) -> None:
    data, speedups = options.shared / "data", []
    described = json.loads((data / "datasets.json").read_text())
    print_header("Table", "k", "Sizes", "dkm, s", "k-means-constrained, s", "WCSS over its")
    for case in pd.read_csv(options.shared / "reference" / "size_bounded.csv").itertuples():
        frame = pd.read_csv(data / f"{case.dataset}.csv.gz")
        rows = np.ascontiguousarray(frame[described[case.dataset]["features"]], float)
        least, most = case.size_min, case.size_max
        model = KMeans(case.k, size_min=least, size_max=most, random_state=0)
        seconds, _ = timed(partial(model.fit, rows), 3)
        with tempfile.NamedTemporaryFile(suffix=".npy") as file:
            np.save(file.name, rows)
            words = file.name, case.k, least, most, options.starts
            peer = json.loads(last_line(options.peer, "-c", PEER, *words))
        ratio = measure.wcss_of(rows, model.cluster_centers_, model.labels_) / peer[1]
        figures = f"{seconds:.3f}", f"{peer[0]:.1f}", f"{ratio:.4f}"
        print_row(case.dataset, case.k, f"{least} to {most}", *figures)
        speedups.append(peer[0] / seconds)
    print(f"\n{np.exp(np.log(speedups).mean()):.0f} times as fast, in geometric mean.")


def sift(options: argparse.Namespace) -> None:
    print_header("Rows", "Budget", "Bounds", "Seconds", "Iterations", "Inertia", "Peak, MB")
    for n_rows in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            store, result = Path(folder, "rows.zarr"), Path(folder, "result.zarr")
            measure.write_store(
                store, [real_rows.sift(max(options.rows))[:n_rows]], n_rows, 1 << 21
            )
            command = sys.executable, "-m", "benchmarks.measured_command", "warm"
            for budget in (4 * n_rows * 512, max(n_rows, 1_000_000) * 512 // 8):
                for bounds in ((), ("--size-max", "1.05x")):
                    job = "fit", store, "-k", 256, "--memory", budget, "-o", result, "--overwrite"
                    peak = json.loads(last_line(*command, *job, *bounds))["peak"]
                    stored = json.loads((result / "zarr.json").read_text())["attributes"]["summary"]
                    figures = (
                        f"{stored['seconds']:.1f}",
                        stored["n_iter"],
                        f"{stored['inertia']:.5g}",
                    )
                    case = f"{n_rows:,}", f"{budget / 1e6:.0f} MB", " ".join(bounds) or "none"
                    print_row(*case, *figures, f"{peak / 1e6:.0f}")


def main() -> None:
    parser = measure.section_parser("size_bounds", __doc__)
    parser.add_argument("--peer", default=sys.executable, help="a Python with k-means-constrained")
    parser.add_argument("--starts", type=int, default=1, help="the peer's; its default is 10")
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="has the tables")
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000])
    measure.run_sections({"tables": tables, "sift": sift}, parser.parse_args())


if __name__ == "__main__":
    main()
