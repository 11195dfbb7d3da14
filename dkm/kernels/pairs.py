"""Sums and extremes over a matrix of distances between the rows of a sample."""

import numpy as np

from dkm.kernels.jit import kernel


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
