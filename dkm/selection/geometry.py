"""Distances and principal axes of a sample, with the same bits for any number of threads."""

from contextlib import AbstractContextManager
from functools import cache

import numpy as np
from scipy.spatial.distance import cdist, pdist, squareform
from threadpoolctl import ThreadpoolController

from dkm.kernels.pairs import products_to_squares
from dkm.model import Model

# Up to here, direct differences are about as fast as a matrix product.
_FEW_FEATURES = 8


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def serial_blas() -> AbstractContextManager:
    """BLAS rounds differently when it splits a product among threads."""
    return _thread_pools().limit(limits=1, user_api="blas")


def pair_distances(rows: np.ndarray, metric: str) -> np.ndarray:
    """The (m, m) distances under a metric. Spherical metrics have rows of unit length."""
    if metric == "manhattan":
        return squareform(pdist(rows, "cityblock"))
    squares = squares_to(rows, rows)
    if metric == "euclidean":
        return np.sqrt(squares, out=squares)
    return np.multiply(squares, 0.5, out=squares)  # 1 - cosine


def nearest_centers(rows: np.ndarray, model: Model) -> np.ndarray:
    """Label rows that are already in the model's space."""
    if model.space.metric == "manhattan":
        return cdist(model.centers, rows, "cityblock").argmin(axis=0)
    return squares_to(model.centers, rows).argmin(axis=0)


def squares_to(points: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The (points, rows) squared Euclidean distances."""
    if rows.shape[1] <= _FEW_FEATURES:
        return cdist(points, rows, "sqeuclidean")
    middle = rows.mean(axis=0)
    right = rows - middle
    left = right if points is rows else points - middle
    with serial_blas():
        squares = left @ right.T
    left_norms, right_norms = (np.einsum("ij,ij->i", side, side) for side in (left, right))
    products_to_squares(
        squares, left_norms, right_norms, *map(np.ascontiguousarray, (points, rows))
    )
    return squares


def principal_axes(centred: np.ndarray, count: int) -> np.ndarray:
    """The (d, at most count) directions of greatest variance; approximate for wide rows."""
    with serial_blas():
        basis = _leading_subspace(centred, count + 16)
        reduced = centred @ basis
        axes = basis @ np.linalg.eigh(reduced.T @ reduced)[1][:, ::-1][:, :count]
    largest = axes[np.abs(axes).argmax(axis=0), np.arange(axes.shape[1])]
    return axes * np.sign(largest)


def _leading_subspace(centred: np.ndarray, size: int) -> np.ndarray:
    n_features = centred.shape[1]
    if n_features <= 4 * size:
        return np.eye(n_features)
    basis = np.random.default_rng(0).standard_normal((n_features, size))
    for _ in range(3):
        basis = np.linalg.qr(centred.T @ (centred @ basis))[0]
    return basis
