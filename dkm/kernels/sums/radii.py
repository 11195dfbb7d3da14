"""Per-cluster sums of distances, as whole numbers so that they add up in any order."""

import numpy as np

from dkm.kernels.base.jit import kernel


@kernel
def add_distances(
    squares: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    per_unit: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add each row's weighted distance to its cluster's sum, in steps of `1 / per_unit`."""
    for i in range(len(squares)):
        length = np.sqrt(squares[i]) * (weights[i] if weights.size else 1.0)
        sums[labels[i]] += np.int64(length * per_unit[labels[i]] + 0.5)
