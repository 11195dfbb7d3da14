"""The rows of a partition that could be first to change cluster: as many as its memory holds."""

from dataclasses import replace

import numpy as np

from dkm.kernels.rows import Rows, as_rows
from dkm.kernels.tracker import shifts_between, whole_tiles
from dkm.passes.base import Memo
from dkm.passes.blocks import Block, size_of, take_rows
from dkm.passes.picks import stack

_ROW_EXTRA = 8  # a label and a horizon
_PIECE_BYTES = 4_000_000


class Boundary:
    """Rows left out keep their labels until a centre has gone the horizon times its speed."""

    def __init__(self, centers: np.ndarray, speeds: np.ndarray, room: int, memo: Memo) -> None:
        self._centers, self._speeds = centers, speeds
        self._room, self._unseen, self._n_rows = room, memo.n_rows, memo.n_rows
        # Rows that are in memory anyway need no copy, only their labels.
        self._keeps_all = memo.blocks is not None and 4 * sum(map(len, memo.blocks)) <= room
        self._horizon = np.inf if room > 0 else -np.inf
        self._offers: list[tuple[Block, np.ndarray, np.ndarray]] = []
        self._bytes = 0.0
        self.pieces: list[tuple[Rows, np.ndarray]] = []

    def covers(self, centers: np.ndarray) -> bool:
        return bool((shifts_between(self._centers, centers) < self._horizon * self._speeds).all())

    def offer(self, block: Block, labels: np.ndarray, horizons: np.ndarray) -> None:
        if self._keeps_all:
            self.pieces.append((block.rows, np.resize(labels, whole_tiles(len(labels)))))
            return
        self._unseen -= size_of(block.box)
        self._add(block, labels, horizons.astype(np.float32))
        if self._bytes > self._room:
            # Cutting deeper while more is to come keeps the number of cuts small.
            self._cut(self._room * 0.99 * np.sqrt(1 - self._unseen / self._n_rows))

    def _add(self, block: Block, labels: np.ndarray, horizons: np.ndarray) -> None:
        near = np.flatnonzero(horizons < self._horizon)
        if len(near):
            weights = None if block.weights is None else block.weights[near]
            block = replace(
                block, values=take_rows(block.values, near), weights=weights, places=None
            )
            self._offers.append((block, labels[near], horizons[near]))
            self._bytes += block.nbytes + _ROW_EXTRA * len(near)

    def _cut(self, size: float) -> None:
        step = 1 + sum(len(labels) for _, labels, _ in self._offers) // 100_000
        some = np.concatenate([horizons[::step] for _, _, horizons in self._offers])
        self._horizon = float(np.quantile(some, size / self._bytes, method="lower"))
        offers, self._offers, self._bytes = self._offers, [], 0.0
        while offers:
            self._add(*offers.pop())

    def seal(self) -> None:
        """Join small offers, as each piece has a fixed cost in every iteration."""
        while self._offers:
            run = [self._offers.pop()]
            while self._offers and sum(block.nbytes for block, _, _ in run) < _PIECE_BYTES:
                run.append(self._offers.pop())
            blocks, labels, _ = zip(*run, strict=True)
            weights = (
                None if blocks[0].weights is None else stack([block.weights for block in blocks])
            )
            rows = as_rows(stack([block.values for block in blocks]), weights, blocks[0].space)
            self.pieces.append((rows, np.resize(np.concatenate(labels), whole_tiles(rows.n))))
