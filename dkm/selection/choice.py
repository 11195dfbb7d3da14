"""From the fits of a sweep to a recommended k."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dkm import engine
from dkm.model import Clusters, Fit, Model
from dkm.selection import sample_size
from dkm.selection.consensus import recommend
from dkm.selection.measure import measure
from dkm.selection.radii import about_means
from dkm.selection.summaries import pooled


def choose_k(
    data: engine.Dataset,
    fits: Sequence[Fit],
    clusters: Sequence[Clusters],
    seed: int,
    sample_rows: int | None = None,
) -> dict[str, Any]:
    """`best_k` and all that speaks for it, as JSON. The fits are in rising order of k."""
    models, clusters = [fit.model for fit in fits], list(clusters)
    ks = [len(model.centers) for model in models]
    sample = engine.sample(data, sample_rows or sample_size(ks[-1], data.source.n_features))
    if ks[0] > 1:  # last for now, so that each fit still finds what its passes have cached
        model, whole = _single_cluster(data, clusters[0])
        models, clusters = [*models, model], [*clusters, whole]
    if data.space.metric != "manhattan":
        clusters = about_means(data, models, clusters)
    if ks[0] > 1:
        models, clusters = [models[-1], *models[:-1]], [clusters[-1], *clusters[:-1]]
    outcome = recommend(measure(models, clusters, sample, seed), ks)
    return outcome | {"single_cluster_inertia": float(clusters[0].inertia)}


def _single_cluster(data: engine.Dataset, clusters: Clusters) -> tuple[Model, Clusters]:
    """The baseline that several indices compare with."""
    if data.space.metric == "manhattan":
        drawn = engine.sample(data, 10_000)
        median = np.quantile(drawn.rows, 0.5, 0, method="inverted_cdf", weights=drawn.weights)
        model = Model(data.space, median[None])
        return model, engine.describe(data, [model])[0]
    whole = pooled(clusters, data.space.spherical)
    return Model(data.space, whole.means), whole
