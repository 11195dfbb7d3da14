"""Rough k-means for the hundreds of tiny fits behind the gap statistic and stability.

`columns` is (d, m), so that the loops over rows become vector code.
"""

import numpy as np

from dkm.kernels.base.jit import inline, kernel


@inline
def _measure(columns: np.ndarray, point: np.ndarray, squares: np.ndarray) -> None:
    squares[:] = 0
    for feature in range(len(point)):
        column, value = columns[feature], point[feature]
        for i in range(len(squares)):
            squares[i] += (column[i] - value) ** 2


@kernel
def assign(
    columns: np.ndarray,
    centers: np.ndarray,
    labels: np.ndarray,
    nearest: np.ndarray,
    squares: np.ndarray,
) -> None:
    """Find each row's nearest centre and its squared distance. `squares` is scratch."""
    nearest[:] = np.inf
    for cluster in range(len(centers)):
        _measure(columns, centers[cluster], squares)
        for i in range(len(labels)):
            closer = squares[i] < nearest[i]
            labels[i] = cluster if closer else labels[i]
            nearest[i] = squares[i] if closer else nearest[i]


@kernel
def move_to_means(
    columns: np.ndarray,
    weights: np.ndarray,
    labels: np.ndarray,
    centers: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Move the centres that have rows to their means. `totals` is scratch."""
    totals[:] = 0
    for i in range(len(labels)):
        totals[labels[i]] += weights[i]
    for cluster in range(len(centers)):
        if totals[cluster] > 0:
            centers[cluster, :] = 0
    for i in range(len(labels)):
        share = weights[i] / totals[labels[i]]
        for feature in range(len(columns)):
            centers[labels[i], feature] += share * columns[feature, i]


@kernel
def add_center(
    columns: np.ndarray,
    weights: np.ndarray,
    candidates: np.ndarray,
    center: np.ndarray,
    nearest: np.ndarray,
    squares: np.ndarray,
) -> None:
    """Copy to `center` the candidate row that lowers the objective most, and update `nearest`."""
    best, lowest = 0, np.inf
    for row in candidates:
        _measure(columns, columns[:, row], squares)
        objective = 0.0
        for i in range(len(nearest)):
            objective += weights[i] * min(nearest[i], squares[i])
        if objective < lowest:
            best, lowest = row, objective
    for feature in range(len(center)):
        center[feature] = columns[feature, best]
    _measure(columns, center, squares)
    for i in range(len(nearest)):
        nearest[i] = min(nearest[i], squares[i])
