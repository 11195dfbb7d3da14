"""One row's few nearest centres, in the order that a naive float64 program gives them."""

from typing import NamedTuple

import numpy as np

from dkm.kernels.base.distances import distance, new_stack, squared_distance, wins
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


@inline
def order_exactly(
    row: np.ndarray, centers: np.ndarray, ranking: Ranking, labels: np.ndarray, run: range
) -> None:
    """Begin a run of the labels with those that are nearest to `row[0]`, in order."""
    filled = 0
    for place in run:
        j = item(labels, place)
        measured = distance(row, 0, centers, j, ranking.manhattan)
        filled = offer(ranking, filled, row[0], centers, j, measured)
    for place in range(filled):
        put(labels, run.start + place, item(ranking.labels, place))


@inline
def order_near_ties(
    row: np.ndarray,
    centers: np.ndarray,
    ranking: Ranking,
    labels: np.ndarray,
    scores: np.ndarray,
    gap: float,
) -> int:
    """The labels are in the order of their scores, which is in doubt between those within `gap`.

    Returns how many were measured.
    """
    start = measured = 0
    for stop in range(1, len(scores) + 1):
        if stop == len(scores) or np.int64(item(scores, stop)) - item(scores, stop - 1) > gap:
            if stop > start + 1:
                order_exactly(row, centers, ranking, labels, range(start, stop))
                measured += stop - start
            start = stop
    return measured


@inline
def order_all(row: np.ndarray, centers: np.ndarray, ranking: Ranking) -> None:
    filled = 0
    for j in range(len(centers)):
        filled = offer(ranking, filled, row[0], centers, j, squared_distance(row, 0, centers, j))
