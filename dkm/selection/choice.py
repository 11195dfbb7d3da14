"""From the fits of a sweep, by every index that is valid for the metric, to a recommended k."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from dkm import engine
from dkm.kernels.base.random import Numbers, stream, uniform
from dkm.model import Clusters, Fit, Model, Sample
from dkm.selection import ROWS_PER_CLUSTER, exact_indices, resampling
from dkm.selection.consensus import Measurements, as_curves, recommend, shows_groups
from dkm.selection.exact_indices import pooled
from dkm.selection.geometry import MetricSample
from dkm.selection.one_cloud import is_one_cloud
from dkm.selection.plot_data import bounded_labels
from dkm.selection.radii import MeasuredClusters, about_means
from dkm.selection.sample_indices import find_valleys, pairwise_indices

_MEDIAN_ROWS = 10_000
_CLOUD_ROWS = 2_000


@dataclass(frozen=True)
class Candidates:
    """All that the choice needs, so that it can be made without the data."""

    ks: list[int]  # those asked for, rising
    models: list[Model]  # for k=1, asked for or not, and then for the rest
    clusters: list[Clusters]
    sample: Sample
    seed: int

    def choose(self) -> dict[str, Any]:
        """`best_k` and all that speaks for it, as JSON."""
        outcome = recommend(measure(self.models, self.clusters, self.sample, self.seed), self.ks)
        return outcome | {"single_cluster_inertia": float(self.clusters[0].inertia)}


def gather(
    data: engine.Dataset,
    fits: Sequence[Fit],
    clusters: Sequence[Clusters],
    sample: Sample,
    seed: int,
) -> Candidates:
    """Measure whatever takes the data. The fits are in rising order of k."""
    models = [fit.model for fit in fits]
    ks = [len(model.centers) for model in models]
    if ks[0] > 1:  # last for now, so that each fit still finds what its passes have cached
        baseline, whole = _single_cluster(data, clusters[0])
        models, clusters = [*models, baseline], [*clusters, whole]
    if data.space.metric != "manhattan":
        clusters = about_means(data, models, clusters)
    return Candidates(
        ks,
        sorted(models, key=lambda model: len(model.centers)),
        sorted(clusters, key=lambda one: len(one.counts)),
        sample,
        seed,
    )


def _single_cluster(data: engine.Dataset, clusters: Clusters) -> tuple[Model, Clusters]:
    """The baseline that several indices compare with."""
    if data.space.metric == "manhattan":
        drawn = engine.sample(data, _MEDIAN_ROWS)
        median = np.quantile(drawn.rows, 0.5, 0, method="inverted_cdf", weights=drawn.weights)
        model = Model(data.space, median[None])
        return model, engine.describe(data, [model])[0]
    whole = pooled(clusters, data.space.spherical)
    return Model(data.space, whole.means), whole


def measure(
    models: Sequence[Model], clusters: Sequence[Clusters], sample: Sample, seed: int
) -> Measurements:
    """Measure models of rising k. The first has a single cluster, and is the baseline."""
    found = Measurements([len(model.centers) for model in models])
    metric = models[0].space.metric
    if len(sample.rows) >= clusters[0].counts.sum():  # the same rows then get the same advice
        sample, seed = _as_drawn_by(0, sample), 0
    with np.errstate(all="ignore"):
        _add_exact(found, clusters, metric)
        served = _count_served(found.ks, len(sample.rows), clusters[0].counts.sum())
        if served > 1:
            _add_geometric(found, models[1:served], clusters[1:served], sample)
            _add_refitted(found, sample, metric, seed)
        if served > 1 and not shows_groups(found):
            rows, weights = sample.rows[:_CLOUD_ROWS], sample.weights[:_CLOUD_ROWS]
            found.is_one_cloud = is_one_cloud(rows, weights, models[0].space.spherical)
    return found


def _as_drawn_by(seed: int, sample: Sample) -> Sample:
    numbers = Numbers(len(sample.index), 0, np.ascontiguousarray(sample.index))
    order = np.argsort(uniform(stream(seed, "sample"), numbers))
    return Sample(sample.index[order], sample.rows[order], sample.weights[order])


def _count_served(ks: Sequence[int], n_sampled: int, n_rows: int) -> int:
    """How many of the rising ks a sample can judge."""
    return len(ks) if n_sampled >= n_rows else sum(k * ROWS_PER_CLUSTER <= n_sampled for k in ks)


def _add_exact(found: Measurements, clusters: Sequence[Clusters], metric: str) -> None:
    curves, ks = found.curves, found.ks
    if metric != "manhattan":  # sums of squares are not what its medians minimise
        measured = cast(Sequence[MeasuredClusters], clusters)
        curves |= as_curves([exact_indices.variance_indices(one, measured[0]) for one in measured])
        n_rows = exact_indices.effective_rows(clusters[0])
        curves["hartigan"] = exact_indices.hartigan(ks, curves["wcss"], n_rows)
    if metric == "euclidean":
        objectives = curves["wcss"]
        n_features = clusters[0].means.shape[1]
        curves["krzanowski_lai"] = exact_indices.krzanowski_lai(ks, objectives, n_features)
    else:
        objectives = curves["objective"] = np.array([one.inertia for one in clusters])
        curves.pop("bic", None)  # like Krzanowski-Lai, it assumes clusters that fill all dimensions
    before, after = exact_indices.steepness(ks, objectives)
    curves["elbow"] = before - after
    curves["elbow_ratio"] = before / after
    found.isolation = max(exact_indices.isolation(one, least_rows=10) for one in clusters)


def _add_geometric(
    found: Measurements, models: Sequence[Model], clusters: Sequence[Clusters], drawn: Sample
) -> None:
    sample = MetricSample(drawn, models[0].space.metric)
    labellings = [
        bounded_labels(drawn, model) if model.prices else sample.labels_by(model.centers)
        for model in models
    ]
    curves = pairwise_indices(sample, labellings)
    valleys = [
        find_valleys(sample, labels, one) for labels, one in zip(labellings, clusters, strict=True)
    ]
    curves["separated"] = np.array([one.separated for one in valleys])
    found.add_sampled(curves, 1, len(sample))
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
