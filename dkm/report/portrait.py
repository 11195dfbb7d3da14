"""What the plots and tables say about a fit, worked out once from its result."""

from functools import cached_property

import numpy as np
from scipy.spatial.distance import cdist

from dkm.model import Sample
from dkm.selection.geometry import nearest_centers, pair_distances, principal_axes, serial_blas
from dkm.selection.measure import ROWS_PER_CLUSTER, weighty_rows
from dkm.selection.pairwise import Tally, silhouettes
from dkm.selection.summaries import pooled
from dkm.storage.result import Result

MOST_SAMPLED = 10_000


class Portrait:
    def __init__(self, result: Result) -> None:
        self.result, self.model, self.clusters = result, result.fit.model, result.clusters
        self.k, self.n_features = self.model.centers.shape
        self.whole = pooled(self.clusters, self.model.space.spherical)

    def feature_name(self, feature: int) -> str:
        names = self.model.feature_names
        name = str(feature) if names is None else names[feature]
        return f"feature {name}" if name.isdecimal() else name

    def largest(self, count: int) -> np.ndarray:
        """The numbers of the largest clusters, in order of number."""
        return np.sort(np.argsort(-self.clusters.weights, kind="stable")[:count])

    @property
    def explained(self) -> float:
        total = self.whole.scatter.sum()
        return float(1 - self.clusters.scatter.sum() / total) if total else 0.0

    @cached_property
    def contrasts(self) -> np.ndarray:
        """(k, d) how far each cluster's mean is from that of all rows, in standard deviations."""
        variances = self.whole.scatter / self.whole.weights
        # A constant feature has at most the rounding of its means for a spread.
        varying = variances > np.square(1e-14 * self.whole.means)
        return (self.clusters.means - self.whole.means) / np.sqrt(
            np.where(varying, variances, np.inf)
        )

    @cached_property
    def sample(self) -> Sample | None:
        stored = self.result.sample
        sample = None if stored is None else weighty_rows(stored, MOST_SAMPLED)
        return sample if sample is not None and len(sample.rows) > 1 else None

    @cached_property
    def sample_labels(self) -> np.ndarray:
        assert self.sample is not None
        return nearest_centers(self.sample.rows, self.model)

    @property
    def sample_wording(self) -> str:
        assert self.sample is not None
        size = len(self.sample.rows)
        return f"all {size:,} rows" if self._sample_is_whole else f"a sample of {size:,} rows"

    @property
    def _sample_is_whole(self) -> bool:
        stored = self.result.sample
        return stored is not None and len(stored.rows) >= self.clusters.counts.sum()

    def project(self, *tables: np.ndarray, count: int) -> list[np.ndarray]:
        """Each table on the leading principal axes of the first."""
        middle = tables[0].mean(axis=0)
        axes = principal_axes(tables[0] - middle, count)
        with serial_blas():
            return [(table - middle) @ axes for table in tables]

    @property
    def silhouette_is_simplified(self) -> bool:
        """With too few sampled rows in each cluster, distances to centres stand in for them."""
        assert self.sample is not None
        return not self._sample_is_whole and len(self.sample.rows) < ROWS_PER_CLUSTER * self.k

    @cached_property
    def silhouettes(self) -> np.ndarray | None:
        """Each sampled row's silhouette, or None if the sample meets a single cluster."""
        if self.sample is None or np.ptp(self.sample_labels) == 0:
            return None
        rows, metric = self.sample.rows, self.model.space.metric
        if not self.silhouette_is_simplified:
            distances = pair_distances(rows, metric)
            return silhouettes(Tally.of(distances, self.sample_labels, self.sample.weights))
        measure = {"euclidean": "euclidean", "manhattan": "cityblock"}.get(metric, "sqeuclidean")
        nearest = [
            np.partition(cdist(part, self.model.centers, measure), 1)[:, :2].copy()
            for part in np.array_split(rows, 16)
        ]
        own, other = np.concatenate(nearest).T
        return 1 - own / np.where(other > 0, other, np.inf)

    @property
    def silhouette(self) -> float | None:
        if self.sample is None or self.silhouettes is None:
            return None
        return float(np.average(self.silhouettes, weights=self.sample.weights))
