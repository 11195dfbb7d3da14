"""Lloyd's assignment step, as the client sees it: one `Assign` pass, and the objective from it."""

import uuid

import numpy as np

from dkm.algorithms.state import LEAST_RELIABLE_SHARE, RunState
from dkm.kernels.base.distances import shifts_between
from dkm.kernels.sums.exact import to_float
from dkm.passes.assign import Assign, Estimate, EstimatedSums
from dkm.passes.assigners import PartialSums, Summation
from dkm.passes.base import Run
from dkm.passes.boundary import PredictedPath
from dkm.passes.dataset import Dataset

_MOST_STEPS, _WAYPOINTS = 16, 4
_MOVERS_SHARE = 0.14  # of the boundary rows may move along a path; the others make its margin
_STRIDE, _OVERSHOOT = 1.8, 2.0
# A centre's spread is its predicted deviation, plus parts of its leg and of the mean of those two.
_LEG_PART, _MEAN_PART = 0.3, 0.3


def first_anchors(data: Dataset, centers: np.ndarray) -> np.ndarray:
    """Rows that are mostly zeros lie near the origin, and are cheap to measure from it."""
    mostly_zeros = data.space.offset is None and 8 * data.values_per_row < data.source.n_features
    return np.zeros_like(centers) if mostly_zeros else centers


def assign_once(data: Dataset, centers: np.ndarray, anchors: np.ndarray) -> Assign:
    return Assign(centers, Summation(data.rounders, anchors, None))


class Assignment:
    def __init__(self, data: Dataset, state: RunState) -> None:
        self._data, saved = data, state.saved.centers("anchors", data.source.n_features)
        self._anchor_at(first_anchors(data, state.centers) if saved is None else saved)

    def _anchor_at(self, anchors: np.ndarray) -> None:
        self.anchors, self._has_boundary_rows = anchors, False
        self._summation = Summation(
            self._data.rounders, anchors, uuid.uuid4().hex, self._data.some_rows
        )

    def partial_sums(self, centers: np.ndarray, left: int) -> Run[PartialSums]:
        path = None
        if self._has_boundary_rows:  # with no scratch space, they may spare the read
            estimate = yield Estimate(centers, self._summation)
            if estimate.exact:
                return estimate.sums  # type: ignore[no-any-return]
            path = yield from self._predict_path(centers, estimate)
        sums: PartialSums = yield Assign(centers, self._summation, path, left)
        self._has_boundary_rows = sums.has_boundary_rows
        return sums

    def squares(self, sums: PartialSums, centers: np.ndarray) -> float:
        """The objective, if the rows that were summed had these centres."""
        return sums.sum_of_squares(self.anchors, centers) * self._data.space.cost_scale

    def objective(
        self, sums: PartialSums, centers: np.ndarray, means: np.ndarray
    ) -> tuple[float, bool]:
        """The objective at `centers`, and whether it is reliable. If not, the anchors move."""
        squares, scale = self.squares(sums, centers), self._data.space.cost_scale
        reliable = squares >= LEAST_RELIABLE_SHARE * to_float(sums.to_anchors) * scale
        if not reliable:
            self._anchor_at(means.copy())  # as empty clusters may yet be moved
        return squares, reliable

    def _predict_path(self, centers: np.ndarray, estimate: EstimatedSums) -> Run[PredictedPath]:
        """Run Lloyd ahead on the boundary rows. This only decides which rows are kept next."""
        waypoints, end, movers, spacing = [], centers, 0, 1
        for step in range(1, _MOST_STEPS + 1):
            if estimate.sums is None or not estimate.sums.moved:
                break
            movers += estimate.sums.moved
            if movers > _MOVERS_SHARE * estimate.n_rows * (2 if step == 1 else 1):
                break
            # Lloyd creeps on in one direction, so longer strides find the path in fewer passes.
            means = estimate.sums.means(end, self._data.space.spherical)
            end = end + (_STRIDE if step > 1 else 1) * (means - end)
            if step % spacing == 0:
                waypoints.append(end)
            if len(waypoints) > _WAYPOINTS:
                waypoints, spacing = waypoints[1::2], 2 * spacing
            estimate = yield Estimate(end, self._summation)

        even = PredictedPath(centers, end, np.ones(len(centers)))
        deviations = np.max([np.zeros(len(centers)), *map(even.deviations, waypoints)], axis=0)
        spreads = deviations + _LEG_PART * shifts_between(centers, end)
        if not spreads.any():
            return even
        # The boundary rows run out before the centres would stop, and a longer path costs little.
        end = centers + _OVERSHOOT * (end - centers)
        return PredictedPath(centers, end, spreads / spreads.mean() + _MEAN_PART)
