"""Indices that follow exactly from each cluster's weight, mean and scatter."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from dkm.model import Clusters

if TYPE_CHECKING:  # `dkm convert` must not wait for the kernels
    from dkm.selection.radii import MeasuredClusters

_AT_ONCE = 256  # centres compared at a time, so that memory grows with k and not its square


def _about_the_mean(clusters: Clusters) -> tuple[np.ndarray, np.ndarray]:
    """The mean of all rows, and each cluster's mean less that."""
    # From one of the means, so that data far from the origin loses no digits.
    origin = clusters.means[np.argmax(clusters.weights)]
    offsets = clusters.means - origin
    shift = np.einsum("k,kd->d", clusters.weights / clusters.weights.sum(), offsets)
    offsets -= shift
    return origin + shift, offsets


def scatter_between(clusters: Clusters) -> np.ndarray:
    """Each feature's between-cluster sum of squares."""
    _, offsets = _about_the_mean(clusters)
    return np.einsum("k,kd->d", clusters.weights, np.square(offsets, out=offsets))


def pooled(clusters: Clusters, spherical: bool) -> Clusters:
    """The same rows as one cluster."""
    mean = _about_the_mean(clusters)[0]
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


def effective_rows(clusters: Clusters) -> float:
    """Weights count as repeated rows, unless they add up to fewer than there are rows."""
    return float(max(clusters.weights.sum(), clusters.counts.sum()))


def variance_indices(clusters: "MeasuredClusters", whole: "MeasuredClusters") -> dict[str, float]:
    """The indices of one model. `whole` describes the same rows as a single cluster."""
    n = effective_rows(clusters)
    rows_per_weight = n / clusters.weights.sum()
    used = clusters.weights > 0
    sizes, scatter, distances = (
        sums[used] * rows_per_weight
        for sums in (clusters.weights, clusters.scatter, clusters.distances)
    )
    k = np.float64(len(sizes))  # so that a division by zero is no error
    wcss = scatter.sum()
    between = scatter_between(clusters) * rows_per_weight
    total = between + scatter.sum(axis=0)
    varying = total > 0
    closest, widest, overlaps = _compare_means(clusters.means[used], distances / sizes)

    indices = {
        "wcss": wcss / rows_per_weight,
        "explained_variance": between.sum() / total.sum(),
        "ball_hall": (scatter.sum(axis=1) / sizes).mean(),
        "bic": _bic(n, sizes, wcss, n_features=len(total)),
    }
    comparisons = {
        "calinski_harabasz": between.sum() / (k - 1) / (wcss / (n - k)),
        "davies_bouldin": overlaps.mean(),
        "pbm": (whole.distances[0] * rows_per_weight / distances.sum() * widest / k) ** 2,
        "ray_turi": wcss / n / closest**2,
        "xie_beni": wcss / n / closest**2,  # Ray-Turi is its form for crisp memberships
        "ratkowsky_lance": np.sqrt((between[varying] / total[varying]).sum() / varying.sum() / k),
    }
    return indices | (comparisons if k > 1 else dict.fromkeys(comparisons, np.nan))


def _bic(n: float, sizes: np.ndarray, wcss: np.float64, n_features: int) -> float:
    """Of a mixture of spherical Gaussians that share one variance."""
    freedom = n_features * (n - len(sizes))
    log_likelihood = (
        (sizes * np.log(sizes / n)).sum()
        - n * n_features / 2 * np.log(2 * np.pi * (wcss / freedom))
        - freedom / 2
    )
    n_parameters = len(sizes) * (n_features + 1)
    return n_parameters * np.log(n) - 2 * log_likelihood


def _compare_means(means: np.ndarray, radii: np.ndarray) -> tuple[float, float, np.ndarray]:
    """The least and greatest distance between means, and each cluster's worst overlap."""
    from scipy.spatial.distance import cdist

    closest, widest = np.inf, 0.0
    overlaps = []
    for start in range(0, len(means), _AT_ONCE):
        some = slice(start, start + _AT_ONCE)
        apart = cdist(means[some], means)
        widest = max(widest, apart.max())
        np.fill_diagonal(apart[:, start:], np.inf)
        closest = min(closest, apart.min())
        overlaps.append(((radii[some, None] + radii) / apart).max(axis=1))
    return closest, widest, np.concatenate(overlaps)


def isolation(clusters: Clusters, least_rows: int) -> float:
    """How far the most isolated large cluster is from all others, in sums of the two radii."""
    used = clusters.weights > 0
    large = clusters.counts[used] >= least_rows
    if large.sum() < 2:  # one cloud and its outliers
        return 0.0
    radii = np.sqrt(clusters.scatter[used].sum(axis=1) / clusters.weights[used])
    *_, overlaps = _compare_means(clusters.means[used], radii)
    return 1 / overlaps[large].min()


def steepness(ks: Sequence[int], objectives: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How fast the objective falls just before and just after each k, on log-log axes."""
    return _either_side(-np.diff(np.log(objectives)) / np.diff(np.log(ks)))


def krzanowski_lai(ks: Sequence[int], wcss: np.ndarray, n_features: int) -> np.ndarray:
    level = np.power(ks, 2 / n_features) * wcss  # constant for uniform data
    before, after = _either_side(np.diff(level) / np.diff(ks))
    return np.abs(before / after)


def hartigan(ks: Sequence[int], wcss: np.ndarray, n: float) -> np.ndarray:
    """The gain from one more cluster, as an F-like ratio."""
    _, gains = _either_side((wcss[:-1] / wcss[1:] - 1) / np.diff(ks))
    return gains * (n - np.array(ks) - 1)


def _either_side(steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.append(np.nan, steps), np.append(steps, np.nan)
