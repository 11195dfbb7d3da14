"""MacQueen and Hartigan-Wong: assign all rows and take means, then run epochs until no row moves.

MacQueen moves a row to its nearest centre; Hartigan-Wong to the cluster where it lowers the
objective most. Either way both centres follow at once. See `kernels.sequential` for the rules.
"""

import numpy as np

from dkm.algorithms.assignment import assign_once
from dkm.algorithms.epochs import Epochs, Memberships
from dkm.algorithms.lloyd import refill
from dkm.algorithms.state import LEAST_RELIABLE_SHARE, Iteration, RunState
from dkm.kernels.sequential import MovingCenters
from dkm.kernels.sums.accumulator import accumulator_of
from dkm.kernels.sums.exact import recut, to_float
from dkm.passes.base import Run
from dkm.passes.dataset import Dataset
from dkm.passes.labelling import Label
from dkm.passes.windows import Nearest


def sequential(data: Dataset, state: RunState, *, hartigan: bool) -> Run[None]:
    if state.stop_reason:
        return
    saved, scale = state.saved, data.space.cost_scale
    if len(state.objectives):
        centers, sums, counts = state.centers, saved.get("sums"), saved.get("counts")
        memberships = Memberships.copy_of(saved.get("labels"))
        objective, measured = state.objectives[-1], saved.get("measured")
    else:
        start = state.centers
        found = (yield assign_once(data, start, start)).copy()
        centers, sums, counts = found.means(start, data.space.spherical), found.sums, found.counts
        objective, measured = (found.sum_of_squares(start, at) * scale for at in (centers, start))
        if (empty := counts == 0).any():
            yield from refill(data, start, centers, empty)
        memberships, state.last_objective = (yield from _memberships(data, start)), objective
    accumulator = accumulator_of(data.rounders, recut(sums, data.rounders), counts.copy())
    heaviest = data.statistics.weight_ranges.maximum[0]
    moving = MovingCenters(accumulator, centers, hartigan, data.space.spherical, heaviest)
    epochs, seen = Epochs(data, moving, memberships), saved.get("seen", np.empty(0, int))

    while not state.stop_reason:
        moves, saving = yield from epochs.run()
        centers, objective = moving.centers.copy(), objective - saving * scale
        if not (reliable := objective >= LEAST_RELIABLE_SHARE * measured):
            objective = measured = to_float((yield Label(centers)).total_cost) * scale
        # Rounding can send near-tied rows round in a circle, which shows as centres seen before.
        digest = moving.digest()
        reason = "converged" if not moves else "near-ties" if digest in seen else None
        seen = np.append(seen, digest)
        state.record(
            Iteration(centers, objective, moves, reliable),
            reason,
            labels=Memberships.copy_of(memberships.labels).labels,
            sums=accumulator.sums.copy(),
            counts=accumulator.counts.copy(),
            measured=measured,
            seen=seen,
        )


def _memberships(data: Dataset, centers: np.ndarray) -> Run[Memberships]:
    memberships = Memberships(data.source.n_rows, np.min_scalar_type(len(centers) - 1))
    for span in memberships.spans():
        for where, labels in (yield Nearest(span, centers, memberships.labels.dtype)) or []:
            memberships.write(where, labels)
    return memberships
