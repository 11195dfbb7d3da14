"""Whether the rows thin out between neighbouring centres.

k-means cuts up any cloud, and most indices then praise one cut or another. Only real clusters have
fewer rows halfway between two centres than at either of them.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from dkm.model import Clusters
from dkm.selection.geometry import Cloud

TUBE = 1.5  # the tube's squared radius, over the rows' mean squared distance from its axis
VISIBLE = 1.5  # the depth, in standard errors, at which a valley sets a cluster apart


@dataclass(frozen=True)
class Valleys:
    """Rows counted in three equal lengths of a tube from each centre through its nearest one."""

    ends: np.ndarray  # (k,) around the centre that has fewer
    middle: np.ndarray  # (k,) halfway between them
    distinct: np.ndarray  # (k,) False for the second of two centres that are each other's nearest

    @property
    def scores(self) -> np.ndarray:
        """Each valley's depth, in standard errors."""
        return (self.ends - self.middle) / np.sqrt(np.maximum(self.ends + self.middle, 1))

    @property
    def separated(self) -> int:
        """How many clusters a valley parts from their nearest neighbour."""
        return int((self.scores > VISIBLE).sum())

    @property
    def beyond_chance(self) -> bool:
        """One deep valley, or many fair ones. Centres seek out chance dips: each is worth one."""
        scores = self.scores[self.distinct]
        return bool(scores.max() > 5 or (scores - 1).sum() > 3 * np.sqrt(len(scores)))


def find_valleys(cloud: Cloud, labels: np.ndarray, clusters: Clusters) -> Valleys:
    """Count the cloud's rows between the means of two or more clusters."""
    own = np.arange(len(clusters.means))
    apart = cdist(clusters.means, clusters.means, "sqeuclidean")
    np.fill_diagonal(apart, np.inf)
    neighbour = apart.argmin(axis=1)
    length = apart.min(axis=1, keepdims=True)  # squared, like `squares`, `across` and `radius`

    squares = _squares_to_means(cloud, labels, clusters)
    along = (squares - squares[neighbour] + length) / (2 * length)  # 0 here, 1 at the neighbour
    across = squares - np.square(along) * length

    members = (labels == own[:, None]) | (labels == neighbour[:, None])
    radius = TUBE * (across * members).sum(axis=1) / np.maximum(members.sum(axis=1), 1)
    inside = across <= radius[:, None] + 1e-9 * length  # rows on a line are off it by rounding
    # Scaled so that a count's variance is the count itself, as it is without weights.
    weights = cloud.weights * cloud.weights.sum() / np.square(cloud.weights).sum()
    near, middle, far = (
        np.einsum("ij,j->i", inside & (np.abs(along - place) < 1 / 6), weights)
        for place in (0, 0.5, 1)
    )
    mutual = neighbour[neighbour] == own
    return Valleys(np.minimum(near, far), middle, distinct=~mutual | (own < neighbour))


def _squares_to_means(cloud: Cloud, labels: np.ndarray, clusters: Clusters) -> np.ndarray:
    """The (k, rows) squared distances, with each row left out of its own cluster's mean.

    A row pulls that mean towards it, which would dig false valleys in small, wide tables.
    """
    squares = cloud.squares_to(clusters.means)
    total = clusters.weights[labels]
    others = np.maximum(total - cloud.weights, total / 2)
    squares[labels, np.arange(len(cloud))] *= np.square(total / others)
    return squares
