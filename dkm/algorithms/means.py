"""Lloyd's step for the Euclidean metric, and for directions: centres move to their rows' mean."""

import uuid
from functools import partial

import numpy as np

from dkm.algorithms.forecast import forecast, standing
from dkm.algorithms.stopping import TRUSTED, Course, Step
from dkm.kernels.base.arrays import padded
from dkm.kernels.base.simd import LANES
from dkm.kernels.sums.bins import to_float
from dkm.kernels.sums.centers import excess_over_anchors, update_centers
from dkm.kernels.sums.measures import rounded
from dkm.kernels.sums.totals import tally_of
from dkm.passes.assign import Assign, Peek
from dkm.passes.base import Run
from dkm.passes.dataset import Dataset
from dkm.passes.ledger import Totals


def means_of(data: Dataset, totals: Totals, otherwise: np.ndarray) -> np.ndarray:
    centers = padded(otherwise)
    tally = tally_of(data.grid, totals.sums, totals.counts)
    update_centers(tally, data.space.spherical, centers, np.empty(len(centers)))
    return centers


def weights_of(data: Dataset, totals: Totals) -> np.ndarray:
    if not data.source.weighted:
        return totals.counts.astype(float)
    return rounded(totals.sums[..., -LANES:].copy(), data.grid[:, -LANES:].copy())[:, 0]


def objective_of(data: Dataset, totals: Totals, anchors: np.ndarray, centers: np.ndarray) -> float:
    excess = excess_over_anchors(tally_of(data.grid, totals.sums, totals.counts), anchors, centers)
    return max(0.0, to_float(totals.to_anchors) + float(excess)) * data.space.cost_scale


def first_anchors(data: Dataset, centers: np.ndarray) -> np.ndarray:
    """Rows that are mostly zeros lie near the origin, and are cheap to measure from it."""
    mostly_zeros = data.space.offset is None and 8 * data.values_per_row < data.source.n_features
    return np.zeros_like(centers) if mostly_zeros else centers


class Means:
    def __init__(self, data: Dataset, course: Course) -> None:
        self._data = data
        self._anchor_at(course.journal.get("anchors", first_anchors(data, course.centers)))

    @property
    def state(self) -> dict[str, np.ndarray]:
        return {"anchors": self._anchors}

    def _anchor_at(self, centers: np.ndarray) -> None:
        self._anchors, self._epoch, self._has_run = centers, uuid.uuid4().hex, False

    def step(self, centers: np.ndarray) -> Run[tuple[Step, np.ndarray]]:
        """Also returns which clusters are empty. Those keep their centres."""
        data = self._data
        totals = yield from self._totals(centers)
        objective = objective_of(data, totals, self._anchors, centers)
        means = means_of(data, totals, centers)
        trusted = objective >= TRUSTED * to_float(totals.to_anchors) * data.space.cost_scale
        if not trusted:
            self._anchor_at(padded(means))  # a copy, as empty clusters may yet be moved
        return Step(means, objective, totals.moved, trusted), totals.counts == 0

    def _totals(self, centers: np.ndarray) -> Run[Totals]:
        """From what the workers have kept, if that is enough. If not, they keep rows afresh."""
        route, renew = standing(centers), False
        if self._has_run:
            guess = yield Peek(centers, self._epoch)
            if guess.exact:
                return guess.totals  # type: ignore[no-any-return]
            route = yield from forecast(centers, guess, self._epoch, partial(means_of, self._data))
            renew = guess.totals is not None
        self._has_run = True
        totals: Totals = yield Assign(route, self._anchors, self._epoch, self._data.grid, renew)
        return totals
