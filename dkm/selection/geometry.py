"""Distances and principal axes of a sample, with the same bits for any number of threads."""

from functools import cached_property

import numpy as np
import scipy  # its subpackages load on first use

from dkm.kernels.base.blas import serial_blas
from dkm.kernels.pairs import products_to_squares
from dkm.model import Sample

# Up to here, direct differences are about as fast as a matrix product.
_FEW_FEATURES = 8
_AT_ONCE = 256  # centres measured at a time, so that memory does not grow with k


class MetricSample:
    """A sample's rows, in the space of a metric. Spherical metrics have rows of unit length."""

    def __init__(self, sample: Sample, metric: str) -> None:
        self.rows = np.ascontiguousarray(sample.rows)
        self.weights = sample.weights
        self.metric = metric

    def __len__(self) -> int:
        return len(self.rows)

    def pair_distances(self) -> np.ndarray:
        """The (rows, rows) distances under the metric."""
        if self.metric == "manhattan":
            return scipy.spatial.distance.squareform(
                scipy.spatial.distance.pdist(self.rows, "cityblock")
            )
        squares = self.squares_to(self.rows)
        if self.metric == "euclidean":
            return np.sqrt(squares, out=squares)
        return np.multiply(squares, 0.5, out=squares)  # 1 - cosine

    def labels_by(self, centers: np.ndarray) -> np.ndarray:
        """Each row's nearest centre."""
        labels = np.zeros(len(self), np.intp)
        least = np.full(len(self), np.inf)
        for first in range(0, len(centers), _AT_ONCE):
            some = centers[first : first + _AT_ONCE]
            if self.metric == "manhattan":
                costs = scipy.spatial.distance.cdist(some, self.rows, "cityblock")
            else:
                costs = self.squares_to(some)
            lowest = costs.min(axis=0)
            labels = np.where(lowest < least, first + costs.argmin(axis=0), labels)
            least = np.minimum(lowest, least)
        return labels

    def squares_to(self, points: np.ndarray) -> np.ndarray:
        """The (points, rows) squared Euclidean distances."""
        if self.rows.shape[1] <= _FEW_FEATURES:
            return scipy.spatial.distance.cdist(points, self.rows, "sqeuclidean")
        middle, centred, norms = self._centred
        # BLAS does half the work for the product of an array with itself.
        shifted = centred if points is self.rows else points - middle
        with serial_blas():
            squares = shifted @ centred.T
        points = np.ascontiguousarray(points)
        products_to_squares(squares, _squared_lengths(shifted), norms, points, self.rows)
        return squares

    @cached_property
    def _centred(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The mean row, the rows less that, and their squared lengths."""
        middle = self.rows.mean(axis=0)
        centred = self.rows - middle
        return middle, centred, _squared_lengths(centred)


def _squared_lengths(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)


def principal_axes(centred: np.ndarray, count: int) -> np.ndarray:
    """The (d, at most count) directions of greatest variance; approximate for wide rows."""
    with serial_blas():
        basis = _leading_subspace(centred, min(count + 16, max(count, len(centred))))
        reduced = centred @ basis
        axes = basis @ np.linalg.eigh(reduced.T @ reduced)[1][:, ::-1][:, :count]
    largest = axes[np.abs(axes).argmax(axis=0), np.arange(axes.shape[1])]
    return axes * np.sign(largest)


def project(*tables: np.ndarray, count: int) -> list[np.ndarray]:
    """Each table on the leading principal axes of the first."""
    middle = tables[0].mean(axis=0)
    axes = principal_axes(tables[0] - middle, count)
    with serial_blas():
        return [(table - middle) @ axes for table in tables]


def _leading_subspace(centred: np.ndarray, size: int) -> np.ndarray:
    n_features = centred.shape[1]
    if n_features <= 4 * size:
        return np.eye(n_features)
    basis = np.random.default_rng(0).standard_normal((n_features, size))
    for _ in range(3):
        basis = np.linalg.qr(centred.T @ (centred @ basis))[0]
    return basis
