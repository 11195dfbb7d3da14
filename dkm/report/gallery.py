"""The plots by name."""

import os
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from dkm.errors import InputError, suggestion
from dkm.report import cluster_plots, sample_plots, sweep_plots
from dkm.report.drawing import STYLE, Panel
from dkm.report.label_map import label_map
from dkm.report.portrait import Portrait
from dkm.storage.result import Result, read_result

Plots = dict[str, Callable[[Portrait], Panel | None]]  # None where there is nothing to show

FIT_PLOTS: Plots = {
    "map": label_map,
    "images": cluster_plots.images,
    "projection": sample_plots.projection,
    "silhouette": sample_plots.silhouette,
    "centers": cluster_plots.centers,
    "sizes": cluster_plots.sizes,
    "convergence": cluster_plots.convergence,
}
SWEEP_PLOTS: Plots = {
    "vote": sweep_plots.vote,
    "elbow": sweep_plots.elbow,
    "silhouette": sweep_plots.silhouettes,
    "gap": sweep_plots.gap,
}


def as_result(subject: Any, k: int | None = None) -> Result:
    """The result behind a path, a fitted `KMeans` or a `Sweep`; with `k`, that of one model."""
    if isinstance(subject, str | os.PathLike):
        return read_result(subject, k)
    if k is not None and hasattr(subject, "model"):
        subject = subject.model(k)
    result = getattr(subject, "result_", subject)
    if not isinstance(result, Result):
        raise InputError("Give a fitted KMeans, a sweep, or the path of a result.")
    if k is not None and k != len(result.fit.model.centers):
        raise InputError(f"This model has {len(result.fit.model.centers)} clusters, not {k}.")
    return result


def plot(subject: Any, name: str, *, k: int | None = None) -> Figure:
    """One of the report's plots, as a Matplotlib figure.

    `subject` is a fitted `KMeans`, a `Sweep` or a result's path. A sweep has "vote", "elbow",
    "silhouette" and "gap", and the plots of its best model, or of the one that `k` names:
    "projection", "silhouette", "centers", "sizes", "convergence", "map" and "images".
    """
    result = as_result(subject, k)
    known = FIT_PLOTS | SWEEP_PLOTS if result.sweep else FIT_PLOTS
    if name not in known:
        names = ", ".join(known)
        raise InputError(f"The plots are {names}, not {name!r}.{suggestion(str(name), known)}")
    with matplotlib.rc_context(STYLE):
        panel = known[name](Portrait(result))
    if panel is None:
        raise InputError(f"The {name} plot does not apply to this result.")
    panel.figure.suptitle(panel.title)
    return panel.figure


def panels(plots: Plots, portrait: Portrait) -> list[Panel]:
    """Those of the plots that apply."""
    with matplotlib.rc_context(STYLE):
        return list(filter(None, (draw(portrait) for draw in plots.values())))
