"""The area of each class, for the summary of a projected image or of its tiles."""

import math
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np

from dkm.errors import InputError
from dkm.source import InputDescription, Source
from dkm.storage.grids import Grid, grid_of

MOST_DISTORTION = 0.05

Summary = dict[str, Any]


def area_adder(source: Source) -> Callable[[Summary], Summary]:
    """Gives a summary "areas" in square metres, or a note on why a projected input has none."""
    size = _cell_area(source)
    if size is None:
        return lambda summary: summary
    if isinstance(size, str):
        note = f"No areas are given, since {size}."
        return lambda summary: summary | {"notes": [*summary["notes"], note]}
    return lambda summary: summary | {"areas": [count * size for count in summary["counts"]]}


def _cell_area(source: Source) -> float | str | None:
    """Or the reason why a projected input has none."""
    sizes, distortion, last = set(), 0.0, None
    for description, shape in _images(source):
        grid = _projected_grid(description, shape)
        if grid is None or grid.transform is None:
            return None
        _, a, b, _, c, d = grid.transform
        sizes.add(abs(a * d - b * c) * grid.crs.axis_info[0].unit_conversion_factor ** 2)
        if last is None or last[0] is not grid.crs:
            import pyproj

            try:
                last = grid.crs, pyproj.Proj(grid.crs)
            except pyproj.exceptions.ProjError:
                return "PROJ cannot compute this projection"
        distortion = max(distortion, _distortion(grid, last[1]))
    if not math.isclose(min(sizes), max(sizes), rel_tol=1e-6):
        return "the files' cells differ in size"
    if distortion > MOST_DISTORTION:
        return f"the projection distorts them by up to {distortion:.0%}"
    return float(min(sizes))


def _images(source: Source) -> Iterator[tuple[InputDescription, tuple[int, ...]]]:
    files = source.description.files
    if files is None or files.describe is None or len(source.shape) > 1:
        yield source.description, source.shape
    else:
        yield from ((files.describe(n), s) for n, s in enumerate(files.shapes) if math.prod(s))


def _projected_grid(description: InputDescription, shape: tuple[int, ...]) -> Grid | None:
    if description.grid_mapping is None or find_spec("pyproj") is None:
        return None
    try:
        grid = grid_of(description, shape)
    except InputError:
        return None
    is_one_image = grid.height * grid.width == math.prod(shape)  # or a place counts once a date
    return grid if is_one_image and grid.crs is not None and grid.crs.is_projected else None


def _distortion(grid: Grid, projection: Any) -> float:
    """How far areas on the map are from those on the ground, at nine points of the image."""
    assert grid.transform is not None
    left, a, b, top, c, d = grid.transform
    rows, columns = np.mgrid[0 : grid.height : 3j, 0 : grid.width : 3j].reshape(2, -1)
    places = projection(left + a * columns + b * rows, top + c * columns + d * rows, inverse=True)
    scales = projection.get_factors(*places).areal_scale
    return float(np.abs(scales[np.isfinite(scales)] - 1).max(initial=0))
