"""The rows of a partition that could be first to change cluster: as many as its memory holds."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dkm.kernels.base.arrays import whole_tiles
from dkm.kernels.base.rows import Rows
from dkm.kernels.nearest.groups import Groups
from dkm.kernels.nearest.labels import nearest, nearest_with_horizons
from dkm.kernels.nearest.shifts import shifts_between
from dkm.passes.base import Memo, label_type
from dkm.passes.blocks import Block, joined_rows, size_of, take_rows

_PIECE_BYTES = 4_000_000
_FLOAT32_RANGE = 1e30


@dataclass(frozen=True)
class Route:
    """Where the centres are expected to go: together, in straight lines. A wrong one costs reads.

    A move of length s might change a distance by s, but few rows lie in line with it. Following
    the route shows what it really does to each row, and leaves only the strays from it to bound.
    """

    start: np.ndarray
    end: np.ndarray
    spreads: np.ndarray  # (k,) how far each centre may stray, relative to the others

    def strays(self, centers: np.ndarray) -> np.ndarray:
        """Each centre's distance from where it should be, at the likeliest stage of the route."""
        legs, weights = self.end - self.start, self.spreads**-2
        whole = np.einsum("ij,ij,i", legs, legs, weights)
        done = np.einsum("ij,ij,i", centers - self.start, legs, weights)
        stage = np.clip(done / whole, 0, 1) if whole > 0 else 0.0
        # Measured from the start, so that data far from the origin loses no digits.
        return shifts_between(stage * legs, centers - self.start)

    def horizons(self, rows: Rows, groups: Groups) -> tuple[np.ndarray, np.ndarray, float]:
        """As `nearest_with_horizons` at the start, but for horizons that hold all the way."""
        sags = shifts_between(self.start, self.end) / 2
        measure = partial(
            nearest_with_horizons, rows, groups=groups, spreads=self.spreads, sags=sags
        )
        labels, horizons, step = measure(self.start)
        if sags.any():
            last, later, its_step = measure(self.end)
            later *= min(its_step / step, 1e6) * (1 - 1e-6)
            np.minimum(horizons, later, out=horizons)
            horizons[last != labels] = -np.inf
        return labels, horizons, step


class Boundary:
    """Rows left out keep their labels until a centre strays by the horizon times its spread."""

    def __init__(self, route: Route, room: int, memo: Memo, last_horizon: float) -> None:
        self._route = route
        self._room, self._unseen, self._n_rows = room, memo.n_rows, memo.n_rows
        # Rows that are in memory anyway need no copy, only their labels.
        self.keeps_all = memo.blocks is not None and 4 * sum(map(len, memo.blocks)) <= room
        # Starting near the last horizon saves keeping many rows only to cut them again.
        likely = 1.4 * last_horizon if last_horizon > 0 and not self.keeps_all else np.inf
        self.horizon = likely if room > 0 else -np.inf
        self._offers: list[tuple[Block, np.ndarray, np.ndarray]] = []
        self._bytes = 0.0
        self._label_type = label_type(len(route.start))
        self.pieces: list[tuple[Rows, np.ndarray]] = []

    def covers(self, centers: np.ndarray) -> bool:
        excess = self._route.strays(centers) - self.horizon * self._route.spreads
        # A row moves between two clusters, so one may use what the other has to spare.
        return bool(np.sort(excess)[-2:].sum() < 0)

    def offer(self, block: Block, groups: Groups) -> np.ndarray:
        """Keep what is worth keeping of a block, and return its labels."""
        if self.keeps_all or self.horizon <= 0:
            labels = nearest(block.rows, self._route.start)
            if self.keeps_all:
                self.pieces.append((block.rows, np.resize(labels, whole_tiles(len(labels)))))
            return labels
        labels, steps, step = self._route.horizons(block.rows, groups)
        self._unseen -= size_of(block.box)
        near = np.flatnonzero(steps <= min(self.horizon / step * (1 + 1e-6), _FLOAT32_RANGE))
        # Beyond float32's range a horizon is cut short, which costs only reads.
        horizons = np.multiply(steps[near], step, dtype=float).clip(0, _FLOAT32_RANGE)
        horizons[horizons < 1 / _FLOAT32_RANGE] = 0
        self._add(block, near, labels, horizons.astype(np.float32))
        if self._bytes > self._room:
            # Cutting deeper while more is to come keeps the number of cuts small.
            self._cut(self._room * 0.99 * np.sqrt(1 - self._unseen / self._n_rows))
        return labels

    def _add(
        self, block: Block, near: np.ndarray, labels: np.ndarray, horizons: np.ndarray
    ) -> None:
        if len(near):
            weights = None if block.weights is None else block.weights[near]
            values, labels = take_rows(block.values, near), labels[near].astype(self._label_type)
            block = replace(block, values=values, weights=weights, places=None)
            self._offers.append((block, labels, horizons))
            self._bytes += block.nbytes + labels.nbytes + horizons.nbytes

    def _cut(self, size: float) -> None:
        step = 1 + sum(len(labels) for _, labels, _ in self._offers) // 100_000
        some = np.concatenate([horizons[::step] for _, _, horizons in self._offers])
        self.horizon = float(np.quantile(some, size / self._bytes, method="lower"))
        offers, self._offers, self._bytes = self._offers, [], 0.0
        while offers:
            block, labels, horizons = offers.pop()
            near = np.flatnonzero(horizons < self.horizon)
            self._add(block, near, labels, horizons[near])

    def seal(self) -> None:
        """Join small offers, as each piece has a fixed cost in every iteration."""
        while self._offers:
            run = [self._offers.pop()]
            while self._offers and sum(block.nbytes for block, _, _ in run) < _PIECE_BYTES:
                run.append(self._offers.pop())
            blocks, parts, _ = zip(*run, strict=True)
            rows = joined_rows(blocks)
            labels = np.resize(np.concatenate(parts, dtype=np.int32), whole_tiles(rows.n))
            self.pieces.append((rows, labels))
