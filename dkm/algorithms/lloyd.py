"""Lloyd's algorithm: give each row to its nearest centre, move each centre to its rows, repeat."""

from dataclasses import replace
from typing import Any

import numpy as np

from dkm.algorithms.assignment import Assignment
from dkm.algorithms.state import Iteration, RunState
from dkm.passes.base import Run
from dkm.passes.dataset import Dataset
from dkm.passes.samples import Farthest


def lloyd(
    data: Dataset, state: RunState, *, refills: bool = True, assignment: Assignment | None = None
) -> Run[None]:
    assignment = assignment or Assignment(data, state)
    while not state.stop_reason:
        # Each partition maps its rows to partial sums and counts, and a tree reduces them.
        sums = yield from assignment.partial_sums(state.centers, state.iterations_left)
        means = sums.means(state.centers, data.space.spherical)
        objective, reliable = assignment.objective(sums, state.centers, means)
        step = Iteration(means, objective, sums.moved, reliable)
        empty = (sums.counts == 0) & refills
        may_stop = state.noise and reliable and not empty.any()
        if may_stop and assignment.squares(sums, means) > (1 - state.noise) * objective:
            # If the centres stay, these labels are final, which spares a pass.
            return state.record(replace(step, centers=state.centers), "tol")
        del sums
        yield from end_iteration(data, state, step, empty, anchors=assignment.anchors)
    return None


def end_iteration(
    data: Dataset, state: RunState, step: Iteration, empty: np.ndarray, **more: Any
) -> Run[None]:
    """Refill empty clusters, and test for a stop."""
    if empty.any():
        yield from refill(data, state.centers, step.centers, empty)
        step = replace(step, comparable=False)
    # No row can change cluster once the centres stand still.
    converged = (state.centers == step.centers).all()
    state.record(step, "converged" if converged else None, **more)


def refill(data: Dataset, old: np.ndarray, new: np.ndarray, empty: np.ndarray) -> Run[None]:
    """Move empty clusters, in order, to the distinct rows that were farthest from their centres."""
    farthest = yield Farthest(int(empty.sum()), old)
    new[np.flatnonzero(empty)[: len(farthest)]] = farthest.as_centers(data.space)
