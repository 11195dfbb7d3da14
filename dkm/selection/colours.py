"""The colour of each cluster, in the report and in a GeoTIFF."""

import matplotlib
import numpy as np

from dkm.selection.geometry import project

DISTINCT_COLOURS = 20


def cluster_colours(centers: np.ndarray) -> np.ndarray:
    """(k, 3) distinct colours for a few clusters; for many, alike colours for nearby centres."""
    k = len(centers)
    if k <= DISTINCT_COLOURS:
        paired = matplotlib.colormaps["tab20"](np.arange(20))[:, :3]
        return np.concatenate([paired[::2], paired[1::2]])[:k]
    (places,) = project(centers, count=3)
    ranks = places.argsort(axis=0).argsort(axis=0) / (k - 1)
    if ranks.shape[1] == 1:
        return matplotlib.colormaps["viridis"](ranks[:, 0])[:, :3]
    # The first axis sets the brightness, and the others the hue.
    mixing = np.array([[0.5, 0.5, 0.5], [0.22, 0.0, -0.3], [-0.2, 0.25, -0.1]])
    return np.clip(0.5 + (ranks - 0.5) @ (1.3 * mixing[: ranks.shape[1]]), 0.03, 0.92)
