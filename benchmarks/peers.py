"""Lloyd's algorithm in dkm and in its peers: on every row, in full precision, on every core."""

import importlib.util
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.system import CPU_COUNT

Outcome = tuple[np.ndarray, int]  # the centres, and the iterations that were run


def dkm_lloyd(rows: Any, start: np.ndarray, iterations: int) -> Outcome:
    from dkm import KMeans

    model = KMeans(len(start), init=start, max_iter=iterations, tol=0).fit(rows)
    return model.cluster_centers_, model.n_iter_


def sklearn_lloyd(rows: np.ndarray, start: np.ndarray, iterations: int) -> Outcome:
    from sklearn.cluster import KMeans

    return _like_sklearn(KMeans, rows, start, iterations)


def intelex_lloyd(rows: np.ndarray, start: np.ndarray, iterations: int) -> Outcome:
    from sklearnex.cluster import KMeans

    return _like_sklearn(KMeans, rows, start, iterations)


def _like_sklearn(estimator: Any, rows: np.ndarray, start: np.ndarray, iterations: int) -> Outcome:
    model = estimator(len(start), init=start, n_init=1, max_iter=iterations, tol=0).fit(rows)
    return model.cluster_centers_, model.n_iter_


def faiss_lloyd(rows: np.ndarray, start: np.ndarray, iterations: int, **options: Any) -> Outcome:
    import faiss

    k, d = start.shape
    every_row = {"min_points_per_centroid": 1, "max_points_per_centroid": len(rows) // k + 1}
    model = faiss.Kmeans(d, k, niter=iterations, **every_row, **options)
    model.train(np.asarray(rows, np.float32), init_centroids=np.asarray(start, np.float32))
    return model.centroids, len(model.obj)


def superkmeans_lloyd(rows: np.ndarray, start: np.ndarray, iterations: int) -> Outcome:
    from superkmeans import SuperKMeans

    model = SuperKMeans(
        *start.shape,
        hierarchical=False,
        iters=iterations,
        sampling_fraction=1.0,
        max_points_per_cluster=len(rows) // len(start) + 1,
        early_termination=False,
        n_threads=CPU_COUNT,
    )
    return model.train(np.asarray(rows, np.float32)), iterations


def dask_ml_lloyd(rows: Any, start: np.ndarray, iterations: int) -> Outcome:
    """dask-ml cuts a NumPy array into one block per core, and takes a Dask array as it is."""
    from dask_ml.cluster import KMeans

    with warnings.catch_warnings(action="ignore"):
        model = KMeans(len(start), init=start.copy(), max_iter=iterations, tol=0).fit(rows)
    return model.cluster_centers_, model.n_iter_


@dataclass(frozen=True)
class Contestant:
    module: str
    lloyd: Callable[[Any, np.ndarray, int], Outcome]
    most_iterations: int | None = None  # for one too slow to run them all: its time is scaled
    caveat: str = ""

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.module) is not None


DKM = Contestant("dkm", dkm_lloyd)
PEERS = {
    "scikit-learn": Contestant("sklearn", sklearn_lloyd),
    "intelex": Contestant("sklearnex", intelex_lloyd),
    "faiss": Contestant("faiss", faiss_lloyd),
    "superkmeans": Contestant(
        "superkmeans", superkmeans_lloyd, caveat="approximate, and from its own start"
    ),
    "dask-ml": Contestant("dask_ml", dask_ml_lloyd, most_iterations=5),
}


def installed_peers(names: list[str]) -> list[str]:
    """Those of `names` that can run here. The rest are reported, not passed over in silence."""
    for name in names:
        if not PEERS[name].installed:
            print(f"{name} is not installed and is left out: install the `benchmarks` extra.")
    return [name for name in names if PEERS[name].installed]
