"""Indices made from a sample's rows: the distances of all pairs, and valleys between centres."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import scipy  # its subpackages load on first use

from dkm.kernels.pairs import tally_pairs
from dkm.model import Clusters
from dkm.selection.consensus import Curves, as_curves
from dkm.selection.geometry import MetricSample

TUBE = 1.5  # the tube's squared radius, over the rows' mean squared distance from its axis
VISIBLE = 1.5  # the depth, in standard errors, at which a valley sets a cluster apart


@dataclass(frozen=True)
class PairSums:
    """The pairs of a sample under one labelling, whose clusters all have rows."""

    labels: np.ndarray  # (m,)
    weights: np.ndarray  # (m,)
    to_clusters: np.ndarray  # (k, m) weighted distance from each row to each cluster's rows
    separation: float  # the least distance between clusters
    diameter: float  # the greatest distance within one

    @classmethod
    def of(cls, distances: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> "PairSums":
        present, labels = np.unique(labels, return_inverse=True)
        sums = np.zeros((len(present), len(labels)))
        outside, inside = np.full(len(labels), np.inf), np.zeros(len(labels))
        tally_pairs(distances, labels, weights, sums, outside, inside)
        return cls(labels, weights, sums, outside.min(), inside.max())

    @property
    def own_sums(self) -> np.ndarray:
        return self.to_clusters[self.labels, np.arange(len(self.labels))]

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.labels, self.weights)

    def pairs(self, weights: np.ndarray) -> float:
        """The weight of the ordered pairs of distinct rows in groups of these weights."""
        return np.square(weights).sum() - np.square(self.weights).sum()


def silhouettes(
    sums: np.ndarray, sizes: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """(b - a) / max(a, b) for some rows of a `PairSums`; 0 for a row alone in its cluster."""
    means, own_cluster = sums / sizes[:, None], (labels, np.arange(len(labels)))
    means[own_cluster] = np.inf
    other = means.min(axis=0)
    with np.errstate(all="ignore"):
        own = sums[own_cluster] / (sizes[labels] - weights)
        return np.nan_to_num((other - own) / np.maximum(own, other))


def pairwise_indices(sample: MetricSample, labellings: Sequence[np.ndarray]) -> Curves:
    """Each index for each labelling; NaN where fewer than two clusters are in the sample."""
    distances, weights = sample.pair_distances(), sample.weights
    spread = _spread(distances, weights)
    with np.errstate(all="ignore"):
        all_sums = (PairSums.of(distances, labels, weights) for labels in labellings)
        indices = as_curves([_figures(sums, spread) for sums in all_sums])
        within, count = indices.pop("within"), indices.pop("pairs_within")
        if (weights == weights[0]).all():
            unit = 2 * weights[0] ** 2  # each pair was counted in both orders
            indices["c_index"] = _c_index(distances, within / unit, np.rint(count / unit))
    split = np.array([one.min() < one.max() for one in labellings])
    return {name: np.where(split, values, np.nan) for name, values in indices.items()}


def _spread(distances: np.ndarray, weights: np.ndarray) -> float:
    """The standard deviation of the distances between distinct rows."""
    pairs = weights.sum() ** 2 - np.square(weights).sum()
    mean = (np.einsum("ij,j->i", distances, weights) * weights).sum() / pairs
    square = (np.einsum("ij,ij,j->i", distances, distances, weights) * weights).sum() / pairs
    return np.sqrt(max(square - mean**2, 0.0))


def _figures(sums: PairSums, spread: float) -> dict[str, float]:
    weights = sums.weights
    widths = silhouettes(sums.to_clusters, sums.sizes, sums.labels, weights)
    shares = weights / weights.sum()
    m = len(weights)
    silhouette = (shares * widths).sum()
    variance = np.square(shares * (widths - silhouette)).sum() * m / np.float64(m - 1)

    pairs, pairs_within = sums.pairs(weights.sum()), sums.pairs(sums.sizes)
    pairs_between = pairs - pairs_within
    within = (sums.own_sums * weights).sum()
    between = (sums.to_clusters.sum(axis=0) * weights).sum() - within
    contrast = between / pairs_between - within / pairs_within
    return {
        "silhouette": silhouette,
        "silhouette_se": np.sqrt(variance),
        "dunn": sums.separation / sums.diameter,
        "point_biserial": contrast * np.sqrt(pairs_within * pairs_between) / (pairs * spread),
        "within": within,
        "pairs_within": pairs_within,
    }


def _c_index(distances: np.ndarray, within: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Place each within-cluster sum between the least and greatest sums of as many pairs."""
    ordered = _sort_in_place(distances)
    size = len(ordered)
    counts = counts.astype(np.int64)
    cuts = np.unique([0, *counts, *(size - counts), size])
    running = np.cumsum([0, *(ordered[start:stop].sum() for start, stop in pairwise(cuts))])
    least = running[np.searchsorted(cuts, counts)]
    greatest = running[-1] - running[np.searchsorted(cuts, size - counts)]
    return (within - least) / (greatest - least)


def _sort_in_place(distances: np.ndarray) -> np.ndarray:
    """The distance of each pair, once and rising. They overwrite the matrix, which is large."""
    flat = distances.reshape(-1)
    size = 0
    for i, line in enumerate(distances):
        flat[size : size + i] = line[:i]
        size += i
    flat[:size].sort()
    return flat[:size]


@dataclass(frozen=True)
class Valleys:
    """Rows counted in three equal lengths of a tube from each centre through its nearest one.

    k-means cuts up any cloud, and most indices then praise one cut or another. Only real clusters
    have fewer rows halfway between two centres than at either of them.
    """

    ends: np.ndarray  # (k,) around the centre that has fewer
    middle: np.ndarray  # (k,) halfway between them
    distinct: np.ndarray  # (k,) False for the second of two centres that are each other's nearest

    @property
    def scores(self) -> np.ndarray:
        """Each valley's depth, in standard errors."""
        return (self.ends - self.middle) / np.sqrt(np.maximum(self.ends + self.middle, 1))

    @property
    def separated(self) -> int:
        """How many clusters a valley parts from their nearest neighbour."""
        return int((self.scores > VISIBLE).sum())

    @property
    def beyond_chance(self) -> bool:
        """One deep valley, or many fair ones. Centres seek out chance dips: each is worth one."""
        scores = self.scores[self.distinct]
        return bool(scores.max() > 5 or (scores - 1).sum() > 3 * np.sqrt(len(scores)))


def find_valleys(sample: MetricSample, labels: np.ndarray, clusters: Clusters) -> Valleys:
    """Count the sample's rows between the means of two or more clusters."""
    own = np.arange(len(clusters.means))
    apart = scipy.spatial.distance.cdist(clusters.means, clusters.means, "sqeuclidean")
    np.fill_diagonal(apart, np.inf)
    neighbour = apart.argmin(axis=1)
    length = apart.min(axis=1, keepdims=True)  # squared, like `squares`, `across` and `radius`

    squares = _squares_to_means(sample, labels, clusters)
    along = (squares - squares[neighbour] + length) / (2 * length)  # 0 here, 1 at the neighbour
    across = squares - np.square(along) * length

    members = (labels == own[:, None]) | (labels == neighbour[:, None])
    radius = TUBE * (across * members).sum(axis=1) / np.maximum(members.sum(axis=1), 1)
    inside = across <= radius[:, None] + 1e-9 * length  # rows on a line are off it by rounding
    # Scaled so that a count's variance is the count itself, as it is without weights.
    weights = sample.weights * sample.weights.sum() / np.square(sample.weights).sum()
    near, middle, far = (
        np.einsum("ij,j->i", inside & (np.abs(along - place) < 1 / 6), weights)
        for place in (0, 0.5, 1)
    )
    mutual = neighbour[neighbour] == own
    return Valleys(np.minimum(near, far), middle, distinct=~mutual | (own < neighbour))


def _squares_to_means(sample: MetricSample, labels: np.ndarray, clusters: Clusters) -> np.ndarray:
    """The (k, rows) squared distances, with each row left out of its own cluster's mean.

    A row pulls that mean towards it, which would dig false valleys in small, wide tables.
    """
    squares = sample.squares_to(clusters.means)
    total = clusters.weights[labels]
    others = np.maximum(total - sample.weights, total / 2)
    squares[labels, np.arange(len(sample))] *= np.square(total / others)
    return squares
