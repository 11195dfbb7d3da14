"""Lloyd's step where each row meets only a list of candidates: that of the cell that it lies in.

Among those the result is exact, so it is the same on every CPU.
"""

from typing import NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import NO_INDEX, aligned_empty, aligned_zeros, whole_tiles
from dkm.kernels.base.distances import squared_distance
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.rows import Batch, Rows, load_listed, new_batch, weight_of
from dkm.kernels.base.simd import LANES, REGISTER, TILE, item, load_tile, put, store, tile_integers
from dkm.kernels.base.sorting import order_by
from dkm.kernels.nearest.finder import Finder
from dkm.kernels.nearest.int16 import listed_scores
from dkm.kernels.nearest.quantizer import FAR, RADIUS, QuantizedCenters, Quantizer, round_point
from dkm.kernels.nearest.ranking import Ranking, new_ranking, offer
from dkm.kernels.sums.accumulator import Accumulator, add_row, new_accumulator

_NO_SUMS = new_accumulator(np.zeros((0, 0)), 0)
_SHARING_ROWS = 8  # at least, share each trip through a cell's candidates
LABEL_BITS = 25
NO_RIVAL = np.iinfo(np.int64).max


class Lists(NamedTuple):
    """Each cell's candidates, one cell after another. None is empty, or has a centre twice."""

    starts: np.ndarray
    members: np.ndarray  # followed by LANES zeros


def new_lists(lengths: np.ndarray) -> Lists:
    return Lists(np.append(0, lengths.cumsum()), np.zeros(lengths.sum() + LANES, np.int32))


class Usefulness(NamedTuple):
    """For each centre, in whole units, so that the order of the rows does not matter."""

    errors: np.ndarray  # its rows' weighted squared distances
    losses: np.ndarray  # by how much those would grow without it
    rivals: np.ndarray  # the nearest of its rows' runners-up, in the low LABEL_BITS
    per_unit: float
    most: float  # that one row can add


NO_USEFULNESS = Usefulness(NO_INDEX, NO_INDEX, NO_INDEX, 0.0, 0.0)


def new_usefulness(k: int, unit: float, n_rows: int) -> Usefulness:
    most = 2.0 ** (62 - max(n_rows.bit_length(), LABEL_BITS))
    errors, losses = np.zeros((2, k), np.int64)
    return Usefulness(errors, losses, np.full(k, NO_RIVAL), 1 / unit, most)


class _Room(NamedTuple):
    """For a batch of rows."""

    words: np.ndarray
    norms: np.ndarray  # squared, in steps; infinite out of range
    scores: np.ndarray  # (rows, the longest list), filled up to whole tiles with FAR
    ranking: Ranking


class _Centers(NamedTuple):
    exact: np.ndarray
    quantizer: Quantizer
    quantized: QuantizedCenters


@inline
def _screen(
    first: int, stop: int, listed: np.ndarray, count: int, quantized: QuantizedCenters, room: _Room
) -> None:
    """Score some rows of one cell. Each few centres stay in the cache for all of them."""
    words, biases, width = quantized.words, quantized.half_norms, room.scores.shape[1]
    for at in range(0, count, LANES):
        for i in range(first, stop):
            scores = listed_scores(room.words[i], None, words, words.shape[1], biases, listed, at)
            store(room.scores, i * width + at, scores)
    for i in range(first, stop):
        store(room.scores, i * width + count, tile_integers(FAR))


@inline
def _limit(i: int, listed: np.ndarray, centers: _Centers, room: _Room) -> int:
    """The highest score that may belong in the row's ranking, which holds one or two."""
    quantized, norm, scores = centers.quantized, item(room.norms, i), room.scores[i]
    best = second = tile_integers(FAR)
    for at in range(0, len(listed), TILE):
        second = simd.minimum(second, simd.maximum(best, load_tile(scores, at)))
        best = simd.minimum(best, load_tile(scores, at))
    if len(room.ranking.labels) > 1:
        best = simd.where(best == simd.min_lane(best), second, best)
    pull = 0.0
    for at in range(len(listed) if quantized.span == np.inf else 0):
        pull = max(pull, item(quantized.pulls, item(listed, at)))
    reach = np.sqrt(max(0.0, 2.0 * (simd.min_lane(best) >> quantized.zoom) + norm) + 4)
    reach += 2 * (centers.quantizer.error + quantized.error) + pull
    return int(min((reach * reach - norm + 4) / 2 * (1 << quantized.zoom), FAR - 1))


@inline
def _rank(values: np.ndarray, i: int, listed: np.ndarray, centers: _Centers, room: _Room) -> int:
    """Fill the ranking, and return how many it holds. With room for one, it has no distance."""
    scores, ranking, filled = room.scores[i], room.ranking, 0
    in_range = item(room.norms, i) < np.inf
    limit = _limit(i, listed, centers, room) if in_range else (1 << 31) - 1
    count = 0
    for at in range(0, len(listed), 2 * TILE):
        wanted = simd.lane_bits(load_tile(scores, at) <= limit)
        wanted |= simd.lane_bits(load_tile(scores, at + TILE) <= limit) << TILE
        if len(listed) - at < 2 * TILE:
            wanted &= (1 << len(listed) - at) - 1
        while wanted:  # the scores that these overwrite have been read
            put(scores, count, item(listed, at + simd.lowest_bit(wanted)))
            count, wanted = count + 1, wanted & (wanted - 1)
    if count == 1 == len(ranking.labels):
        put(ranking.labels, 0, item(scores, 0))
        return 1
    for j in scores[:count]:
        square = squared_distance(values, i, centers.exact, j)
        filled = offer(ranking, filled, values[i], centers.exact, j, square)
    return filled


@inline
def _note_use(usefulness: Usefulness, ranking: Ranking, filled: int, weight: float) -> None:
    j, own = item(ranking.labels, 0), item(ranking.squares, 0)
    errors, losses, rivals, per_unit, most = usefulness
    put(errors, j, item(errors, j) + np.int64(min(own * weight * per_unit, most)))
    if weight > 0.0:
        other = item(ranking.squares, 1) if filled > 1 else np.inf
        loss = min(max(other - own, 0.0) * weight * per_unit, most)
        put(losses, j, item(losses, j) + np.int64(loss))
        if filled > 1:
            rival = np.int64(min(other * per_unit, most)) << LABEL_BITS | item(ranking.labels, 1)
            put(rivals, j, min(item(rivals, j), rival))


@kernel
def _step(
    rows: Rows,
    batch: Batch,
    order: np.ndarray,
    labels: np.ndarray,
    lists: Lists,
    centers: _Centers,
    room: _Room,
    accumulator: Accumulator,
    usefulness: Usefulness,
) -> None:
    quantizer, values = centers.quantizer, batch.values
    for base in range(0, rows.n, batch.size):
        count, first = load_listed(rows, batch, order, base), 0
        for i in range(count):
            norm, _ = round_point(values, i, quantizer.origin, quantizer.density, room.words[i])
            put(room.norms, i, norm if norm <= (RADIUS - quantizer.error) ** 2 else np.inf)
        while first < count:
            cell, stop = item(labels, item(batch.picks, first)), first + 1
            while stop < count and item(labels, item(batch.picks, stop)) == cell:
                stop += 1
            start, end = item(lists.starts, cell), item(lists.starts, cell + 1)
            _screen(first, stop, lists.members[start:], end - start, centers.quantized, room)
            listed = lists.members[start:end]
            for i in range(first, stop):
                row, filled = item(batch.picks, i), _rank(values, i, listed, centers, room)
                put(labels, row, item(room.ranking.labels, 0))
                if usefulness.errors.size:
                    _note_use(usefulness, room.ranking, filled, weight_of(rows, row))
                if accumulator.sums.size:
                    add_row(accumulator, item(labels, row), values, i, weight_of(rows, row))
            first = stop


def step_among(
    rows: Rows,
    cells: np.ndarray,
    lists: Lists,
    finder: Finder,
    accumulator: Accumulator = _NO_SUMS,
    usefulness: Usefulness = NO_USEFULNESS,
) -> np.ndarray:
    """Each row's nearest candidate. Adds the rows to the totals that are given."""
    batch, longest = new_batch(rows, least=_SHARING_ROWS), int(np.diff(lists.starts).max())
    room = _Room(
        aligned_zeros(batch.size, -(-rows.width // (2 * REGISTER)) * REGISTER, dtype=np.int32),
        np.empty(batch.size),
        aligned_empty(batch.size, whole_tiles(longest) + 2 * TILE, dtype=np.int32),
        new_ranking(2 if usefulness.errors.size else 1, rows.d),
    )
    labels, centers = cells.astype(np.int32), _Centers(finder.centers, *finder.quantized_for(rows))
    order = order_by(labels, len(lists.starts) - 1)
    _step(rows, batch, order, labels, lists, centers, room, accumulator, usefulness)
    return labels
