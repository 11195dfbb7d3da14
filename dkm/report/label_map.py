"""A cube's labels as a map."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from dkm.report import drawing
from dkm.report.data import ReportData
from dkm.report.drawing import Panel
from dkm.selection.colours import DISTINCT_COLOURS, cluster_colours
from dkm.storage.arrays import get_array
from dkm.storage.grids import map_axes
from dkm.storage.result import Result

# In all slices together, so that the report stays small. Many colours compress less well than few.
MOST_CELLS, MOST_CELLS_IN_MANY_COLOURS = 600_000, 300_000
MOST_SLICES = 6


class MapAxis(NamedTuple):
    name: str
    size: int
    edges: tuple[float, float] | None


@dataclass(frozen=True)
class _Slices:
    """The planes of a cube that are drawn."""

    up: int  # the axes that span a plane
    across: int
    positions: list[dict[int, int]]  # where each plane is along the other axes
    total: int  # of planes in the cube
    step: int  # between the cells that are drawn

    def read(self, labels: Any, position: dict[int, int]) -> np.ndarray:
        """One plane, as (up, across)."""
        box = tuple(position.get(axis, slice(None, None, self.step)) for axis in range(labels.ndim))
        plane = np.asarray(labels[box])
        return plane if self.up < self.across else plane.T


def label_map(report: ReportData) -> Panel | None:
    if not report.is_cube:
        return None
    result = report.result
    few_colours = report.k <= DISTINCT_COLOURS
    slices = _choose_slices(result, MOST_CELLS if few_colours else MOST_CELLS_IN_MANY_COLOURS)
    planes = [slices.read(result.labels, position) for position in slices.positions]
    colours = cluster_colours(report.model.centers)
    palette = np.round(255 * np.vstack([colours, [1, 1, 1]])).astype(np.uint8)  # -1 is white

    shape = result.labels.shape
    figure = _frames(len(planes), shape[slices.up] / shape[slices.across])
    for axes, position, plane in zip(figure.axes, slices.positions, planes, strict=True):
        draw_map(axes, palette[plane], _axis(result, slices.up), _axis(result, slices.across))
        title = ", ".join(f"{_dim(result, axis)} {at}" for axis, at in position.items())
        axes.set_title(title, size=10)
    if few_colours:
        keys = [Patch(color=colour, label=str(cluster)) for cluster, colour in enumerate(colours)]
        columns = math.ceil(report.k / 10)
        figure.legend(handles=keys, title="cluster", loc="outside right center", ncols=columns)
    return Panel("Map", figure, _caption(slices, planes, few_colours))


def _caption(slices: _Slices, planes: list[np.ndarray], few_colours: bool) -> str:
    applies = {
        "Each cell has its cluster's colour.": True,
        "Nearby centres have alike colours.": not few_colours,
        "White cells were skipped as missing.": any(plane.min() < 0 for plane in planes),
        f"One cell in {slices.step} is drawn along each axis.": slices.step > 1,
        "Slices are counted from 0.": slices.total > 1,
        f"These are {len(planes)} of {slices.total:,}.": slices.total > len(planes),
    }
    return " ".join(sentence for sentence, true in applies.items() if true)


def _choose_slices(result: Result, most_cells: int) -> _Slices:
    shape = result.labels.shape
    up, across = map_axes(result.dims, shape)
    others = {axis: size for axis, size in enumerate(shape) if axis not in (up, across)}
    total = math.prod(others.values())
    positions = []
    for number in np.linspace(0, total - 1, min(total, MOST_SLICES)).round().astype(int):
        position = map(int, np.unravel_index(number, tuple(others.values())))
        positions.append(dict(zip(others, position, strict=True)))
    step = stride(shape[up], shape[across], most_cells // len(positions))
    return _Slices(up, across, positions, total, step)


def stride(height: int, width: int, cells: int) -> int:
    return math.ceil(max(math.sqrt(height * width / cells), max(height, width) / 2_000))


def _dim(result: Result, axis: int) -> str:
    return drawing.literal(result.dims[axis])


def _axis(result: Result, axis: int) -> MapAxis:
    name, size = result.dims[axis], result.labels.shape[axis]
    if result.group is None or name not in result.group:
        return MapAxis(name, size, None)
    array = get_array(result.group, name)
    return MapAxis(name, size, edges_of(array, array.attrs, size))


def edges_of(array: Any, attrs: Any, size: int) -> tuple[float, float] | None:
    """The outer edges of an axis's first and last cells, if its coordinates are evenly spaced."""
    if size < 2 or array.shape != (size,) or array.dtype.kind not in "fiu":
        return None
    positions = np.linspace(0, size - 1, 9).astype(int)
    values: Any = np.asarray(array[positions], float)
    values = values * attrs.get("scale_factor", 1) + attrs.get("add_offset", 0)
    cell = (values[-1] - values[0]) / (size - 1)
    if not np.abs(values[0] + positions * cell - values).max() < abs(cell) / 2:
        return None
    return values[0] - cell / 2, values[-1] + cell / 2


def _frames(count: int, tallness: float) -> drawing.Plot:
    columns = min(count, 2 if count == 4 or tallness < 0.6 else 3)
    rows = math.ceil(count / columns)
    each = np.clip((drawing.FULL - 2) / columns * tallness, 1.2, 7 / rows)
    figure = drawing.blank(drawing.FULL, rows * (each + 0.7) + 0.1)
    figure.set_layout_engine("compressed")
    for position in range(count):
        figure.add_subplot(rows, columns, position + 1)
    return figure


def draw_map(axes: Axes, pixels: np.ndarray, up: MapAxis, across: MapAxis, **colours: Any) -> Any:
    height, width, ys = up.size, across.size, up.edges
    top, bottom = ys or (-0.5, height - 0.5)
    left, right = across.edges or (-0.5, width - 0.5)
    axes.set(xlabel=drawing.literal(across.name), ylabel=drawing.literal(up.name))
    extent = left, right, bottom, top
    image = axes.imshow(pixels, extent=extent, interpolation="none", aspect="auto", **colours)
    axes.set_box_aspect(float(np.clip(height / width, 0.1, 4)))
    axes.set_xlim(min(left, right), max(left, right))
    if ys:  # north is up; without coordinates, the first row is on top, as in any image
        axes.set_ylim(min(ys), max(ys))
    axes.ticklabel_format(style="plain", useOffset=False)
    axes.locator_params(nbins=5)
    axes.tick_params(labelsize=8)
    axes.spines[:].set_visible(True)
    return image
