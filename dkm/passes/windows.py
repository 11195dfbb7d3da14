"""Passes over a stretch of rows, for the algorithms that visit rows in order."""

from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np

from dkm.kernels.nearest.finder import Finder
from dkm.kernels.nearest.groups import Groups, group_size, in_groups, one_by_one
from dkm.kernels.nearest.int16 import PANEL
from dkm.kernels.nearest.packed import TiledRows, packed_bytes, run_of, tiled
from dkm.kernels.nearest.scan import nearest_with_margins
from dkm.passes.base import BlockPass, Pass, RunCache
from dkm.passes.blocks import Block, joined_rows, span_of
from dkm.polling import Pool
from dkm.runtime.plan import cut_evenly

OVERDRAFT = 4  # a screen sends at most this many times its share
_JUDGED_ROWS = 2000
_THREAD_TERMS = 30_000_000  # rows times centres times features, that are worth a thread
_FEWEST_GROUPED, _EVEN_SHRINKS = 16, 0.002

RowNumbers = np.ndarray | range
RowLabels = list[tuple[np.ndarray | slice, np.ndarray]]


@dataclass(frozen=True)
class Nearest(BlockPass[RowLabels]):
    """Row numbers, and the nearest centre of each."""

    rows: range
    centers: np.ndarray
    dtype: np.dtype

    merge = staticmethod(list.__add__)

    def span(self) -> range:
        return self.rows

    def summarize(self, block: Block) -> RowLabels:
        block = block.within(self.rows)
        return [(block.positions(), block.nearest(Finder(self.centers)).astype(self.dtype))]


@dataclass(frozen=True)
class Unsettled:
    """The rows that could move before some centre has moved by `allowance` times its spread."""

    allowance: float  # not positive if they are too many to send
    parts: list[Block]
    packed: dict[int, TiledRows] = field(default_factory=dict)  # some parts, by block number

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"packed": {}}

    def __add__(self, other: "Unsettled") -> "Unsettled":
        allowance = min(self.allowance, other.allowance)
        return Unsettled(allowance, self.parts + other.parts, self.packed | other.packed)

    def in_order(self, centers: np.ndarray, lasts: bool) -> list[tuple[RowNumbers, TiledRows]]:
        """The rows, ready to be visited: more than once if the window `lasts`."""
        parts = [part for part in self.parts if len(part)]
        spans = [span_of(part.box, part.shape) for part in parts]
        lasts &= all(part.is_dense for part in parts)
        # Tiles of a cube interleave.
        is_sorted = all(first.stop <= second.start for first, second in pairwise(spans))
        if not parts or (is_sorted and self.allowance == np.inf):
            return [
                (
                    span if len(span) == len(part) else part.index(),
                    self.packed.get(part.number) or tiled(part.rows, centers, packed=lasts),
                )
                for part, span in zip(parts, spans, strict=True)
            ]
        numbers = np.concatenate([part.index() for part in parts])
        order = slice(None) if is_sorted else np.argsort(numbers, kind="stable")
        rows = joined_rows(parts, order)
        return [(numbers[order], tiled(rows, centers, packed=lasts))]


class _PackedBlocks(dict[int, TiledRows]):
    """By the block's number."""


@dataclass(frozen=True)
class Screen(Pass[Unsettled]):
    """Find the rows that want to move, and about `share` of all rows that come closest to it."""

    rows: range
    share: float
    labels: np.ndarray  # of `rows`
    centers: np.ndarray
    spreads: np.ndarray  # see `kernels.nearest.margins`
    stretches: np.ndarray
    shrinks: np.ndarray
    stays_here: bool  # the summary is not sent to another process

    visits_empty_blocks = True
    merge = staticmethod(Unsettled.__add__)

    def span(self) -> range:
        return self.rows

    def visit(self, cache: RunCache, state: Unsettled | None, block: Block) -> Unsettled:
        """A window often lies in one block, which then takes the idle threads."""
        part = block.within(self.rows)
        if not len(part):
            found = [Unsettled(np.inf, [])]
        elif self.share >= 1:
            packed = self._packed(cache, block) if self.stays_here else None
            own = {block.number: run_of(packed, _run_in(block, part))} if packed else {}
            found = [Unsettled(np.inf, [part], own)]
        else:
            screen = partial(self._screen, block, self._packed(cache, block))
            threads = round(cache.context.threads * len(part) / len(self.rows))
            threads = max(1, min(threads, len(part) * (self.centers.size + 256) // _THREAD_TERMS))
            first, *others = map(part.within, cut_evenly(span_of(part.box, part.shape), threads))
            with Pool() as pool:
                futures = [pool.submit(screen, each) for each in others]
                found = [screen(first), *(future.result() for future in futures)]
        return reduce(self.merge, found if state is None else [state, *found])

    def _packed(self, cache: RunCache, block: Block) -> TiledRows | None:
        """Resident rows are quantised once, if there is room."""
        if (kept := cache.get(_PackedBlocks)) is None:
            size = sum(packed_bytes(*each.values.shape) for each in cache.resident or [])
            if not (block.is_dense and 0 < size <= cache.room):
                return None
            cache.keep(kept := _PackedBlocks(), size)
        if block.number not in kept:
            kept[block.number] = tiled(block.rows, self.centers, packed=True)
        return kept[block.number]

    @cached_property
    def _groups(self) -> Groups:
        """A group costs each row a root and a division, and has its members' worst factors."""
        size, spreads = group_size(*self.centers.shape), self.spreads
        if len(spreads) >= _FEWEST_GROUPED and np.ptp(self.shrinks) < _EVEN_SHRINKS:
            size = max(size, PANEL)
        return one_by_one(len(spreads)) if size == 1 else in_groups(np.argsort(spreads), size)

    def _screen(self, whole: Block, packed: TiledRows | None, block: Block) -> Unsettled:
        if not len(block):
            return Unsettled(np.inf, [])
        given = self.centers, self._groups, self.spreads, self.stretches, self.shrinks
        run = packed and run_of(packed, _run_in(whole, block))
        nearest, margins, step = nearest_with_margins(
            run or tiled(block.rows, self.centers, packed=False), *given
        )
        would_move = nearest != self.labels[block.positions(self.rows.start)]
        judged = slice(None, None, 1 + len(block) // _JUDGED_ROWS)
        some = np.where(would_move[judged], -np.inf, margins[judged])
        rank = np.count_nonzero(some <= 0) + int(self.share * len(some))
        ceiling = np.partition(some, rank)[rank] if rank < len(some) else np.inf
        chosen = np.flatnonzero(would_move | (margins < ceiling))
        if len(chosen) > OVERDRAFT * self.share * len(block) + _JUDGED_ROWS // 100:
            return Unsettled(0.0, [])
        return Unsettled(float(ceiling) * step * (1 - 1e-6), [block.take(chosen)])


def _run_in(whole: Block, part: Block) -> range:
    """Where the rows are that `whole.within` gave."""
    if part.places is None:
        first = part.box[0].start - whole.box[0].start
    elif whole.places is None:
        first = int(part.places[0])
    else:
        first = int(np.searchsorted(whole.places, part.places[0]))
    return range(first, first + len(part))
