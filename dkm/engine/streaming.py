"""Update a model with one batch of rows, as if each centre had all its earlier rows behind it."""

import numpy as np

from dkm.engine.describing import describe
from dkm.engine.fitting import fit
from dkm.kernels.base.rows import as_rows, embed
from dkm.model import Clusters, Model, Space
from dkm.passes.dataset import Dataset
from dkm.settings import Settings


def masses_of(clusters: Clusters, space: Space) -> np.ndarray:
    """What stands behind each centre: its weight or, on the sphere, the length of its rows' sum."""
    return clusters.weights * (np.linalg.norm(clusters.means, axis=1) if space.spherical else 1.0)


def partial_fit(
    data: Dataset, settings: Settings, k: int, model: Model | None, weights: np.ndarray | None
) -> tuple[Model, np.ndarray]:
    """The first batch gets a whole fit, and fixes the scaling. Returns the new masses too."""
    if model is None or weights is None:
        model = fit(data, settings, [k])[0].model
        return model, masses_of(describe(data, [model])[0], model.space)

    batch = describe(data, [model])[0]
    masses = weights + batch.weights
    share = np.divide(batch.weights, masses, out=np.zeros(k), where=masses > 0)
    centers = model.centers + share[:, None] * (batch.means - model.centers)
    if model.space.spherical:
        lengths = np.linalg.norm(centers, axis=1)
        centers = np.where(lengths[:, None] > 0, centers, model.centers)
        centers = embed(as_rows(centers, None, Space("cosine")))[:, : data.source.n_features].copy()
        masses *= lengths
    return Model(model.space, centers, model.feature_names), masses
