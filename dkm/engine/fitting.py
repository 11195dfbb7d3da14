"""Seed, refine and iterate. All values of k and all restarts go in step, and share their reads."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from dkm.algorithms.lloyd import lloyd
from dkm.algorithms.medians import k_medians
from dkm.algorithms.sequential import sequential
from dkm.algorithms.state import RunState, SavedState, Stopping
from dkm.engine.bounding import within_bounds
from dkm.engine.describing import describe
from dkm.engine.opening import restarts, searches
from dkm.errors import InputError
from dkm.kernels.base.rows import as_rows, embed
from dkm.kernels.inspection import LARGEST, NOT_ZERO, flag_rows
from dkm.model import (
    AS_READ,
    Checkpoint,
    Clusters,
    Fit,
    Model,
    Preparation,
    Prices,
    Progress,
    Space,
)
from dkm.passes.base import Run, laid_out
from dkm.passes.dataset import Dataset
from dkm.passes.labelling import Label
from dkm.passes.steps import projected
from dkm.seeding.base import Seeding
from dkm.seeding.forgy import distinct_rows, forgy, random_partition
from dkm.seeding.plusplus import parallel, plusplus
from dkm.seeding.search import REFINING, refining_shares, search
from dkm.settings import Settings
from dkm.values import Starts

SEEDINGS = {
    "auto": search,
    "forgy": forgy,
    "random-partition": random_partition,
    "k-means++": plusplus,
    "k-means||": parallel,
}


def fit(
    data: Dataset,
    settings: Settings,
    ks: Sequence[int],
    *,
    resume: Checkpoint | None = None,
    observe: Callable[[Progress], None] | None = None,
) -> list[Fit]:
    """The best restart for each k."""
    saved = SavedState(dict(resume or {}))
    seeded = partial(_report, saved, observe, "seeding")
    iterated = partial(_report, saved, observe, "iterating")
    training = _training_rows(data, settings.sample)
    seedings = [
        Seeding(training, k, restart, saved.section(f"k{k}_{restart}"))
        for k in ks
        for restart in range(restarts(settings))
    ]
    starts = training.run_together([_seed(seeding, settings) for seeding in seedings], seeded)
    if searches(settings):
        starts = _refine(training, seedings, starts, seeded)

    data, training = data.seeded(), training.seeded()
    stopping = Stopping(settings.max_iter, settings.tol)
    states = [
        RunState(start, stopping, seeding.saved)
        for start, seeding in zip(starts, seedings, strict=True)
    ]
    algorithm = _algorithm(data, settings.algorithm)
    training.run_together([algorithm(training, state) for state in states], iterated)
    if settings.bounds_sizes:
        ends = within_bounds(data, training, settings, states, iterated)
        return [_as_fit(data, *end) for end in ends]
    return [_as_fit(data, state) for state in _best_restarts(data, states, restarts(settings))]


def _algorithm(data: Dataset, name: str) -> Callable[..., Run[None]]:
    if name != "lloyd":
        return partial(sequential, hartigan=name == "hartigan-wong")
    return k_medians if data.space.metric == "manhattan" else lloyd


def _report(saved: SavedState, observe: Callable[[Progress], None] | None, stage: str) -> None:
    if saved.reports and observe:
        last, entries = max(saved.reports, key=lambda each: each.iteration), dict(saved.entries)
        iteration = last.iteration if stage == "iterating" else 0
        observe(Progress(stage, iteration, last.objective, last.moved, lambda: entries))
    saved.reports.clear()


def _training_rows(data: Dataset, sample: int | float | None) -> Dataset:
    """A count is met exactly up to the size of the first pass's sample, and on average beyond."""
    if sample is None or (isinstance(sample, int) and sample >= data.n_rows):
        return data
    count = sample if isinstance(sample, int) else max(1, round(sample * data.n_rows))
    keys = data.sample.keys
    return data.share(float(keys[count]) if count < len(keys) else count / data.n_rows)


def start(data: Dataset, settings: Settings, k: int) -> Model:
    """The seeding alone."""
    (centers,) = data.run_together([_seed(Seeding(data, k, 0, SavedState()), settings)])
    return Model(data.space, centers, data.input.feature_names, data.preparation)


def _seed(seeding: Seeding, settings: Settings) -> Run[np.ndarray]:
    init, start = settings.init, seeding.saved_centers("start")
    if start is None:
        if not isinstance(init, str) or init != "forgy":
            # This refuses a k that is too large, whatever the seeding.
            yield from distinct_rows(replace(seeding, restart=0))
        if not isinstance(init, str):
            given = init[seeding.k][seeding.restart] if isinstance(init, Starts) else init
            start = _into_space(given, seeding.data.space, seeding.data.preparation)
        elif init == "k-means||":
            start = yield from parallel(
                seeding, settings.oversampling_factor, settings.init_max_iter
            )
        else:
            start = yield from SEEDINGS[init](seeding)
        seeding.saved.save(start=(start := laid_out(start)))
        seeding.saved.report()
    return start


def _into_space(centers: np.ndarray, space: Space, preparation: Preparation) -> np.ndarray:
    """Given centres are read as `cluster_centers_` reports them."""
    centers = centers if preparation.used is None else centers.compress(preparation.used, axis=1)
    if np.isnan(centers).any():
        raise InputError("The given centres hold NaN in a feature that the data has.")
    return _embedded(projected(np.ascontiguousarray(centers), preparation), space)


def with_centers(model: Model, centers: np.ndarray) -> Model:
    """A model that prepares rows in the same way, and labels them by other centres."""
    moved = np.array(_into_space(centers, model.space, model.preparation), order="C")
    return Model(model.space, moved, model.feature_names, model.preparation)


def given_model(centers: np.ndarray, metric: str, names: tuple[str, ...] | None) -> Model:
    """A feature that is NaN in every centre is left out."""
    space, preparation = Space(metric), AS_READ
    if not (used := ~np.isnan(centers[0])).all():
        centers, preparation = centers[:, used], Preparation(used=used)
    embedded = _embedded(np.ascontiguousarray(centers), space)
    # Normalising unit vectors again would only round them, and so move a near-tie.
    is_ready = np.abs(embedded - centers).max() < 1e-14
    return Model(space, np.array(centers if is_ready else embedded, order="C"), names, preparation)


def _embedded(centers: np.ndarray, space: Space) -> np.ndarray:
    if np.abs(centers).max() > LARGEST:
        raise InputError(f"The given centres hold a value over {LARGEST:g}.")
    rows = as_rows(centers, None, Space(space.metric) if space.spherical else space)
    if space.spherical and not (flag_rows(rows) & NOT_ZERO).all():
        raise InputError(f"A given centre has no direction, which the {space.metric} metric needs.")
    return embed(rows)


def _refine(
    data: Dataset, seedings: list[Seeding], starts: list[np.ndarray], report: Callable[[], None]
) -> list[np.ndarray]:
    """Lloyd on growing shares of the rows, which are cheap to keep in memory."""
    wanted = [refining_shares(seeding) for seeding in seedings]
    starts = list(starts)
    for share in sorted(set().union(*wanted)):
        part, name = data.share(share), f"one_in_{round(1 / share)}"
        states = {
            run: RunState(starts[run], REFINING, seedings[run].saved.section(name))
            for run in range(len(seedings))
            if share in wanted[run]
        }
        # A rare group may have no row in a share, and must keep its centre all the same.
        runs = [_algorithm(part, "lloyd")(part, state, refills=False) for state in states.values()]
        part.run_together(runs, report)
        for run, state in states.items():
            starts[run] = state.centers
    return starts


def _best_restarts(data: Dataset, states: list[RunState], restarts: int) -> list[RunState]:
    if restarts == 1:
        return states
    totals = data.run_passes([Label(state.centers) for state in states])
    costs = [totals.total_cost for totals in totals]
    firsts = range(0, len(states), restarts)
    return [states[min(range(first, first + restarts), key=costs.__getitem__)] for first in firsts]


def _as_fit(
    data: Dataset, state: RunState, prices: Prices | None = None, unbounded: float | None = None
) -> Fit:
    centers = np.ascontiguousarray(state.centers)
    model = Model(data.space, centers, data.input.feature_names, data.preparation, prices=prices)
    if (field := data.input.description.field) and len(field.sizes) > 1:
        model = replace(model, field=field.loaded())
    return Fit(model, len(state.objectives), str(state.stop_reason), state.objectives, unbounded)


def masses_of(clusters: Clusters, space: Space) -> np.ndarray:
    """What stands behind each centre: its weight or, on the sphere, the length of its rows' sum."""
    return clusters.weights * (np.linalg.norm(clusters.means, axis=1) if space.spherical else 1.0)


def partial_fit(
    data: Dataset, settings: Settings, k: int, model: Model | None, weights: np.ndarray | None
) -> tuple[Model, np.ndarray]:
    """The first batch gets a whole fit, and fixes the scaling. Returns the new masses too."""
    if model is None or weights is None:
        model = fit(data, settings, [k])[0].model
        return model, masses_of(describe(data, [model])[0], model.space)

    batch = describe(data, [model])[0]
    masses = weights + batch.weights
    share = np.divide(batch.weights, masses, out=np.zeros(k), where=masses > 0)
    centers = model.centers + share[:, None] * (batch.means - model.centers)
    if model.space.spherical:
        lengths = np.linalg.norm(centers, axis=1)
        centers = np.where(lengths[:, None] > 0, centers, model.centers)
        centers = embed(as_rows(centers, None, Space("cosine"))).copy()
        masses *= lengths
    if model.means is not None and batch.unprojected is not None:
        model = replace(
            model, means=model.means + share[:, None] * (batch.unprojected - model.means)
        )
    return replace(model, centers=centers), masses
