"""dkm and its peers on every core: Lloyd on every row in full precision, and their default jobs."""

import importlib.util
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.system import CPU_COUNT

Outcome = tuple[np.ndarray, int]  # the centres, and the iterations that were run
Clustering = tuple[np.ndarray, np.ndarray]  # the centres, and each row's label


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


def dkm_default(rows: np.ndarray, k: int) -> Clustering:
    from dkm import KMeans

    model = KMeans(k, random_state=0).fit(rows)
    return model.cluster_centers_, model.labels_


def superkmeans_default(rows: np.ndarray, k: int) -> Clustering:
    """In two levels, above 100,000 rows."""
    from superkmeans import SuperKMeans

    model = SuperKMeans(k, rows.shape[1], n_threads=CPU_COUNT)
    centers = model.train(rows)
    return centers, model.assign_training_points(rows, centers).astype(np.int64)


def faiss_default(rows: np.ndarray, k: int) -> Clustering:
    """On a sample of at most 256 rows for each cluster."""
    import faiss

    model = faiss.Kmeans(rows.shape[1], k)
    model.train(rows)
    return model.centroids, faiss_labels(rows, model.centroids)


def faiss_labels(rows: np.ndarray, centers: np.ndarray) -> np.ndarray:
    import faiss

    index = faiss.IndexFlatL2(rows.shape[1])
    index.add(np.asarray(centers, np.float32))
    return index.search(rows, 1)[1].ravel()


@dataclass(frozen=True)
class Contestant:
    module: str
    lloyd: Callable[[Any, np.ndarray, int], Outcome]
    most_iterations: int | None = None  # for one too slow to run them all: its time is scaled
    caveat: str = ""
    default: Callable[[np.ndarray, int], Clustering] | None = None  # if it suits large k

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.module) is not None


DKM = Contestant("dkm", dkm_lloyd, default=dkm_default)
PEERS = {
    "scikit-learn": Contestant("sklearn", sklearn_lloyd),
    "intelex": Contestant("sklearnex", intelex_lloyd),
    "faiss": Contestant("faiss", faiss_lloyd, default=faiss_default),
    "superkmeans": Contestant(
        "superkmeans",
        superkmeans_lloyd,
        caveat="approximate, and from its own start",
        default=superkmeans_default,
    ),
    "dask-ml": Contestant("dask_ml", dask_ml_lloyd, most_iterations=5),
}


def installed_peers(names: list[str]) -> list[str]:
    """Those of `names` that can run here. The rest are reported, not passed over in silence."""
    for name in names:
        if not PEERS[name].installed:
            print(f"{name} is not installed and is left out: install the `benchmarks` extra.")
    return [name for name in names if PEERS[name].installed]
