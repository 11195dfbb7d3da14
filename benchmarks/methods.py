"""Quality and time of dkm's seedings, algorithms and metrics, beside their peers.

defaults  the whole default job against scikit-learn's, on the five workloads
tables    the gap to best-known objectives against bkmeans (needs --shared)
options   each seeding, algorithm and metric on 1M x 32, k=64
r         MacQueen and Hartigan-Wong against R's kmeans (needs Rscript)
sample    training on faiss's default sample size
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import print_header, print_row, run_sections, section_parser, timed, wcss
from benchmarks.workloads import TABLE, WORKLOADS, forgy_start
from dkm import KMeans, engine
from dkm.readers import open_source
from dkm.settings import SEEDINGS, Settings

N_ROWS, K = 1_000_000, 64
FAISS_ROWS_PER_CENTER = 256
R_PROGRAM = """
a <- commandArgs(TRUE); d <- as.integer(a[3])
rows <- function(file) matrix(readBin(file, "double", file.size(file) / 8), ncol = d, byrow = TRUE)
x <- rows(a[1]); start <- rows(a[2])
most <- as.integer(a[5])
seconds <- system.time(fit <- suppressWarnings(kmeans(x, start, most, algorithm = a[4])))
cat(seconds[["elapsed"]], sprintf("%.12g", fit$tot.withinss), min(fit$iter, most))
"""


def warm_fit(rows: np.ndarray, k: int, **settings: Any) -> tuple[float, KMeans]:
    KMeans(5, **settings | {"init": "auto"}).fit(rows[:20_000])
    return timed(lambda: KMeans(k, random_state=0, **settings).fit(rows), repeats=2)


def defaults(options: argparse.Namespace) -> None:
    from sklearn import cluster

    print_header("Workload", "dkm (s)", "scikit-learn (s)", "Lead", "WCSS over scikit-learn's")
    for name in options.workloads:
        rows, k = WORKLOADS[name].rows(), WORKLOADS[name].k
        ours, model = warm_fit(rows, k)
        theirs, peer = timed(partial(cluster.KMeans(k, random_state=0).fit, rows))
        ratio = model.inertia_ / wcss(rows, peer.cluster_centers_)
        print_row(name, f"{ours:.2f}", f"{theirs:.1f}", f"{theirs / ours:.1f}x", f"{ratio:.4f}")


def tables(options: argparse.Namespace) -> None:
    import pandas as pd
    from bkmeans import BKMeans
    from sklearn import cluster

    if options.shared is None:
        raise SystemExit("`tables` needs --shared")
    features = json.loads((options.shared / "data" / "datasets.json").read_text())
    cases = pd.read_csv(options.shared / "reference" / "best_known.csv")
    frames = {
        name: pd.read_csv(options.shared / "data" / f"{name}.csv.gz") for name in set(cases.dataset)
    }
    data = {
        name: np.array(frame[features[name]["features"]], float, order="C")
        for name, frame in frames.items()
    }
    print_header("Library", "Mean gap", "Worst gap", f"Seconds for {len(cases)} cases")
    for library, estimator in {
        "dkm": KMeans,
        "bkmeans": BKMeans,
        "scikit-learn": cluster.KMeans,
    }.items():
        gaps, total = [], 0.0
        for case in cases.itertuples():
            rows = data[case.dataset]
            model = estimator(n_clusters=case.k, random_state=0)
            total += timed(partial(model.fit, rows), repeats=2)[0]
            gaps.append(wcss(rows, model.cluster_centers_) / case.wcss - 1)
        print_row(library, f"{np.mean(gaps):+.2%}", f"{max(gaps):+.2%}", f"{total:.2f}")


def compare_options(_: argparse.Namespace) -> None:
    rows = TABLE(N_ROWS)
    start = forgy_start(rows, K)
    print_header("Settings", "Seconds", "Iterations", "ms per iteration", "Objective")
    for settings in [
        *({"init": init} for init in SEEDINGS),
        *({"init": start, "algorithm": name} for name in ("lloyd", "macqueen", "hartigan-wong")),
        *(
            {"init": start, "metric": name, "max_iter": 50, "tol": 0}
            for name in ("euclidean", "cosine", "correlation", "manhattan")
        ),
    ]:
        seconds, model = warm_fit(rows, K, **settings)
        title = ", ".join(f"{key}={value}" for key, value in settings.items() if value is not start)
        each = f"{1000 * seconds / model.n_iter_:.0f}" if settings["init"] is start else ""
        print_row(title, f"{seconds:.2f}", model.n_iter_, each, f"{model.inertia_:,.0f}")


def against_r(options: argparse.Namespace) -> None:
    rows = TABLE(N_ROWS)
    start = forgy_start(rows, K)
    print_header(
        "Algorithm", "R (s)", "Its iterations", "dkm to within 0.1% (s)", "Its epochs", "Lead"
    )
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "rows"), Path(folder, "start")
        for values, file in zip((rows, start), files, strict=True):
            values.astype(float).tofile(file)
        for name in ("MacQueen", "Hartigan-Wong"):
            arguments = map(str, (*files, rows.shape[1], name, options.r_iterations))
            output = subprocess.check_output(["Rscript", "-e", R_PROGRAM, *arguments], text=True)
            theirs, objective, iterations = map(float, output.split())
            fit = partial(warm_fit, rows, K, init=start, algorithm=name.lower(), tol=0)
            objectives = fit(max_iter=options.r_iterations)[1].result_.fit.objectives
            close = np.flatnonzero(objectives <= 1.001 * objective)
            if not len(close):
                print_row(name, f"{theirs:.1f}", int(iterations), "never", len(objectives), "")
                continue
            ours, model = fit(max_iter=int(close[0]) + 1)
            print_row(
                name,
                f"{theirs:.1f}",
                int(iterations),
                f"{ours:.2f}",
                model.n_iter_,
                f"{theirs / ours:.0f}x",
            )


def _train(rows: np.ndarray, k: int, settings: Settings) -> np.ndarray:
    """Like faiss, this labels no rows."""
    with engine.open_dataset(open_source(rows), settings, [k]) as data:
        return engine.fit(data, settings, [k])[0].model.centers


def sample(options: argparse.Namespace) -> None:
    import faiss

    print_header(
        "Workload",
        "dkm trains (s)",
        "and labels (s)",
        "faiss trains (s)",
        "and labels (s)",
        "WCSS over faiss's",
    )
    for name in options.workloads:
        rows, k = WORKLOADS[name].rows(), WORKLOADS[name].k
        count = FAISS_ROWS_PER_CENTER * k
        whole, model = warm_fit(rows, k, sample=count)
        ours = timed(partial(_train, rows, k, Settings(sample=count)), repeats=2)[0]
        peer = faiss.Kmeans(rows.shape[1], k)
        theirs = timed(partial(peer.train, rows))[0]
        labelling = timed(partial(peer.index.search, rows, 1))[0]
        ratio = model.inertia_ / wcss(rows, peer.centroids)
        print_row(
            name,
            *(f"{each:.3f}" for each in (ours, whole, theirs, theirs + labelling)),
            f"{ratio:.4f}",
        )


SECTIONS: dict[str, Callable[[argparse.Namespace], None]] = {
    "defaults": defaults,
    "tables": tables,
    "options": compare_options,
    "r": against_r,
    "sample": sample,
}


def main() -> None:
    parser = section_parser("methods", __doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--shared", type=Path, help="the folder with the public tables")
    parser.add_argument("--r-iterations", type=int, default=300)
    run_sections(SECTIONS, parser.parse_args())


if __name__ == "__main__":
    main()
