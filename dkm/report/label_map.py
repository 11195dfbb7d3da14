"""A cube's labels as a map."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from dkm.report import drawing
from dkm.report.drawing import Panel
from dkm.report.portrait import Portrait
from dkm.report.words import is_cube, shortened
from dkm.storage.result import Result, get_array

# In all slices together, so that the report stays small. Many colours compress less well than few.
MOST_CELLS, MOST_CELLS_IN_MANY_COLOURS = 600_000, 300_000
MOST_SLICES = 6
_UPWARDS = ("y", "lat", "latitude", "northing", "rlat")
_ACROSS = ("x", "lon", "longitude", "easting", "rlon")


def label_map(portrait: Portrait) -> Panel | None:
    if not is_cube(portrait):
        return None
    result = portrait.result
    shape, (up, across) = result.labels.shape, _map_axes(result)
    others = [axis for axis in range(len(shape)) if axis not in (up, across)]
    total = math.prod(shape[axis] for axis in others)
    chosen = np.linspace(0, total - 1, min(total, MOST_SLICES)).round().astype(int)
    cells = MOST_CELLS if portrait.k <= drawing.DISTINCT_COLOURS else MOST_CELLS_IN_MANY_COLOURS
    step = _stride(shape[up], shape[across], cells // len(chosen))
    ys, xs = _coordinate(result, up), _coordinate(result, across)

    colours = drawing.cluster_colours(portrait)
    palette = np.round(255 * np.vstack([colours, [1, 1, 1]])).astype(np.uint8)  # -1 is white
    figure, grid = _frames(len(chosen), shape[up] / shape[across])
    skipped = False
    for axes, number in zip(grid, chosen, strict=True):
        places = np.unravel_index(number, [shape[axis] for axis in others] or [1])
        fixed = dict(zip(others, map(int, places), strict=False))
        box = tuple(fixed.get(axis, slice(None, None, step)) for axis in range(len(shape)))
        labels = np.asarray(result.labels[box])
        skipped |= bool(labels.min() < 0)
        _draw(axes, palette[labels if up < across else labels.T], xs, ys, shape[across], shape[up])
        axes.set(xlabel=_dim(result, across), ylabel=_dim(result, up))
        axes.set_title(", ".join(f"{_dim(result, a)} {at}" for a, at in fixed.items()), size=10)

    caption = "Each cell has its cluster's colour."
    if portrait.k <= drawing.DISTINCT_COLOURS:
        keys = [Patch(color=colour, label=str(cluster)) for cluster, colour in enumerate(colours)]
        columns = math.ceil(portrait.k / 10)
        figure.legend(handles=keys, title="cluster", loc="outside right center", ncols=columns)
    else:
        caption += " Nearby centres have alike colours."
    caption += " White cells were skipped as missing." * skipped
    caption += f" One cell in {step} is drawn along each axis." * (step > 1)
    caption += " Slices are counted from 0." * (total > 1)
    caption += f" These are {len(chosen)} of {total:,}." * (total > len(chosen))
    return Panel("Map", figure, caption)


def _map_axes(result: Result) -> tuple[int, int]:
    """The axes that are named like a map's, or else the last two that have any length."""
    names = [dim.lower() for dim in result.dims]
    up, across = ([i for i, n in enumerate(names) if n in known] for known in (_UPWARDS, _ACROSS))
    if up and across:
        return up[0], across[0]
    axes = sorted(range(result.labels.ndim), key=lambda axis: result.labels.shape[axis] > 1)
    return min(axes[-2:]), max(axes[-2:])


def _stride(height: int, width: int, cells: int) -> int:
    return math.ceil(max(math.sqrt(height * width / cells), max(height, width) / 2_000))


def _dim(result: Result, axis: int) -> str:
    return drawing.literal(shortened(result.dims[axis]))


def _coordinate(result: Result, axis: int) -> tuple[float, float] | None:
    """The outer edges of an axis's first and last cells, if its coordinates are evenly spaced."""
    name, size = result.dims[axis], result.labels.shape[axis]
    if result.group is None or size < 2 or name not in result.group:
        return None
    array = get_array(result.group, name)
    if array.shape != (size,) or array.dtype.kind not in "fiu":
        return None
    places = np.linspace(0, size - 1, 9).astype(int)
    values: Any = np.asarray(array.oindex[places], float)
    values = values * array.attrs.get("scale_factor", 1) + array.attrs.get("add_offset", 0)
    cell = (values[-1] - values[0]) / (size - 1)
    if not np.abs(values[0] + places * cell - values).max() < abs(cell) / 2:
        return None
    return values[0] - cell / 2, values[-1] + cell / 2


def _frames(count: int, tallness: float) -> tuple[drawing.Plot, list[Axes]]:
    columns = min(count, 2 if count == 4 or tallness < 0.6 else 3)
    rows = math.ceil(count / columns)
    each = np.clip((drawing.FULL - 2) / columns * tallness, 1.2, 7 / rows)
    figure = drawing.blank(drawing.FULL, rows * (each + 0.7) + 0.1)
    figure.set_layout_engine("compressed")
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def _draw(
    axes: Axes,
    pixels: np.ndarray,
    xs: tuple[float, float] | None,
    ys: tuple[float, float] | None,
    width: int,
    height: int,
) -> None:
    (left, right), (top, bottom) = xs or (-0.5, width - 0.5), ys or (-0.5, height - 0.5)
    axes.imshow(pixels, extent=(left, right, bottom, top), interpolation="none", aspect="auto")
    axes.set_box_aspect(float(np.clip(height / width, 0.1, 4)))
    axes.set_xlim(min(left, right), max(left, right))
    if ys:  # north is up; without coordinates, the first row is on top, as in any image
        axes.set_ylim(min(ys), max(ys))
    axes.ticklabel_format(style="plain", useOffset=False)
    axes.locator_params(nbins=5)
    axes.tick_params(labelsize=8)
    axes.spines[:].set_visible(True)
