"""Every index that is valid for the metric, for each k."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from dkm.model import Clusters, Model, Sample
from dkm.selection import resampling, summaries
from dkm.selection.catalogue import Curves
from dkm.selection.geometry import nearest_centers
from dkm.selection.pairwise import pairwise_indices
from dkm.selection.radii import MeasuredClusters
from dkm.selection.valleys import find_valleys

ROWS_PER_CLUSTER = 5  # with fewer, on average, a sample says nothing about the clusters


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
        whole = len(sample.rows) >= clusters[0].counts.sum()
        sample = weighty_rows(sample)
        served = sum(whole or k * ROWS_PER_CLUSTER <= len(sample.rows) for k in found.ks)
        if served > 1:
            _add_geometric(found, models[1:served], clusters[1:served], sample)
            _add_refitted(found, sample, metric, seed)
    return found


def weighty_rows(sample: Sample, count: int | None = None) -> Sample:
    """The first rows of a sample that have any weight."""
    kept = np.flatnonzero(sample.weights > 0)[:count]
    return Sample(sample.index[kept], sample.rows[kept], sample.weights[kept])


def _add_exact(found: Measurements, clusters: Sequence[Clusters], metric: str) -> None:
    curves, ks, whole = found.curves, found.ks, clusters[0]
    if metric != "euclidean":
        curves["objective"] = np.array([one.inertia for one in clusters])
    if metric != "manhattan":  # sums of squares are not what its medians minimise
        measured = cast(Sequence[MeasuredClusters], clusters)
        figures = [summaries.variance_indices(one, measured[0]) for one in measured]
        curves |= {name: np.array([one[name] for one in figures]) for name in figures[0]}
        curves["hartigan"] = summaries.hartigan(ks, curves["wcss"], summaries.effective_rows(whole))
    if metric == "euclidean":
        n_features = whole.means.shape[1]
        curves["krzanowski_lai"] = summaries.krzanowski_lai(ks, curves["wcss"], n_features)
    else:
        curves.pop("bic", None)  # both assume clusters that fill all d dimensions
    before, after = summaries.steepness(
        ks, curves["wcss" if metric == "euclidean" else "objective"]
    )
    curves["elbow"], curves["elbow_ratio"] = before - after, before / after
    found.isolation = max(summaries.isolation(one, least_rows=10) for one in clusters)


def _add_geometric(
    found: Measurements, models: Sequence[Model], clusters: Sequence[Clusters], sample: Sample
) -> None:
    labellings = [nearest_centers(sample.rows, model) for model in models]
    curves = pairwise_indices(sample, labellings, models[0].space.metric)
    valleys = [
        find_valleys(sample, labels, one) for labels, one in zip(labellings, clusters, strict=True)
    ]
    curves["separated"] = np.array([one.separated for one in valleys])
    found.add_sampled(curves, 1, len(sample.rows))
    found.has_valleys = any(one.beyond_chance for one in valleys)


def _add_refitted(found: Measurements, sample: Sample, metric: str, seed: int) -> None:
    sample = weighty_rows(sample, resampling.refit_size(found.ks))
    size = len(sample.rows)
    ks = [k for k in found.ks if k <= min(resampling.MAX_K, size // 2)]
    if len(ks) < 2:
        return
    rows, rng = resampling.leading_components(sample), np.random.default_rng(seed)
    gap, error = resampling.gap_statistic(rows, sample.weights, ks, rng)
    # Against noise the gap is evidence under any metric, but its k is the Euclidean one.
    curves = {"lumpiness": gap - gap[0] - 2 * np.hypot(error, error[0])}
    if metric == "euclidean":
        curves |= {"gap": gap, "gap_se": error}
    found.add_sampled(curves, 0, size)
    if metric != "manhattan":  # the refits move centres to means
        agreement = resampling.stability(rows, sample.weights, ks[1:], rng)
        found.add_sampled({"stability": agreement}, 1, size)
