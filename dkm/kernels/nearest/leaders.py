"""Each row's few nearest centres, by meeting them all in int16.

A key is a score with the centre's number in its low bits. Minima and maxima alone then keep each
row's best keys in order, for a whole tile at once. Float64 orders the keys that lie too close.
"""

from typing import Any, NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_empty
from dkm.kernels.base.jit import inline, kernel, routine
from dkm.kernels.base.rows import Batch, Rows, load_listed, new_batch
from dkm.kernels.base.simd import TILE, item, lane_bits, load_tile, put, store, tile_integers
from dkm.kernels.inspection import LARGEST, FaultyRowsError, all_ordinary
from dkm.kernels.nearest.int16 import PANEL, panel_scores
from dkm.kernels.nearest.quantizer import (
    FAR,
    RADIUS,
    QuantizedCenters,
    Quantizer,
    fit_quantizer,
    quantize_centers,
)
from dkm.kernels.nearest.ranking import Ranking, new_ranking, order_all, order_near_ties
from dkm.kernels.nearest.screen import quantized_distance
from dkm.kernels.nearest.tiles import OUT_OF_RANGE, Tiles, new_tiles, pack_from, tile_words

MOST_CENTERS = 1 << 14  # more would leave a key too few bits of its score
_FEWEST_SPARE, _MOST_SPARE = 2, 32  # keys beyond the m wanted, for near-ties with the last
_ROWS_FOR_A_SHORTAGE = 512  # if keys run short more often, another is kept
_WIDEST_GAP = 4e8  # which can be added to any key


class _Room(NamedTuple):
    """Working space for one tile."""

    listed: np.ndarray  # all centres, and fillers for the last panel
    mask: int  # of a key's centre
    keys: np.ndarray  # (m + spare, TILE) each row's best, in order
    gaps: np.ndarray  # by how much two of a row's keys must differ to be sure of their order
    pulls: np.ndarray
    queue: np.ndarray  # the rows whose order is in doubt
    own: np.ndarray  # (2, m + spare) one row's centres, and their keys
    ranking: Ranking


@inline
def _ordered(left: Any, right: Any) -> tuple[Any, Any]:
    return simd.minimum(left, right), simd.maximum(left, right)


@routine
def _find_keys(
    tile: np.ndarray, pairs: int, quantized: QuantizedCenters, room: _Room, size: int
) -> None:
    keys, high, stride = room.keys, ~room.mask, quantized.words.shape[1]
    for place in range(size):
        store(keys, place * TILE, tile_integers(FAR))
    for first in range(0, len(room.listed) - PANEL, PANEL):
        scores = panel_scores(
            tile, pairs, 0, quantized.words, stride, quantized.half_norms, room.listed, first
        )
        a, b = _ordered(scores[0] & high | first, scores[1] & high | first + 1)
        c, e = _ordered(scores[2] & high | first + 2, scores[3] & high | first + 3)
        a, c = _ordered(a, c)
        worst = load_tile(keys, (size - 1) * TILE)
        # Soon no row takes more than the best of a panel, and later seldom that.
        if lane_bits(simd.minimum(simd.minimum(b, c), e) < worst):
            for place in range(size):
                held, a = _ordered(load_tile(keys, place * TILE), a)
                held, b = _ordered(held, b)
                held, c = _ordered(held, c)
                held, e = _ordered(held, e)
                store(keys, place * TILE, held)
        elif lane_bits(a < worst):
            for place in range(size):
                held, a = _ordered(load_tile(keys, place * TILE), a)
                store(keys, place * TILE, held)


@inline
def _gaps(half_norms: Any, quantizer: Quantizer, quantized: QuantizedCenters, room: _Room) -> Any:
    """A row's rounding, by e, changes the difference of two scores by at most e times the lesser
    of the centres' distance apart and the sum of their distances from the row."""
    m = len(room.ranking.labels)
    for lane in range(TILE if quantized.span == np.inf else 0):
        pull = np.float32(0.0)
        for place in range(m):
            pull = max(
                pull, item(quantized.pulls, item(room.keys, place * TILE + lane) & room.mask)
            )
        put(room.pulls, lane, pull)
    doubt = load_tile(room.pulls, 0) + 2 * quantized.error
    last = load_tile(room.keys, (m - 1) * TILE) | room.mask
    reach = quantized_distance(last, half_norms + 2, quantized.zoom) + doubt + 2 * quantizer.error
    gaps = reach * doubt + simd.minimum(reach * 2.0, quantized.span) * quantizer.error
    gaps = (gaps * 1.001 + 4.0) * (1 << quantized.zoom) + (room.mask + 1) * 2
    return simd.where(half_norms == OUT_OF_RANGE, _WIDEST_GAP, simd.minimum(gaps, _WIDEST_GAP))


@inline
def _settle(
    row: np.ndarray, centers: np.ndarray, room: _Room, lane: int, size: int, out: np.ndarray
) -> bool:
    """Fill `out` (m,) with the row's nearest centres. False if that took meeting them all."""
    m, k, gap = len(out), len(centers), item(room.gaps, lane)
    labels, scores, count = room.own[0], room.own[1], 0
    limit = item(room.keys, (m - 1) * TILE + lane) + gap
    while count < min(size, k) and item(room.keys, count * TILE + lane) <= limit:
        put(scores, count, item(room.keys, count * TILE + lane))
        put(labels, count, item(scores, count) & room.mask)
        count += 1
    is_short = gap >= _WIDEST_GAP or count == size < k
    if is_short:
        order_all(row, centers, room.ranking)
    else:
        order_near_ties(row, centers, room.ranking, labels, scores[:count], gap)
    for place in range(m):
        put(out, place, item(room.ranking.labels if is_short else labels, place))
    return not is_short


@kernel
def _rank_tiles(
    rows: Rows,
    batch: Batch,
    tiles: Tiles,
    centers: np.ndarray,
    quantizer: Quantizer,
    quantized: QuantizedCenters,
    room: _Room,
    out: np.ndarray,
) -> int:
    """Returns how many rows were out of range."""
    m, slots, words = out.shape[1], len(tiles.half_norms) // TILE, tile_words(rows)
    size, shortages, outside = m + _FEWEST_SPARE, 0, 0
    for first in range(0, rows.n, TILE):
        slot, count = first // TILE % slots, min(TILE, rows.n - first)
        if not slot:
            pack_from(rows, batch, quantizer, tiles, first // TILE)
        _find_keys(tiles.words[slot * words :], words // TILE, quantized, room, size)
        half_norms = load_tile(tiles.half_norms, slot * TILE)
        gaps = simd.to_int32(_gaps(half_norms, quantizer, quantized, room))
        store(room.gaps, 0, gaps)
        unsure = gaps == int(_WIDEST_GAP)
        hopeless = lane_bits(unsure)
        for place in range(m):
            at = place * TILE
            unsure |= load_tile(room.keys, at + TILE) <= load_tile(room.keys, at) + gaps
            for lane in range(count):
                put(out, (first + lane) * m + place, item(room.keys, at + lane) & room.mask)
        lanes, queued = lane_bits(unsure) & (1 << count) - 1, 0
        while lanes:
            put(room.queue, queued, first + simd.lowest_bit(lanes))
            lanes, queued = lanes & (lanes - 1), queued + 1
        for turn in range(queued):
            if not turn % batch.size:
                load_listed(rows, batch, room.queue[:queued], turn)
            lane, row = item(room.queue, turn) - first, batch.values[turn % batch.size :]
            if not _settle(row, centers, room, lane, size, out[first + lane]):
                outside += hopeless >> lane & 1
                shortages += ~hopeless >> lane & 1
        if shortages > 1 + first // _ROWS_FOR_A_SHORTAGE and size < m + _MOST_SPARE:
            size, shortages = size + 1, first // _ROWS_FOR_A_SHORTAGE
    return outside


def rank_all(rows: Rows, centers: np.ndarray, out: np.ndarray, unchecked: bool = False) -> None:
    """Fill `out` (n, m). Among `unchecked` rows a faulty one, which is out of range, raises."""
    k, m = len(centers), out.shape[1]
    with np.errstate(all="ignore"):
        quantizer = fit_quantizer(rows, centers)
        holds_no_fault = (LARGEST / 2 - np.abs(quantizer.origin).max()) * quantizer.density > RADIUS
    if unchecked and not holds_no_fault:
        raise FaultyRowsError
    room = _Room(
        np.minimum(np.arange(k + PANEL, dtype=np.int32), k),
        (1 << max(k - 1, PANEL).bit_length()) - 1,
        aligned_empty((m + _MOST_SPARE) * TILE, dtype=np.int32),
        aligned_empty(TILE, dtype=np.int32),
        np.zeros(TILE, np.float32),
        np.empty(TILE, np.int32),
        np.empty((2, m + _MOST_SPARE), np.int32),
        new_ranking(m, rows.d),
    )
    screen = centers, quantizer, quantize_centers(centers, quantizer), room
    reading = rows, new_batch(rows), new_tiles(rows, packed=False)
    outside = _rank_tiles(*reading, *screen, out)
    if unchecked and outside and not all_ordinary(rows):
        raise FaultyRowsError
