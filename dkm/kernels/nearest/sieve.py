"""Each row's few nearest centres, by way of sketches.

A tile's sketches meet those of all centres, and a centre is kept while some row's lower bound is
within that row's limit. Now and then each row measures its likeliest centres in int16, which
tightens the limit, and at the end all that are left. Float64 orders those that int16 cannot.
"""

from typing import Any, NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import NO_INT32, aligned_empty, aligned_zeros, padded_width
from dkm.kernels.base.jit import inline, kernel, routine
from dkm.kernels.base.rows import Batch, Rows, choose_run, load_picks, new_batch
from dkm.kernels.base.simd import (
    LANES,
    REGISTER,
    TILE,
    item,
    lane_bits,
    load,
    load_tile,
    put,
    store,
    tile_floats,
    tile_integers,
)
from dkm.kernels.nearest.int16 import PANEL, listed_scores, panel_scores
from dkm.kernels.nearest.quantizer import FAR, QuantizedCenters, Quantizer
from dkm.kernels.nearest.ranking import Ranking, new_ranking, order_all, order_near_ties
from dkm.kernels.nearest.screen import quantized_distance
from dkm.kernels.nearest.sketch import (
    FLOAT32_ERROR,
    PER_WORD,
    SKETCH_PANEL,
    CenterSketches,
    Sketcher,
    sketch_scores,
    sketch_tile,
)
from dkm.kernels.nearest.tiles import OUT_OF_RANGE, Tiles, new_tiles, pack_from

_LANE_NUMBERS = np.arange(TILE, dtype=np.int32)
_FIRST_KEPT, _MOST_KEPT = 256, 4096
_MOST_PAIRS = 1024
_SPARE_LEADERS = 15  # a row with more near-ties than this meets all centres in float64
_ANY_SCORE = 1.58e9  # above that of any real centre, and below FAR
_LOW = (1 << 32) - 1


class Sieve(NamedTuple):
    """The centres, prepared."""

    centers: np.ndarray
    quantizer: Quantizer
    quantized: QuantizedCenters
    sketcher: Sketcher
    sketches: CenterSketches


class RowSketches(NamedTuple):
    """Kept for later passes, by tile."""

    sketcher: Sketcher
    words: np.ndarray
    lengths: np.ndarray  # (tiles, 2, TILE) squared norms, and how far rounding has moved each


def new_row_sketches(sketcher: Sketcher, n: int) -> RowSketches:
    tiles, words = -(-n // TILE), len(sketcher.axes) // PER_WORD * TILE
    lengths = np.full((tiles, 2, TILE), -1, np.float32)  # until they are made
    return RowSketches(sketcher, aligned_empty(tiles, words, dtype=np.int32), lengths)


class _Room(NamedTuple):
    """Working space for one tile."""

    sketch: np.ndarray
    words: np.ndarray  # (TILE, words) the rows one by one
    kept: np.ndarray  # places in the sketches' order
    kept_scores: np.ndarray  # (kept, TILE) of the sketches; FAR once measured
    least: np.ndarray  # (m, TILE)
    pairs: np.ndarray  # (5, pairs): the lane, the start of its words, the centre, the score; spare
    wanted: np.ndarray  # (kept,) an entry of `kept` above the bits of the rows that want it
    # (TILE, LANES + size): a floor, then each row's best measured pairs: a score above its centre
    leaders: np.ndarray
    own: np.ndarray  # (2, size) one row's centres, and their scores
    limits: np.ndarray  # the highest score that may be among a row's nearest
    hints: np.ndarray  # a centre that each row has measured first, or -1
    spare: np.ndarray
    pulls: np.ndarray
    ranking: Ranking


def _new_room(sieve: Sieve, m: int, d: int) -> _Room:
    def ints(*shape: int) -> np.ndarray:
        return aligned_empty(*shape, dtype=np.int32)

    kept, size = _MOST_KEPT + 4 * m + SKETCH_PANEL, padded_width(m + _SPARE_LEADERS)
    leaders = aligned_empty(TILE, LANES + size, dtype=np.int64)
    leaders[:, :LANES] = np.iinfo(np.int64).min
    length = -(-sieve.quantized.words.shape[1] // REGISTER) * REGISTER
    return _Room(
        ints(len(sieve.sketcher.axes) // PER_WORD * TILE),
        aligned_zeros(TILE, length, dtype=np.int32),
        ints(kept),
        ints(kept * TILE),
        ints(m * TILE),
        np.zeros((5, _MOST_PAIRS + 2 * TILE), np.int32),
        np.empty(kept, np.int64),
        leaders,
        ints(2, size),
        ints(TILE),
        np.full(TILE, -1, np.int32),
        ints(TILE),
        np.zeros(TILE, np.float32),
        new_ranking(m, d),
    )


@inline
def _keep(room: _Room, kept: int, place: int, scores: Any, limits: Any) -> int:
    store(room.kept_scores, kept * TILE, scores)
    put(room.kept, kept, place)
    return kept + (lane_bits(scores <= limits) != 0)


@routine
def _sift(
    sieve: Sieve, tile: np.ndarray, room: _Room, limits: Any, place: int, kept: int, most: int
) -> tuple[int, int]:
    """Go on from a place until so many centres are kept. Returns the next place, and the count."""
    sketches, quantized, k = sieve.sketches, sieve.quantized, len(sieve.centers)
    length, stride = sketches.words.shape[1], quantized.words.shape[1]
    while length and place < k and kept < most:
        scores = sketch_scores(room.sketch, sketches.words, length, sketches.biases, place)
        for p in range(SKETCH_PANEL):
            kept = _keep(room, kept, place + p, scores[p], limits)
        place += SKETCH_PANEL
    pairs = (room.ranking.d + 1) // 2
    while place < k and kept < most:
        whole = panel_scores(
            tile, pairs, 0, quantized.words, stride, quantized.half_norms, sketches.order, place
        )
        for p in range(PANEL):
            kept = _keep(room, kept, place + p, whole[p], limits)
        place += PANEL
    return place, kept


@inline
def _likeliest(room: _Room, first: int, kept: int) -> Any:
    """For each row, a score that m of the kept centres from `first` on reach, and not many more."""
    m = len(room.ranking.labels)
    for place in range(m):
        store(room.least, place * TILE, tile_integers(FAR))
    groups = min(3 * m - 2, kept - first)
    for group in range(first, first + groups):
        score = tile_integers(FAR)
        for entry in range(group, kept, groups):
            score = simd.minimum(score, load_tile(room.kept_scores, entry * TILE))
        for place in range(m):
            held = load_tile(room.least, place * TILE)
            store(room.least, place * TILE, simd.minimum(held, score))
            score = simd.maximum(held, score)
    return load_tile(room.least, (m - 1) * TILE)


@inline
def _leader(room: _Room, lane: int, place: int) -> int:
    return item(room.leaders, lane * room.leaders.shape[1] + LANES + place)


@inline
def _add_leader(room: _Room, lane: int, j: int, score: int) -> None:
    """With no branch: each place keeps its own, or takes the newcomer or the one before."""
    first, key = lane * room.leaders.shape[1], np.int64(score) << 32 | j
    for at in range(first + room.leaders.shape[1] - LANES, first, -LANES):
        held = simd.minimum(load(room.leaders, at), key)
        store(room.leaders, at, simd.maximum(load(room.leaders, at - 1), held))


@inline
def _list_pair(room: _Room, count: int, lane: int, j: int) -> None:
    put(room.pairs[0], count, lane)
    put(room.pairs[1], count, lane * room.words.shape[1])
    put(room.pairs[2], count, j)


@routine
def _measure_pairs(sieve: Sieve, room: _Room, count: int) -> None:
    lanes, starts, listed, scores = room.pairs[0], room.pairs[1], room.pairs[2], room.pairs[3]
    words, biases = sieve.quantized.words, sieve.quantized.half_norms
    for at in range(0, count if room.sketch.size else 0, LANES):
        found = listed_scores(room.words, starts, words, words.shape[1], biases, listed, at)
        store(scores, at, found)
    within, places = 0, room.pairs[4]
    for at in range(count):
        put(places, within, at)
        within += item(scores, at) <= item(room.limits, item(lanes, at))
    for place in range(within):
        at = item(places, place)
        _add_leader(room, item(lanes, at), item(listed, at), item(scores, at))


@routine
def _measure(sieve: Sieve, room: _Room, start: int, kept: int, thresholds: Any) -> int:
    """Measure the kept pairs of a row and a centre within the thresholds, and count them."""
    found, hints = 0, load_tile(room.hints, 0)
    for entry in range(start, kept):
        j = item(sieve.sketches.order, item(room.kept, entry))
        wanted = lane_bits((load_tile(room.kept_scores, entry * TILE) <= thresholds) & (hints != j))
        put(room.wanted, found, entry << 32 | wanted)
        found += wanted != 0
    # Each round takes one row from every entry: a loop for each entry would be mispredicted.
    total = count = 0
    while found:
        left = 0
        for place in range(found):
            wanted = item(room.wanted, place)
            entry, lane = wanted >> 32, simd.lowest_bit(wanted)
            _list_pair(room, count, lane, item(sieve.sketches.order, item(room.kept, entry)))
            put(room.pairs[3], count, item(room.kept_scores, entry * TILE + lane))
            put(room.kept_scores, entry * TILE + lane, FAR)
            put(room.wanted, left, wanted & (wanted - 1))
            left, count = left + (wanted & (wanted - 1) & _LOW != 0), count + 1
            if count == _MOST_PAIRS:
                _measure_pairs(sieve, room, count)
                total, count = total + count, 0
        found = left
    _measure_pairs(sieve, room, count)
    return total + count


@inline
def _as_limits(reach: Any, half_squares: Any, factor: int, margin: float) -> Any:
    """The highest score of a distance within reach, with room for float32's rounding."""
    limits = (reach * reach * 0.500_001 - half_squares * 0.999_999 + margin) * factor
    return simd.to_int32(simd.maximum(simd.minimum(limits, _ANY_SCORE), -_ANY_SCORE))


@routine
def _reach(sieve: Sieve, room: _Room, half_norms: Any) -> tuple[Any, Any]:
    """For each row: the longest int16 distance that may be among its nearest, and by how much two
    must differ to be sure of their order. Sets the limits."""
    quantized, m = sieve.quantized, len(room.ranking.labels)
    for lane in range(TILE):
        score = _leader(room, lane, m - 1) >> 32
        put(room.spare, lane, score)
        pull = np.float32(0.0)
        for place in range(m if score < FAR and quantized.span == np.inf else 0):
            pull = max(pull, item(quantized.pulls, _leader(room, lane, place) & _LOW))
        put(room.pulls, lane, pull)
    scores = load_tile(room.spare, 0)
    doubt = load_tile(room.pulls, 0) + 2 * (sieve.quantizer.error + quantized.error)
    reach = quantized_distance(scores, half_norms + 2, quantized.zoom) + doubt
    reach = simd.where(scores == FAR, 1e9, reach)
    limits = _as_limits(reach, simd.to_float32(half_norms), 1 << quantized.zoom, 4.0)
    store(room.limits, 0, limits)
    return reach, doubt


@inline
def _sketch(
    known: RowSketches, number: int, tile: np.ndarray, half_norms: Any, out: np.ndarray
) -> tuple[Any, Any]:
    """`sketch_tile`, only once if there is room to keep it."""
    is_kept, first = number < len(known.words), number * len(out)
    if is_kept and known.lengths[number, 0, 0] >= 0:
        for at in range(0, len(out), TILE):
            store(out, at, load_tile(known.words, first + at))
        return load_tile(known.lengths[number], 0), load_tile(known.lengths[number], TILE)
    norms, errors = sketch_tile(known.sketcher, tile, 1.0, simd.to_float32(half_norms) * 2.0, out)
    if is_kept:
        for at in range(0, len(out), TILE):
            store(known.words, first + at, load_tile(out, at))
        store(known.lengths[number], 0, norms)
        store(known.lengths[number], TILE, errors)
    return norms, errors


@inline
def _find_leaders(
    sieve: Sieve, known: RowSketches, number: int, tile: np.ndarray, half_norms: Any, room: _Room
) -> tuple[Any, int, int]:
    """Returns the gap in score that settles an order, the centres kept, and the pairs measured."""
    m, k, sketcher = len(room.ranking.labels), len(sieve.centers), sieve.sketcher
    norms = errors = tile_floats(0.0)
    if room.sketch.size:
        norms, errors = _sketch(known, number, tile, half_norms, room.sketch)
        errors += sieve.sketches.error + 2 * FLOAT32_ERROR * sketcher.density
        for lane in range(TILE):
            own = room.words[lane]
            for pair in range(sketcher.axes.shape[1]):
                put(own, pair, item(tile, pair * TILE + lane))
    for lane in range(TILE):
        for at in range(LANES, room.leaders.shape[1], LANES):
            store(room.leaders[lane], at, simd.integers(FAR << 32))
    store(room.limits, 0, tile_integers(FAR))
    skipped, has_hints = half_norms == OUT_OF_RANGE, item(room.hints, 0) >= 0
    if has_hints:
        for lane in range(TILE):
            _list_pair(room, lane, lane, item(room.hints, lane))
        _measure_pairs(sieve, room, np.int64(TILE))
    zero: Any = np.int64(0)  # a literal would have each callee compiled for it alone
    place = kept = all_kept = measured = zero
    while True:
        reach, doubt = _reach(sieve, room, half_norms)
        limits = load_tile(room.limits, 0)
        if room.sketch.size:
            limits = _as_limits(reach * sketcher.density + errors, norms * 0.499_98, 1, 2.0)
        limits = simd.where(skipped, -(1 << 31), limits)
        if place >= k and not kept:
            store(room.limits, 0, simd.where(skipped, FAR, load_tile(room.limits, 0)))
            return (reach * doubt + 4.0) * (1 << sieve.quantized.zoom), all_kept, measured
        if place >= k or kept >= _MOST_KEPT:
            measured, kept = measured + _measure(sieve, room, zero, kept, limits), 0
            continue
        before, most = kept, _MOST_KEPT if has_hints else min(2 * kept + _FIRST_KEPT, _MOST_KEPT)
        place, kept = _sift(sieve, tile, room, limits, place, kept, most + 4 * m)
        all_kept += kept - before
        likeliest = simd.minimum(_likeliest(room, before, kept), limits)
        measured += _measure(sieve, room, before, kept, likeliest)


@inline
def _settle(rows: Rows, batch: Batch, row: int, sieve: Sieve, room: _Room, out: np.ndarray) -> int:
    """Write a row's nearest centres. Returns how many it met in float64."""
    lane, m, centers = row % TILE, len(room.ranking.labels), sieve.centers
    labels, scores, gap = room.own[0], room.own[1], item(room.pulls, lane)
    count, is_sure = 0, True
    while count < len(labels) and _leader(room, lane, count) >> 32 <= item(room.limits, lane):
        leader = _leader(room, lane, count)
        is_sure &= not count or (leader >> 32) - item(scores, count - 1) > gap
        put(labels, count, leader & _LOW)
        put(scores, count, leader >> 32)
        count += 1
    met = 0
    if count != m or not is_sure:
        choose_run(batch, row, 1)
        load_picks(rows, batch, 1)
        if m <= count < len(labels):
            met = order_near_ties(batch.values, centers, room.ranking, labels, scores[:count], gap)
        else:
            order_all(batch.values, centers, room.ranking)
            labels, met = room.ranking.labels, len(centers)
    for place in range(m):
        put(out, row * m + place, item(labels, place))
    return met


@kernel
def _rank_tiles(
    rows: Rows,
    batch: Batch,
    tiles: Tiles,
    sieve: Sieve,
    known: RowSketches,
    room: _Room,
    hints: np.ndarray,
    out: np.ndarray,
) -> tuple[int, int, int]:
    kept = measured = met = 0
    for first in range(0, rows.n, TILE):
        pack_from(rows, batch, sieve.quantizer, tiles, first // TILE)
        present = load_tile(_LANE_NUMBERS, 0) < rows.n - first
        half_norms = simd.where(present, load_tile(tiles.half_norms, 0), OUT_OF_RANGE)
        for lane in range(TILE if hints.size and room.sketch.size else 0):
            put(room.hints, lane, item(hints, min(first + lane, rows.n - 1)))
        gaps, own_kept, own_measured = _find_leaders(
            sieve, known, first // TILE, tiles.words, half_norms, room
        )
        store(room.pulls, 0, gaps)
        kept, measured = kept + own_kept, measured + own_measured
        for row in range(first, min(first + TILE, rows.n)):
            met += _settle(rows, batch, row, sieve, room, out)
    return kept, measured, met


def sift(
    rows: Rows,
    sieve: Sieve,
    out: np.ndarray,
    hints: np.ndarray = NO_INT32,
    known: RowSketches | None = None,
) -> float:
    """Fill `out` (n, m) with each row's nearest centres. Returns the cycles, roughly."""
    tiles = new_tiles(rows, packed=False)
    tiles = tiles._replace(half_norms=tiles.half_norms[:TILE])  # one at a time
    room = _new_room(sieve, out.shape[1], rows.d)
    held = known or new_row_sketches(sieve.sketcher, 0)
    kept, measured, met = _rank_tiles(rows, new_batch(rows), tiles, sieve, held, room, hints, out)
    k, d, size = len(sieve.centers), rows.d, len(sieve.sketcher.axes)
    words = size / PER_WORD or d / 2
    each = (k * (words + 2) + size * (d / 2 + 8) * (known is None)) / TILE + d + 100
    return rows.n * each + 20 * kept + measured * (20 + d / 12 * (size > 0)) + met * (10 + d / 4)
