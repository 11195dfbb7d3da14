"""What a model's clusters look like on the data."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dkm.kernels.base.rows import embed
from dkm.kernels.nearest.finder import Finder
from dkm.kernels.sums.costs import rounded
from dkm.kernels.sums.exact import to_float
from dkm.model import Clusters, Model, Sample
from dkm.passes.base import laid_out
from dkm.passes.blocks import nearest_in
from dkm.passes.dataset import Dataset
from dkm.passes.feature_means import FeatureSums
from dkm.passes.labelling import ClusterDetails, Describe, Sink, as_distances
from dkm.passes.steps import unprojected
from dkm.passes.sums import cluster_runs
from dkm.seeding.base import sample_size

_PROBES = 32  # rows that show how fine the sums of squares must be


def sample(data: Dataset, count: int) -> Sample:
    """Up to `count` of the rows that the first pass drew."""
    drawn = data.sample.take(slice(count))
    rows = np.ascontiguousarray(drawn.as_centers(data.space))
    return Sample(drawn.index, rows, drawn.weights)


def describe(
    data: Dataset, models: Sequence[Model], sinks: Sequence[Sink | None] | None = None
) -> list[Clusters]:
    """Label the rows by each model, all in one read."""
    sinks = sinks or [None] * len(models)
    passes = [_describing(data, *pair) for pair in zip(models, sinks, strict=True)]
    if data.unprojected and all(model.preparation.components is not None for model in models):
        return _with_unprojected(data, passes, data.unprojected.rounders)
    found = data.run_passes(passes)
    return [_summarize(data, found.pop(0), each) for each in passes]


def _with_unprojected(
    data: Dataset, passes: list[Describe], rounders: np.ndarray
) -> list[Clusters]:
    """The read of the rows before their projection also shows that the input has not changed."""
    data = replace(data, reading=replace(data.reading, from_input=False, with_unprojected=True))
    found = data.run_passes(
        [*passes, *(FeatureSums(each.centers, rounders, each.prices) for each in passes)]
    )
    clusters = [_summarize(data, found.pop(0), each) for each in passes]
    means = (
        found.pop(0).means(unprojected(each.centers, data.preparation), False) for each in passes
    )
    return [
        replace(one, unprojected=np.array(own)) for one, own in zip(clusters, means, strict=True)
    ]


def _describing(data: Dataset, model: Model, sink: Sink | None) -> Describe:
    centers = laid_out(model.centers)
    # Differences from the centres lose least to rounding, but those from zero stay sparse.
    about = np.zeros_like(centers[:1]) if data.source.sparse else centers
    count = min(_PROBES, sample_size(data.source, len(centers)))
    some = data.sample.take(slice(count)).rows(data.space)
    squares = embed(some)
    for row, label in zip(squares, nearest_in(data.space, some, Finder(centers)), strict=True):
        row[:] = (row - centers[label]) ** 2
    rounders = data.summands.profile_rounders(about, squares)
    return Describe(
        centers, sink, data.rounders, rounders, not data.source.sparse, prices=model.prices
    )


def _summarize(data: Dataset, found: ClusterDetails, asked: Describe) -> Clusters:
    space, totals, (k, d) = data.space, found.totals, asked.centers.shape
    weights, objectives = totals.counts.astype(float), np.empty(k)
    means, scatter = np.array(asked.centers), np.empty((k, d))
    for run in cluster_runs(k, d):
        sums = rounded(found.sums[run], data.rounders)
        squares = rounded(found.squares[run], asked.profile_rounders)
        if data.source.weighted:
            weights[run] = sums[:, -1]
        mass = weights[run, None]
        np.divide(sums[:, :d], mass, out=means[run], where=mass > 0)
        offsets = means[run] - asked.centers[run]
        excess = np.square(offsets if asked.about_centers else means[run]) * mass
        scatter[run] = np.maximum(squares[:, :d] - excess, 0)
        if space.metric == "manhattan":
            objectives[run] = squares[:, -1]
        else:
            parts = squares if asked.about_centers else scatter[run] + mass * offsets**2
            objectives[run] = parts.sum(axis=1) * space.cost_scale
    nearest = as_distances(space, found.exemplar_costs)
    return Clusters(
        inertia=to_float(totals.total_cost) * space.cost_scale,
        counts=totals.counts,
        weights=weights,
        objectives=objectives,
        means=means,
        scatter=scatter,
        exemplars=found.exemplars,
        exemplar_distances=np.where(found.exemplars < 0, np.nan, nearest),
    )
