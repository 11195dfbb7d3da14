"""Plots of a fit's sample of rows. Each gives None where it has nothing to show."""

import numpy as np

from dkm.report import drawing
from dkm.report.drawing import Panel
from dkm.report.portrait import Portrait

MOST_NUMBERED = 50
MOST_BANDS = 30


def projection(portrait: Portrait) -> Panel | None:
    if portrait.sample is None:
        return None
    points, centers, names, view = _plane(portrait, portrait.sample.rows)
    colours = drawing.cluster_colours(portrait)
    figure, axes = drawing.chart(*names, height=4.4)
    area = 18 if len(points) < 500 else 7
    x, y = points.T
    axes.scatter(x, y, s=area, c=colours[portrait.sample_labels], lw=0, rasterized=True)
    if portrait.n_features == 1:
        axes.locator_params(axis="y", integer=True)
    caption = f"{portrait.sample_wording.capitalize()}, {view}."
    if portrait.k > drawing.DISTINCT_COLOURS:
        caption += " Nearby centres have alike colours."
    if portrait.k <= MOST_NUMBERED:
        axes.update_datalim(centers)
        axes.autoscale_view()
        for cluster, (x, y) in enumerate(centers):
            badge = {"boxstyle": "circle,pad=0.2", "fc": "white", "ec": colours[cluster]}
            axes.text(x, y, str(cluster), ha="center", va="center", size=9, bbox=badge)
        caption += " Numbers mark the centres."
    return Panel("Projection", figure, caption)


def _plane(
    portrait: Portrait, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, tuple[str, str], str]:
    """The rows and centres in two dimensions, the axes' names, and what view this is."""
    model = portrait.model
    if portrait.n_features > 2:
        points, centers = portrait.project(rows, model.centers, count=2)
        first, second = points.var(axis=0) / (rows.var(axis=0).sum() or 1)
        names = f"component 1 ({first:.0%} of variance)", f"component 2 ({second:.0%})"
        view = "on the first two principal components"
        if first + second < 0.8:
            view += ". Clusters that overlap here may be apart in other directions"
        return points, centers, names, view
    points, centers = model.space.to_data_units(rows), model.cluster_centers
    name = drawing.literal(portrait.feature_name(0))
    if portrait.n_features == 2:
        names = name, drawing.literal(portrait.feature_name(1))
        return points, centers, names, "on the two features"
    heights = portrait.sample_labels + np.random.default_rng(0).uniform(-0.3, 0.3, len(points))
    return (
        np.column_stack([points, heights]),
        np.column_stack([centers, np.arange(portrait.k)]),
        (name, "cluster"),
        "along the one feature",
    )


def silhouette(portrait: Portrait) -> Panel | None:
    widths, mean = portrait.silhouettes, portrait.silhouette
    if widths is None or mean is None:
        return None
    banded = portrait.k <= MOST_BANDS
    name = "simplified silhouette" if portrait.silhouette_is_simplified else "silhouette"
    figure, axes = drawing.chart(name, "cluster" if banded else "rows, best first", height=4.4)
    groups = portrait.sample_labels if banded else np.zeros(len(widths), int)
    colours = drawing.cluster_colours(portrait) if banded else [drawing.INK]
    top, ticks = 0.0, {}
    for group in np.unique(groups):
        band = np.sort(widths[groups == group])[::-1]
        room = max(len(band), len(widths) / 32) + len(widths) / 100  # enough for its number
        edges = top + (room - len(band)) / 2 + np.arange(len(band) + 1)
        axes.stairs(band, edges, orientation="horizontal", fill=True, color=colours[group])
        ticks[top + room / 2], top = str(group), top + room
    axes.set(xlim=(min(widths.min() - 0.02, 0), 1), ylim=(top, 0), yticks=[])
    if banded:
        axes.set_yticks(list(ticks), ticks.values(), size=9)
    axes.axvline(mean, color="black", linestyle="--", linewidth=1)

    caption = (
        "Near 1, a row is far closer to its own cluster than to the next; near 0, it lies between "
        f"two. The dashed line is the mean of {portrait.sample_wording}, {mean:.2f}."
    )
    if portrait.silhouette_is_simplified:
        caption += " The sample has few rows in each cluster, so distances are to the centres."
    return Panel("Silhouettes", figure, caption)
