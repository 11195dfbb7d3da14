"""The assigner for rows with no scratch space: it keeps those nearest a boundary between clusters.

A row's margin is how far the centres may deviate from their predicted path before it might change
cluster. The rows with the least margins are kept. While the centres deviate by less than the margin
of all other rows, the kept rows alone give exact sums, and nothing is read.
"""

from dataclasses import dataclass, replace

import numpy as np

from dkm.kernels.base.distances import shifts_between
from dkm.kernels.base.rows import Rows
from dkm.kernels.nearest.finder import Finder
from dkm.kernels.nearest.groups import Groups
from dkm.kernels.nearest.index import Labels
from dkm.kernels.nearest.packed import tiled
from dkm.kernels.nearest.scan import nearest_with_margins
from dkm.passes.assigners import PartialSums, RunningSums, Streamed, Summation, groups_of
from dkm.passes.base import RunCache
from dkm.passes.blocks import Block, joined_rows, take_rows

_PIECE_BYTES = 4_000_000
_FLOAT32_RANGE = 1e30
_LABELS_SHARE = 1 / 12  # of the room: labels that need more would crowd out the boundary rows


@dataclass(frozen=True)
class PredictedPath:
    """Where the centres are expected to go: together, in straight lines. A wrong one costs reads.

    A move of length s might change a distance by s, but few rows lie in line with it. Measuring
    rows at both ends shows what the move really does, and leaves only deviations from it to bound.
    """

    start: np.ndarray
    end: np.ndarray
    spreads: np.ndarray  # (k,) how far each centre may deviate, relative to the others

    @classmethod
    def standing(cls, centers: np.ndarray) -> "PredictedPath":
        return cls(centers, centers, np.ones(len(centers)))

    def deviations(self, centers: np.ndarray) -> np.ndarray:
        """Each centre's distance from where it should be, at the likeliest stage of the path."""
        legs, weights = self.end - self.start, self.spreads**-2
        whole = np.einsum("ij,ij,i", legs, legs, weights)
        done = np.einsum("ij,ij,i", centers - self.start, legs, weights)
        stage = np.clip(done / whole, 0, 1) if whole > 0 else 0.0
        # Measured from the start, so that data far from the origin loses no digits.
        return shifts_between(stage * legs, centers - self.start)

    def margins(self, rows: Rows, groups: Groups) -> tuple[np.ndarray, np.ndarray, float]:
        """As `nearest_with_margins` at the start, but for margins that hold all the way."""
        sags = shifts_between(self.start, self.end) / 2

        def measure(centers: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
            some = tiled(rows, centers, packed=False)
            return nearest_with_margins(some, centers, groups, self.spreads, sags=sags)

        labels, margins, step = measure(self.start)
        if sags.any():
            last, later, its_step = measure(self.end)
            later *= min(its_step / step, 1e6) * (1 - 1e-6)
            np.minimum(margins, later, out=margins)
            margins[last != labels] = -np.inf
        return labels, margins, step


class BoundaryRows(Streamed):
    def __init__(self, summation: Summation, finder: Finder, cache: RunCache) -> None:
        super().__init__(summation, finder, cache, cache.room * _LABELS_SHARE)
        centers = self.centers
        # A second set of sums follows the kept rows between reads.
        self._room = cache.room - self.nbytes - self.sums.nbytes
        self.nbytes, self._n_blocks, self._groups = cache.room, cache.n_blocks, groups_of(centers)
        self._margin = 0.0  # of all rows that are not kept, at least
        self.predict(PredictedPath.standing(centers))

    def predict(self, path: PredictedPath) -> None:
        """Forget the kept rows. The next read keeps those for this path."""
        self._path, self._unseen, self._bytes = path, self._n_blocks, 0.0
        # Starting near the last margin saves keeping many rows only to cut them again.
        self._margin = 1.4 * self._margin if self._margin > 0 else np.inf
        self._found: list[tuple[Block, np.ndarray, np.ndarray]] = []
        self._kept: list[tuple[Rows, Labels]] = []
        self._estimated: RunningSums | None = None

    def add(self, block: Block) -> None:
        self._unseen -= 1
        if not len(block):
            return None
        if self._margin <= 0:
            return self._relabel(block)
        labels, steps, step = self._path.margins(block.rows, self._groups)
        self._relabel(block, labels)
        near = np.flatnonzero(steps <= min(self._margin / step * (1 + 1e-6), _FLOAT32_RANGE))
        # Beyond float32's range a margin is cut short, which costs only reads.
        margins = np.multiply(steps[near], step, dtype=float).clip(0, _FLOAT32_RANGE)
        margins[margins < 1 / _FLOAT32_RANGE] = 0
        self._keep(block, near, labels, margins.astype(np.float32))
        if self._found and self._bytes > self._room:
            # Cutting deeper while more is to come keeps the number of cuts small.
            self._cut(self._room * 0.99 * np.sqrt(1 - self._unseen / self._n_blocks))
        return None

    def finish(self) -> PartialSums:
        """Join small finds, as each has a fixed cost in every iteration."""
        while self._found:
            run = [self._found.pop()]
            while self._found and sum(block.nbytes for block, _, _ in run) < _PIECE_BYTES:
                run.append(self._found.pop())
            blocks, labels, _ = zip(*run, strict=True)
            labels = Labels(len(self.centers), np.concatenate(labels))
            self._kept.append((joined_rows(blocks), labels))
        sums = self.sums.report()
        self._estimated = RunningSums(self.summation, sums)
        return replace(sums, moved=None, has_boundary_rows=True)

    def estimate(self, finder: Finder) -> tuple[PartialSums, bool, int]:
        """The sums if only kept rows moved, whether that is sure, and the number of kept rows."""
        assert self._estimated is not None
        for rows, labels in self._kept:
            self._estimated.apply(rows, labels.update(rows, finder))
        excess = self._path.deviations(finder.given) - self._margin * self._path.spreads
        # A row moves between two clusters, so one may use what the other has to spare.
        exact = bool(np.sort(excess)[-2:].sum() < 0)
        sums = replace(self._estimated.report(), has_boundary_rows=True)
        return sums, exact, sum(rows.n for rows, _ in self._kept)

    def _keep(
        self, block: Block, near: np.ndarray, labels: np.ndarray, margins: np.ndarray
    ) -> None:
        if len(near):
            weights = None if block.weights is None else block.weights[near]
            labels = labels[near].astype(np.min_scalar_type(len(self.centers) - 1))
            block = replace(
                block, values=take_rows(block.values, near), weights=weights, places=None
            )
            self._found.append((block, labels, margins))
            self._bytes += block.nbytes + labels.nbytes + margins.nbytes

    def _cut(self, size: float) -> None:
        step = 1 + sum(len(labels) for _, labels, _ in self._found) // 100_000
        some = np.concatenate([margins[::step] for _, _, margins in self._found])
        self._margin = float(np.quantile(some, max(0, size) / self._bytes, method="lower"))
        found, self._found, self._bytes = self._found, [], 0.0
        while found:
            block, labels, margins = found.pop()
            near = np.flatnonzero(margins < self._margin)
            self._keep(block, near, labels, margins[near])
