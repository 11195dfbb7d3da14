"""Whether a sample could be one cloud: noise in each feature, a Gaussian, or a uniform box.

Groups that overlap leave no valley, so a lack of valleys does not show that there are no groups.
A sweep says that there are none only if one of these accounts for the rows.
"""

from collections.abc import Callable

import numpy as np
import scipy  # its subpackages load on first use

from dkm.selection.geometry import serial_blas
from dkm.selection.resampling import growing_fits, leading_components

KS = (2, 3, 4, 6, 8, 12, 16)
MOST_FEATURES = 200  # the widest, which are tested one by one
# Fewer rows rule out little, so they get the benefit of the doubt: a lower bar, which about one
# Gaussian in fifty passes, and no tilted box, which could as well be groups along a diagonal.
FEW_ROWS = 200
BAR, BAR_FOR_FEW = 4.0, 2.7  # in standard deviations of the references' log WCSS
REFERENCES = (10, 30, 80)  # more are drawn only while the answer is close


def is_one_cloud(rows: np.ndarray, weights: np.ndarray, spherical: bool) -> bool:
    """The references have a fixed seed, so the answer depends on the rows alone."""
    variances = rows.var(axis=0)
    widest = np.argsort(-variances, kind="stable")[:MOST_FEATURES]
    features = rows[:, widest[variances[widest] > 0]]
    if len(rows) < 6 * KS[0] or not features.size:
        return True
    if _each_has_one_peak(features, weights) and _are_independent(features):
        return True

    rng = np.random.default_rng(0)
    points = leading_components(rows, weights)
    spreads = points.std(axis=0)
    references = _References(points[:, spreads > 1e-7 * spreads.max()], weights, rng, spherical)
    if references.fit(rng.standard_normal, _tighter, BAR if len(rows) >= FEW_ROWS else BAR_FOR_FEW):
        return True
    return len(rows) >= FEW_ROWS and references.fit(rng.random, _different, BAR)


def _tighter(scores: np.ndarray) -> float:
    """Than a Gaussian. To be looser is only to have long tails."""
    return scores[1:].max()


def _different(scores: np.ndarray) -> float:
    """From a box. Groups may be just as tight, but they have tails.

    A box's first axis is as flat as the references' only if its sides differ enough.
    """
    return np.abs(scores[:-1]).max()


def _each_has_one_peak(features: np.ndarray, weights: np.ndarray) -> bool:
    """Each is uniform, or at least as peaked as a Gaussian. Two groups would flatten it."""
    n = weights.sum() ** 2 / np.square(weights).sum()
    errors = np.sqrt(2 * np.log(10 * features.shape[1]))  # the largest that chance gives
    unit = (features - features.min(axis=0)) / np.ptp(features, axis=0)
    mean = np.average(unit, 0, weights)
    variance = np.average(np.square(unit - mean), 0, weights)
    is_peaked = np.log(_peakedness(unit, weights) / 3) > -errors * np.sqrt(2 / (n + 15))
    # Both in standard errors of uniform values.
    off_center = (mean - 0.5) * np.sqrt(12 * n)
    off_width = np.log(12 * variance * (1 - 3 / (n + 3))) * np.sqrt(n / 0.8)
    return bool((is_peaked | (np.hypot(off_center, off_width) < errors + 1.5)).all())


def _peakedness(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Kurtosis less squared skewness: 3 for a Gaussian, 1.8 if uniform, and 1 for two points."""
    centred = features - np.average(features, 0, weights)
    squares = np.square(centred)
    second, third, fourth = (np.average(squares * x, 0, weights) for x in (1, centred, squares))
    return fourth / second**2 - third**2 / second**3


def _are_independent(features: np.ndarray) -> bool:
    """By the sum of the squared rank correlations, which is chi-squared if they are."""
    n, d = features.shape
    ranks = np.array(
        [
            np.searchsorted(rising, column, "left") + np.searchsorted(rising, column, "right")
            for column, rising in zip(features.T, np.sort(features.T), strict=True)
        ]
    )
    with serial_blas():
        statistic = (n - 1) * (np.square(np.corrcoef(ranks)).sum() - d) / 2
    return d == 1 or scipy.special.chdtrc(d * (d - 1) / 2, statistic) > 1e-3


class _References:
    """Random rows with exactly the covariance of `points`, which lie on their principal axes."""

    def __init__(
        self, points: np.ndarray, weights: np.ndarray, rng: np.random.Generator, spherical: bool
    ) -> None:
        self.points, self.weights, self.rng, self.spherical = points, weights, rng, spherical
        self.ks = [k for k in KS if 6 * k <= len(points)]
        self.spreads = np.sqrt(np.einsum("i,ij,ij->j", weights, points, points))
        self.observed = self._measure(points)

    def fit(self, draw: Callable, worst: Callable, limit: float) -> bool:
        """Whether the points cluster like what `draw` gives, within `limit` standard deviations."""
        found: list[np.ndarray] = []
        for count in REFERENCES:
            found += [self._measure(self._drawn(draw)) for _ in range(count - len(found))]
            score = worst((np.mean(found, 0) - self.observed) / np.std(found, 0, ddof=1))
            if abs(np.log(max(score, 0.1) / limit)) > 2.5 / np.sqrt(count):
                break
        return bool(score < limit)

    def _drawn(self, draw: Callable) -> np.ndarray:
        rows = self._whitened(draw(self.points.shape))
        if self.spherical:  # unit rows lie on a shell, which is tighter than a Gaussian
            lengths = np.linalg.norm(self.points / self.spreads, axis=1)
            rows = self._whitened(rows * (lengths / np.linalg.norm(rows, axis=1))[:, None])
        return rows * self.spreads

    def _whitened(self, rows: np.ndarray) -> np.ndarray:
        rows = rows - np.average(rows, 0, self.weights)
        with serial_blas():
            variances, axes = np.linalg.eigh(rows.T * self.weights @ rows)
            return rows @ (axes / np.sqrt(variances) @ axes.T)

    def _measure(self, rows: np.ndarray) -> np.ndarray:
        """The logs of Mardia's kurtosis, the WCSS at each k, and the first axis's peakedness."""
        kurtosis = (self.weights * np.square(np.square(rows / self.spreads).sum(axis=1))).sum()
        # With few rows, a fit's luck would hide the difference, so the best of several counts.
        rows, tries = np.ascontiguousarray(rows), 5 if len(rows) < FEW_ROWS else 1
        fits = (growing_fits(rows, self.weights, self.ks, self.rng) for _ in range(tries))
        least = np.min([[wcss for _, wcss in each] for each in fits], axis=0)
        return np.log([kurtosis, *least, *_peakedness(rows[:, :1], self.weights)])
