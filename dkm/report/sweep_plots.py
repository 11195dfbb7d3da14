"""Plots of a sweep's indices against k. Each gives None where it has nothing to show."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from dkm.report import drawing
from dkm.report.cluster_plots import objective_name
from dkm.report.drawing import Panel
from dkm.storage.result import Result

MOST_MARKERS = 60


def vote(result: Result) -> Panel:
    sweep, ks = _sweep(result)
    figure, axes = drawing.chart("k", "support", height=3.2)
    colours = [drawing.ACCENT if k == sweep["best_k"] else drawing.INK for k in ks]
    support = np.nan_to_num(np.array(sweep["support"], float))
    thickness = max(min(200 / (np.ptp(ks) / np.diff(ks).min(initial=ks[-1]) + 1), 22), 1.5)
    axes.vlines(ks, 0, support, colors=colours, linewidth=thickness)
    axes.set_ylim(0, 1)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _tick_ks(axes, ks)
    caption = "An index gives its votes to its first choice, half as many to its second, and so on."
    return Panel("The vote", figure, caption)


def elbow(result: Result) -> Panel | None:
    metric = result.fit.model.space.metric
    name = "wcss" if metric == "euclidean" else "objective"
    caption = "Past the right k, one more cluster gains little. The dashed line is the vote's k."
    return _curve(result, name, "Elbow", objective_name(metric), caption)


def silhouettes(result: Result) -> Panel | None:
    return _curve(result, "silhouette", "Silhouette", "mean silhouette", "Higher is better.")


def gap(result: Result) -> Panel | None:
    caption = "Higher means tighter clusters than uniform noise would give."
    return _curve(result, "gap", "Gap statistic", "gap", caption)


def _sweep(result: Result) -> tuple[dict[str, Any], list[int]]:
    assert result.sweep is not None
    return result.sweep, [one["k"] for one in result.sweep["results"]]


def _curve(result: Result, name: str, title: str, label: str, caption: str) -> Panel | None:
    sweep, ks = _sweep(result)
    index = sweep["indices"].get(name, {"values": []})
    values = np.array(index["values"], float)
    if np.isnan(values).all():
        return None
    figure, axes = drawing.chart("k", label, height=3.2)
    if "standard_errors" in index:
        errors = np.array(index["standard_errors"], float)
        axes.fill_between(ks, values - errors, values + errors, color=drawing.INK, alpha=0.18, lw=0)
        caption += f" From {index['sample_size']:,} rows; the band is one standard error."
    axes.plot(ks, values, color=drawing.INK, marker="o" if len(ks) <= MOST_MARKERS else None, ms=4)
    if title == "Elbow" and ks[0] == 2:  # or a bend at 2 could not be seen
        ks, start = [1, *ks], [sweep["single_cluster_inertia"], values[0]]
        axes.plot([1, 2], start, color=drawing.INK, linestyle=":", marker="o", ms=4)
    axes.axvline(sweep["best_k"], color=drawing.ACCENT, linestyle="--", linewidth=1.2)
    _tick_ks(axes, ks)
    return Panel(title, figure, caption)


def _tick_ks(axes: Axes, ks: list[int]) -> None:
    margin = max(0.05 * (ks[-1] - ks[0]), 0.6)
    axes.set_xlim(ks[0] - margin, ks[-1] + margin)
    if 20 * np.diff(ks).min(initial=ks[-1]) >= ks[-1] - ks[0] and ks[-1] < 100:
        axes.set_xticks(ks)
    else:
        drawing.count_along_x(axes)
