"""Lloyd's pass: each row goes to its nearest centre, and each cluster's rows are summed."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dkm.kernels.nearest.finder import Finder
from dkm.kernels.nearest.index import bounds_may_pay
from dkm.kernels.nearest.priced import priced_labels
from dkm.kernels.nearest.scan import is_too_small
from dkm.model import Prices
from dkm.passes.assigners import Assigner, InMemory, PartialSums, Streamed, Summation
from dkm.passes.base import NO_HINTS, Pass, RunCache
from dkm.passes.blocks import Block
from dkm.passes.boundary import BoundaryRows, PredictedPath
from dkm.passes.slabs import OnScratch

_MOST_SORTED_COPIES = 4  # more runs than this share each read of the rows instead
_LEAST_PRUNED_WORK = 512  # k * d; less costs no more to screen than bounds cost to read and write
# Boundary rows save reads but screen twice. With more clusters, a screen costs more than a read.
_MOST_BOUNDARY_CLUSTERS = 400


def new_assigner(summation: Summation, finder: Finder, cache: RunCache, first: Block) -> Assigner:
    """The quickest that there is room for."""
    if summation.name is None:
        return Streamed(summation, finder, cache, room=-1)
    k, d = finder.given.shape
    bounds_pay = bounds_may_pay(finder, finder.cost(first.rows, hinted=cache.hints.k > 0))
    bounds_pay &= not is_too_small(first.rows._replace(n=cache.n_rows), k)
    in_memory = (
        InMemory(summation, finder, cache, bounds_pay) if cache.resident is not None else None
    )
    if in_memory and in_memory.has_bounds:
        return in_memory
    prunes = bounds_pay and k * d >= _LEAST_PRUNED_WORK and summation.some_rows is not None
    if prunes and cache.n_runs <= _MOST_SORTED_COPIES and OnScratch.suits(first, k, cache):
        return OnScratch(summation, finder, cache, first)
    if in_memory and in_memory.nbytes <= cache.room:
        return in_memory
    del in_memory
    if not cache.is_local and k <= _MOST_BOUNDARY_CLUSTERS and cache.room > 0:
        return BoundaryRows(summation, finder, cache)
    streamed = Streamed(summation, finder, cache, cache.room)
    return streamed.with_bounds(cache.room) if prunes else streamed


def _assigner(cache: RunCache, summation: Summation) -> Assigner | None:
    kept = cache.get(Assigner)  # type: ignore[type-abstract]
    return kept if kept and kept.summation.name == summation.name else None


@dataclass(frozen=True)
class Assign(Pass[PartialSums]):
    """The summary shares memory with the cache: use it before the next pass."""

    centers: np.ndarray
    summation: Summation
    path: PredictedPath | None = None  # where the centres will go next, if that has been worked out
    passes_left: int = 0

    visits_empty_blocks = True  # so that a partition with no usable row has an assigner too

    @property
    def merge(self) -> Callable[[PartialSums, PartialSums], PartialSums]:  # type: ignore[override]
        return PartialSums.__add__ if self.summation.name is None else PartialSums.beside

    def from_cache(self, cache: RunCache) -> PartialSums | None:
        assigner = _assigner(cache, self.summation)
        cache.finder(self.centers).passes_left = self.passes_left
        if isinstance(assigner, BoundaryRows):
            assigner.predict(self.path or PredictedPath.standing(self.centers))
        return assigner.update(cache.finder(self.centers)) if assigner else None

    def visit(self, cache: RunCache, state: Assigner | None, block: Block) -> Assigner:
        state = state or _assigner(cache, self.summation)
        if state is None:
            cache.keep(None, 0)  # frees what it held first
            state = new_assigner(self.summation, cache.finder(self.centers), cache, block)
            state.hints, cache.hints = cache.hints, NO_HINTS
            if self.summation.name is not None:
                cache.keep(state, state.nbytes)
        state.add(block)
        return state

    def finish(self, state: Assigner) -> PartialSums:
        return state.finish()


@dataclass(frozen=True)
class EstimatedSums:
    sums: PartialSums | None  # None if some partition would have to read
    exact: bool
    n_rows: int  # that were looked at

    def __add__(self, other: "EstimatedSums") -> "EstimatedSums":
        sums = self.sums and other.sums and self.sums.beside(other.sums)
        return EstimatedSums(sums, self.exact and other.exact, self.n_rows + other.n_rows)


@dataclass(frozen=True)
class Estimate(Pass[EstimatedSums]):
    """`Assign` without reading: as if the rows that were not kept stayed where they are."""

    centers: np.ndarray
    summation: Summation

    reads = False
    merge = staticmethod(EstimatedSums.__add__)

    def from_cache(self, cache: RunCache) -> EstimatedSums:
        assigner = _assigner(cache, self.summation)
        if isinstance(assigner, BoundaryRows):
            return EstimatedSums(*assigner.estimate(cache.finder(self.centers)))
        if assigner is None or isinstance(assigner, Streamed):
            return EstimatedSums(None, False, 0)
        return EstimatedSums(assigner.update(cache.finder(self.centers)), True, cache.n_rows)

    def visit(self, cache: RunCache, state: None, block: Block) -> None:
        pass


def labels_under(
    cache: RunCache, block: Block, centers: np.ndarray, prices: Prices | None = None
) -> np.ndarray:
    """Each row's cluster: from the run's cache, if that stands at these centres."""
    if prices:
        return priced_labels(block.rows, block.numbers(), centers, prices)

    def are_these(others: np.ndarray | None) -> bool:
        return others is centers or (others is not None and np.array_equal(others, centers))

    assigner, hints = cache.get(InMemory), cache.hints
    if assigner and are_these(assigner.centers) and (known := assigner.labels(block)) is not None:
        return known
    labels = hints.pop(block, len(centers))
    if labels.size and are_these(hints.exact_for):
        return labels
    return block.nearest(cache.finder(centers), labels)
