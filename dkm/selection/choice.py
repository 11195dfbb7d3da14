"""From the fits of a sweep to a recommended k."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dkm import engine
from dkm.model import Clusters, Fit, Model, Sample
from dkm.selection.consensus import recommend
from dkm.selection.measure import measure
from dkm.selection.pooling import pooled
from dkm.selection.radii import about_means

_MEDIAN_ROWS = 10_000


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
