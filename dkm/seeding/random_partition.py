"""Random partition: deal the rows to k clusters at random, and start from their means."""

import numpy as np

from dkm.algorithms.means import means_of
from dkm.passes.base import Run
from dkm.passes.weighing import Deal
from dkm.seeding.forgy import distinct_rows
from dkm.seeding.request import Request


def random_partition(request: Request) -> Run[np.ndarray]:
    data = request.data
    if_empty = (yield from distinct_rows(request)).as_centers(data.space)
    totals = yield Deal(request.k, request.stream("deal"), data.grid)
    return means_of(data, totals, if_empty)
