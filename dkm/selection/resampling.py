"""Indices that refit small samples: the gap statistic and stability."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from dkm.kernels.base.rows import as_rows
from dkm.kernels.direct import nearest_directly
from dkm.kernels.starts.lloyd import iterate
from dkm.kernels.starts.plusplus import add_centers
from dkm.kernels.sums.costs import costs_of
from dkm.selection.geometry import principal_axes, serial_blas

MAX_K = 200  # beyond it a sample has too few rows in each cluster
COMPONENTS = 16
REFERENCES, MOST_REFERENCES = 5, 40
REFERENCE_ROWS = 2_000  # in all, as far as those allow: the mean of a few small sets is noisy
RESAMPLES = 4
TRIALS = 6  # rows tried for each new centre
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


def growing_fits(
    rows: np.ndarray, weights: np.ndarray, ks: Sequence[int], rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, float]]:
    """Centres and WCSS at each of the rising ks: greedy k-means++ from the last k, then Lloyd."""
    stored, centers = as_rows(rows, weights), np.average(rows, axis=0, weights=weights)[None]
    costs = costs_of(stored, np.zeros(len(rows), np.int32), centers)
    for k in ks:
        if new := k - len(centers):
            chosen = add_centers(stored, costs, False, rng.random((new, TRIALS)), distinct=False)
            centers = np.vstack([centers, rows[np.append(chosen, [0] * new)[:new].astype(int)]])
        centers, labels = iterate(stored, centers, ITERATIONS)
        costs = costs_of(stored, labels, centers)
        yield centers, float(weights @ costs)


def gap_statistic(
    rows: np.ndarray, weights: np.ndarray, ks: Sequence[int], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Tibshirani's gap and its standard error, against uniform rows in the same box."""

    def log_wcss(values: np.ndarray) -> np.ndarray:
        return np.log([wcss for _, wcss in growing_fits(values, weights, ks, rng)])

    count = int(np.clip(REFERENCE_ROWS // len(rows), REFERENCES, MOST_REFERENCES))
    low, high = rows.min(axis=0), rows.max(axis=0)
    with np.errstate(all="ignore"):
        observed = log_wcss(rows)
        expected = np.array([log_wcss(rng.uniform(low, high, rows.shape)) for _ in range(count)])
        return expected.mean(axis=0) - observed, expected.std(axis=0) * np.sqrt(1 + 1 / count)


def stability(
    rows: np.ndarray, weights: np.ndarray, ks: Sequence[int], rng: np.random.Generator
) -> np.ndarray:
    """The mean adjusted Rand index between fits to random halves, each labelling all the rows."""
    halves = [rng.permutation(len(rows))[: (len(rows) + 1) // 2] for _ in range(RESAMPLES)]
    runs = [list(growing_fits(rows[half], weights[half], ks, rng)) for half in halves]
    everything = as_rows(rows)
    agreement = []
    for fits in zip(*runs, strict=True):
        labellings = [nearest_directly(everything, centers).astype(int) for centers, _ in fits]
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
