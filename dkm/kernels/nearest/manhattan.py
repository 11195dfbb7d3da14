"""Each row's nearest centre by Manhattan distance: screen in int16, and recheck the rest exactly.

Rows are clipped to the box around the centres, which takes the same from their distance to each.
As |x - c| = x + c - 2 min(x, c), a term then costs a minimum and an addition.
"""

from typing import Any, NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_empty, aligned_zeros, as_centers, whole_tiles
from dkm.kernels.base.distances import NEAR_TIE, manhattan_distance, new_stack, wins
from dkm.kernels.base.jit import inline, kernel, routine
from dkm.kernels.base.rows import Batch, Rows, load_run, new_batch, subset
from dkm.kernels.base.simd import LANES, TILE, item, load, load_tile, put, store
from dkm.kernels.nearest.manhattan_tiles import screen_short_rows
from dkm.kernels.nearest.shortlist import (
    Shortlist,
    list_nearest,
    new_shortlist,
    order_by_scores,
    order_listed,
)

_AT_ONCE = 4  # rows
_MOST_SHORT, _FEWEST_TILED = 128, 10_000  # features and rows
_STEPS, _STRETCH = 4095, 16  # so many words of so many steps add up within 16 bits
_MOST_SCORE = 1 << 28
_FLOAT32_ERROR = _MOST_SCORE / 2**23  # in two scores
_TILE_LANES = np.arange(TILE, dtype=np.int32)


class Screen(NamedTuple):
    """A word holds two features, in steps from the box's corner."""

    centers: np.ndarray
    corner: np.ndarray
    density: float  # steps in a unit
    steps: float  # along the box's longest side
    center_words: np.ndarray  # (tiles, words, TILE)
    center_sums: np.ndarray  # padded with more than any score
    row_steps: np.ndarray  # (rows of a batch, width)
    row_words: np.ndarray  # the same memory
    scores: np.ndarray  # (_AT_ONCE, whole tiles): distances in steps, less the row's own sum
    leaders: np.ndarray  # (TILE,)
    stack: np.ndarray


def _new_screen(rows: Rows, batch: Batch, centers: np.ndarray) -> Screen:
    k, corner, steps = len(centers), centers.min(axis=0), min(_STEPS, _MOST_SCORE // rows.width)
    density = steps / max(float((centers.max(axis=0) - corner).max()), 1e-290)
    rounded = np.zeros((whole_tiles(k), rows.width), np.int16)
    rounded[:k] = (centers - corner) * density + 0.5
    sums = rounded.sum(axis=1, dtype=np.int32)
    sums[k:] = 4 * _MOST_SCORE
    words = aligned_empty(len(sums) // TILE, -(-rows.d // 2), TILE, dtype=np.int32)
    words[:] = rounded.view(np.int32)[:, : words.shape[1]].reshape(len(words), TILE, -1).mT
    row_steps = aligned_zeros(batch.size + _AT_ONCE, rows.width, dtype=np.int16)
    scores = aligned_empty(_AT_ONCE, len(sums), dtype=np.int32)
    buffers = row_steps, row_steps.view(np.int32), scores, np.empty(TILE, np.int32), new_stack()
    return Screen(centers, corner, density, float(steps), words, sums, *buffers)


@inline
def _round_rows(screen: Screen, values: np.ndarray, count: int, d: int) -> int:
    """Returns the least lead, in steps, that is sure to hold in float64."""
    width, farthest = values.shape[1], simd.floats(0.0)
    for i in range(count):
        for f in range(0, width, LANES):
            steps = (load(values, i * width + f) - load(screen.corner, f)) * screen.density
            farthest = simd.maximum(simd.absolute(steps), farthest)
            clipped = simd.minimum(simd.maximum(steps, 0.0), screen.steps)
            store(screen.row_steps, i * width + f, simd.to_int16(simd.to_int32(clipped + 0.5)))
    # Each term of two distances is off by up to a step. Far from the box, float64 itself has ties.
    return int(min(d * (2.0 + NEAR_TIE * simd.max_lane(farthest)) + 2.0, 2.0 * _MOST_SCORE))


@inline
def _take_off(screen: Screen, row: int, tile: int, is_first: bool, halves: Any) -> None:
    at = row * screen.scores.shape[1] + tile * TILE
    score = load_tile(screen.center_sums, tile * TILE) if is_first else load_tile(screen.scores, at)
    store(screen.scores, at, score - (((halves & 0xFFFF) + (halves >> 16)) << 1))


@inline
def _score(screen: Screen, i: int) -> None:
    """For `_AT_ONCE` rows from the batch's row i on."""
    (tiles, words, _), stride = screen.center_words.shape, screen.row_words.shape[1]
    for tile in range(tiles):
        for first in range(0, words, _STRETCH):
            a = b = c = e = simd.tile_integers(0)
            for word in range(first, min(first + _STRETCH, words)):
                centers = load_tile(screen.center_words, (tile * words + word) * TILE)
                at = i * stride + word
                a += simd.minimum_of_halves(centers, item(screen.row_words, at))
                b += simd.minimum_of_halves(centers, item(screen.row_words, at + stride))
                c += simd.minimum_of_halves(centers, item(screen.row_words, at + 2 * stride))
                e += simd.minimum_of_halves(centers, item(screen.row_words, at + 3 * stride))
            _take_off(screen, 0, tile, first == 0, a)
            _take_off(screen, 1, tile, first == 0, b)
            _take_off(screen, 2, tile, first == 0, c)
            _take_off(screen, 3, tile, first == 0, e)


@routine
def _recheck(screen: Screen, values: np.ndarray, i: int, d: int, limit: int) -> Any:
    padded_k, holder, manhattan = screen.scores.shape[1], (np.int64(-1), np.inf), True
    for first in range(0, padded_k, TILE):
        near = simd.lane_bits(load_tile(screen.scores, i % _AT_ONCE * padded_k + first) <= limit)
        while near:
            j = first + simd.lowest_bit(near)
            challenger = j, manhattan_distance(values, i, screen.centers, j)
            if holder[0] < 0 or wins(
                values[i], screen.centers, d, manhattan, screen.stack, challenger, holder
            ):
                holder = challenger
            near &= near - 1
    return holder[0]


@inline
def _nearest(screen: Screen, values: np.ndarray, i: int, d: int, lead: int) -> int:
    padded_k = screen.scores.shape[1]
    best, leaders = load_tile(screen.scores, i % _AT_ONCE * padded_k), load_tile(_TILE_LANES, 0)
    second = simd.tile_integers(4 * _MOST_SCORE)
    for first in range(TILE, padded_k, TILE):
        scores = load_tile(screen.scores, i % _AT_ONCE * padded_k + first)
        leaders = simd.where(scores < best, load_tile(_TILE_LANES, 0) + first, leaders)
        best, second = simd.minimum(best, scores), simd.minimum(second, simd.maximum(best, scores))
    limit = simd.min_lane(best) + lead
    near = simd.lane_bits(best <= limit)
    if (near & (near - 1)) | simd.lane_bits(second <= limit):
        return _recheck(screen, values, i, d, limit)
    store(screen.leaders, 0, leaders)
    return item(screen.leaders, simd.lowest_bit(near))


@kernel
def _label(rows: Rows, batch: Batch, screen: Screen, out: np.ndarray) -> None:
    for first in range(0, rows.n, batch.size):
        count = load_run(rows, batch, first)
        lead = _round_rows(screen, batch.values, count, rows.d)
        for i in range(count):
            if i % _AT_ONCE == 0:
                _score(screen, i)
            put(out, first + i, _nearest(screen, batch.values, i, rows.d, lead))


def nearest_by_manhattan(rows: Rows, centers: np.ndarray) -> np.ndarray:
    centers = as_centers(centers)
    suits = rows.d <= _MOST_SHORT and rows.n >= _FEWEST_TILED and not rows.starts.size
    if not (found := suits and screen_short_rows(rows, centers)):
        return _row_by_row(rows, centers)
    labels, unsure = found
    labels[unsure] = _row_by_row(subset(rows, unsure), centers)
    return labels


def _row_by_row(rows: Rows, centers: np.ndarray) -> np.ndarray:
    labels, batch = np.empty(rows.n, np.int32), new_batch(rows, least=_AT_ONCE)
    _label(rows, batch, _new_screen(rows, batch, centers), labels)
    return labels


@kernel
def _rank(
    rows: Rows, batch: Batch, screen: Screen, scores: np.ndarray, room: Shortlist, out: np.ndarray
) -> None:
    k = len(screen.centers)
    for first in range(0, rows.n, batch.size):
        count = load_run(rows, batch, first)
        lead = _round_rows(screen, batch.values, count, rows.d) + _FLOAT32_ERROR
        for i in range(count):
            if i % _AT_ONCE == 0:
                _score(screen, i)
            for j in range(0, k, TILE):
                whole = load_tile(screen.scores, i % _AT_ONCE * len(scores) + j)
                store(scores, j, simd.to_float64(simd.to_float32(whole)))
            listed, farthest = list_nearest(scores, k, lead, room), 0.0
            for place in range(listed):
                distance = manhattan_distance(batch.values, i, screen.centers, room.labels[place])
                room.scores[place], farthest = distance, max(farthest, distance)
            if not order_by_scores(listed, NEAR_TIE * farthest, room, out[first + i]):
                order_listed(batch.values[i:], screen.centers, listed, room, out[first + i])


def rank_by_manhattan(rows: Rows, centers: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` (n, m) with each row's nearest centres, in order."""
    k, batch = len(centers), new_batch(rows, least=_AT_ONCE)
    room = aligned_empty(whole_tiles(k)), new_shortlist(k, out.shape[1], rows.d, manhattan=True)
    _rank(rows, batch, _new_screen(rows, batch, as_centers(centers)), *room, out)
