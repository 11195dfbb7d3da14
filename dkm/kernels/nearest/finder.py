"""Find rows' nearest centres by the cheapest exact means: a tree, sketches, or the plain screen.

A few rows try each of them, once there has been enough work to pay for that. The choice affects
time alone.
"""

import threading
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dkm.kernels.base.arrays import NO_INT32, as_centers
from dkm.kernels.base.blas import serial_blas
from dkm.kernels.base.rows import Rows, subset
from dkm.kernels.base.simd import TILE
from dkm.kernels.inspection import FaultyRowsError, all_ordinary
from dkm.kernels.nearest.leaders import MOST_CENTERS, rank_all
from dkm.kernels.nearest.quantizer import (
    QuantizedCenters,
    Quantizer,
    fit_quantizer,
    probes_of,
    quantize_centers,
    still_fits,
)
from dkm.kernels.nearest.scan import screen_all, screen_unchecked
from dkm.kernels.nearest.sieve import RowSketches, Sieve, new_row_sketches, sift
from dkm.kernels.nearest.sketch import (
    HAS_INT8,
    MOST_AXES,
    NO_AXES,
    Axes,
    Sketcher,
    choose_axes,
    new_sketcher,
    principal_axes,
    sketch_centers,
)
from dkm.kernels.nearest.sparse import is_sparse_enough, rank_sparse
from dkm.kernels.nearest.tree import Tree, build_tree, search_tree

_MOST_TREE_FEATURES, _FEWEST_SKETCHED_FEATURES = 24, 16
_SKETCH_SIZES = 8, 12, 16, 24, 32, 48, 64, 96, 128, 144, 160, 192, 256, 320, 384, 512
_LEAST_CYCLES = 700  # of the plain screen for one row: nothing else does with much less
_WORK_OVER_TRIAL = 10
_MOST_COST = 0.75  # of the plain screen's
_TRIAL_ROWS = 96
_MOST_RANKED = 32  # at once; beyond it, sifting costs less than keeping them all in order


@dataclass
class Choice:
    """The means that a trial chose. It serves centres that have moved on since."""

    k: int
    work: float = 0.0  # cycles that the plain screen would have taken so far
    age: int = 0  # sets of centres since the first
    cycles: float = np.inf  # for each row, unless the plain screen is best
    axes: Axes | None = None  # none for a tree
    trial_due: bool = True
    was_hinted: bool = False
    # The last that were used. While they stay, rows keep their sketches.
    quantizer: Quantizer | None = None
    sketcher: Sketcher | None = None


class Finder:
    """For one set of centres, which must not change. Threads may share it."""

    def __init__(self, centers: np.ndarray, count: int = 1, earlier: Choice | None = None) -> None:
        """It finds the `count` nearest centres of each row."""
        self.given, self.count, k = centers, count, len(centers)
        self.choice = earlier if earlier and k / 2 < earlier.k < 2 * k else Choice(k)
        self.passes_left = 0  # at most, after the one that these centres are for
        self._lock, self._is_used = threading.RLock(), False
        self._quantized: tuple[Quantizer, QuantizedCenters] | None = None
        self._sieve: Sieve | None = None
        self._tree: Tree | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Finder, (self.given, self.count)

    @cached_property
    def centers(self) -> np.ndarray:
        """As kernels read them."""
        return as_centers(self.given)

    def release(self) -> None:
        """Let go of all that was prepared."""
        with self._lock:
            self._quantized = self._sieve = self._tree = None

    def cost(self, rows: Rows, *, hinted: bool = False, kept: bool = False) -> float:
        """As a share of the plain screen's: 1 if that is used. The rows' sketches may be `kept`."""
        plain = self._plain_cycles(rows.d)
        if plain < _LEAST_CYCLES or is_sparse_enough(rows) or not rows.n:
            return 1.0
        with self._lock:
            choice = self.choice
            if not self._is_used:
                # A start's first move changes it most.
                choice.trial_due |= choice.age == 1 and not choice.was_hinted
                choice.age, self._is_used = choice.age + 1, True
            choice.work += rows.n * plain
            if choice.trial_due and choice.work > _WORK_OVER_TRIAL * self._trial_cycles(rows.d):
                self._try(rows, hinted, kept)
            return min(1.0, choice.cycles / plain)

    def find(
        self, rows: Rows, hints: np.ndarray = NO_INT32, out: np.ndarray | None = None
    ) -> np.ndarray:
        """(n, count): each row's nearest centres, in order. A hint is a centre near the row."""
        prunes = self.cost(rows, hinted=hints.size > 0) < 1
        if not prunes and self.count == 1 and out is None:
            return screen_all(rows, self.centers)[:, None]
        out = np.empty((rows.n, self.count), np.int32) if out is None else out
        if not rows.n:
            return out
        with self._lock:
            axes, uses_tree = self.choice.axes, prunes and self.choice.axes is None
        if uses_tree:
            search_tree(rows, self._own_tree(rows.d), self.centers, out)
        elif is_sparse_enough(rows):
            rank_sparse(rows, self.centers, out)
        elif prunes or len(self.given) > MOST_CENTERS or self.count > _MOST_RANKED:
            sift(rows, self._own_sieve(rows, axes), out, hints)
        else:
            rank_all(rows, self.centers, out)
        return out

    def nearest(self, rows: Rows, hints: np.ndarray = NO_INT32) -> np.ndarray:
        return self.find(rows, hints)[:, 0]

    def nearest_again(
        self, rows: Rows, hints: np.ndarray, known: RowSketches | None
    ) -> tuple[np.ndarray, RowSketches | None]:
        """`nearest` for rows that will be asked about again, with what is known of them."""
        if (axes := self.choice.axes) is None:
            return self.nearest(rows, hints), None
        sieve, out = self._own_sieve(rows, axes), np.empty((rows.n, 1), np.int32)
        if known is None or known.sketcher is not sieve.sketcher:
            known = new_row_sketches(sieve.sketcher, rows.n)
        sift(rows, sieve, out, hints, known)
        return out[:, 0], known

    def nearest_unchecked(self, rows: Rows) -> np.ndarray:
        """For dense rows as stored, or FaultyRowsError."""
        if self._plain_cycles(rows.d) < _LEAST_CYCLES:
            return screen_unchecked(rows, self.centers)
        if not all_ordinary(rows):
            raise FaultyRowsError
        return self.nearest(rows)

    def find_unchecked(self, rows: Rows, out: np.ndarray) -> None:
        """`find`, likewise."""
        if self._plain_cycles(rows.d) < _LEAST_CYCLES:
            rank_all(rows, self.centers, out, unchecked=True)
        elif all_ordinary(rows):
            self.find(rows, out=out)
        else:
            raise FaultyRowsError

    def quantized_for(self, rows: Rows) -> tuple[Quantizer, QuantizedCenters]:
        held = self._quantized
        if held is not None and still_fits(held[0], rows):
            return held
        with self._lock:
            if self._quantized is held or not still_fits(self._quantized[0], rows):  # type: ignore[index]
                self._quantized = self._sieve = held = None
                quantizer = self.choice.quantizer
                if quantizer is None or not still_fits(quantizer, rows):
                    quantizer = fit_quantizer(rows, self.centers, is_sample=True)
                self._quantized = quantizer, quantize_centers(self.centers, quantizer)
            assert self._quantized is not None
            return self._quantized

    def _own_tree(self, d: int) -> Tree:
        with self._lock:
            self._tree = self._tree or build_tree(self.centers[:, :d])
            return self._tree

    def _own_sieve(self, rows: Rows, axes: Axes | None) -> Sieve:
        quantizer, quantized = self.quantized_for(rows)
        with self._lock:
            sieve = self._sieve
            fits = sieve and sieve.quantized is quantized
            if not (sieve and fits and sieve.sketcher.axes is (axes.words if axes else NO_AXES)):
                choice, sketcher = self.choice, self.choice.sketcher
                serves = axes and sketcher and sketcher.axes is axes.words
                if not (sketcher and serves and choice.quantizer is quantizer):
                    sketcher = new_sketcher(axes, quantizer)
                    choice.quantizer, choice.sketcher = quantizer, sketcher
                sketches = sketch_centers(sketcher, quantized)
                sieve = self._sieve = Sieve(self.centers, quantizer, quantized, sketcher, sketches)
            return sieve

    def _plain_cycles(self, d: int) -> float:
        return len(self.given) * (d / 2 + 4) / TILE

    def _trial_cycles(self, d: int) -> float:
        k, size = len(self.given), min(d, MOST_AXES)
        return 2e6 + d * size**2 * (d >= _FEWEST_SKETCHED_FEATURES) + k * (500 + d * size / 50)

    def _try(self, rows: Rows, hinted: bool, kept: bool) -> None:
        some, d = subset(rows, probes_of(rows)[:_TRIAL_ROWS]), rows.d
        out = np.empty((some.n, self.count), np.int32)
        options: list[tuple[float, Axes | None]] = []
        if d <= _MOST_TREE_FEATURES:
            visiting = search_tree(some, self._own_tree(d), self.centers, out)
            options.append((visiting + 100 * (out.size - some.n), None))
        if d >= _FEWEST_SKETCHED_FEATURES:
            with serial_blas():
                options.append(self._best_sketch(some, rows, out, hinted, kept))
        cycles, axes = min(options, key=lambda option: option[0])
        choice, cycles = self.choice, cycles / some.n
        ordering = (self.count > 1) * (len(self.given) / 8 + 60 * self.count)
        pays = cycles < _MOST_COST * (self._plain_cycles(d) + ordering)
        cycles *= self._plain_cycles(d) / (self._plain_cycles(d) + ordering)  # as `cost` has it
        choice.cycles, choice.axes = (cycles, axes) if pays else (np.inf, None)
        choice.trial_due, choice.was_hinted = False, hinted
        self._tree = self._tree if pays and axes is None else None

    def _best_sketch(
        self, some: Rows, rows: Rows, out: np.ndarray, hinted: bool, kept: bool
    ) -> tuple[float, Axes]:
        """Longer sketches cost more and rule out more. Walk towards the best length."""
        principal = principal_axes(self.centers[:, : rows.d])
        most = min(len(principal.axes), rows.d if HAS_INT8 else rows.d * 2 // 3)
        sizes, hints = [size for size in _SKETCH_SIZES if size <= most], NO_INT32
        tried: dict[int, tuple[float, Axes]] = {}
        if hinted:
            sift(some, self._own_sieve(rows, None), out)
            hints = out[:, 0].copy()

        def cycles(place: int) -> float:
            if 0 <= place < len(sizes) and place not in tried:
                axes = choose_axes(principal, sizes[place])
                sieve = self._own_sieve(rows, axes)
                known = new_row_sketches(sieve.sketcher, 0) if kept else None
                tried[place] = sift(some, sieve, out, hints, known), axes
            return tried[place][0] if place in tried else np.inf

        place = min(int(np.searchsorted(sizes, rows.d / 3)), len(sizes) - 1)
        step = 1 if cycles(place + 1) < cycles(place) else -1
        while cycles(place + step) < cycles(place):
            place += step
        return tried[place]


def nearest(rows: Rows, centers: np.ndarray) -> np.ndarray:
    """Each row's nearest centre."""
    return Finder(centers).nearest(rows)
