"""A few Lloyd iterations on a few dense rows, where Python's share of each would be most of it."""

import numpy as np

from dkm.kernels.base.arrays import padded
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.rows import Batch, Moves, Rows, new_batch
from dkm.kernels.base.simd import STRIP, item, put
from dkm.kernels.direct import Panels, label_rows, new_panels
from dkm.kernels.sums.accumulator import (
    NO_ANCHORS,
    Accumulator,
    apply_dense,
    plain_accumulator,
    update_centers,
)


@inline
def _copy_sideways(panels: Panels) -> None:
    (k, width), d = panels.centers.shape, panels.sideways.shape[1]
    for j in range(k):
        for f in range(d):
            at = (j // STRIP * d + f) * STRIP + j % STRIP
            put(panels.sideways, at, item(panels.centers, j * width + f))


@kernel
def _iterate(
    rows: Rows,
    batch: Batch,
    panels: Panels,
    joining: Moves,
    last: np.ndarray,
    no_anchors: np.ndarray,
    accumulator: Accumulator,
    masses: np.ndarray,
    spare: np.ndarray,
    iterations: int,
) -> None:
    labels = joining.new
    label_rows(rows, batch, panels, labels)
    for _ in range(iterations):
        moved = False
        for row in range(rows.n):
            moved |= item(labels, row) != item(last, row)
            put(last, row, item(labels, row))
        if not moved:
            return
        for at in range(accumulator.sums.size):
            put(accumulator.sums, at, 0.0)
        apply_dense(rows, batch, joining, no_anchors, accumulator, spare)
        update_centers(accumulator, False, panels.centers, masses)
        _copy_sideways(panels)
        label_rows(rows, batch, panels, labels)


def iterate(rows: Rows, start: np.ndarray, iterations: int) -> tuple[np.ndarray, np.ndarray]:
    """The centres and labels. A cluster that is empty stays where it is."""
    batch, centers, k = new_batch(rows), padded(start), len(start)
    labels, last = np.full((2, rows.n), -1, np.int32)
    panels, sums = new_panels(rows, batch, centers, False), plain_accumulator(rows, k)
    room = np.empty(k), np.empty((2, batch.size))
    _iterate(rows, batch, panels, Moves(new=labels), last, NO_ANCHORS, sums, *room, iterations)
    return centers[:, : rows.d], labels
