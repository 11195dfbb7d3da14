"""Plots of a sweep's indices against k."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from dkm.report import drawing
from dkm.report.data import ReportData
from dkm.report.drawing import Panel


def vote(report: ReportData) -> Panel:
    sweep, ks = _sweep(report)
    figure, axes = drawing.chart("k", "support", height=3.2)
    colours = [drawing.ACCENT if k == sweep["best_k"] else drawing.INK for k in ks]
    support = np.nan_to_num(np.array(sweep["support"], float))
    thickness = np.clip(200 / (_steps_across(ks) + 1), 1.5, 22)
    axes.vlines(ks, 0, support, colors=colours, linewidth=thickness)
    axes.set_ylim(0, 1)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _tick_ks(axes, ks)
    caption = "An index gives its votes to its first choice, half as many to its second, and so on."
    return Panel("The vote", figure, caption)


def elbow(report: ReportData) -> Panel | None:
    sweep, ks = _sweep(report)
    name = "wcss" if report.model.space.metric == "euclidean" else "objective"
    caption = "Past the right k, one more cluster gains little. The dashed line is the vote's k."
    panel = _curve(report, name, "Elbow", report.objective_name, caption)
    if panel and ks[0] == 2:  # without k=1, a bend at 2 could not be seen
        (axes,) = panel.figure.axes
        start = [sweep["single_cluster_inertia"], sweep["indices"][name]["values"][0]]
        axes.plot([1, 2], start, linestyle=":", **drawing.line_style(2))
        _tick_ks(axes, [1, *ks])
    return panel


def silhouettes(report: ReportData) -> Panel | None:
    return _curve(report, "silhouette", "Silhouette", "mean silhouette", "Higher is better.")


def gap(report: ReportData) -> Panel | None:
    caption = "Higher means tighter clusters than uniform noise would give."
    return _curve(report, "gap", "Gap statistic", "gap", caption)


def _sweep(report: ReportData) -> tuple[dict[str, Any], list[int]]:
    sweep = report.result.sweep
    assert sweep is not None
    return sweep, [one["k"] for one in sweep["results"]]


def _curve(report: ReportData, name: str, title: str, label: str, caption: str) -> Panel | None:
    sweep, ks = _sweep(report)
    index = sweep["indices"].get(name, {"values": []})
    values = np.array(index["values"], float)
    if np.isnan(values).all():
        return None
    figure, axes = drawing.chart("k", label, height=3.2)
    if "standard_errors" in index:
        errors = np.array(index["standard_errors"], float)
        axes.fill_between(ks, values - errors, values + errors, color=drawing.INK, alpha=0.18, lw=0)
        caption += f" From {index['sample_size']:,} rows; the band is one standard error."
    axes.plot(ks, values, **drawing.line_style(len(ks)))
    axes.axvline(sweep["best_k"], color=drawing.ACCENT, linestyle="--", linewidth=1.2)
    _tick_ks(axes, ks)
    return Panel(title, figure, caption)


def _steps_across(ks: list[int]) -> float:
    """The length of the range, in its shortest steps."""
    return (ks[-1] - ks[0]) / np.diff(ks).min(initial=ks[-1])


def _tick_ks(axes: Axes, ks: list[int]) -> None:
    margin = max(0.05 * (ks[-1] - ks[0]), 0.6)
    axes.set_xlim(ks[0] - margin, ks[-1] + margin)
    if _steps_across(ks) <= 20 and ks[-1] < 100:
        axes.set_xticks(ks)
    else:
        drawing.count_along_x(axes)
