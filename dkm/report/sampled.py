"""A result's sample of rows, as its model sees them."""

from functools import cached_property

import numpy as np

from dkm.model import Model, Sample
from dkm.selection import ROWS_PER_CLUSTER
from dkm.selection.geometry import Cloud
from dkm.selection.pairwise import Tally, silhouettes


class SampledRows(Cloud):
    def __init__(self, sample: Sample, model: Model, n_rows: int) -> None:
        super().__init__(sample, model.space.metric)
        self._centers = model.centers
        self._is_whole = len(self) >= n_rows

    @property
    def wording(self) -> str:
        return f"all {len(self):,} rows" if self._is_whole else f"a sample of {len(self):,} rows"

    @cached_property
    def labels(self) -> np.ndarray:
        return self.labels_by(self._centers)

    @property
    def has_silhouettes(self) -> bool:
        return bool(self.labels.min() < self.labels.max())

    @property
    def is_thin(self) -> bool:
        """With too few rows in each cluster, silhouettes are simplified: they use the centres."""
        return not self._is_whole and len(self) < ROWS_PER_CLUSTER * len(self._centers)

    @cached_property
    def silhouettes(self) -> np.ndarray:
        if not self.is_thin:
            return silhouettes(Tally.of(self.pair_distances(), self.labels, self.weights))
        two_least = np.full((2, len(self)), np.inf)
        for _, costs in self.costs_in_blocks(self._centers):
            two_least = np.partition(np.vstack([two_least, costs]), 1, axis=0)[:2]
        own, other = np.sqrt(two_least) if self.metric == "euclidean" else two_least
        return 1 - own / np.where(other > 0, other, np.inf)

    @property
    def mean_silhouette(self) -> float:
        return float(np.average(self.silhouettes, weights=self.weights))
