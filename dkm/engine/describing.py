"""What a model's clusters look like on the data."""

from collections.abc import Sequence

import numpy as np

from dkm.kernels.base.rows import embed
from dkm.kernels.sums.costs import rounded
from dkm.kernels.sums.exact import to_float
from dkm.model import Clusters, Model, Sample
from dkm.passes.blocks import nearest_in
from dkm.passes.dataset import Dataset
from dkm.passes.labelling import ClusterDetails, Describe, Sink, as_distances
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
    pairs = zip(data.run_passes(passes), models, strict=True)
    return [_summarize(data, found, model.centers) for found, model in pairs]


def _describing(data: Dataset, model: Model, sink: Sink | None) -> Describe:
    centers = model.centers
    # Differences from the centres lose least to rounding, but those from zero stay sparse.
    about = np.zeros_like(centers) if data.source.sparse else centers
    count = min(_PROBES, sample_size(data.source, len(centers)))
    some = data.sample.take(slice(count)).rows(data.space)
    squares = embed(some)
    for row, label in zip(squares, nearest_in(data.space, some, centers), strict=True):
        row[:] = (row - centers[label]) ** 2
    rounders = data.summands.profile_rounders(about, squares)
    return Describe(centers, sink, data.rounders, rounders, about)


def _summarize(data: Dataset, found: ClusterDetails, centers: np.ndarray) -> Clusters:
    space, d = data.space, data.source.n_features
    totals, profile = found.totals, found.profile
    sums, squares = rounded(found.sums, data.rounders), rounded(profile.sums, profile.rounders)
    weights = sums[:, -1].copy() if data.source.weighted else totals.counts.astype(float)
    mass = weights[:, None]
    means = np.divide(sums[:, :d], mass, out=centers.copy(), where=mass > 0)
    scatter = means - profile.about[:, :d]  # worked on in place: it is as large as the centres
    scatter *= scatter
    scatter *= -mass
    scatter += squares[:, :d]
    np.maximum(scatter, 0, out=scatter)
    if space.metric == "manhattan":
        objectives = squares[:, -1].copy()
    elif data.source.sparse:
        objectives = (scatter + mass * (means - centers) ** 2).sum(axis=1) * space.cost_scale
    else:
        objectives = squares.sum(axis=1) * space.cost_scale
    nearest = as_distances(space, profile.exemplar_costs)
    return Clusters(
        inertia=to_float(totals.total_cost) * space.cost_scale,
        counts=totals.counts,
        weights=weights,
        objectives=objectives,
        means=means,
        scatter=scatter,
        exemplars=profile.exemplars,
        exemplar_distances=np.where(profile.exemplars < 0, np.nan, nearest),
    )
