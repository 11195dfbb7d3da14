"""Plots with a value for each cluster: bars for a few clusters, and a histogram for many."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, NullFormatter, StrMethodFormatter

from dkm.report import drawing
from dkm.report.data import ReportData, number
from dkm.report.drawing import Panel

BINS = 40


def sizes(report: ReportData) -> Panel:
    counts = report.clusters.counts
    filled = counts[counts > 0]
    figure, axes = _chart(report, filled if report.has_many else counts, "rows")
    if not report.has_many:
        axes.locator_params(axis="y", integer=True)
        if counts.max() > 20 * max(np.median(counts), 1):  # or one cluster would flatten the rest
            axes.set(yscale="log", ylim=(0.7, None), ylabel="rows (log scale)")
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    median = number(float(np.median(filled)))
    caption = f"From {filled.min():,} to {filled.max():,} rows; the median is {median}."
    if report.has_many:
        top = max(1, report.k // 100)
        share = np.partition(counts, -top)[-top:].sum() / counts.sum()
        caption += f" The largest{f' {top:,} have' if top > 1 else ' has'} {share:.1%} of the rows."
    if empty := report.k - len(filled):
        caption += f" Empty clusters: {empty:,}."
    return Panel("Sizes", figure, caption)


def spread(report: ReportData) -> Panel | None:
    measured = report.spreads[(report.clusters.counts > 1) & ~np.isnan(report.spreads)]
    if not len(measured):
        return None
    figure, _ = _chart(report, measured if report.has_many else report.spreads, "spread")
    caption = f"A cluster's spread is {report.spread_wording}. {_range(measured)}"
    if single := int((report.clusters.counts == 1).sum()):
        caption += f" Clusters of one row, which have none: {single:,}."
    return Panel("Spread", figure, caption)


def drift(report: ReportData) -> Panel | None:
    if report.drifts is None:
        return None
    figure, _ = _chart(report, report.drifts, "distance moved")
    farthest = ", ".join(map(str, np.argsort(-report.drifts, kind="stable")[:5]))
    caption = f"How far each centre is from the earlier result's. {_range(report.drifts)}"
    if report.drifts.any():
        caption += f" The clusters that moved most, in order: {farthest}."
    if report.model.space.metric == "euclidean":
        caption += f" The median spread is {number(float(np.nanmedian(report.spreads)))}."
    return Panel("Drift", figure, caption)


def _range(values: np.ndarray) -> str:
    low, median, high = map(number, np.quantile(values, (0, 0.5, 1)).tolist())
    return f"It runs from {low} to {high}; the median is {median}."


def _chart(report: ReportData, values: np.ndarray, name: str) -> tuple[drawing.Plot, Axes]:
    if not report.has_many:
        figure, axes = drawing.chart("cluster", name)
        axes.bar(range(report.k), values, color=report.colours)
        axes.set_xticks(range(0, report.k, 1 if report.k <= 20 else 5))
        return figure, axes
    figure, axes = drawing.chart(name, "clusters")
    low, high = values.min(), values.max()
    is_long = low > 0 and high > max(10 * np.median(values), 50 * low)
    edges = (np.geomspace if is_long else np.linspace)(
        low, high if high > low else low + 1, BINS + 1
    )
    if values.dtype.kind == "i":  # or some bins would span more whole numbers than their neighbours
        step = (high - low) // BINS + 1
        whole = np.unique(edges.round()) if is_long else np.arange(low, high + 1, step)
        edges = np.append(whole, whole[-1] + (1 if is_long else step)) - 0.5
        drawing.count_along_x(axes)
    axes.stairs(np.histogram(values, edges)[0], edges, fill=True, color=drawing.INK)
    if is_long:
        axes.set(xscale="log", xlabel=f"{name} (log scale)")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.locator_params(axis="y", integer=True)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    return figure, axes
