"""The last pass: label the rows by final centres, write the labels, and sum up each cluster."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from dkm.kernels.inspection import survey
from dkm.kernels.measures import Profile, add_profiles, exact_total
from dkm.kernels.totals import tally_of
from dkm.model import Space
from dkm.passes.assign import Ledger
from dkm.passes.base import Memo, Pass, costs, label
from dkm.passes.blocks import Block
from dkm.passes.statistics import fingerprint_of
from dkm.storage.source import Box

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


class Profiling(NamedTuple):
    sum_grid: np.ndarray
    grid: np.ndarray  # see `Profile`
    about: np.ndarray


@dataclass(frozen=True)
class Census:
    total_cost: int
    counts: np.ndarray
    fingerprint: int
    sink: Sink | None
    leftovers: Any
    sums: np.ndarray | None = None
    profile: Profile | None = None


def _join_profiles(left: Profile, right: Profile) -> Profile:
    numbers = np.hstack([left.exemplars, right.exemplars])
    row_costs = np.hstack([left.exemplar_costs, right.exemplar_costs])
    order = np.lexsort((numbers, row_costs))[:, :EXEMPLARS]
    nearest = (np.take_along_axis(each, order, axis=1) for each in (numbers, row_costs))
    return Profile(left.grid, left.about, left.sums + right.sums, *nearest)


@dataclass(frozen=True)
class Label(Pass[Census]):
    centers: np.ndarray
    sink: Sink | None = None
    with_fingerprint: bool = False
    profiling: Profiling | None = None

    visits_empty_blocks = True

    @staticmethod
    def merge(left: Census, right: Census) -> Census:
        both = replace(
            left,
            total_cost=left.total_cost + right.total_cost,
            counts=left.counts + right.counts,
            fingerprint=left.fingerprint + right.fingerprint,
            leftovers=left.sink and left.sink.merge(left.leftovers, right.leftovers),
        )
        if left.sums is None or left.profile is None or right.profile is None:
            return both
        return replace(
            both, sums=left.sums + right.sums, profile=_join_profiles(left.profile, right.profile)
        )

    def recall(self, memo: Memo) -> None:
        """Lloyd's ledger, if it has all rows, is at most a step from the final labels and sums."""
        kept = memo.kept
        if isinstance(kept, Ledger) and kept.is_whole and len(kept.centers) == len(self.centers):
            kept.follow(self.centers)
        else:
            memo.keep(None, 0)

    def _labels(self, memo: Memo, block: Block) -> np.ndarray:
        known = memo.kept.labels_of(block.rows) if memo.kept else None
        return label(block, self.centers) if known is None else known

    def visit(self, memo: Memo, state: Census | None, block: Block) -> Census:
        labels = self._labels(memo, block)
        row_costs = costs(block, labels, self.centers)
        census = Census(
            exact_total(row_costs, block.rows.weights),
            np.bincount(labels, minlength=len(self.centers)),
            fingerprint_of(block, survey(block.stored_rows)[1]) if self.with_fingerprint else 0,
            self.sink,
            self._write(block, labels, row_costs),
        )
        census = (
            self._with_blank_profile(census, memo) if state is None else self.merge(state, census)
        )
        if self.profiling and census.profile and census.sums is not None:
            unknown = census.sums[:0] if memo.kept else census.sums
            tally = tally_of(self.profiling.sum_grid, unknown, np.zeros_like(census.counts))
            add_profiles(block.rows, block.index(), labels, row_costs, tally, census.profile)
        return census

    def _write(self, block: Block, labels: np.ndarray, row_costs: np.ndarray) -> Any:
        if self.sink is None:
            return None
        distances = None
        if self.sink.wants_distances:
            distances = block.spread_over_box(as_distances(block.space, row_costs), np.nan)
        return self.sink.write(block.box, block.spread_over_box(labels, -1), distances)

    def _with_blank_profile(self, census: Census, memo: Memo) -> Census:
        if self.profiling is None:
            return census
        k, (sum_grid, grid, about) = len(self.centers), self.profiling
        nobody = np.full((k, EXEMPLARS), -1), np.full((k, EXEMPLARS), np.inf)
        profile = Profile(grid, about, np.zeros((k, *grid.shape)), *nobody)
        sums = memo.kept.tally.sums if memo.kept else np.zeros((k, *sum_grid.shape))
        return replace(census, sums=sums, profile=profile)
