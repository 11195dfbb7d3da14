"""What a model's clusters look like on the data."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dkm.kernels.exact import to_float
from dkm.kernels.measures import rounded
from dkm.kernels.rows import padded
from dkm.model import Clusters, Model, Sample
from dkm.passes.dataset import Dataset
from dkm.passes.grids import profile_grid
from dkm.passes.labelling import Census, Label, Sink, as_distances


def sample(data: Dataset, count: int) -> Sample:
    """Up to `count` of the rows that the first pass drew."""
    picks = data.sample.take(slice(count))
    return Sample(
        picks.index, picks.as_centers(data.space)[:, : data.source.n_features], picks.weights
    )


def describe(
    data: Dataset,
    models: Sequence[Model],
    sinks: Sequence[Sink | None] | None = None,
    *,
    to_means: bool = False,
) -> list[Clusters]:
    """Label the rows by each model, in one read.

    `Clusters.distances` are to the centres. `to_means` asks for those to the means of the final
    labels, which takes a second read if any run stopped before the two were the same.
    """
    pairs = zip(models, sinks or [None] * len(models), strict=True)
    censuses = data.run_passes(
        [_profiling(data, model, sink, model.centers) for model, sink in pairs]
    )
    clusters = [
        _summarize(data, census, model.centers)
        for model, census in zip(models, censuses, strict=True)
    ]
    apart = [
        i
        for i, model in enumerate(models)
        if to_means and (clusters[i].means != model.centers).any()
    ]
    passes = [_profiling(data, models[i], None, clusters[i].means) for i in apart]
    for i, census in zip(apart, data.run_passes(passes) if passes else [], strict=True):
        clusters[i] = replace(
            clusters[i], distances=_summarize(data, census, clusters[i].means).distances
        )
    return clusters


def _profiling(data: Dataset, model: Model, sink: Sink | None, about: np.ndarray) -> Label:
    centers, about = padded(model.centers), padded(about)
    grids = data.grid, profile_grid(data.facts, data.space, np.vstack([centers, about]))
    return Label(centers, sink, grids=grids, profile_about=about)


def _summarize(data: Dataset, census: Census, about: np.ndarray) -> Clusters:
    assert census.sums is not None and census.profile is not None
    space, d, profile = data.space, data.source.n_features, census.profile
    sums, squares = rounded(census.sums, data.grid), rounded(profile.sums, profile.grid)
    width = len(data.facts.ranges.minimum)
    weights = sums[:, width].copy() if data.source.weighted else census.counts.astype(float)
    means = np.divide(sums[:, :d], weights[:, None], out=about.copy(), where=weights[:, None] > 0)
    return Clusters(
        inertia=to_float(census.total_cost) * space.cost_scale,
        counts=census.counts,
        weights=weights,
        objectives=squares[:, width] * space.cost_scale,
        distances=squares[:, width + 1].copy(),
        means=means,
        scatter=(squares[:, :d] - weights[:, None] * (means - about) ** 2).clip(0),
        exemplars=profile.exemplars,
        exemplar_distances=np.where(
            profile.exemplars < 0, np.nan, as_distances(space, profile.exemplar_costs)
        ),
    )
