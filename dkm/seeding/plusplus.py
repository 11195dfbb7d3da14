"""Greedy k-means++: add, one at a time, the best of a few rows drawn by their cost."""

import numpy as np

from dkm.passes.base import Run
from dkm.passes.draws import Draw, Gains
from dkm.seeding.request import Request


def plusplus(request: Request) -> Run[np.ndarray]:
    space, trials = request.data.space, 2 + int(np.log(request.k))
    centers = request.journal.get("chosen")
    if centers is None:
        centers = (yield Draw(1, request.stream("first"))).as_centers(space)
    while len(centers) < request.k:
        drawn = yield Draw(trials, request.stream("next", len(centers)), centers)
        # Distinct rows so close that their distance underflows have no cost to be drawn by.
        candidates = drawn.as_centers(space) if len(drawn) else centers[:1]
        gains = yield Gains(centers, candidates)
        centers = np.vstack([centers, candidates[gains.index(max(gains))]])
        request.journal.save(chosen=centers)
        request.journal.announce()
    request.journal.drop("chosen")
    return centers  # type: ignore[no-any-return]
