"""Indices made from the distances between all pairs of a sample's rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dkm.kernels.pairs import tally_pairs
from dkm.selection.catalogue import Curves, as_curves
from dkm.selection.geometry import Cloud


@dataclass(frozen=True)
class Tally:
    """The pairs of a sample under one labelling, whose clusters all have rows."""

    labels: np.ndarray  # (m,)
    weights: np.ndarray  # (m,)
    sums: np.ndarray  # (k, m) weighted distance from each row to each cluster's rows
    separation: float  # the least distance between clusters
    diameter: float  # the greatest distance within one

    @classmethod
    def of(cls, distances: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> "Tally":
        present, labels = np.unique(labels, return_inverse=True)
        sums = np.zeros((len(present), len(labels)))
        outside, inside = np.full(len(labels), np.inf), np.zeros(len(labels))
        tally_pairs(distances, labels, weights, sums, outside, inside)
        return cls(labels, weights, sums, outside.min(), inside.max())

    @property
    def own_sums(self) -> np.ndarray:
        return self.sums[self.labels, np.arange(len(self.labels))]

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.labels, self.weights)

    def pairs(self, weights: np.ndarray) -> float:
        """The weight of the ordered pairs of distinct rows in groups of these weights."""
        return np.square(weights).sum() - np.square(self.weights).sum()


def silhouettes(
    sums: np.ndarray, sizes: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """(b - a) / max(a, b) for some rows of a `Tally`; 0 for a row alone in its cluster."""
    means, own_cluster = sums / sizes[:, None], (labels, np.arange(len(labels)))
    means[own_cluster] = np.inf
    other = means.min(axis=0)
    with np.errstate(all="ignore"):
        own = sums[own_cluster] / (sizes[labels] - weights)
        return np.nan_to_num((other - own) / np.maximum(own, other))


def pairwise_indices(cloud: Cloud, labellings: Sequence[np.ndarray]) -> Curves:
    """Each index for each labelling; NaN where fewer than two clusters are in the sample."""
    distances, weights = cloud.pair_distances(), cloud.weights
    spread = _spread(distances, weights)
    with np.errstate(all="ignore"):
        tallies = (Tally.of(distances, labels, weights) for labels in labellings)
        indices = as_curves([_figures(tally, spread) for tally in tallies])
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


def _figures(tally: Tally, spread: float) -> dict[str, float]:
    weights = tally.weights
    widths = silhouettes(tally.sums, tally.sizes, tally.labels, weights)
    shares = weights / weights.sum()
    m = len(weights)
    silhouette = (shares * widths).sum()
    variance = np.square(shares * (widths - silhouette)).sum() * m / np.float64(m - 1)

    pairs, pairs_within = tally.pairs(weights.sum()), tally.pairs(tally.sizes)
    pairs_between = pairs - pairs_within
    within = (tally.own_sums * weights).sum()
    between = (tally.sums.sum(axis=0) * weights).sum() - within
    contrast = between / pairs_between - within / pairs_within
    return {
        "silhouette": silhouette,
        "silhouette_se": np.sqrt(variance),
        "dunn": tally.separation / tally.diameter,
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
