"""One row's few nearest centres, in the order that a naive float64 program gives them."""

from typing import NamedTuple

import numpy as np

from dkm.kernels.base.distances import new_stack, wins
from dkm.kernels.base.jit import inline
from dkm.kernels.base.simd import item, put


class Ranking(NamedTuple):
    labels: np.ndarray
    squares: np.ndarray  # their distances
    d: int
    stack: np.ndarray
    manhattan: bool


def new_ranking(count: int, d: int, manhattan: bool = False) -> Ranking:
    return Ranking(np.zeros(count, np.int32), np.zeros(count), d, new_stack(), manhattan)


@inline
def offer(
    ranking: Ranking, filled: int, row: np.ndarray, centers: np.ndarray, j: int, square: float
) -> int:
    """Give centre j its place among the `filled` so far, and return how many there are now."""
    size, place, challenger = len(ranking.labels), filled, (np.int64(j), square)
    while place:
        holder = np.int64(item(ranking.labels, place - 1)), item(ranking.squares, place - 1)
        if not wins(row, centers, ranking.d, ranking.manhattan, ranking.stack, challenger, holder):
            break
        if place < size:
            put(ranking.labels, place, holder[0])
            put(ranking.squares, place, holder[1])
        place -= 1
    if place < size:
        put(ranking.labels, place, j)
        put(ranking.squares, place, square)
    return min(filled + 1, size)
