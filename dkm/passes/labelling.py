"""The last pass: label the rows by final centres, write the labels, and sum up each cluster."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from dkm.kernels.sums.accumulator import accumulator_of, new_accumulator
from dkm.kernels.sums.costs import count_labels, exact_total
from dkm.kernels.sums.profiles import Profile, add_profiles, new_profile
from dkm.model import Space
from dkm.passes.assign import labels_under
from dkm.passes.assigners import InMemory
from dkm.passes.base import BlockPass, Pass, RunCache, Summary
from dkm.passes.blocks import Block
from dkm.source import Box

EXEMPLARS = 5


class Sink(Protocol):
    """Where workers put labels. A box may be written twice, and from several threads."""

    @property
    def wants_distances(self) -> bool: ...

    def write(self, box: Box, labels: np.ndarray, distances: np.ndarray | None) -> Any:
        """Returns whatever cannot be written before a neighbouring box's labels are known."""

    def merge(self, left: Any, right: Any) -> Any: ...


def as_distances(space: Space, row_costs: np.ndarray) -> np.ndarray:
    """What users call distance: Euclidean, Manhattan, or 1 - similarity."""
    return np.sqrt(row_costs) if space.metric == "euclidean" else row_costs * space.cost_scale


@dataclass(frozen=True)
class AfterFit(Pass[Summary]):
    """A pass that needs the labels under final centres, and takes them from the fit if it can."""

    centers: np.ndarray

    def from_cache(self, cache: RunCache) -> None:
        """Lloyd's assigner for resident rows is at most a step from the final labels and sums."""
        assigner = cache.get(InMemory)
        if assigner and len(assigner.centers) == len(self.centers):
            assigner.update(self.centers)
        else:
            cache.keep(None, 0)


@dataclass(frozen=True)
class ClusterTotals:
    total_cost: int
    counts: np.ndarray
    fingerprint: int
    sink: Sink | None
    leftovers: Any

    def __add__(self, other: "ClusterTotals") -> "ClusterTotals":
        return ClusterTotals(
            self.total_cost + other.total_cost,
            self.counts + other.counts,
            self.fingerprint + other.fingerprint,
            self.sink,
            self.sink and self.sink.merge(self.leftovers, other.leftovers),
        )


def _totals(
    block: Block, labels: np.ndarray, row_costs: np.ndarray, k: int, sink: Sink | None
) -> ClusterTotals:
    """Count a block's rows and their cost, and write their labels."""
    distances = leftovers = None
    if sink is not None:
        if sink.wants_distances:
            distances = block.spread_over_box(as_distances(block.space, row_costs), np.nan)
        leftovers = sink.write(block.box, block.spread_over_box(labels, -1), distances)
    total_cost = exact_total(row_costs, block.rows.weights)
    return ClusterTotals(total_cost, count_labels(labels, k), 0, sink, leftovers)


@dataclass(frozen=True)
class Label(AfterFit[ClusterTotals]):
    sink: Sink | None = None
    with_fingerprint: bool = False

    visits_empty_blocks = True
    merge = staticmethod(ClusterTotals.__add__)

    def visit(self, cache: RunCache, state: ClusterTotals | None, block: Block) -> ClusterTotals:
        labels = labels_under(cache, block, self.centers)
        row_costs = block.costs(labels, self.centers)
        totals = _totals(block, labels, row_costs, len(self.centers), self.sink)
        if self.with_fingerprint:
            totals = replace(totals, fingerprint=block.fingerprint())
        return totals if state is None else state + totals


@dataclass(frozen=True)
class ClusterDetails:
    totals: ClusterTotals
    sums: np.ndarray  # as in `Accumulator`
    profile: Profile

    def __add__(self, other: "ClusterDetails") -> "ClusterDetails":
        profile = _join_profiles(self.profile, other.profile)
        return ClusterDetails(self.totals + other.totals, self.sums + other.sums, profile)


def _join_profiles(left: Profile, right: Profile) -> Profile:
    numbers = np.hstack([left.exemplars, right.exemplars])
    row_costs = np.hstack([left.exemplar_costs, right.exemplar_costs])
    order = np.lexsort((numbers, row_costs))[:, :EXEMPLARS]
    nearest = (np.take_along_axis(each, order, axis=1) for each in (numbers, row_costs))
    return Profile(left.rounders, left.about, left.sums + right.sums, *nearest)


@dataclass(frozen=True)
class Describe(AfterFit[ClusterDetails]):
    """`Label`, with each cluster's sums and profile."""

    sink: Sink | None
    sum_rounders: np.ndarray
    profile_rounders: np.ndarray
    about: np.ndarray  # see `Profile`

    visits_empty_blocks = True
    merge = staticmethod(ClusterDetails.__add__)

    def visit(self, cache: RunCache, state: ClusterDetails | None, block: Block) -> ClusterDetails:
        k, labels = len(self.centers), labels_under(cache, block, self.centers)
        assigner = cache.get(InMemory)  # which has the sums already
        if state is not None:
            sums, profile = state.sums, state.profile
        else:
            sums = (
                assigner.sums.report() if assigner else new_accumulator(self.sum_rounders, k)
            ).sums
            profile = new_profile(self.profile_rounders, self.about, EXEMPLARS)
        adding = accumulator_of(self.sum_rounders, sums[:0] if assigner else sums, np.zeros(k, int))
        row_costs = add_profiles(block.rows, block.numbers(), labels, self.centers, adding, profile)
        totals = _totals(block, labels, row_costs, k, self.sink)
        return ClusterDetails(state.totals + totals if state else totals, sums, profile)


@dataclass(frozen=True)
class ArraySink:
    """Puts labels straight into an array of this process. Not for clusters."""

    labels: np.ndarray
    wants_distances: bool = False

    def write(self, box: Box, labels: np.ndarray, distances: np.ndarray | None) -> None:
        self.labels[box] = labels.reshape(self.labels[box].shape)

    def merge(self, left: None, right: None) -> None:
        pass


@dataclass(frozen=True)
class WriteOutput(BlockPass[bool]):
    """Call `compute(block, out)` with the block's own part of an array of this process."""

    compute: Callable[[Block, np.ndarray], None]
    out: np.ndarray

    visits_empty_blocks = True
    merge = staticmethod(bool.__and__)

    def summarize(self, block: Block) -> bool:
        part = self.out[block.box]
        flat = part.reshape(-1, *part.shape[len(block.box) :])
        self.compute(block, flat)
        if not np.may_share_memory(flat, part):  # a box of a cube cannot be flattened in place
            part[:] = flat.reshape(part.shape)
        return True
