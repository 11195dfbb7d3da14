"""Plots of a fit that cover all its rows."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import StrMethodFormatter

from dkm.report import drawing
from dkm.report.drawing import Panel
from dkm.report.portrait import Portrait
from dkm.report.words import number

MOST_CLUSTERS = 40
MOST_FEATURES = 30
MOST_WRITTEN = 16  # clusters whose centres fit in the heat map as numbers
IMAGES_IN_A_ROW = 10


def convergence(portrait: Portrait) -> Panel | None:
    objectives = portrait.result.fit.objectives
    if not len(objectives):
        return None
    figure, axes = drawing.chart("iteration", portrait.objective_name)
    axes.plot(np.arange(len(objectives)) + 1, objectives, **drawing.line_style(len(objectives)))
    drawing.count_along_x(axes)
    if np.ptp(axes.get_ylim()) > 1e-6 * abs(objectives[0]):
        axes.ticklabel_format(axis="y", useOffset=False)
    fall = 1 - objectives[-1] / objectives[0] if objectives[0] else 0
    caption = f"The objective fell by {number(100 * fall)}% from the first iteration to the last."
    if fall < 1e-12:
        settled = portrait.result.fit.converged
        caption = "The seeding left little to improve." if settled else "The fit was cut short."
    return Panel("Convergence", figure, caption)


def sizes(portrait: Portrait) -> Panel:
    counts = portrait.clusters.counts
    if portrait.k <= MOST_CLUSTERS:
        figure, axes = drawing.chart("cluster", "rows")
        axes.bar(range(portrait.k), counts, color=drawing.cluster_colours(portrait))
        axes.set_xticks(range(0, portrait.k, 1 if portrait.k <= 20 else 5))
    else:
        figure, axes = drawing.chart("clusters, from largest to smallest", "rows")
        axes.stairs(np.sort(counts)[::-1], fill=True, color=drawing.INK)
    axes.locator_params(axis="y", integer=True)
    if counts.max() > 20 * max(np.median(counts), 1):  # or one cluster would flatten the rest
        axes.set(yscale="log", ylim=(0.7, None), ylabel="rows (log scale)")
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    median = number(float(np.median(counts)))
    caption = f"From {counts.min():,} to {counts.max():,} rows; the median is {median}."
    return Panel("Sizes", figure, caption)


def centers(portrait: Portrait) -> Panel:
    clusters = portrait.largest(MOST_CLUSTERS)
    features = _telling_features(portrait.contrasts[clusters])
    contrasts = portrait.contrasts[np.ix_(clusters, features)].T
    reach = float(np.clip(np.abs(contrasts).max(), 0.5, 3))
    figure, axes = _heat_map(contrasts, reach)
    names = [drawing.literal(portrait.feature_name(feature)) for feature in features]
    axes.set_xticks(range(len(clusters)), map(str, clusters))
    axes.tick_params(axis="x", labelrotation=90 if portrait.k > 100 else 0)
    axes.set_yticks(range(len(features)), names)

    caption = "Red is above the mean of all rows, and blue is below."
    if portrait.k <= MOST_WRITTEN:
        _write_values(axes, portrait, features, np.abs(contrasts) > 0.6 * reach)
        units = "as unit vectors" if portrait.model.space.spherical else "in the data's units"
        caption += f" The numbers are the centres, {units}."
    if len(clusters) < portrait.k:
        caption += f" These are the {len(clusters)} largest of {portrait.k:,} clusters."
    if len(features) < portrait.n_features:
        caption += (
            f" Of {portrait.n_features:,} features, these {len(features)} set the clusters apart "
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


def _telling_features(contrasts: np.ndarray) -> np.ndarray:
    """Each cluster's most unusual feature, then each one's second, until the plot is full."""
    ranked = np.argsort(-np.abs(contrasts), axis=1, kind="stable")[:, :MOST_FEATURES]
    in_turn = list(dict.fromkeys(ranked.T.ravel()))
    return np.sort(in_turn[:MOST_FEATURES])


def _write_values(axes: Axes, portrait: Portrait, features: np.ndarray, dark: np.ndarray) -> None:
    values = portrait.model.cluster_centers[:, features].T
    steps = np.ptp(values, axis=1)
    for (row, column), value in np.ndenumerate(values):
        # Beside the feature's range, a value this small is noise, and its digits would not fit.
        text = number(0 if abs(value) < 1e-3 * steps[row] else value, steps[row])
        colour = "white" if dark[row, column] else "black"
        axes.text(
            column, row, text, ha="center", va="center", size=8, color=colour, in_layout=False
        )


def images(portrait: Portrait) -> Panel | None:
    side = portrait.sample.image_side if portrait.sample else None
    if side is None:
        return None
    clusters = portrait.largest(MOST_CLUSTERS)
    values = portrait.model.cluster_centers
    rows = math.ceil(len(clusters) / IMAGES_IN_A_ROW)
    figure = drawing.blank(drawing.FULL, 1.35 * rows)
    for place, cluster in enumerate(clusters, 1):
        axes = figure.add_subplot(rows, IMAGES_IN_A_ROW, place)
        axes.imshow(values[cluster].reshape(side, side), cmap="gray_r", interpolation="none")
        axes.set_title(f"cluster {cluster}", size=9)
        axes.set_axis_off()
    caption = f"The features vary like the pixels of a {side} × {side} image, so are drawn as one."
    if len(clusters) < portrait.k:
        caption += f" These are the {len(clusters)} largest clusters."
    return Panel("Centres as images", figure, caption)
