"""What the plots and tables say about a fit, worked out once from its result."""

from functools import cached_property

import numpy as np

from dkm.model import PlotData
from dkm.selection.plot_data import with_plot_data
from dkm.selection.pooling import pooled
from dkm.storage.result import Result


class Portrait:
    def __init__(self, result: Result) -> None:
        self.result = result
        self.model = result.fit.model
        self.clusters = result.clusters
        self.k, self.n_features = self.model.centers.shape
        self.whole = pooled(self.clusters, self.model.space.spherical)

    @property
    def is_cube(self) -> bool:
        return self.result.labels is not None and self.result.labels.ndim > 1

    @property
    def objective_name(self) -> str:
        names = {"euclidean": "within-cluster sum of squares", "manhattan": "sum of L1 distances"}
        return names.get(self.model.space.metric, "sum of 1 − similarity")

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
        deviations = np.sqrt(np.where(varying, variances, np.inf))
        return (self.clusters.means - self.whole.means) / deviations

    @cached_property
    def sample(self) -> PlotData | None:
        return with_plot_data(self.result)[0].plot_data

    def sample_wording(self, sample: PlotData) -> str:
        count = len(sample.labels)
        return f"{'all' if count >= self.clusters.counts.sum() else 'a sample of'} {count:,} rows"
