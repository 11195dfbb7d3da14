"""scikit-learn's k-means functions."""

from typing import Any

from dkm.estimator import KMeans


def k_means(
    X: Any,
    n_clusters: int,
    *,
    sample_weight: Any = None,
    return_n_iter: bool = False,
    **parameters: Any,
) -> tuple[Any, ...]:
    """The centres, labels and inertia of `KMeans(n_clusters, **parameters)`, and its iterations."""
    model = KMeans(n_clusters, **parameters).fit(X, sample_weight=sample_weight)
    found = model.cluster_centers_, model.labels_, model.inertia_
    return (*found, model.n_iter_) if return_n_iter else found
