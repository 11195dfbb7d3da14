"""k-means||: draw many rows at a time in proportion to their cost, then cluster those into k."""

import numpy as np

from dkm.passes.assign import Assign
from dkm.passes.base import Run
from dkm.passes.draws import Draw
from dkm.seeding.forgy import distinct_rows
from dkm.seeding.request import Request

ROUNDS, OVERSAMPLING = 5, 2


def parallel(request: Request) -> Run[np.ndarray]:
    data, journal = request.data, request.journal
    candidates = journal.get("drawn")
    if candidates is None:
        candidates = (yield from distinct_rows(request)).take(slice(1)).as_centers(data.space)
    for round_ in range(journal.get("rounds", 0), ROUNDS):
        drawn = yield Draw(
            OVERSAMPLING * request.k, request.stream("round", round_), candidates, distinct=True
        )
        candidates = np.vstack([candidates, drawn.as_centers(data.space)])
        journal.save(drawn=candidates, rounds=round_ + 1)
        journal.announce()
    totals = yield Assign(candidates, candidates, None, data.grid, np.ones(len(candidates)))
    journal.drop("drawn", "rounds")
    return candidates[: request.k]
