"""Each row's few nearest centres, by meeting them all in int16.

A key is a score with the centre's number in its low bits. Minima and maxima alone then keep each
row's best keys in order, for a whole tile at once. Float64 orders the keys that lie too close.
"""

from typing import Any, NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_empty
from dkm.kernels.base.distances import squared_distance
from dkm.kernels.base.jit import inline, kernel, routine
from dkm.kernels.base.rows import Batch, Rows, choose_run, load_picks, new_batch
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
from dkm.kernels.nearest.ranking import Ranking, new_ranking, offer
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
def _order_run(
    row: np.ndarray, centers: np.ndarray, ranking: Ranking, out: np.ndarray, run: range
) -> None:
    """Put some of the centres in `out` in their exact order."""
    filled = 0
    for place in run:
        j = item(out, place)
        filled = offer(ranking, filled, row[0], centers, j, squared_distance(row, 0, centers, j))
    for place in range(filled):
        put(out, run.start + place, item(ranking.labels, place))


@routine
def _settle(
    row: np.ndarray, centers: np.ndarray, room: _Room, lane: int, size: int, order: np.ndarray
) -> bool:
    """Begin `order` with the row's nearest centres. False if that took meeting them all."""
    m, k, gap = len(room.ranking.labels), len(centers), item(room.gaps, lane)
    count, limit = m, item(room.keys, (m - 1) * TILE + lane) + gap
    while count < min(size, k) and item(room.keys, count * TILE + lane) <= limit:
        count += 1
    is_short = gap >= _WIDEST_GAP or count == size < k
    count = k if is_short else count
    for place in range(count):
        put(order, place, place if is_short else item(room.keys, place * TILE + lane) & room.mask)
    start = 0
    for stop in range(k if is_short else 1, count + 1):
        at = stop * TILE + lane
        if stop == count or item(room.keys, at) > item(room.keys, at - TILE) + gap:
            if stop > start + 1:
                _order_run(row, centers, room.ranking, order, range(start, stop))
            start = stop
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
    order: np.ndarray,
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
        lanes = lane_bits(unsure) & (1 << count) - 1
        while lanes:
            lane, lanes = simd.lowest_bit(lanes), lanes & (lanes - 1)
            choose_run(batch, first + lane, 1)
            load_picks(rows, batch, 1)
            if not _settle(batch.values, centers, room, lane, size, order):
                outside += hopeless >> lane & 1
                shortages += ~hopeless >> lane & 1
            for place in range(m):
                put(out, (first + lane) * m + place, item(order, place))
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
        new_ranking(m, rows.d),
    )
    screen = centers, quantizer, quantize_centers(centers, quantizer), room
    reading = rows, new_batch(rows), new_tiles(rows, packed=False)
    outside = _rank_tiles(*reading, *screen, np.empty(k, np.int32), out)
    if unchecked and outside and not all_ordinary(rows):
        raise FaultyRowsError
