"""The last pass: label the rows by final centres, write the labels, and sum up each cluster."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from dkm.kernels.sums.accumulator import accumulator_of, new_accumulator
from dkm.kernels.sums.costs import count_labels, exact_total
from dkm.kernels.sums.profiles import Profile, add_profiles, new_profile
from dkm.model import Prices, Space
from dkm.passes.assign import labels_under
from dkm.passes.assigners import InMemory, Streamed
from dkm.passes.base import BlockPass, Pass, RunCache, Summary
from dkm.passes.blocks import Block
from dkm.passes.sums import Sums, cluster_runs, joined, side_by_side, touched_only
from dkm.source import Box

EXEMPLARS = 5
# From these sizes on, sums are too large to keep for each thread, and take little of its time.
_SHARING_CLUSTERS, _SHARING_VALUES = 1024, 1 << 22


class Sink(Protocol):
    """Where workers put labels. A box may be written twice, and from several threads."""

    @property
    def wants_distances(self) -> bool: ...

    @property
    def n_nearest(self) -> int:
        """How many centres it wants for each row, or 0."""

    def write(self, box: Box, labels: np.ndarray, *wanted: np.ndarray) -> Any:
        """`wanted` are the distances and the nearest centres, where it wants them.

        Returns whatever cannot be written before a neighbouring box's labels are known.
        """

    def merge(self, left: Any, right: Any) -> Any: ...


def as_distances(space: Space, row_costs: np.ndarray) -> np.ndarray:
    """What users call distance: Euclidean, Manhattan, or 1 - similarity."""
    return np.sqrt(row_costs) if space.metric == "euclidean" else row_costs * space.cost_scale


@dataclass(frozen=True)
class AfterFit(Pass[Summary]):
    """A pass that needs the labels under final centres, and takes them from the fit if it can."""

    centers: np.ndarray
    prices: Prices | None = field(default=None, kw_only=True)

    def from_cache(self, cache: RunCache) -> None:
        """Lloyd's assigner for resident rows is at most a step from the final labels and sums."""
        assigner = cache.get(InMemory)
        if self.prices:
            cache.keep(None, 0)
        elif assigner and len(assigner.centers) == len(self.centers):
            assigner.update(cache.finder(self.centers))
        elif streamed := cache.get(Streamed):
            cache.hints = streamed.as_hints()
            cache.keep(None, streamed.nbytes)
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


def _search(
    cache: RunCache, block: Block, centers: np.ndarray, prices: Prices | None, sink: Sink | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """The labels, and each row's nearest centres if the sink wants them. -1 stands past the kth."""
    if sink is None or not sink.n_nearest:
        return labels_under(cache, block, centers, prices), None
    count = min(sink.n_nearest, len(centers))
    nearest = np.empty((len(block), count), np.int32)
    block.find(cache.finder(centers, count), nearest)
    if count < sink.n_nearest:
        nearest = np.pad(nearest, ((0, 0), (0, sink.n_nearest - count)), constant_values=-1)
    return labels_under(cache, block, centers, prices) if prices else nearest[:, 0].copy(), nearest


def _totals(
    block: Block,
    labels: np.ndarray,
    nearest: np.ndarray | None,
    row_costs: np.ndarray,
    k: int,
    sink: Sink | None,
) -> ClusterTotals:
    """Count a block's rows and their cost, and write their labels."""
    leftovers = None
    if sink is not None:
        columns = [block.spread_over_box(labels, -1)]
        if sink.wants_distances:
            columns.append(block.spread_over_box(as_distances(block.space, row_costs), np.nan))
        if nearest is not None:
            columns.append(block.spread_over_box(nearest, -1))
        leftovers = sink.write(block.box, *columns)
    total_cost = exact_total(row_costs, block.rows.weights)
    return ClusterTotals(total_cost, count_labels(labels, k), 0, sink, leftovers)


@dataclass(frozen=True)
class Label(AfterFit[ClusterTotals]):
    sink: Sink | None = None
    with_fingerprint: bool = False

    visits_empty_blocks = True
    merge = staticmethod(ClusterTotals.__add__)

    def visit(self, cache: RunCache, state: ClusterTotals | None, block: Block) -> ClusterTotals:
        labels, nearest = _search(cache, block, self.centers, self.prices, self.sink)
        row_costs = block.costs(labels, self.centers)
        totals = _totals(block, labels, nearest, row_costs, len(self.centers), self.sink)
        if self.with_fingerprint:
            totals = replace(totals, fingerprint=block.fingerprint())
        return totals if state is None else state + totals


@dataclass(frozen=True)
class ClusterDetails:
    totals: ClusterTotals
    sums: Sums  # as in `Accumulator`
    squares: Sums  # this and the rest as in `Profile`
    exemplars: np.ndarray
    exemplar_costs: np.ndarray

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {name: touched_only(vars(self)[name]) for name in ("sums", "squares")}

    def __add__(self, other: "ClusterDetails") -> "ClusterDetails":
        totals = self.totals + other.totals
        if self.exemplars is other.exemplars:  # threads share these, and may still be adding
            return replace(self, totals=totals, sums=side_by_side(self.sums, other.sums))
        sums, squares = joined(self.sums, other.sums), joined(self.squares, other.squares)
        return ClusterDetails(totals, sums, squares, *_nearest_exemplars(self, other))


def _nearest_exemplars(*both: ClusterDetails) -> tuple[np.ndarray, np.ndarray]:
    exemplars, costs = np.empty_like(both[0].exemplars), np.empty_like(both[0].exemplar_costs)
    for run in cluster_runs(*exemplars.shape):
        numbers = np.hstack([each.exemplars[run] for each in both])
        row_costs = np.hstack([each.exemplar_costs[run] for each in both])
        order = np.lexsort((numbers, row_costs))[:, :EXEMPLARS]
        exemplars[run] = np.take_along_axis(numbers, order, axis=1)
        costs[run] = np.take_along_axis(row_costs, order, axis=1)
    return exemplars, costs


def threads_share_sums(k: int, d: int) -> bool:
    """In a `Describe`."""
    return k >= _SHARING_CLUSTERS and k * d >= _SHARING_VALUES


@dataclass
class _Profiling:
    """What blocks are added to, by one thread at a time."""

    sums: np.ndarray | None = None
    profile: Profile | None = None
    added: set[int] = field(default_factory=set)  # after damage to scratch, blocks come again
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass(frozen=True)
class Describe(AfterFit[ClusterDetails]):
    """`Label`, with each cluster's sums and profile."""

    sink: Sink | None
    sum_rounders: np.ndarray
    profile_rounders: np.ndarray
    about_centers: bool  # or else squares are taken about the origin

    visits_empty_blocks = True
    merge = staticmethod(ClusterDetails.__add__)

    def visit(self, cache: RunCache, state: Any, block: Block) -> tuple[_Profiling, ClusterDetails]:
        k = len(self.centers)
        labels, nearest = _search(cache, block, self.centers, self.prices, self.sink)
        into, so_far = state or (_Profiling(), None)
        if threads_share_sums(*self.centers.shape):
            into = cache.context.shared.setdefault(id(self), into)
        assigner = cache.get(InMemory)  # which has the sums already
        with into.lock:
            profile = into.profile = into.profile or self._new_profile()
            if into.sums is None and not assigner:
                into.sums = new_accumulator(self.sum_rounders, k).sums
            sums: Any = assigner.sums.report().sums if assigner else into.sums
            if block.number in into.added:
                row_costs = block.costs(labels, self.centers)
            else:
                into.added.add(block.number)
                added_to = sums[:0] if assigner else sums
                adding = accumulator_of(self.sum_rounders, added_to, np.zeros(k, int))
                rows = block.rows, block.numbers()
                row_costs = add_profiles(*rows, labels, self.centers, adding, profile)
        totals = _totals(block, labels, nearest, row_costs, k, self.sink)
        totals = so_far.totals + totals if so_far else totals
        exemplars = profile.exemplars, profile.exemplar_costs
        return into, ClusterDetails(totals, sums, profile.sums, *exemplars)

    def finish(self, state: tuple[_Profiling, ClusterDetails]) -> ClusterDetails:
        return state[1]

    def _new_profile(self) -> Profile:
        about = self.centers if self.about_centers else np.zeros(self.centers.shape)
        return new_profile(self.profile_rounders, about, EXEMPLARS)


@dataclass(frozen=True)
class ArraySink:
    """Puts labels straight into an array of this process. Not for clusters."""

    labels: np.ndarray
    wants_distances: bool = False
    n_nearest: int = 0

    def write(self, box: Box, labels: np.ndarray, *wanted: np.ndarray) -> None:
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
