"""The rows that changed cluster."""

from typing import NamedTuple

import numpy as np

from dkm.kernels.base.arrays import NO_INT32
from dkm.kernels.base.jit import inline
from dkm.kernels.base.simd import put


class Moves(NamedTuple):
    rows: np.ndarray = NO_INT32  # empty for every row in turn
    old: np.ndarray = NO_INT32  # empty if they come from nowhere
    new: np.ndarray = NO_INT32


@inline
def record_move(moves: Moves, moved: int, row: int, old: int, new: int) -> int:
    put(moves.rows, moved, row)
    put(moves.old, moved, old)
    put(moves.new, moved, new)
    return moved + 1


def new_moves(n: int) -> Moves:
    return Moves(*np.empty((3, n), np.int32))


def first_moves(moves: Moves, count: int) -> Moves:
    return Moves(*(column[:count] for column in moves))
