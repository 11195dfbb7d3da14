"""From raw sparse counts to labels: `dkm fit` within a budget, beside scanpy and scikit-learn.

Both normalise each cell to 10,000, take log(1 + x) and 50 principal components, and find 30
clusters, starting from one .h5ad file. The counts are made up, with 3% of them stored. scanpy's
components are exact, so "Variance kept" compares with them. Needs Linux, and 8 GB for the peer.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import hardware, print_header, print_row, timed

GENES, DENSITY, TYPES, COMPONENTS, K = 20_000, 0.03, 30, 50, 30
_BATCH = 10_000

PEER = f"""
import json, resource, sys
import scanpy
from sklearn.cluster import KMeans

cells = scanpy.read_h5ad(sys.argv[1])
scanpy.pp.normalize_total(cells, target_sum=1e4)
scanpy.pp.log1p(cells)
scanpy.pp.pca(cells, n_comps={COMPONENTS})
model = KMeans({K}, random_state=0).fit(cells.obsm["X_pca"])
peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
variance = float(cells.uns["pca"]["variance"].sum()) * (1 - 1 / len(cells))
print(json.dumps(dict(inertia=float(model.inertia_), variance=variance, peak=peak)))
"""


def counts(cells: int) -> Iterator[Any]:
    """Each type of cell raises a twentieth of the genes, whose levels are log-normal."""
    import scipy.sparse

    random = np.random.default_rng(0)
    raised = random.random((TYPES, GENES)) < 0.05
    levels = random.lognormal(0, 1.5, GENES) * np.where(
        raised, random.lognormal(1.5, 0.5, GENES), 1
    )
    levels /= levels.sum(axis=1, keepdims=True)
    depths = np.geomspace(100, 10_000, 200)
    seen = [-np.expm1(-depth * levels).mean() for depth in depths]
    depth = np.interp(DENSITY, seen, depths)
    pools = np.array([random.choice(GENES, 2**18, p=each) for each in levels], np.int32)
    for first in range(0, cells, _BATCH):
        n = min(_BATCH, cells - first)
        sizes = random.poisson(depth * random.lognormal(-0.03, 0.3, n))
        types = np.repeat(random.integers(TYPES, size=n), sizes)
        genes = pools[types, random.integers(2**18, size=len(types))]
        parts = np.ones(len(genes), np.float32), genes, np.r_[0, sizes.cumsum()].astype(np.int32)
        batch = scipy.sparse.csr_matrix(parts, (n, GENES))
        batch.sum_duplicates()
        yield batch


def write(path: Path, cells: int) -> None:
    import anndata
    import scipy.sparse

    anndata.AnnData(scipy.sparse.vstack(list(counts(cells)), "csr")).write_h5ad(path)


def run(*command: object) -> tuple[float, dict[str, Any]]:
    """Seconds, and the lines of JSON that the command prints, joined."""
    words = list(map(str, command))
    seconds, out = timed(lambda: subprocess.check_output(words, text=True))
    lines = map(json.loads, out.splitlines())
    return seconds, {key: value for line in lines for key, value in line.items()}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.single_cell", description=__doc__)
    parser.add_argument("--cells", type=int, default=500_000)
    parser.add_argument("--memory", default="1GB")
    parser.add_argument("--data", type=Path, help="keep the counts in this .h5ad file")
    parser.add_argument("--python", default=sys.executable, help="one that has scanpy, or none")
    options = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        data = options.data or Path(folder, "counts.h5ad")
        if not data.exists():
            write(data, options.cells)
        steps = f"--normalize 1e4 --log1p --pca {COMPONENTS} -k {K} --memory {options.memory}"
        fit = "-m benchmarks.measured_command warm fit --json"
        seconds, own = run(sys.executable, *fit.split(), data, *steps.split(), f"-o{folder}/r")
        runs = {"dkm": (seconds, own | {"variance": sum(own["components"]["variances"])})}
        if options.python != "none":
            runs["scanpy and scikit-learn"] = run(options.python, "-c", PEER, data)
    exact = [*runs.values()][-1][1]["variance"]
    print(f"{own['n_rows']:,} cells. dkm kept {runs['dkm'][1]['variance']:.6g} of variance.")
    print_header("Tool", "Seconds", "Ratio", "Peak MB", "Variance kept", "WCSS")
    for name, (took, found) in runs.items():
        cost = f"{took:.1f}", f"{took / seconds:.1f}", f"{found['peak'] / 1e6:,.0f}"
        print_row(name, *cost, f"{found['variance'] / exact:.2%}", f"{found['inertia']:.5g}")


if __name__ == "__main__":
    main()
