"""Find the leading principal components, in passes over the rows."""

import threading
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dkm.errors import InputError
from dkm.kernels.base.arrays import center_bytes
from dkm.kernels.base.blas import serial_blas
from dkm.kernels.projection import BATCH_ROWS, GROUP
from dkm.model import Preparation
from dkm.passes.covariance import BATCH_BYTES, MOST_ROWS, Covariance, CovarianceTimes, step_for
from dkm.passes.dataset import Dataset
from dkm.passes.prepared import prepared
from dkm.passes.steps import Centring, Projection
from dkm.polling import aside
from dkm.runtime.plan import Demand, Stage
from dkm.settings import Settings
from dkm.source import Source

_SPARE_AXES = 10
_SURVEY_ROWS = 90  # the features' ranges and moments
_MOST_PASSES = 40
_WARM_SHARE, _LEAST_WARM_ROWS = 1 / 8, 4000
_LIMITING_BLAS = threading.Lock()  # the limit holds for the whole process


def axes_at_once(count: int) -> int:
    return -(-(count + _SPARE_AXES) // GROUP) * GROUP


def holds_covariance(d: int, count: int) -> bool:
    return d <= max(1024, 6 * axes_at_once(count))


def with_room(
    demand: Demand, source: Source, preparation: Preparation, pca: int | None, k: int
) -> Demand:
    """Add what rows with all their features take. `k` clusters need their means in those."""
    known = preparation.components
    if not (count := pca if known is None else len(known)):
        return demand
    rows = prepared(source, preparation.unprojected)
    d, axes = rows.n_features, axes_at_once(count)
    row = center_bytes(d)
    means = Stage(3 * k * row, k * (3 + 2 * rows.weighted) * row, merge_copies=False)
    held = (2 * count + axes) * row  # the components, and the kernel's table of them
    stages, seeding = (
        [
            Stage(one.shared + held, one.per_task + BATCH_ROWS * row, one.merge_copies)
            for one in each
        ]
        for each in ((*demand.stages, means), demand.seeding)
    )
    seeding += [Stage(_SURVEY_ROWS * row, _SURVEY_ROWS * row)] * (k > 0)
    if known is None and holds_covariance(d, count):
        seeding.append(Stage(4 * d * row, 3 * d * row + max(d * row, BATCH_BYTES)))
    elif known is None:  # a basis of three sets of axes, their images, and a step's copies
        seeding.append(Stage(12 * axes * row, 3 * axes * row + 2 * BATCH_BYTES))
    cycles = demand.cycles_per_row + rows.row_bytes * axes / 32
    return replace(demand, stages=tuple(stages), seeding=tuple(seeding), cycles_per_row=cycles)


def check_count(count: int, rows: int, d: int) -> None:
    if count > min(rows, d):
        has = f"{d:,} features" if d <= rows else f"{rows:,} rows (n_samples={rows})"
        raise InputError(f"--pca {count} asks for more components than the data's {has}.")


def with_components(data: Dataset, settings: Settings, count: int) -> Preparation:
    """The data's preparation, followed by the scaling and the projection."""
    d = data.source.n_features
    check_count(count, data.n_rows, d)
    mean, deviation = data.statistics.mean_and_deviation(d)
    scaled = replace(
        data.preparation,
        mean=mean,
        deviation=deviation,
        standardize=settings.scale == "standardize",
    )
    data = data.share(min(1.0, MOST_ROWS / data.n_rows))
    # LAPACK's last bits depend on its threads.
    with _LIMITING_BLAS, serial_blas():
        if holds_covariance(d, count):
            variances, axes = _from_covariance(data, mean, scaled.divisors)
        else:
            variances, axes = _by_iterating(data, Centring.of(mean, deviation), scaled, count)
    components, variances = np.array(axes[:, :count].T, order="C"), variances[:count].clip(0)
    components *= np.sign(np.take_along_axis(components, np.abs(components).argmax(1)[:, None], 1))
    found = replace(scaled, components=components, variances=variances)
    if not settings.whiten:
        return found
    # A component with no variance holds only rounding, which must not be blown up.
    steps = step_for(_reach(data, mean)) / scaled.divisors * (deviation > 0)
    error = 1e-14 if holds_covariance(d, count) else 1e-6
    rounding = np.square(components * steps).sum(axis=1) + error * variances[0]
    whitening = np.sqrt(np.where(variances > rounding, variances, variances[0] or 1.0))
    return replace(found, whitening=whitening)


def _reach(data: Dataset, origin: np.ndarray) -> np.ndarray:
    return np.maximum(data.maximum - origin, origin - data.minimum)


def _heaviest(data: Dataset) -> float:
    return float(data.statistics.weight_ranges.maximum[0])


def _falling(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = aside(np.linalg.eigh, matrix)
    return values[::-1], vectors[:, ::-1]


def _from_covariance(
    data: Dataset, mean: np.ndarray, divisors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    asked = Covariance(mean, step_for(_reach(data, mean)), _heaviest(data))
    return _falling(asked.result(*data.run_passes([asked])) / divisors / divisors[:, None])


def _by_iterating(
    data: Dataset, centring: Centring, scaled: Preparation, count: int
) -> tuple[np.ndarray, np.ndarray]:
    d, divisors = len(centring.before), scaled.divisors[:, None]
    steps, reach = (
        step_for(_reach(data, centring.before)),
        _reach(data, centring.before + centring.after),
    )

    def covariance_times(axes: np.ndarray) -> np.ndarray:
        axes = axes / divisors
        units = step_for(reach @ np.abs(axes))
        asked = CovarianceTimes(
            centring, steps, Projection(centring, axes / units), _heaviest(part)
        )
        (found,) = part.run_passes([asked])
        return asked.result(found) * units / divisors

    axes = np.random.default_rng(data.reading.seed).random((d, axes_at_once(count))) - 0.5
    # Small data can afford to be exact. Large data stops with well over 99% of the variance.
    tolerance = float(np.clip(3e-12 * data.n_rows * d, 1e-7, 3e-3))
    warms_up = data.n_rows * _WARM_SHARE > _LEAST_WARM_ROWS
    for part in [data.share(_WARM_SHARE)] * warms_up + [data]:
        enough = tolerance if part is data else 1e-2
        variances, axes = _leading(covariance_times, axes, count, enough)
    return variances, axes


def _leading(
    times: Callable[[np.ndarray], np.ndarray], start: np.ndarray, count: int, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """The leading eigenvalues and eigenvectors, by the block Davidson method with restarts.

    Each pass adds the best axes' residuals to a basis, which is then cut back to its best part.
    """
    width, kept = start.shape[1], 0.0
    basis = aside(np.linalg.qr, start)[0]
    images = times(basis)
    for passes in range(1, _MOST_PASSES + 1):
        small = basis.T @ images
        values, vectors = _falling(small / 2 + small.T / 2)
        basis, images = basis @ vectors[:, : 2 * width], images @ vectors[:, : 2 * width]
        last, kept = kept, values[:count].sum()
        # The longer it has taken, the more of such gains are still to come.
        if (kept - last) * max(1, passes / 3) <= tolerance * kept or passes == _MOST_PASSES:
            break
        new = images[:, :width] - basis[:, :width] * values[:width]
        for _ in range(2):  # once is not enough where a residual is only rounding
            new = aside(np.linalg.qr, new - basis @ (basis.T @ new))[0]
        basis = np.hstack([basis, new])
        images = np.hstack([images, times(new)])
    return values, basis[:, :width]
