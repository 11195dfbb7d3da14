"""k-means||: draw many rows at a time in proportion to their cost, then cluster those into k."""

import numpy as np

from dkm.kernels.rows import as_rows
from dkm.passes.base import Run
from dkm.passes.draws import Draw, Shares
from dkm.passes.grids import weight_grid
from dkm.seeding.breathing import breathe, cycles_per_sweep
from dkm.seeding.forgy import distinct_rows
from dkm.seeding.request import Request

ROUNDS, OVERSAMPLING = 5, 2
_SWEEPS = 60


def parallel(request: Request) -> Run[np.ndarray]:
    data, journal, k, d = request.data, request.journal, request.k, request.data.source.n_features
    spares = (yield from distinct_rows(request, by_weight=data.source.weighted)).as_centers(
        data.space
    )
    candidates = journal.get("drawn", spares[:1])
    for round_ in range(journal.get("rounds", 0), ROUNDS):
        drawn = yield Draw(
            OVERSAMPLING * k, request.stream("round", round_), candidates, distinct=True
        )
        candidates = np.vstack([candidates, drawn.as_centers(data.space)])
        journal.save(drawn=candidates, rounds=round_ + 1)
        journal.announce()
    weights = (yield Shares(candidates, weight_grid(data.facts))).sum(axis=0)
    journal.drop("drawn", "rounds")
    rows = as_rows(candidates[weights > 0, :d])
    return breathe(
        request, rows, weights[weights > 0], _SWEEPS * cycles_per_sweep(rows.n, k, d), spares
    )
