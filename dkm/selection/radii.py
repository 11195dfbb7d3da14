"""Distances to the clusters' means, which are known only once every row has been labelled."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dkm.kernels.sums.costs import add_distances, costs_of
from dkm.model import Clusters, Model
from dkm.passes.assign import labels_under
from dkm.passes.base import RunCache
from dkm.passes.blocks import Block
from dkm.passes.dataset import Dataset
from dkm.passes.labelling import AfterFit

_STEPS = 2.0**60  # in the greatest possible sum, which leaves room in an int64


@dataclass(frozen=True)
class MeasuredClusters(Clusters):
    distances: np.ndarray  # (k,) the sum of Euclidean distances to the mean


@dataclass(frozen=True)
class _Radii(AfterFit[np.ndarray]):
    """Labels rows by `centers`, and sums their distances to `means`."""

    means: np.ndarray
    per_unit: np.ndarray

    merge = staticmethod(operator.add)

    def visit(self, cache: RunCache, state: np.ndarray | None, block: Block) -> np.ndarray:
        sums = np.zeros(len(self.means), np.int64) if state is None else state
        alone = len(self.means) == 1
        labels = (
            np.zeros(len(block), np.int32)
            if alone
            else labels_under(cache, block, self.centers, self.prices)
        )
        squares = costs_of(block.rows, labels, self.means)
        add_distances(squares, labels, block.rows.weights, self.per_unit, sums)
        return sums


def about_means(
    data: Dataset, models: Sequence[Model], clusters: Sequence[Clusters]
) -> list[MeasuredClusters]:
    """The clusters with `distances` measured to their means, in one read for all models."""
    passes = []
    for model, one in zip(models, clusters, strict=True):
        # By Cauchy-Schwarz. The second term covers the means' own rounding.
        greatest = np.sqrt(one.weights * one.scatter.sum(axis=1))
        greatest += one.weights * np.abs(one.means).sum(axis=1) * 2.0**-44
        per_unit = _STEPS / np.maximum(greatest, 1e-280)
        passes.append(
            _Radii(model.centers, means=one.means, per_unit=per_unit, prices=model.prices)
        )
    return [
        MeasuredClusters(**vars(one), distances=sums / each.per_unit)
        for one, each, sums in zip(clusters, passes, data.run_passes(passes), strict=True)
    ]
