"""Plots of a fit: of its clusters, and of a sample of its rows."""

import math
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from dkm.model import PlotData
from dkm.report import drawing
from dkm.report.data import ReportData, number
from dkm.report.drawing import Panel
from dkm.selection.colours import DISTINCT_COLOURS

MOST_CLUSTERS = 40
MOST_FEATURES = 30
MOST_WRITTEN = 16  # clusters whose centres fit in the heat map as numbers
IMAGES_IN_A_ROW = 10
MOST_NUMBERED = 50
MOST_BANDS = 30


def convergence(report: ReportData) -> Panel | None:
    objectives = report.result.fit.objectives
    if not len(objectives):
        return None
    figure, axes = drawing.chart("iteration", report.objective_name)
    axes.plot(np.arange(len(objectives)) + 1, objectives, **drawing.line_style(len(objectives)))
    drawing.count_along_x(axes)
    if np.ptp(axes.get_ylim()) > 1e-6 * abs(objectives[0]):
        axes.ticklabel_format(axis="y", useOffset=False)
    fall = 1 - objectives[-1] / objectives[0] if objectives[0] else 0
    caption = f"The objective fell by {number(100 * fall)}% from the first iteration to the last."
    if fall < 1e-12:
        settled = report.result.fit.converged
        caption = "The seeding left little to improve." if settled else "The fit was cut short."
    return Panel("Convergence", figure, caption)


def centers(report: ReportData) -> Panel:
    clusters = report.largest(MOST_CLUSTERS)
    features = _distinctive_features(report.contrasts(clusters))
    contrasts = report.contrasts(clusters)[:, features].T
    reach = float(np.clip(np.abs(contrasts).max(), 0.5, 3))
    figure, axes = _heat_map(contrasts, reach)
    names = [drawing.literal(report.feature_name(feature)) for feature in features]
    axes.set_xticks(range(len(clusters)), map(str, clusters))
    axes.tick_params(axis="x", labelrotation=90 if report.k > 100 else 0)
    axes.set_yticks(range(len(features)), names)

    caption = "Red is above the mean of all rows, and blue is below."
    if report.k <= MOST_WRITTEN:
        _write_values(axes, report, features, np.abs(contrasts) > 0.6 * reach)
        units = "as unit vectors" if report.has_unit_centers else report.units
        caption += f" The numbers are the centres, {units}."
    if len(clusters) < report.k:
        caption += f" These are the {len(clusters)} largest of {report.k:,} clusters."
    if len(features) < report.n_features:
        caption += (
            f" Of {report.n_features:,} features, these {len(features)} set the clusters apart "
            "most."
        )
    return Panel("Centres", figure, caption)


def _heat_map(contrasts: np.ndarray, reach: float) -> tuple[drawing.Plot, Axes]:
    n_features, n_clusters = contrasts.shape
    small = n_clusters <= 6 and n_features <= 8
    height = max(1.1 + 0.24 * n_features, 3.6 if small else 2.4)
    figure, axes = drawing.chart("cluster", "", drawing.HALF if small else drawing.FULL, height)
    cells = axes.pcolormesh(
        range(n_clusters), range(n_features), contrasts, cmap="RdBu_r", vmin=-reach, vmax=reach
    )
    cells.set_rasterized(True)
    axes.invert_yaxis()
    axes.tick_params(length=0, labelsize=9)
    axes.spines[:].set_visible(False)
    figure.colorbar(cells, label="standard deviations", aspect=8 * height, pad=0.02)
    return figure, axes


def _distinctive_features(contrasts: np.ndarray) -> np.ndarray:
    """Each cluster's most unusual feature, then each one's second, until the plot is full."""
    ranked = np.argsort(-np.abs(contrasts), axis=1, kind="stable")[:, :MOST_FEATURES]
    in_turn = list(dict.fromkeys(ranked.T.ravel()))
    return np.sort(in_turn[:MOST_FEATURES])


def _write_values(axes: Axes, report: ReportData, features: np.ndarray, dark: np.ndarray) -> None:
    values = report.model.cluster_centers[:, list(map(report.model.input_feature, features))].T
    steps = np.ptp(values, axis=1)
    for (row, column), value in np.ndenumerate(values):
        # Beside the feature's range, a value this small is noise, and its digits would not fit.
        text = number(0 if abs(value) < 1e-3 * steps[row] else value, steps[row])
        colour = "white" if dark[row, column] else "black"
        axes.text(
            column, row, text, ha="center", va="center", size=8, color=colour, in_layout=False
        )


def images(report: ReportData) -> Panel | None:
    side = report.plot_data.image_side if report.plot_data else None
    if side is None or report.model.field or side**2 != report.model.n_features:
        return None
    clusters = report.largest(MOST_CLUSTERS)
    values = report.model.cluster_centers
    rows = math.ceil(len(clusters) / IMAGES_IN_A_ROW)
    figure = drawing.blank(drawing.FULL, 1.35 * rows)
    for place, cluster in enumerate(clusters, 1):
        axes = figure.add_subplot(rows, IMAGES_IN_A_ROW, place)
        axes.imshow(values[cluster].reshape(side, side), cmap="gray_r", interpolation="none")
        axes.set_title(f"cluster {cluster}", size=9)
        axes.set_axis_off()
    caption = f"The features vary like the pixels of a {side} × {side} image, so are drawn as one."
    if len(clusters) < report.k:
        caption += f" These are the {len(clusters)} largest clusters."
    return Panel("Centres as images", figure, caption)


class _Plane(NamedTuple):
    """The rows and centres in two dimensions."""

    points: np.ndarray
    centers: np.ndarray
    axis_names: tuple[str, str]
    wording: str


def projection(report: ReportData) -> Panel | None:
    drawn = report.plot_data
    if drawn is None:
        return None
    view = {1: _along_the_feature, 2: _on_the_features}.get(report.n_axes, _on_components)
    plane = view(report, drawn)
    colours = report.colours
    figure, axes = drawing.chart(*plane.axis_names, height=4.4)
    area = 18 if len(drawn.labels) < 500 else 7
    x, y = plane.points.T
    axes.scatter(x, y, s=area, c=colours[drawn.labels], lw=0, rasterized=True)
    if report.n_axes == 1:
        axes.locator_params(axis="y", integer=True)
    caption = f"{report.sample_wording(drawn).capitalize()}, {plane.wording}."
    if report.k > DISTINCT_COLOURS:
        caption += " Nearby centres have alike colours."
    if report.k <= MOST_NUMBERED:
        _number_centers(axes, plane.centers, colours)
        caption += " Numbers mark the centres."
    return Panel("Projection", figure, caption)


def _kind(report: ReportData) -> str:
    return "component" if report.is_projected else "feature"


def _along_the_feature(report: ReportData, drawn: PlotData) -> _Plane:
    heights = drawn.labels + np.random.default_rng(0).uniform(-0.3, 0.3, len(drawn.labels))
    points = np.column_stack([drawn.points, heights])
    centers = np.column_stack([drawn.centers, np.arange(report.k)])
    name = drawing.literal(report.axis_name(0))
    return _Plane(points, centers, (name, "cluster"), f"along the one {_kind(report)}")


def _on_the_features(report: ReportData, drawn: PlotData) -> _Plane:
    first, second = (drawing.literal(report.axis_name(axis)) for axis in (0, 1))
    return _Plane(drawn.points, drawn.centers, (first, second), f"on the two {_kind(report)}s")


def _on_components(report: ReportData, drawn: PlotData) -> _Plane:
    first, second = drawn.shares
    names = f"component 1 ({first:.0%} of variance)", f"component 2 ({second:.0%})"
    wording = "on the first two principal components"
    if first + second < 0.8:
        wording += ". Clusters that overlap here may be apart in other directions"
    return _Plane(drawn.points, drawn.centers, names, wording)


def _number_centers(axes: Axes, centers: np.ndarray, colours: np.ndarray) -> None:
    axes.update_datalim(centers)
    axes.autoscale_view()
    for cluster, (x, y) in enumerate(centers):
        badge = {"boxstyle": "circle,pad=0.2", "fc": "white", "ec": colours[cluster]}
        axes.text(x, y, str(cluster), ha="center", va="center", size=9, bbox=badge)


def silhouette(report: ReportData) -> Panel | None:
    drawn = report.plot_data
    if drawn is None or not drawn.has_silhouettes:
        return None
    widths, mean = drawn.silhouettes, drawn.mean_silhouette
    name = "simplified silhouette" if drawn.simplified else "silhouette"
    figure, axes = drawing.chart(name, "cluster", height=4.4)
    if report.k <= MOST_BANDS:
        _stack_bands(axes, widths, drawn.labels, report.colours)
    else:
        _stack_bands(axes, widths, np.zeros_like(drawn.labels), np.array([drawing.INK]))
        axes.set(ylabel="rows, best first", yticks=[])
    axes.set_xlim(min(widths.min() - 0.02, 0), 1)
    axes.axvline(mean, color="black", linestyle="--", linewidth=1)

    caption = (
        "Near 1, a row is far closer to its own cluster than to the next; near 0, it lies between "
        f"two. The dashed line is the mean of {report.sample_wording(drawn)}, {mean:.2f}."
    )
    if drawn.simplified:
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
