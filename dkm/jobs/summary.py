"""The summary of a result: what `--json` prints and the attributes hold."""

from typing import Any

from dkm.model import Clusters, Fit
from dkm.selection.pooling import scatter_between
from dkm.source import Source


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


def describe_sweep(choice: dict[str, Any], results: list[dict[str, Any]]) -> dict[str, Any]:
    """The fits of a sweep share one run, so each of their summaries has its cost."""
    run = {key: results[0][key] for key in ("seconds", "store_reads", "resumed_from")}
    return choice | run | {"results": results}


def sums_of_squares(clusters: Clusters) -> dict[str, float]:
    """About the means of the final labels, where total = within + between is an identity."""
    within, between = float(clusters.scatter.sum()), float(scatter_between(clusters).sum())
    return {"total": within + between, "within": within, "between": between}
