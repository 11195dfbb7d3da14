"""Lloyd's algorithm: give each row to its nearest centre, move each centre to its rows, repeat."""

from dataclasses import replace

import numpy as np

from dkm.algorithms.means import Means
from dkm.algorithms.medians import Medians
from dkm.algorithms.stopping import Course
from dkm.kernels.nearest.shifts import shifts_between
from dkm.passes.base import Run
from dkm.passes.dataset import Dataset
from dkm.passes.draws import Farthest


def lloyd(data: Dataset, course: Course, *, refills: bool = True) -> Run[None]:
    update = Medians(data) if data.space.metric == "manhattan" else Means(data, course)
    while not course.stop_reason:
        step, empty = yield from update.step(course.centers)
        if refills and empty.any():
            yield from refill(data, course.centers, step.centers, empty)
            step = replace(step, telling=False)
        # No row can change cluster once the centres stand still.
        settled = not shifts_between(course.centers, step.centers).any()
        course.record(step, "converged" if settled else None, **update.state)


def refill(data: Dataset, old: np.ndarray, new: np.ndarray, empty: np.ndarray) -> Run[None]:
    """Move empty clusters, in order, to the distinct rows that were farthest from their centres."""
    farthest = yield Farthest(int(empty.sum()), old)
    new[np.flatnonzero(empty)[: len(farthest)]] = farthest.as_centers(data.space)
