"""Indices that refit small samples: the gap statistic and stability."""

from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise

import numpy as np

from dkm.kernels import small_fits
from dkm.selection.geometry import principal_axes, serial_blas

MAX_K = 200  # beyond it a sample has too few rows in each cluster
COMPONENTS = 16
REFERENCES = 5
RESAMPLES = 4
CANDIDATES = 6  # rows tried for each new centre
ITERATIONS = 4  # after each new k; earlier centres have had their turns already


def refit_size(ks: Sequence[int]) -> int:
    """The rows to refit: enough for the largest k that can be served."""
    return max(600, 10 * min(max(ks), MAX_K))


def leading_components(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The rows on their leading principal axes, which bounds the cost of wide data."""
    centred = rows - np.average(rows, axis=0, weights=weights)
    axes = principal_axes(centred * np.sqrt(weights)[:, None], COMPONENTS)
    with serial_blas():
        return centred @ axes


class _Rows:
    """Rows laid out for the kernels, with the labels and squared distances last found."""

    def __init__(self, rows: np.ndarray, weights: np.ndarray) -> None:
        self.columns = np.ascontiguousarray(rows.T)
        self.weights = weights
        self.labels = np.zeros(len(rows), np.int64)
        self.nearest, self.scratch = np.empty((2, len(rows)))

    @property
    def costs(self) -> np.ndarray:
        return self.weights * self.nearest

    def assign(self, centers: np.ndarray) -> np.ndarray:
        small_fits.assign(self.columns, centers, self.labels, self.nearest, self.scratch)
        return self.labels

    def place(self, center: np.ndarray, rng: np.random.Generator) -> None:
        """Set a new centre to the best of a few rows, drawn in proportion to their costs."""
        running = np.cumsum(self.costs)
        drawn = np.searchsorted(running, rng.random(CANDIDATES) * running[-1])
        small_fits.add_center(self.columns, self.weights, drawn, center, self.nearest, self.scratch)

    def iterate(self, centers: np.ndarray) -> None:
        totals = np.empty(len(centers))
        self.assign(centers)
        for _ in range(ITERATIONS):
            small_fits.move_to_means(self.columns, self.weights, self.labels, centers, totals)
            self.assign(centers)


def growing_fits(
    rows: np.ndarray, weights: np.ndarray, ks: Sequence[int], rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, float]]:
    """Centres and WCSS at each of the rising ks: greedy k-means++ from the last k, then Lloyd."""
    work = _Rows(rows, weights)
    centers = np.empty((max(ks), rows.shape[1]))
    centers[0] = np.average(rows, axis=0, weights=weights)
    work.assign(centers[:1])
    for placed, k in pairwise([1, *ks]):
        for center in centers[placed:k]:
            work.place(center, rng)
        work.iterate(centers[:k])
        yield centers[:k].copy(), work.costs.sum()


def gap_statistic(
    rows: np.ndarray, weights: np.ndarray, ks: Sequence[int], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Tibshirani's gap and its standard error, against uniform rows in the same box."""

    def log_wcss(values: np.ndarray) -> np.ndarray:
        return np.log([wcss for _, wcss in growing_fits(values, weights, ks, rng)])

    low, high = rows.min(axis=0), rows.max(axis=0)
    with np.errstate(all="ignore"):
        observed = log_wcss(rows)
        expected = np.array(
            [log_wcss(rng.uniform(low, high, rows.shape)) for _ in range(REFERENCES)]
        )
        return expected.mean(axis=0) - observed, expected.std(axis=0) * np.sqrt(1 + 1 / REFERENCES)


def stability(
    rows: np.ndarray, weights: np.ndarray, ks: Sequence[int], rng: np.random.Generator
) -> np.ndarray:
    """The mean adjusted Rand index between fits to random halves, each labelling all the rows."""
    halves = [rng.permutation(len(rows))[: (len(rows) + 1) // 2] for _ in range(RESAMPLES)]
    runs = [list(growing_fits(rows[half], weights[half], ks, rng)) for half in halves]
    everything = _Rows(rows, weights)
    agreement = []
    for fits in zip(*runs, strict=True):
        labellings = [everything.assign(centers).copy() for centers, _ in fits]
        agreement.append(np.mean([adjusted_rand(a, b) for a, b in combinations(labellings, 2)]))
    return np.array(agreement)


def adjusted_rand(left: np.ndarray, right: np.ndarray) -> float:
    """As in scikit-learn, whose import and checks would cost more than all the fits."""

    def pairs(labels: np.ndarray) -> int:
        sizes = np.bincount(labels)
        return int(sizes @ (sizes - 1))

    in_left, in_right = pairs(left), pairs(right)
    in_both = pairs(left * (right.max() + 1) + right)
    chance = in_left * in_right / max(len(left) * (len(left) - 1), 1)
    room = (in_left + in_right) / 2 - chance
    return (in_both - chance) / room if room else 1.0
