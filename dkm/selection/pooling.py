"""What the clusters' summaries say about all their rows together."""

import numpy as np

from dkm.model import Clusters


def _about_the_mean(clusters: Clusters) -> tuple[np.ndarray, np.ndarray]:
    """The mean of all rows, and each cluster's mean less that."""
    # From one of the means, so that data far from the origin loses no digits.
    origin = clusters.means[np.argmax(clusters.weights)]
    offsets = clusters.means - origin
    shift = np.einsum("k,kd->d", clusters.weights / clusters.weights.sum(), offsets)
    return origin + shift, offsets - shift


def scatter_between(clusters: Clusters) -> np.ndarray:
    """Each feature's between-cluster sum of squares."""
    _, offsets = _about_the_mean(clusters)
    return np.einsum("k,kd->d", clusters.weights, np.square(offsets))


def pooled(clusters: Clusters, spherical: bool) -> Clusters:
    """The same rows as one cluster."""
    mean, _ = _about_the_mean(clusters)
    scatter = clusters.scatter.sum(axis=0) + scatter_between(clusters)
    inertia = scatter.sum()
    if spherical:  # the objective is weight * (1 - |mean|), and the scatter weight * (1 - |mean|²)
        inertia /= 1 + np.sqrt(np.square(mean).sum())
    return Clusters(
        inertia=float(inertia),
        counts=clusters.counts.sum(keepdims=True),
        weights=clusters.weights.sum(keepdims=True),
        objectives=np.array([inertia]),
        means=mean[None],
        scatter=scatter[None],
        exemplars=np.empty((1, 0), np.int64),
        exemplar_distances=np.empty((1, 0)),
    )
