"""The two seedings that need no distances: Forgy's, and a random partition."""

import numpy as np

from dkm.errors import TooFewRowsError
from dkm.passes.base import Run
from dkm.passes.samples import Draw, DrawnRows, RandomPartition, first_distinct
from dkm.seeding.base import MANY_CLUSTERS, Seeding


def forgy(seeding: Seeding) -> Run[np.ndarray]:
    """The first k distinct rows in a random order. Heavier rows tend to come first."""
    drawn = yield from distinct_rows(seeding, by_weight=seeding.data.source.weighted)
    return drawn.as_centers(seeding.data.space)


def distinct_rows(seeding: Seeding, *, by_weight: bool = False) -> Run[DrawnRows]:
    """k rows with distinct values. The first pass's sample nearly always has them."""
    k, data, sample = seeding.k, seeding.data, seeding.sample()
    # Restarts from a sample with few rows to spare would be much alike.
    if not by_weight and not (seeding.restart and k > MANY_CLUSTERS):
        order = seeding.random("forgy").permutation(len(sample)) if seeding.restart else None
        for count in (2 * k, len(sample)):
            some = sample.take(slice(count) if order is None else order[:count])
            places = first_distinct(some.rows(data.space))
            if len(places) >= k:
                return some.take(slice(k) if places[k - 1] == k - 1 else places[:k])
    drawn: DrawnRows | None = yield Draw(k, seeding.stream("forgy"), distinct=True)
    found = len(drawn or ())
    if drawn is None or found < k:
        whole = data.reading.share == 1
        kind = "directions" if data.space.spherical else "rows"
        place = "data" if whole else "sample"
        raise TooFewRowsError(
            f"k={k} is more than the {found} distinct {kind} in the {place} "
            f"(n_samples={data.n_rows} usable rows). "
            + ("Ask for fewer clusters." if whole else "Raise sample, or leave it out.")
        )
    return drawn


def random_partition(seeding: Seeding) -> Run[np.ndarray]:
    """Assign the rows to k clusters at random, and start from their means."""
    data = seeding.data
    if_empty = (yield from distinct_rows(seeding)).as_centers(data.space)
    sums = yield RandomPartition(seeding.k, seeding.stream("deal"), data.rounders)
    return sums.means(if_empty, data.space.spherical)  # type: ignore[no-any-return]
