"""Seed, refine and iterate. All values of k and all restarts go in step, and share their reads."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from dkm.algorithms.journal import Journal
from dkm.algorithms.lloyd import lloyd
from dkm.algorithms.sequential import hartigan_wong, macqueen
from dkm.algorithms.stopping import Course, Limits
from dkm.engine.opening import restarts, searches
from dkm.errors import InputError
from dkm.kernels.base.rows import as_rows, embed
from dkm.kernels.inspection import LARGEST, NOT_ZERO, flag_rows
from dkm.model import Checkpoint, Fit, Model, Progress, Space
from dkm.passes.base import Run
from dkm.passes.dataset import Dataset
from dkm.passes.labelling import Label
from dkm.seeding.forgy import distinct_rows, forgy
from dkm.seeding.parallel import parallel
from dkm.seeding.plusplus import plusplus
from dkm.seeding.random_partition import random_partition
from dkm.seeding.request import Request
from dkm.seeding.search import REFINING, refining_shares, search
from dkm.settings import Settings

ALGORITHMS = {"lloyd": lloyd, "macqueen": macqueen, "hartigan-wong": hartigan_wong}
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
    journal = Journal(dict(resume or {}))
    seeding = partial(_report, journal, observe, "seeding")
    iterating = partial(_report, journal, observe, "iterating")
    training = _training_rows(data, settings.sample)
    requests = [
        Request(training, k, restart, journal.section(f"k{k}_{restart}"))
        for k in ks
        for restart in range(restarts(settings))
    ]
    starts = training.run_together([_seed(request, settings.init) for request in requests], seeding)
    if searches(settings):
        starts = _refine(training, requests, starts, seeding)

    data, training = data.without_stash(), training.without_stash()
    limits = Limits(settings.max_iter, settings.tol)
    courses = [
        Course(start, limits, request.journal)
        for start, request in zip(starts, requests, strict=True)
    ]
    algorithm = ALGORITHMS[settings.algorithm]
    training.run_together([algorithm(training, course) for course in courses], iterating)
    return [_as_fit(data, course) for course in _best_restarts(data, courses, restarts(settings))]


def _report(journal: Journal, observe: Callable[[Progress], None] | None, stage: str) -> None:
    if journal.news and observe:
        news, entries = max(journal.news, key=lambda news: news.iteration), dict(journal.entries)
        iteration = news.iteration if stage == "iterating" else 0
        observe(Progress(stage, iteration, news.objective, news.moved, lambda: entries))
    journal.news.clear()


def _training_rows(data: Dataset, sample: int | float | None) -> Dataset:
    """A count is met exactly up to the size of the first pass's sample, and on average beyond."""
    if sample is None or (isinstance(sample, int) and sample >= data.n_rows):
        return data
    count = sample if isinstance(sample, int) else max(1, round(sample * data.n_rows))
    keys = data.sample.keys
    return data.share(float(keys[count]) if count < len(keys) else count / data.n_rows)


def _seed(request: Request, init: str | np.ndarray) -> Run[np.ndarray]:
    start: np.ndarray | None = request.journal.get("start")
    if start is None:
        yield from distinct_rows(request)  # refuses a k that is too large, whatever the seeding
        if isinstance(init, str):
            start = yield from SEEDINGS[init](request)
        else:
            start = _into_space(init, request)
        request.journal.save(start=start)
        request.journal.announce()
    return start


def _into_space(centers: np.ndarray, request: Request) -> np.ndarray:
    """Given centres are read as `cluster_centers_` reports them."""
    space, shape = request.data.space, (request.k, request.data.source.n_features)
    if centers.shape != shape:
        raise InputError(f"The starting centres have shape {centers.shape}, but {shape} is needed.")
    if np.abs(centers).max() > LARGEST:
        raise InputError(f"The starting centres hold a value over {LARGEST:g}.")
    rows = as_rows(centers, None, Space(space.metric) if space.spherical else space)
    if space.spherical and not (flag_rows(rows) & NOT_ZERO).all():
        raise InputError(
            f"A starting centre has no direction, which the {space.metric} metric needs."
        )
    return embed(rows)


def _refine(
    data: Dataset, requests: list[Request], starts: list[np.ndarray], report: Callable[[], None]
) -> list[np.ndarray]:
    """Lloyd on growing shares of the rows, which are cheap to keep in memory."""
    wanted = [refining_shares(request) for request in requests]
    starts = list(starts)
    for share in sorted(set().union(*wanted)):
        part, name = data.share(share), f"one_in_{round(1 / share)}"
        courses = {
            run: Course(starts[run], REFINING, requests[run].journal.section(name))
            for run in range(len(requests))
            if share in wanted[run]
        }
        # A rare group may have no row in a share, and must keep its centre all the same.
        runs = [lloyd(part, course, refills=False) for course in courses.values()]
        part.run_together(runs, report)
        for run, course in courses.items():
            starts[run] = course.centers
    return starts


def _best_restarts(data: Dataset, courses: list[Course], restarts: int) -> list[Course]:
    if restarts == 1:
        return courses
    censuses = data.run_passes([Label(course.centers) for course in courses])
    costs = [census.total_cost for census in censuses]
    firsts = range(0, len(courses), restarts)
    return [courses[min(range(first, first + restarts), key=costs.__getitem__)] for first in firsts]


def _as_fit(data: Dataset, course: Course) -> Fit:
    centers = course.centers[:, : data.source.n_features].copy()
    model = Model(data.space, centers, data.source.feature_names)
    return Fit(model, len(course.objectives), str(course.stop_reason), course.objectives)
