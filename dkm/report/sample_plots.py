"""Plots of a fit's sample of rows."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from dkm.model import PlotData
from dkm.report import drawing
from dkm.report.drawing import Panel
from dkm.report.portrait import Portrait

MOST_NUMBERED = 50
MOST_BANDS = 30


class _Plane(NamedTuple):
    """The rows and centres in two dimensions."""

    points: np.ndarray
    centers: np.ndarray
    axis_names: tuple[str, str]
    wording: str


def projection(portrait: Portrait) -> Panel | None:
    sample = portrait.sample
    if sample is None:
        return None
    view = {1: _along_the_feature, 2: _on_the_features}.get(portrait.n_features, _on_components)
    plane = view(portrait, sample)
    colours = drawing.cluster_colours(portrait)
    figure, axes = drawing.chart(*plane.axis_names, height=4.4)
    area = 18 if len(sample.labels) < 500 else 7
    x, y = plane.points.T
    axes.scatter(x, y, s=area, c=colours[sample.labels], lw=0, rasterized=True)
    if portrait.n_features == 1:
        axes.locator_params(axis="y", integer=True)
    caption = f"{portrait.sample_wording(sample).capitalize()}, {plane.wording}."
    if portrait.k > drawing.DISTINCT_COLOURS:
        caption += " Nearby centres have alike colours."
    if portrait.k <= MOST_NUMBERED:
        _number_centers(axes, plane.centers, colours)
        caption += " Numbers mark the centres."
    return Panel("Projection", figure, caption)


def _along_the_feature(portrait: Portrait, sample: PlotData) -> _Plane:
    heights = sample.labels + np.random.default_rng(0).uniform(-0.3, 0.3, len(sample.labels))
    points = np.column_stack([sample.points, heights])
    centers = np.column_stack([sample.centers, np.arange(portrait.k)])
    name = drawing.literal(portrait.feature_name(0))
    return _Plane(points, centers, (name, "cluster"), "along the one feature")


def _on_the_features(portrait: Portrait, sample: PlotData) -> _Plane:
    first, second = (drawing.literal(portrait.feature_name(feature)) for feature in (0, 1))
    return _Plane(sample.points, sample.centers, (first, second), "on the two features")


def _on_components(portrait: Portrait, sample: PlotData) -> _Plane:
    first, second = sample.shares
    names = f"component 1 ({first:.0%} of variance)", f"component 2 ({second:.0%})"
    wording = "on the first two principal components"
    if first + second < 0.8:
        wording += ". Clusters that overlap here may be apart in other directions"
    return _Plane(sample.points, sample.centers, names, wording)


def _number_centers(axes: Axes, centers: np.ndarray, colours: np.ndarray) -> None:
    axes.update_datalim(centers)
    axes.autoscale_view()
    for cluster, (x, y) in enumerate(centers):
        badge = {"boxstyle": "circle,pad=0.2", "fc": "white", "ec": colours[cluster]}
        axes.text(x, y, str(cluster), ha="center", va="center", size=9, bbox=badge)


def silhouette(portrait: Portrait) -> Panel | None:
    sample = portrait.sample
    if sample is None or not sample.has_silhouettes:
        return None
    widths, mean = sample.silhouettes, sample.mean_silhouette
    name = "simplified silhouette" if sample.simplified else "silhouette"
    figure, axes = drawing.chart(name, "cluster", height=4.4)
    if portrait.k <= MOST_BANDS:
        _stack_bands(axes, widths, sample.labels, drawing.cluster_colours(portrait))
    else:
        _stack_bands(axes, widths, np.zeros_like(sample.labels), np.array([drawing.INK]))
        axes.set(ylabel="rows, best first", yticks=[])
    axes.set_xlim(min(widths.min() - 0.02, 0), 1)
    axes.axvline(mean, color="black", linestyle="--", linewidth=1)

    caption = (
        "Near 1, a row is far closer to its own cluster than to the next; near 0, it lies between "
        f"two. The dashed line is the mean of {portrait.sample_wording(sample)}, {mean:.2f}."
    )
    if sample.simplified:
        caption += " The sample has few rows in each cluster, so distances are to the centres."
    return Panel("Silhouettes", figure, caption)


def _stack_bands(axes: Axes, widths: np.ndarray, labels: np.ndarray, colours: np.ndarray) -> None:
    """A numbered band for each cluster, from the top down."""
    clusters = np.unique(labels)
    middles = []
    top = 0.0
    for cluster in clusters:
        band = np.sort(widths[labels == cluster])[::-1]
        room = max(len(band), len(widths) / 32) + len(widths) / 100  # enough for its number
        edges = top + (room - len(band)) / 2 + np.arange(len(band) + 1)
        axes.stairs(band, edges, orientation="horizontal", fill=True, color=colours[cluster])
        middles.append(top + room / 2)
        top += room
    axes.set_yticks(middles, map(str, clusters), size=9)
    axes.set_ylim(top, 0)
