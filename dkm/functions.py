"""scikit-learn's k-means functions."""

from typing import Any

import numpy as np

from dkm import engine
from dkm.errors import InputError
from dkm.estimator import KMeans, open_for_fit
from dkm.fitting import compile_notice
from dkm.settings import python_errors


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


@python_errors()
def kmeans_plusplus(
    X: Any,
    n_clusters: int,
    *,
    sample_weight: Any = None,
    x_squared_norms: Any = None,
    random_state: Any = None,
    n_local_trials: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that `init="k-means++"` starts from, and their numbers.

    `x_squared_norms` is not needed, and `n_local_trials` is always 2 + ln k.
    """
    estimator = KMeans(n_clusters, init="k-means++", random_state=random_state)
    k = estimator._k()
    if n_local_trials not in (None, trials := 2 + int(np.log(k))):
        raise InputError(f"n_local_trials is always 2 + ln k, here {trials}. Leave it out.")
    source, settings = open_for_fit(estimator, X, sample_weight)
    if x_squared_norms is not None and len(x_squared_norms) != source.n_rows:
        raise InputError(
            f"The length of x_squared_norms {len(x_squared_norms)} should be equal to the length "
            f"of n_samples {source.n_rows}."
        )
    with source, compile_notice(), engine.open_dataset(source, settings, [k]) as data:
        model = engine.start(data, settings, k)
        (clusters,) = engine.describe(data.seeded(), [model])
    return model.cluster_centers, clusters.exemplars[:, 0]
