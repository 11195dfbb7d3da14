"""Reduce a sample of rows to what the plots draw, so that a result need not keep the rows."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dkm.kernels.base.random import Numbers
from dkm.kernels.base.rows import Rows, as_rows
from dkm.kernels.distance_matrix import fill_distance_matrix
from dkm.kernels.nearest.finder import Finder
from dkm.kernels.nearest.priced import priced_labels
from dkm.kernels.sums.costs import costs_of
from dkm.model import Model, PlotData, Sample, Space
from dkm.passes.blocks import nearest_in
from dkm.selection import ROWS_PER_CLUSTER, plot_rows
from dkm.selection.geometry import project
from dkm.selection.sample_indices import silhouettes
from dkm.storage.result import Result

_AT_ONCE = 128  # points measured at a time, so that memory grows with neither k nor the pairs
_SCREENED = 16_384  # centres at a time: several times the most rows
_CELLS = 256  # along each axis of the projection: a cell is smaller than a drawn point


def with_plot_data(*results: Result) -> list[Result]:
    """The results with plot data in place of the sample, which they all share."""
    sample, models = results[0].sample, [result.fit.model for result in results]
    if sample is None or len(sample.rows) < 2:
        return [replace(result, sample=None) for result in results]
    count = max(2, plot_rows(max(len(model.centers) for model in models), sample.rows.shape[1]))
    rows, weights = sample.rows[:count], sample.weights[:count]
    points, shares, centers = _projected(rows, models)
    order = np.lexsort(points.T)  # the order of the draw would tell which row each point is
    points, rows, weights = points[order], rows[order], weights[order]

    labels, widths = map(list, zip(*(_by_centers(rows, model) for model in models), strict=True))
    drawn = Sample(sample.index[:count][order], rows, weights)
    for n, model in enumerate(models):
        if model.prices:
            labels[n], widths[n] = _with_bounds(drawn, model, labels[n], widths[n])
    whole = len(rows) >= results[0].clusters.counts.sum()
    thin = [not whole and len(rows) < ROWS_PER_CLUSTER * len(model.centers) for model in models]
    exact = [n for n, one in enumerate(labels) if not thin[n] and one.min() < one.max()]
    found = _by_pairs(rows, weights, models[0].space, [labels[n] for n in exact])
    for n, one in zip(exact, found, strict=True):
        widths[n] = one
    side = _image_side(rows)
    data = [
        PlotData(own, points, at, shares, width, float(np.average(width, 0, weights)), few, side)
        for own, at, width, few in zip(labels, centers, widths, thin, strict=True)
    ]
    pairs = zip(results, data, strict=True)
    return [replace(result, sample=None, plot_data=one) for result, one in pairs]


def _projected(
    rows: np.ndarray, models: list[Model]
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """The rows on a plane, each axis's share of the variance, and each model's centres there."""
    if rows.shape[1] <= 2:
        centers = [model.space.to_data_units(model.centers) for model in models]
        return _coarse(models[0].space.to_data_units(rows)), np.ones(rows.shape[1]), centers
    slices = [some for model in models for some in _slices(model.centers)]
    points, *parts = project(rows, *slices, count=2)
    shares = points.var(axis=0) / (rows.var(axis=0).sum() or 1)
    ends = np.cumsum([len(model.centers) for model in models])
    return _coarse(points), shares, np.split(np.concatenate(parts), ends[:-1])


def _coarse(points: np.ndarray) -> np.ndarray:
    """The middle of each point's cell. Exact points would give away rows that lie in a plane."""
    steps = np.ptp(points, axis=0) / _CELLS
    with np.errstate(all="ignore"):
        return np.where(steps > 0, (np.floor(points / steps) + 0.5) * steps, points)


def _slices(points: np.ndarray) -> list[np.ndarray]:
    return np.split(points, range(_AT_ONCE, len(points), _AT_ONCE))


def _measured(rows: np.ndarray, space: Space) -> Rows:
    return as_rows(rows, None, Space("cosine" if space.spherical else "euclidean"))


def _distances(rows: np.ndarray, points: np.ndarray, space: Space) -> Iterator[np.ndarray]:
    """From every row to each slice of the points. All are scaled already."""
    measured = _measured(rows, space)
    for some in _slices(points):
        distances = np.empty((len(rows), len(some)))
        fill_distance_matrix(measured, some, space.metric == "manhattan", distances)
        yield distances


def _nearest_among(rows: np.ndarray, model: Model, clusters: np.ndarray) -> np.ndarray:
    """Those of the clusters that are the nearest to some row."""
    while True:
        parts = np.split(clusters, range(_SCREENED, len(clusters), _SCREENED))
        measured, space = _measured(rows, model.space), model.space
        found = [part[nearest_in(space, measured, Finder(model.centers[part]))] for part in parts]
        clusters = np.unique(found)
        if len(parts) == 1:
            return clusters


def _by_centers(rows: np.ndarray, model: Model) -> tuple[np.ndarray, np.ndarray]:
    """Each row's nearest centre, and its simplified silhouette."""
    near, centers = np.arange(len(model.centers)), model.centers
    if len(near) > 4 * len(rows):
        # A row's runner-up is another row's nearest centre, or else its nearest of the others.
        owners = _nearest_among(rows, model, near)
        near = np.union1d(owners, _nearest_among(rows, model, np.delete(near, owners)))
        centers = centers[near]
    labels, least = np.zeros(len(rows), np.int32), np.full((len(rows), 2), np.inf)
    for number, distances in enumerate(_distances(rows, centers, model.space)):
        nearer = distances.min(axis=1) < least[:, 0]
        labels[nearer] = number * _AT_ONCE + distances.argmin(axis=1)[nearer]
        least = np.partition(np.hstack([least, distances]), 1, axis=1)[:, :2]
    own, other = least.T
    return near[labels].astype(np.int32), 1 - own / np.where(other > 0, other, np.inf)


def bounded_labels(sample: Sample, model: Model) -> np.ndarray:
    """Those that the fit gave these rows, where its size bounds bind."""
    assert model.prices is not None
    rows = as_rows(np.ascontiguousarray(sample.rows), sample.weights)
    return priced_labels(rows, Numbers(rows.n, 0, sample.index.copy()), model.centers, model.prices)


def _with_bounds(
    sample: Sample, model: Model, nearest: np.ndarray, widths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`_by_centers`, where some rows are not in the nearest centre's cluster."""
    labels, rows = bounded_labels(sample, model), as_rows(sample.rows)
    own, least = (costs_of(rows, each, model.centers) for each in (labels, nearest))
    ratios = np.divide(least, own, out=np.ones(rows.n), where=own > 0)
    ratios = ratios if model.space.spherical else np.sqrt(ratios)
    return labels, np.where(labels == nearest, widths, ratios - 1)


def _by_pairs(
    rows: np.ndarray, weights: np.ndarray, space: Space, labellings: list[np.ndarray]
) -> np.ndarray:
    """Each row's silhouette under each labelling."""
    widths = np.empty((len(labellings), len(rows)))
    groups = []
    for labels in labellings:
        order = np.argsort(labels, kind="stable")
        own = np.unique(labels, return_inverse=True)[1]
        starts = np.flatnonzero(np.diff(own[order], prepend=-1))
        groups.append((order, starts, own, np.bincount(own, weights)))
    for number, distances in enumerate(_distances(rows, rows, space) if groups else ()):
        here = slice(number * _AT_ONCE, (number + 1) * _AT_ONCE)
        distances *= weights[:, None]
        for width, (order, starts, own, sizes) in zip(widths, groups, strict=True):
            sums = np.add.reduceat(distances[order], starts)
            width[here] = silhouettes(sums, sizes, own[here], weights[here])
    return widths


def _image_side(rows: np.ndarray) -> int | None:
    """The side of a square in which each feature resembles the one below it, as pixels do."""
    side = math.isqrt(rows.shape[1])
    if side < 8 or side**2 != rows.shape[1]:
        return None
    centred = rows - rows.mean(axis=0)
    alone, below, across = (
        np.einsum("ij,ij->", centred[:, lag:], centred[:, : side**2 - lag])
        for lag in (0, side, side // 2)
    )
    # In a spectrum, features half a side apart would be the more alike.
    return side if below > max(0.4 * alone, across) else None
