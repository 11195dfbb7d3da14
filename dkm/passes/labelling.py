"""The last pass: label the rows by final centres, write the labels, and sum up each cluster."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from dkm.kernels.base.arrays import aligned_zeros
from dkm.kernels.sums.measures import count_labels, exact_total
from dkm.kernels.sums.profiles import Profile, add_profiles
from dkm.kernels.sums.totals import tally_of
from dkm.model import Space
from dkm.passes.base import Memo, Pass, Summary, costs
from dkm.passes.blocks import Block
from dkm.passes.ledger import Ledger, labels_under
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

    def recall(self, memo: Memo) -> None:
        """Lloyd's ledger, if it has all rows, is at most a step from the final labels and sums."""
        kept = memo.kept
        if isinstance(kept, Ledger) and kept.is_whole and len(kept.centers) == len(self.centers):
            kept.follow(self.centers)
        else:
            memo.keep(None, 0)


@dataclass(frozen=True)
class Census:
    total_cost: int
    counts: np.ndarray
    fingerprint: int
    sink: Sink | None
    leftovers: Any

    def __add__(self, other: "Census") -> "Census":
        return Census(
            self.total_cost + other.total_cost,
            self.counts + other.counts,
            self.fingerprint + other.fingerprint,
            self.sink,
            self.sink and self.sink.merge(self.leftovers, other.leftovers),
        )


def _census(
    block: Block, labels: np.ndarray, row_costs: np.ndarray, k: int, sink: Sink | None
) -> Census:
    """Count a block's rows and their cost, and write their labels."""
    distances = leftovers = None
    if sink is not None:
        if sink.wants_distances:
            distances = block.spread_over_box(as_distances(block.space, row_costs), np.nan)
        leftovers = sink.write(block.box, block.spread_over_box(labels, -1), distances)
    total_cost = exact_total(row_costs, block.rows.weights)
    return Census(total_cost, count_labels(labels, k), 0, sink, leftovers)


@dataclass(frozen=True)
class Label(AfterFit[Census]):
    sink: Sink | None = None
    with_fingerprint: bool = False

    visits_empty_blocks = True
    merge = staticmethod(Census.__add__)

    def visit(self, memo: Memo, state: Census | None, block: Block) -> Census:
        labels = labels_under(memo, block, self.centers)
        row_costs = costs(block, labels, self.centers)
        census = _census(block, labels, row_costs, len(self.centers), self.sink)
        if self.with_fingerprint:
            census = replace(census, fingerprint=block.fingerprint())
        return census if state is None else state + census


@dataclass(frozen=True)
class Description:
    census: Census
    sums: np.ndarray  # as in `Tally`
    profile: Profile

    def __add__(self, other: "Description") -> "Description":
        profile = _join_profiles(self.profile, other.profile)
        return Description(self.census + other.census, self.sums + other.sums, profile)


def _join_profiles(left: Profile, right: Profile) -> Profile:
    numbers = np.hstack([left.exemplars, right.exemplars])
    row_costs = np.hstack([left.exemplar_costs, right.exemplar_costs])
    order = np.lexsort((numbers, row_costs))[:, :EXEMPLARS]
    nearest = (np.take_along_axis(each, order, axis=1) for each in (numbers, row_costs))
    return Profile(left.grid, left.about, left.sums + right.sums, *nearest)


@dataclass(frozen=True)
class Describe(AfterFit[Description]):
    """`Label`, with each cluster's sums and profile."""

    sink: Sink | None
    sum_grid: np.ndarray
    profile_grid: np.ndarray
    about: np.ndarray  # see `Profile`

    visits_empty_blocks = True
    merge = staticmethod(Description.__add__)

    def visit(self, memo: Memo, state: Description | None, block: Block) -> Description:
        k, labels = len(self.centers), labels_under(memo, block, self.centers)
        sums, profile = (state.sums, state.profile) if state else self._blank(memo)
        # A ledger has the sums already.
        tally = tally_of(self.sum_grid, sums[:0] if memo.kept else sums, np.zeros(k, np.int64))
        row_costs = add_profiles(block.rows, block.numbers(), labels, self.centers, tally, profile)
        census = _census(block, labels, row_costs, k, self.sink)
        return Description(state.census + census if state else census, sums, profile)

    def _blank(self, memo: Memo) -> tuple[np.ndarray, Profile]:
        k = len(self.centers)
        sums = memo.kept.tally.sums if memo.kept else aligned_zeros(k, *self.sum_grid.shape)
        squares = aligned_zeros(k, *self.profile_grid.shape)
        nobody = np.full((k, EXEMPLARS), -1), np.full((k, EXEMPLARS), np.inf)
        return sums, Profile(self.profile_grid, self.about, squares, *nobody)
