"""MacQueen and Hartigan-Wong: assign all rows and take means, then sweep until no row moves.

MacQueen moves a row to its nearest centre; Hartigan-Wong to the cluster where it lowers the
objective most. Either way both centres follow at once. See `kernels.sequential` for the rules.
"""

import hashlib

import numpy as np

from dkm.algorithms.forecast import standing
from dkm.algorithms.lloyd import refill
from dkm.algorithms.means import means_of, objective_of
from dkm.algorithms.memberships import Memberships
from dkm.algorithms.stopping import TRUSTED, Course, Step
from dkm.algorithms.sweeps import Sweeper
from dkm.kernels.sums.bins import to_float
from dkm.kernels.sums.exact import regrid
from dkm.kernels.sums.totals import tally_of
from dkm.passes.assign import Assign
from dkm.passes.base import Run, label_type
from dkm.passes.dataset import Dataset
from dkm.passes.labelling import Label
from dkm.passes.windows import Nearest


def macqueen(data: Dataset, course: Course) -> Run[None]:
    return _sweep_until_still(data, course, hartigan=False)


def hartigan_wong(data: Dataset, course: Course) -> Run[None]:
    return _sweep_until_still(data, course, hartigan=True)


def _sweep_until_still(data: Dataset, course: Course, hartigan: bool) -> Run[None]:
    if course.stop_reason:
        return
    journal = course.journal
    if len(course.objectives):
        sums = regrid(journal.get("sums"), data.grid)  # an earlier version may have saved them
        tally = tally_of(data.grid, sums, journal.get("counts").copy())
        memberships = Memberships.copy_of(journal.get("labels"))
        sweeper = Sweeper(data, hartigan, course.centers.copy(), tally, memberships)
        objective, measured = course.objectives[-1], journal.get("measured")
    else:
        sweeper, objective, measured = yield from _assign_all(data, course.centers, hartigan)
        course.start_from(objective)
    seen = journal.get("seen", np.empty(0, np.int64))

    while not course.stop_reason:
        moves, saved = yield from sweeper.sweep()
        centers = sweeper.centers.copy()
        objective -= saved * data.space.cost_scale
        if not (trusted := objective >= TRUSTED * measured):
            census = yield Label(centers)
            objective = measured = to_float(census.total_cost) * data.space.cost_scale
        # Rounding can send near-tied rows round in a circle, which shows as centres seen before.
        digest = int.from_bytes(hashlib.blake2b(centers.data, digest_size=8).digest(), signed=True)
        reason = "converged" if not moves else "near-ties" if digest in seen else None
        seen = np.append(seen, digest)
        course.record(
            Step(centers, objective, moves, trusted),
            reason,
            labels=Memberships.copy_of(sweeper.memberships.labels).labels,
            sums=sweeper.tally.sums.copy(),
            counts=sweeper.tally.counts.copy(),
            measured=measured,
            seen=seen,
        )


def _assign_all(
    data: Dataset, start: np.ndarray, hartigan: bool
) -> Run[tuple[Sweeper, float, float]]:
    """Also returns the objective at the means, and at the start."""
    totals = yield Assign(standing(start), start, None, data.grid)
    centers = means_of(data, totals, start)
    objective, measured = (objective_of(data, totals, start, at) for at in (centers, start))
    tally = tally_of(data.grid, totals.sums.copy(), totals.counts.copy())
    if (empty := tally.counts == 0).any():
        yield from refill(data, start, centers, empty)
    memberships = Memberships(data.source.n_rows, label_type(len(start)))
    for span in memberships.spans():
        for where, labels in (yield Nearest(span, start, memberships.labels.dtype)) or []:
            memberships.write(where, labels)
    return Sweeper(data, hartigan, centers, tally, memberships), objective, measured
