"""The centres of whole fields as maps."""

import math

import numpy as np

from dkm.report import drawing
from dkm.report.data import ReportData, percent
from dkm.report.drawing import Panel
from dkm.report.label_map import MapAxis, draw_map, edges_of, stride
from dkm.source import Field
from dkm.storage.attributes import unpack
from dkm.storage.grids import map_axes

MOST_MAPS, MOST_SLICES = 24, 4
MOST_CELLS = 200_000  # in all maps together, so that the report stays small
_COLUMNS = 4


def center_maps(report: ReportData) -> Panel | None:
    if report.model.field is None:
        return None
    units = "as a unit vector" if report.model.space.spherical else "in the data's units"
    caption = f"Each cluster's centre, {units}, with its share of the rows."
    return _panel(report, report.model.field, 0.0, "Centres as maps", caption)


def anomaly_maps(report: ReportData) -> Panel | None:
    """Where a pattern that all rows share, such as the climate, hides how the centres differ."""
    if report.model.field is None or report.k == 1:
        return None
    centers = report.model.cluster_centers
    mean = np.average(centers, axis=0, weights=report.clusters.weights)
    if np.nanmean(mean**2) < np.nanmean((centers - mean) ** 2):
        return None
    caption = "Each centre less their weighted mean: red is above it, and blue is below."
    return _panel(report, report.model.field, mean, "Centres as anomalies", caption)


def _panel(
    report: ReportData, field: Field, origin: np.ndarray | float, title: str, caption: str
) -> Panel:
    dims, shape = list(field.sizes), list(field.sizes.values())
    spanning = map_axes(dims, shape)
    up, across = (_axis(field, dims[axis]) for axis in spanning)
    others = {dim: size for dim, size in field.sizes.items() if dim not in (up.name, across.name)}
    total = math.prod(others.values())
    slices = np.linspace(0, total - 1, min(total, MOST_SLICES)).round().astype(int)
    clusters = report.largest(MOST_MAPS // len(slices))
    step = stride(up.size, across.size, MOST_CELLS // (len(slices) * len(clusters)))
    values = (report.model.cluster_centers[clusters] - origin).reshape(-1, *shape)
    values = np.moveaxis(values, [axis + 1 for axis in spanning], (-2, -1))
    values = values.reshape(len(clusters), total, up.size, across.size)[:, slices, ::step, ::step]

    columns = math.ceil(len(clusters) / (rows := math.ceil(len(clusters) / _COLUMNS)))
    tallness = np.clip((drawing.FULL - 2) / columns * up.size / across.size, 0.8, 3)
    figure = drawing.blank(drawing.FULL, len(slices) * (rows * (tallness + 0.4) + 0.5))
    figure.set_layout_engine("compressed")
    grid = figure.subplots(len(slices) * rows, columns, sharex=True, sharey=True, squeeze=False)
    shares = report.clusters.counts / report.clusters.counts.sum()
    for n, frames in enumerate(grid.reshape(len(slices), -1)):
        colours = _colours(values[:, n], is_anomaly=isinstance(origin, np.ndarray))
        for axes, cluster, plane in zip(frames, clusters, values[:, n], strict=False):
            image = draw_map(axes, plane, up, across, **colours)
            axes.set_facecolor("0.75")
            axes.set_title(f"cluster {cluster}: {percent(shares[cluster])}", size=9)
            axes.label_outer()
        for axes in frames[len(clusters) :]:
            axes.set_axis_off()
        figure.colorbar(image, ax=list(frames), label=_slice_name(field, others, slices[n]))
    applies = {
        caption: True,
        "Grey cells were missing in every row.": np.isnan(values).any(),
        f"One cell in {step} is drawn along each axis.": step > 1,
        f"These are the {len(clusters)} largest clusters.": len(clusters) < report.k,
        f"These are {len(slices)} of {total:,} slices.": len(slices) < total,
    }
    return Panel(title, figure, " ".join(sentence for sentence, true in applies.items() if true))


def _axis(field: Field, dim: str) -> MapAxis:
    size, coordinate = field.sizes[dim], field.coordinates.get(dim)
    edges = edges_of(coordinate.values, coordinate.attrs, size) if coordinate else None
    return MapAxis(dim, size, edges)


def _colours(values: np.ndarray, is_anomaly: bool) -> dict[str, object]:
    """One scale for all clusters. Values on both sides of zero get one that is even about it."""
    known = values[~np.isnan(values)]
    low, high = np.percentile(known, [0.2, 99.8]) if len(known) else (0, 0)
    reach = max(-low, high) or 1
    if is_anomaly or min(-low, high) > reach / 4:
        return {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach}
    return {"cmap": "viridis", "vmin": low, "vmax": high}


def _slice_name(field: Field, others: dict[str, int], number: int) -> str:
    parts = []
    for dim, at in zip(others, np.unravel_index(number, tuple(others.values())), strict=True):
        named = field.coordinates.get(dim)
        parts.append(f"{dim} {unpack(named.values, named.attrs)[at] if named else at}")
    return drawing.literal(", ".join(parts).removeprefix("variable "))
