"""k-means||: draw many rows at a time in proportion to their cost, then cluster those into k."""

import numpy as np

from dkm.kernels.base.rows import as_rows
from dkm.passes.base import Run
from dkm.passes.samples import CandidateWeights, Draw
from dkm.seeding.base import Seeding
from dkm.seeding.breathing import breathe, cycles_per_epoch
from dkm.seeding.forgy import forgy

ROUNDS, OVERSAMPLING = 5, 2
_EPOCHS = 60


def parallel(seeding: Seeding) -> Run[np.ndarray]:
    data, saved, k = seeding.data, seeding.saved, seeding.k
    spares = yield from forgy(seeding)
    candidates = seeding.saved_centers("drawn")
    candidates = spares[:1] if candidates is None else candidates
    for round_ in range(saved.get("rounds", 0), ROUNDS):
        stream = seeding.stream("round", round_)
        drawn = yield Draw(OVERSAMPLING * k, stream, candidates, distinct=True)
        candidates = np.vstack([candidates, drawn.as_centers(data.space)])
        saved.save(drawn=candidates, rounds=round_ + 1)
        saved.report()
    weights = (yield CandidateWeights(candidates, data.summands.weight_rounders())).sum(axis=0)
    saved.drop("drawn", "rounds")
    rows = as_rows(candidates[weights > 0])
    budget = _EPOCHS * cycles_per_epoch(rows.n, k, rows.d)
    return breathe(seeding, rows, weights[weights > 0], budget, spares)
