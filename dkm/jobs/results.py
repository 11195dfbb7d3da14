"""Build a `Result`, and its summary: what `--json` prints and the attributes hold."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dkm.algorithms.size_bounds import size_bounds
from dkm.jobs import CENTERS_SUFFIXES, names_a_file
from dkm.jobs.areas import area_adder
from dkm.jobs.identity import settings_record
from dkm.model import Clusters, Fit, Model, Preparation, Sample
from dkm.selection.exact_indices import scatter_between
from dkm.selection.units import units_cautions
from dkm.settings import Settings
from dkm.source import Source
from dkm.storage.result import Result

if TYPE_CHECKING:  # `dkm convert` must not wait for the kernels
    from dkm.engine import Dataset

_COST = ("seconds", "store_reads", "scratch_reads", "resumed_from")


def build_results(
    data: "Dataset",
    fits: Sequence[Fit],
    clusters: Sequence[Clusters],
    sample: Sample,
    given: Settings,
    started: float,
    *,
    start: np.ndarray | None = None,
    resumed_from: int | None = None,
) -> list[Result]:
    """A result for each of the fits that shared `data`.

    `given` are the settings as the user gave them, and `start` the centres that their `init` names.
    """
    from dkm.engine.gaps import describe_gaps

    cost = describe_cost(
        time.perf_counter() - started, data.store_reads, data.scratch_reads, resumed_from
    )
    shared = (
        describe_input(
            data.input,
            describe_gaps(data.input, data.preparation, data.runner.gaps, data.n_skipped),
        )
        | cost
    )
    from_result = names_a_file(given.init) and not given.init.lower().endswith(CENTERS_SUFFIXES)
    results, with_areas = [], area_adder(data.input)
    for fit, found in zip(fits, clusters, strict=True):
        if found.unprojected is not None and fit.model.means is None:
            fit = replace(fit, model=replace(fit.model, means=found.unprojected))
        found = replace(found, unprojected=None)
        summary = with_areas(_describe_fit(fit, found, data.n_skipped) | shared)
        if given.bounds_sizes:
            summary["sizes"] = _describe_sizes(fit, found, given)
        is_grid, is_counts = len(data.input.shape) > 1, data.input.sparse
        summary["cautions"] = [] if is_counts else units_cautions(fit.model, found, is_grid)
        if from_result and start is not None:
            summary["drift"] = _drift(start, fit.model)
        results.append(Result(fit, found, summary, settings_record(given), sample))
    return results


def given_result(model: Model, settings: Settings) -> Result:
    """That of centres from elsewhere, which have no rows."""
    k, d = model.centers.shape
    zeros, no_rows = np.zeros(k), np.empty((k, 0))
    counts, scatter = np.zeros(k, np.int64), np.zeros((k, d))
    clusters = Clusters(
        0.0, counts, zeros, zeros, model.centers, scatter, no_rows.astype(np.int64), no_rows
    )
    fit, names = Fit(model, 0, "given", np.empty(0)), model.feature_names
    summary = {
        "k": k,
        "n_rows": 0,
        "n_skipped": 0,
        "inertia": 0.0,
        "n_iter": 0,
        "converged": fit.converged,
        "stop_reason": fit.stop_reason,
        "counts": counts.tolist(),
        "input": None,
        "n_features": model.n_features,
        "features": names and list(names),
    }
    return Result(fit, clusters, summary, settings_record(settings))


def describe_input(source: Source, gaps: dict[str, Any] | None = None) -> dict[str, Any]:
    """`gaps` is what a pass found of missing values."""
    names, notes, gaps = source.feature_names, source.notes(), gaps or {"notes": []}
    if (field := source.description.field) and len(field.sizes) > 1:  # too many cells to list
        grid = ", ".join(f"{dim}: {size:,}" for dim, size in field.sizes.items())
        names, notes = None, [f"Each row is a field on ({grid}).", *notes]
    return {
        "input": source.description.location,
        **({"n_files": len(files.paths)} if (files := source.description.files) else {}),
        "n_features": source.n_features,
        "features": None if names is None else list(names),
        "left_out": list(source.description.left_out),
        **gaps,
        "notes": notes + gaps["notes"],
    }


def _describe_fit(fit: Fit, clusters: Clusters, n_skipped: int) -> dict[str, Any]:
    # About the means of the final labels, where total = within + between is an identity.
    within, between = float(clusters.scatter.sum()), float(scatter_between(clusters).sum())
    return {
        "k": len(clusters.counts),
        "n_rows": int(clusters.counts.sum()),
        "n_skipped": int(n_skipped),
        "inertia": float(clusters.inertia),
        "n_iter": int(fit.n_iter),
        "converged": fit.converged,
        "stop_reason": fit.stop_reason,
        "counts": clusters.counts.tolist(),
        "sums_of_squares": {"total": within + between, "within": within, "between": between},
        **_describe_components(fit.model.preparation),
    }


def _describe_sizes(fit: Fit, clusters: Clusters, settings: Settings) -> dict[str, Any]:
    counts, inertia = clusters.counts, float(clusters.inertia)
    bounds = size_bounds(settings, int(counts.sum()), len(counts))
    unbounded = inertia if fit.unbounded_inertia is None else fit.unbounded_inertia
    return {
        "smallest": int(counts.min()),
        "largest": int(counts.max()),
        "size_min": bounds.least,
        "size_max": bounds.most,
        "binding": fit.model.prices is not None,
        "unbounded_inertia": unbounded,
        "cost": inertia - unbounded,
    }


def _describe_components(preparation: Preparation) -> dict[str, Any]:
    if preparation.variances is None:
        return {}
    variances, explained = preparation.variances.tolist(), float(preparation.variance_shares.sum())
    return {"components": {"variances": variances, "explained": min(explained, 1.0)}}


def describe_cost(
    seconds: float, store_reads: float, scratch_reads: float, resumed_from: int | None
) -> dict[str, Any]:
    return dict(zip(_COST, (seconds, store_reads, scratch_reads, resumed_from), strict=True))


def describe_sweep(choice: dict[str, Any], results: Sequence[Result]) -> dict[str, Any]:
    """The fits of a sweep share their reads, so each of their summaries has the whole cost."""
    cost = {key: results[0].summary[key] for key in _COST}
    summaries = [result.summary for result in results]
    # Only a k that is large enough can show that a wide column has clusters far apart along it.
    of_all = min((summary["cautions"] for summary in summaries), key=len)
    return choice | cost | {"cautions": of_all + choice["cautions"], "results": summaries}


def _drift(start: np.ndarray, model: Model) -> dict[str, Any]:
    """Each centre's Euclidean distance from its start, in scaled units where the fit has them."""
    moves = model.cluster_centers - start
    moves = moves if model.preparation.used is None else moves[:, model.preparation.used]
    if model.space.scale is not None and not model.space.spherical:
        moves = moves / model.space.scale
    if model.preparation.standardize:
        moves = moves / model.preparation.divisors
    lengths = np.linalg.norm(moves, axis=1)
    return {
        "max": float(lengths.max()),
        "mean": float(lengths.mean()),
        "clusters": lengths.tolist(),
    }
