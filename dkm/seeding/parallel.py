"""k-means||: draw many rows at a time in proportion to their cost, then cluster those into k."""

import numpy as np

from dkm.kernels.base.rows import as_rows
from dkm.passes.base import Run
from dkm.passes.draws import Draw
from dkm.passes.grids import weight_grid
from dkm.passes.weighing import Shares
from dkm.seeding.breathing import breathe, cycles_per_sweep
from dkm.seeding.forgy import forgy
from dkm.seeding.request import Request

ROUNDS, OVERSAMPLING = 5, 2
_SWEEPS = 60


def parallel(request: Request) -> Run[np.ndarray]:
    data, journal, k = request.data, request.journal, request.k
    spares = yield from forgy(request)
    candidates = journal.get("drawn", spares[:1])
    for round_ in range(journal.get("rounds", 0), ROUNDS):
        stream = request.stream("round", round_)
        drawn = yield Draw(OVERSAMPLING * k, stream, candidates, distinct=True)
        candidates = np.vstack([candidates, drawn.as_centers(data.space)])
        journal.save(drawn=candidates, rounds=round_ + 1)
        journal.announce()
    weights = (yield Shares(candidates, weight_grid(data.facts))).sum(axis=0)
    journal.drop("drawn", "rounds")
    rows = as_rows(candidates[weights > 0, : data.source.n_features])
    budget = _SWEEPS * cycles_per_sweep(rows.n, k, rows.d)
    return breathe(request, rows, weights[weights > 0], budget, spares)
