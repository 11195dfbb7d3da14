"""Every index that is valid for the metric, for each k."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from dkm.model import Clusters, Model, Sample
from dkm.selection import ROWS_PER_CLUSTER, resampling, summaries
from dkm.selection.catalogue import Curves, as_curves
from dkm.selection.geometry import Cloud
from dkm.selection.pairwise import pairwise_indices
from dkm.selection.radii import MeasuredClusters
from dkm.selection.valleys import find_valleys


@dataclass
class Measurements:
    ks: list[int]  # rising from 1
    curves: Curves = field(default_factory=dict)  # NaN where an index is undefined
    sample_sizes: dict[str, int] = field(default_factory=dict)  # of the sampled indices
    has_valleys: bool | None = None  # None if every k is too large for the sample
    isolation: float = 0.0

    def add_sampled(self, curves: Curves, first: int, sample_size: int) -> None:
        """Add curves that start at position `first` in `ks`, and may stop short of the end."""
        for name, values in curves.items():
            self.curves[name] = np.full(len(self.ks), np.nan)
            self.curves[name][first : first + len(values)] = values
            self.sample_sizes[name] = sample_size


def measure(
    models: Sequence[Model], clusters: Sequence[Clusters], sample: Sample, seed: int
) -> Measurements:
    """Measure models of rising k. The first has a single cluster, and is the baseline."""
    found = Measurements([len(model.centers) for model in models])
    metric = models[0].space.metric
    with np.errstate(all="ignore"):
        _add_exact(found, clusters, metric)
        served = _count_served(found.ks, len(sample.rows), clusters[0].counts.sum())
        if served > 1:
            _add_geometric(found, models[1:served], clusters[1:served], Cloud(sample, metric))
            _add_refitted(found, sample, metric, seed)
    return found


def _count_served(ks: Sequence[int], n_sampled: int, n_rows: int) -> int:
    """How many of the rising ks a sample can judge."""
    return len(ks) if n_sampled >= n_rows else sum(k * ROWS_PER_CLUSTER <= n_sampled for k in ks)


def _add_exact(found: Measurements, clusters: Sequence[Clusters], metric: str) -> None:
    curves, ks = found.curves, found.ks
    if metric != "manhattan":  # sums of squares are not what its medians minimise
        measured = cast(Sequence[MeasuredClusters], clusters)
        curves |= as_curves([summaries.variance_indices(one, measured[0]) for one in measured])
        n_rows = summaries.effective_rows(clusters[0])
        curves["hartigan"] = summaries.hartigan(ks, curves["wcss"], n_rows)
    if metric == "euclidean":
        objectives = curves["wcss"]
        n_features = clusters[0].means.shape[1]
        curves["krzanowski_lai"] = summaries.krzanowski_lai(ks, objectives, n_features)
    else:
        objectives = curves["objective"] = np.array([one.inertia for one in clusters])
        curves.pop("bic", None)  # like Krzanowski-Lai, it assumes clusters that fill all dimensions
    before, after = summaries.steepness(ks, objectives)
    curves["elbow"] = before - after
    curves["elbow_ratio"] = before / after
    found.isolation = max(summaries.isolation(one, least_rows=10) for one in clusters)


def _add_geometric(
    found: Measurements, models: Sequence[Model], clusters: Sequence[Clusters], cloud: Cloud
) -> None:
    labellings = [cloud.labels_by(model.centers) for model in models]
    curves = pairwise_indices(cloud, labellings)
    valleys = [
        find_valleys(cloud, labels, one) for labels, one in zip(labellings, clusters, strict=True)
    ]
    curves["separated"] = np.array([one.separated for one in valleys])
    found.add_sampled(curves, 1, len(cloud))
    found.has_valleys = any(one.beyond_chance for one in valleys)


def _add_refitted(found: Measurements, sample: Sample, metric: str, seed: int) -> None:
    size = min(resampling.refit_size(found.ks), len(sample.rows))
    ks = [k for k in found.ks if k <= min(resampling.MAX_K, size // 2)]
    if len(ks) < 2:
        return
    weights = sample.weights[:size]
    rows = resampling.leading_components(sample.rows[:size], weights)
    rng = np.random.default_rng(seed)
    gap, error = resampling.gap_statistic(rows, weights, ks, rng)
    # Against noise the gap is evidence under any metric, but its k is the Euclidean one.
    curves = {"lumpiness": gap - gap[0] - 2 * np.hypot(error, error[0])}
    if metric == "euclidean":
        curves |= {"gap": gap, "gap_se": error}
    found.add_sampled(curves, 0, size)
    if metric != "manhattan":  # the refits move centres to means
        agreement = resampling.stability(rows, weights, ks[1:], rng)
        found.add_sampled({"stability": agreement}, 1, size)
