"""Passes over a stretch of rows, for the algorithms that visit rows in order."""

from dataclasses import dataclass
from functools import cached_property, partial, reduce

import numpy as np

from dkm.kernels.nearest.finder import Finder
from dkm.kernels.nearest.groups import Groups, group_size, in_groups, one_by_one
from dkm.kernels.nearest.int16 import PANEL
from dkm.kernels.nearest.packed import PackedRows
from dkm.kernels.nearest.scan import nearest_with_margins
from dkm.passes.base import BlockPass, Pass, RunCache
from dkm.passes.blocks import Block, span_of
from dkm.polling import Pool
from dkm.runtime.plan import cut_evenly

OVERDRAFT = 4  # a screen sends at most this many times its share
_JUDGED_ROWS = 2000
_THREAD_TERMS = 30_000_000  # rows times centres times features, that are worth a thread
_FEWEST_GROUPED, _EVEN_SHRINKS = 16, 0.002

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

    def __add__(self, other: "Unsettled") -> "Unsettled":
        return Unsettled(min(self.allowance, other.allowance), self.parts + other.parts)


class _PackedBlocks(dict[int, PackedRows]):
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

    visits_empty_blocks = True
    merge = staticmethod(Unsettled.__add__)

    def span(self) -> range:
        return self.rows

    def visit(self, cache: RunCache, state: Unsettled | None, block: Block) -> Unsettled:
        """A window often lies in one block, which then takes the idle threads."""
        part = block.within(self.rows)
        if self.share >= 1 or not len(part):
            found = [Unsettled(np.inf, [part])]
        else:
            screen = partial(self._screen, block, self._packed(cache, block))
            threads = round(cache.context.threads * len(part) / len(self.rows))
            threads = max(1, min(threads, len(part) * (self.centers.size + 256) // _THREAD_TERMS))
            first, *others = map(part.within, cut_evenly(span_of(part.box, part.shape), threads))
            with Pool() as pool:
                futures = [pool.submit(screen, each) for each in others]
                found = [screen(first), *(future.result() for future in futures)]
        return reduce(self.merge, found if state is None else [state, *found])

    def _packed(self, cache: RunCache, block: Block) -> PackedRows | None:
        """Resident rows are quantised once, if there is room."""
        if (kept := cache.get(_PackedBlocks)) is None:
            size = sum(PackedRows.bytes_for(*each.values.shape) for each in cache.resident or [])
            if not (block.is_dense and 0 < size <= cache.room):
                return None
            cache.keep(kept := _PackedBlocks(), size)
        if block.number not in kept:
            kept[block.number] = PackedRows(block.rows, self.centers)
        return kept[block.number]

    @cached_property
    def _groups(self) -> Groups:
        """A group costs each row a root and a division, and has its members' worst factors."""
        size, spreads = group_size(*self.centers.shape), self.spreads
        if len(spreads) >= _FEWEST_GROUPED and np.ptp(self.shrinks) < _EVEN_SHRINKS:
            size = max(size, PANEL)
        return one_by_one(len(spreads)) if size == 1 else in_groups(np.argsort(spreads), size)

    def _screen(self, whole: Block, packed: PackedRows | None, block: Block) -> Unsettled:
        if not len(block):
            return Unsettled(np.inf, [])
        given = self.centers, self._groups, self.spreads, self.stretches, self.shrinks
        if packed is None:
            nearest, margins, step = nearest_with_margins(block.rows, *given)
        else:
            nearest, margins, step = packed.margins(_run_in(whole, block), *given)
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
