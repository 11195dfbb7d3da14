"""Which clusters a report lists, when there are too many to show them all."""

import numpy as np

from dkm.model import Clusters

MOST_LISTED = 1_000  # clusters, or values of k
MANY = 40  # with more clusters, a report shows distributions and extremes
EXTREMES = 8  # of each kind
_ENOUGH_ROWS = 10  # or the tightest would be those of one row


def spreads(clusters: Clusters, metric: str) -> np.ndarray:
    """The mean distance to each centre, as a root mean square if Euclidean. NaN with no rows."""
    costs = clusters.objectives / np.where(clusters.weights > 0, clusters.weights, np.nan)
    return np.sqrt(costs) if metric == "euclidean" else costs


def largest(clusters: Clusters, count: int) -> np.ndarray:
    """The numbers of the largest clusters, largest first."""
    return np.argsort(-clusters.weights, kind="stable")[:count]


def least_rows(clusters: Clusters) -> int:
    """What a cluster needs for its spread to be ranked."""
    return int(np.clip(np.median(clusters.counts), 2, _ENOUGH_ROWS))


def extremes(clusters: Clusters, metric: str) -> dict[str, np.ndarray]:
    spread = spreads(clusters, metric)
    filled = np.flatnonzero(clusters.counts)
    ranked = np.flatnonzero((clusters.counts >= least_rows(clusters)) & ~np.isnan(spread))
    by_spread = ranked[np.argsort(spread[ranked], kind="stable")]
    return {
        "largest": largest(clusters, EXTREMES),
        "smallest": filled[np.argsort(clusters.weights[filled], kind="stable")[:EXTREMES]],
        "tightest": by_spread[:EXTREMES],
        "loosest": by_spread[::-1][:EXTREMES],
    }


def listed(clusters: Clusters, metric: str) -> np.ndarray:
    """Every cluster that a report names, in order of number."""
    named = [largest(clusters, MOST_LISTED), *extremes(clusters, metric).values()]
    return np.unique(np.concatenate(named))
