"""Lloyd's step for the Euclidean metric, and for directions: centres move to their rows' mean."""

import uuid

import numpy as np

from dkm.algorithms.stopping import TRUSTED, Course, Step
from dkm.kernels.exact import to_float
from dkm.kernels.totals import excess_over_anchors, tally_of, update_centers
from dkm.kernels.tracker import shifts_between
from dkm.passes.assign import Assign, Totals
from dkm.passes.base import Run
from dkm.passes.dataset import Dataset


def means_of(data: Dataset, totals: Totals, otherwise: np.ndarray) -> np.ndarray:
    centers = otherwise.copy()
    tally = tally_of(data.grid, totals.sums, totals.counts)
    update_centers(tally, data.space.spherical, centers, np.empty(len(centers)))
    return centers


def objective_of(data: Dataset, totals: Totals, anchors: np.ndarray, centers: np.ndarray) -> float:
    excess = excess_over_anchors(tally_of(data.grid, totals.sums, totals.counts), anchors, centers)
    return max(0.0, to_float(totals.to_anchors) + float(excess)) * data.space.cost_scale


class Means:
    def __init__(self, data: Dataset, course: Course) -> None:
        self._data = data
        self._anchor_at(course.journal.get("anchors", course.centers))
        self._pace = np.zeros(len(course.centers))

    @property
    def state(self) -> dict[str, np.ndarray]:
        return {"anchors": self._anchors}

    def _anchor_at(self, centers: np.ndarray) -> None:
        self._anchors, self._epoch = centers, uuid.uuid4().hex

    def step(self, centers: np.ndarray) -> Run[tuple[Step, np.ndarray]]:
        """Also returns which clusters are empty. Those keep their centres."""
        data = self._data
        totals = yield Assign(centers, self._anchors, self._epoch, data.grid, self._speeds())
        objective = objective_of(data, totals, self._anchors, centers)
        means = means_of(data, totals, centers)
        trusted = objective >= TRUSTED * to_float(totals.to_anchors) * data.space.cost_scale
        if not trusted:
            self._anchor_at(means)
        if not data.runner.plan.resident:
            self._pace = 0.5 * self._pace + shifts_between(centers, means)
        return Step(means, objective, totals.moved, trusted), totals.counts == 0

    def _speeds(self) -> np.ndarray:
        """Centres tend to keep their pace, but any of them may pick up some."""
        mean = self._pace.mean()
        return self._pace / mean + 0.3 if mean > 0 else np.ones(len(self._pace))
