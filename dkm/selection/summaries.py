"""Indices that follow exactly from per-cluster summaries of all the rows."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist

from dkm.model import Clusters
from dkm.selection.radii import MeasuredClusters

_BLOCK = 256  # centres compared at a time, so that memory grows with k and not its square


def effective_rows(clusters: Clusters) -> float:
    """Weights count as repeated rows, unless they add up to fewer than there are rows."""
    return float(max(clusters.weights.sum(), clusters.counts.sum()))


def pooled(clusters: Clusters, spherical: bool) -> Clusters:
    """The same rows as one cluster."""
    total = clusters.weights.sum(keepdims=True)
    # From one of the means, so that data far from the origin loses no digits.
    origin = clusters.means[np.argmax(clusters.weights)]
    shift = np.einsum("k,kd->d", clusters.weights / total, clusters.means - origin)
    between = np.einsum("k,kd->d", clusters.weights, np.square(clusters.means - origin - shift))
    mean, scatter = origin + shift, clusters.scatter.sum(axis=0) + between
    # On the sphere the objective is total * (1 - |mean|), and the scatter total * (1 - |mean|²).
    inertia = scatter.sum() / (1 + np.sqrt(np.square(mean).sum()) if spherical else 1)
    return Clusters(
        inertia=float(inertia),
        counts=clusters.counts.sum(keepdims=True),
        weights=total,
        objectives=np.array([inertia]),
        means=mean[None],
        scatter=scatter[None],
        exemplars=np.empty((1, 0), np.int64),
        exemplar_distances=np.empty((1, 0)),
    )


def variance_indices(clusters: MeasuredClusters, whole: MeasuredClusters) -> dict[str, float]:
    """The indices of one model. `whole` describes the same rows as a single cluster."""
    n, used = effective_rows(clusters), clusters.weights > 0
    unit = n / clusters.weights.sum()
    sizes, means = clusters.weights[used] * unit, clusters.means[used]
    k, d = np.float64(len(sizes)), means.shape[1]
    scatter, distances = clusters.scatter[used] * unit, clusters.distances[used] * unit
    between = (sizes[:, None] * np.square(means - whole.means[0])).sum(axis=0)
    total, wcss = between + scatter.sum(axis=0), scatter.sum()
    closest, widest, overlaps = _compare_means(means, distances / sizes)

    variance = wcss / (d * (n - k))
    likelihood = (
        (sizes * np.log(sizes / n)).sum()
        - n * d / 2 * np.log(2 * np.pi * variance)
        - d * (n - k) / 2
    )
    varying = total > 0
    indices = {
        "wcss": wcss / unit,
        "explained_variance": between.sum() / total.sum(),
        "ball_hall": (scatter.sum(axis=1) / sizes).mean(),
        "bic": k * (d + 1) * np.log(n) - 2 * likelihood,
    }
    comparisons = {
        "calinski_harabasz": between.sum() / (k - 1) / (wcss / (n - k)),
        "davies_bouldin": overlaps.mean(),
        "pbm": (whole.distances[0] * unit / distances.sum() * widest / k) ** 2,
        "ray_turi": wcss / n / closest**2,
        "xie_beni": wcss / n / closest**2,  # Ray-Turi is its form for crisp memberships
        "ratkowsky_lance": np.sqrt((between[varying] / total[varying]).sum() / varying.sum() / k),
    }
    return indices | (comparisons if k > 1 else dict.fromkeys(comparisons, np.nan))


def _compare_means(means: np.ndarray, radii: np.ndarray) -> tuple[float, float, np.ndarray]:
    """The least and greatest distance between means, and each cluster's worst overlap."""
    closest, widest, overlaps = np.inf, 0.0, []
    for start in range(0, len(means), _BLOCK):
        apart = cdist(means[start : start + _BLOCK], means)
        widest = max(widest, apart.max())
        np.fill_diagonal(apart[:, start:], np.inf)
        closest = min(closest, apart.min())
        overlaps.append(((radii[start : start + _BLOCK, None] + radii) / apart).max(axis=1))
    return closest, widest, np.concatenate(overlaps)


def isolation(clusters: Clusters, least_rows: int) -> float:
    """How far the most isolated large cluster is from all others, in sums of the two radii."""
    used = clusters.weights > 0
    large = clusters.counts[used] >= least_rows
    if large.sum() < 2:  # one cloud and its outliers
        return 0.0
    radii = np.sqrt(clusters.scatter[used].sum(axis=1) / clusters.weights[used])
    return 1 / _compare_means(clusters.means[used], radii)[2][large].min()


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
