"""Sums and extremes over a matrix of distances between the rows of a sample."""

import numpy as np

from dkm.kernels.base.jit import kernel


@kernel
def tally_pairs(
    distances: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    sums: np.ndarray,
    nearest_outside: np.ndarray,
    farthest_inside: np.ndarray,
) -> None:
    """Add each row's weighted distances to `sums[cluster, row]`, and update its two extremes.

    The extremes cover the earlier rows only, which meets every pair once.
    """
    for j in range(len(labels)):
        cluster, weight, row = labels[j], weights[j], distances[j]
        total = sums[cluster]
        for i in range(len(row)):
            total[i] += weight * row[i]
        for i in range(j):
            inside = labels[i] == cluster
            gap = np.inf if inside else row[i]
            span = row[i] if inside else 0.0
            nearest_outside[i] = gap if gap < nearest_outside[i] else nearest_outside[i]
            farthest_inside[i] = span if span > farthest_inside[i] else farthest_inside[i]


@kernel
def products_to_squares(
    products: np.ndarray,
    left_norms: np.ndarray,
    right_norms: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
) -> None:
    """Turn dot products of centred rows into squared distances, in place."""
    for i in range(len(products)):
        line, norm = products[i], left_norms[i]
        for j in range(len(line)):
            line[j] = norm + right_norms[j] - 2 * line[j]
        for j in range(len(line)):
            if line[j] < 1e-4 * norm:  # cancellation has cost it digits, so measure it directly
                square = 0.0
                for feature in range(left.shape[1]):
                    square += (left[i, feature] - right[j, feature]) ** 2
                line[j] = square
