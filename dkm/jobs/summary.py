"""The summary of a result: what `--json` prints and the attributes hold."""

from typing import Any

import numpy as np

from dkm.model import Clusters, Fit
from dkm.storage.source import Source


def describe_input(source: Source) -> dict[str, Any]:
    return {
        "input": source.description.location,
        "n_features": source.n_features,
        "features": None if source.feature_names is None else list(source.feature_names),
        "left_out": list(source.description.left_out),
        "notes": source.notes(),
    }


def describe_fit(fit: Fit, clusters: Clusters, n_skipped: int) -> dict[str, Any]:
    return {
        "k": len(clusters.counts),
        "n_rows": int(clusters.counts.sum()),
        "n_skipped": int(n_skipped),
        "inertia": float(clusters.inertia),
        "n_iter": int(fit.n_iter),
        "converged": fit.converged,
        "stop_reason": fit.stop_reason,
        "counts": clusters.counts.tolist(),
        "sums_of_squares": sums_of_squares(clusters),
    }


def describe_run(seconds: float, store_reads: float, resumed_from: int | None) -> dict[str, Any]:
    return {"seconds": seconds, "store_reads": float(store_reads), "resumed_from": resumed_from}


def sums_of_squares(clusters: Clusters) -> dict[str, float]:
    """About the means of the final labels, where total = within + between is an identity."""
    # Relative to one of the means, so that data far from the origin loses no digits.
    means = clusters.means - clusters.means[np.argmax(clusters.weights)]
    gaps = means - clusters.weights @ means / clusters.weights.sum()
    within, between = clusters.scatter.sum(), clusters.weights @ np.square(gaps).sum(axis=1)
    return {"total": float(within + between), "within": float(within), "between": float(between)}
