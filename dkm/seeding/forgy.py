"""Forgy: the first k distinct rows in a random order. Heavier rows tend to come first."""

import numpy as np

from dkm.errors import InputError
from dkm.passes.base import Run
from dkm.passes.draws import Draw
from dkm.passes.picks import Picks, first_distinct
from dkm.seeding.request import Request


def forgy(request: Request) -> Run[np.ndarray]:
    picks = yield from distinct_rows(request, by_weight=request.data.source.weighted)
    return picks.as_centers(request.data.space)


def distinct_rows(request: Request, *, by_weight: bool = False) -> Run[Picks]:
    """k rows with distinct values. The first pass's sample nearly always has them."""
    k, data, sample = request.k, request.data, request.sample()
    if not by_weight:
        order = request.random("forgy").permutation(len(sample)) if request.restart else None
        for count in (2 * k, len(sample)):
            some = sample.take(slice(count) if order is None else order[:count])
            places = first_distinct(some.rows(data.space))
            if len(places) >= k:
                return some.take(places[:k])
    picks: Picks | None = yield Draw(k, request.stream("forgy"), distinct=True)
    found = len(picks or ())
    if picks is None or found < k:
        whole = data.reading.share == 1
        kind = "directions" if data.space.spherical else "rows"
        place = "data" if whole else "sample"
        raise InputError(
            f"k={k} is more than the {found} distinct {kind} in the {place} "
            f"(n_samples={data.n_rows} usable rows). "
            + ("Ask for fewer clusters." if whole else "Raise sample, or leave it out.")
        )
    return picks
