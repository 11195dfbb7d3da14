"""Label rows tile by tile: prune by bounds, screen in int16, and recheck the rest exactly."""

from typing import NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import NO_INDEX, as_centers, whole_tiles
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.polling import poll
from dkm.kernels.base.rows import Batch, Moves, Rows, first_moves, new_batch, new_moves, record_move
from dkm.kernels.base.simd import TILE, item, load_tile, put, store
from dkm.kernels.direct import nearest_directly
from dkm.kernels.inspection import LARGEST, FaultyRowsError, all_ordinary
from dkm.kernels.nearest.bounds import (
    Bounds,
    choose_groups,
    present_in,
    renew_slack,
    write_sort_keys,
)
from dkm.kernels.nearest.groups import Groups, group_centers
from dkm.kernels.nearest.margins import Margins, new_margins, write_margins
from dkm.kernels.nearest.packed import TiledRows
from dkm.kernels.nearest.quantizer import (
    RADIUS,
    QuantizedCenters,
    Quantizer,
    fit_quantizer,
    quantize_centers,
)
from dkm.kernels.nearest.recheck import RecheckQueue, enqueue, has_room, new_queue, recheck
from dkm.kernels.nearest.screen import (
    TileAddress,
    TileBuffers,
    gaps,
    list_centers,
    new_tile_buffers,
    rank,
    score_tile,
    shared_errors,
)
from dkm.kernels.nearest.sparse import is_sparse_enough, scan_sparse
from dkm.kernels.nearest.tiles import Tiles, new_tiles, pack_from, tile_words

_LEAST_SCREENED_TERMS = 1_500_000
_LANE_BITS = (1 << np.arange(TILE)).astype(np.int32)


class Outputs(NamedTuple):
    """What a scan writes. Arrays follow the tiles' order, and empty ones are not asked for."""

    labels: np.ndarray  # padded to whole tiles; holds the last labels if `moves` is asked for
    bounds: Bounds = Bounds()
    moves: Moves = Moves()
    margins: Margins = Margins()
    sort_keys: np.ndarray = NO_INDEX


@inline
def _write_labels(
    out: Outputs, tile: int, settled: int, order: np.ndarray, buffers: TileBuffers, moved: int
) -> int:
    old, new = load_tile(out.labels, tile * TILE), load_tile(buffers.labels, 0)
    changed = simd.lane_bits(old != new) & settled
    if not changed:
        return moved  # which spares the memory a write
    while changed and out.moves.rows.size:
        place = tile * TILE + simd.lowest_bit(changed)
        row = item(order, place) if order.size else place
        moved = record_move(
            out.moves, moved, row, item(out.labels, place), item(buffers.labels, place % TILE)
        )
        changed &= changed - 1
    store(out.labels, tile * TILE, simd.where((load_tile(_LANE_BITS, 0) & settled) != 0, new, old))
    return moved


@kernel
def _screen(
    rows: Rows,
    batch: Batch,
    quantizer: Quantizer,
    tiles: Tiles,
    quantized: QuantizedCenters,
    groups: Groups,
    buffers: TileBuffers,
    queue: RecheckQueue,
    out: Outputs,
    turn: int,
    moved: int,
) -> tuple[int, int, int, int]:
    """Screen tiles from the given turn on, until none is left or the recheck queue is full.

    Returns the next turn, the moves so far, the rows queued, and the groups tried.
    """
    bounded, chosen = out.bounds.slack.size > 0, groups.number
    for group in range(chosen):
        put(buffers.chosen, group, group)
    list_centers(buffers, groups, chosen)
    turns = len(out.bounds.due) if bounded else len(out.labels) // TILE
    slots, size = len(tiles.half_norms) // TILE, tile_words(rows)
    queued = tried = 0
    packed_from = -slots  # the first of the tiles that the slots hold
    while turn < turns and has_room(queue, queued, groups):
        tile = item(out.bounds.due, turn) if bounded else turn
        coming = item(out.bounds.due, min(turn + 1, turns - 1)) if bounded else tile + 1
        poll(tile * TILE)
        present = present_in(tile, rows.n)
        if not tiles.packed and tile >= packed_from + slots:
            pack_from(rows, batch, quantizer, tiles, tile)
            packed_from = tile
        slot = tile if tiles.packed else tile - packed_from
        if bounded:
            chosen = choose_groups(out.bounds, tile, out.labels, present, groups, buffers)
            list_centers(buffers, groups, chosen)

        place = TileAddress(tiles.words, size // TILE, slot * size, coming * size * tiles.packed)
        best, second = score_tile(place, quantized, buffers, chosen, groups.size)
        half_norms = load_tile(tiles.half_norms, slot * TILE)
        ranks = rank(best, second, half_norms, quantizer, quantized, buffers)
        unsure = simd.lane_bits(gaps(ranks) <= 0.0) & present
        if unsure:
            shared = shared_errors(ranks, quantizer, quantized)
            unsure &= simd.lane_bits(gaps(ranks) + shared <= 0.0)
            queued = enqueue(
                queue, queued, unsure, tile * TILE, tiles.order, buffers, chosen, ranks, shared
            )
        moved = _write_labels(out, tile, present ^ unsure, tiles.order, buffers, moved)

        if bounded:
            renew_slack(out.bounds, tile, rows.n, buffers, chosen, ranks)
        if out.margins.out.size:
            write_margins(out.margins, tile, buffers, chosen, ranks)
        if out.sort_keys.size:
            write_sort_keys(out.sort_keys, tile, groups, buffers, chosen, ranks)
        turn, tried = turn + 1, tried + chosen
    return turn, moved, queued, tried


class Scan(NamedTuple):
    moved: int
    rechecked: int
    tried: int  # pairs of a tile and a group


class Scanner:
    """Scans any rows that its quantiser suits. Centres are quantised once for all of them."""

    def __init__(self, quantizer: Quantizer, groups: Groups) -> None:
        self.quantizer, self.groups, self._buffers = quantizer, groups, new_tile_buffers(groups)
        self._batch: Batch | None = None
        self._last: tuple[np.ndarray, QuantizedCenters] | None = None

    def forget_centers(self) -> None:
        self._last = None

    def scan(
        self, rows: Rows, tiles: Tiles, centers: np.ndarray, out: Outputs, unchecked: bool = False
    ) -> Scan:
        """Among `unchecked` rows a faulty one is always rechecked, and raises FaultyRowsError."""
        if self._last is None or self._last[0] is not centers:
            self._last = centers, quantize_centers(centers, self.quantizer)
        batch = self._batch = self._batch or new_batch(rows)
        groups, queue = self.groups, new_queue(rows.n, self.groups)
        fixed = rows, batch, self.quantizer, tiles, self._last[1], groups, self._buffers, queue, out
        turns = len(out.bounds.due) if out.bounds.slack.size else len(out.labels) // TILE
        turn = moved = rechecked = total = 0
        while turn < turns:
            turn, moved, queued, tried = _screen(*fixed, turn, moved)
            rechecked, total = rechecked + queued, total + tried
            if unchecked and not all_ordinary(rows, queue.rows[:queued]):
                raise FaultyRowsError
            moved = recheck(
                rows, batch, centers, groups, queue, queued, out.labels, out.moves, moved
            )
        return Scan(moved, rechecked, total)


def _blank_labels(rows: Rows) -> np.ndarray:
    return np.empty(whole_tiles(rows.n), np.int32)


def is_too_small(rows: Rows, k: int) -> bool:
    """Whether direct distances take less time than the screen does to set up."""
    return rows.n * (k + 8) * (rows.width + 8) < _LEAST_SCREENED_TERMS


def _label_once(rows: Rows, centers: np.ndarray, labels: np.ndarray, moves: Moves) -> int:
    centers = as_centers(centers)
    if is_too_small(rows, len(centers)):
        new = nearest_directly(rows, centers)
        moved = np.flatnonzero(labels[: rows.n] != new) if moves.rows.size else NO_INDEX
        for column, values in zip(moves, (moved, labels[moved], new[moved]), strict=True):
            column[: len(moved)] = values
        labels[: rows.n] = new
        return len(moved)
    if is_sparse_enough(rows):
        return scan_sparse(rows, centers, labels, moves)
    scanner = Scanner(
        fit_quantizer(rows, centers), group_centers(centers, rows.d, by_position=False)
    )
    return scanner.scan(
        rows, new_tiles(rows, packed=False), centers, Outputs(labels, moves=moves)
    ).moved


def screen_all(rows: Rows, centers: np.ndarray) -> np.ndarray:
    """Each row's nearest centre, found by meeting them all."""
    labels = _blank_labels(rows)
    _label_once(rows, centers, labels, Moves())
    return labels[: rows.n]


def screen_unchecked(rows: Rows, centers: np.ndarray) -> np.ndarray:
    """`screen_all` for dense rows as stored, or FaultyRowsError.

    Only a row out of range can be faulty, so the others are spared a trip from memory.
    """
    centers = as_centers(centers)
    if is_too_small(rows, len(centers)) and all_ordinary(rows):
        return nearest_directly(rows, centers)
    with np.errstate(all="ignore"):
        quantizer = fit_quantizer(rows, centers)
        if not (LARGEST / 2 - np.abs(quantizer.origin).max()) * quantizer.density > RADIUS:
            raise FaultyRowsError
    labels = _blank_labels(rows)
    scanner = Scanner(quantizer, group_centers(centers, rows.d, by_position=False))
    scanner.scan(rows, new_tiles(rows, packed=False), centers, Outputs(labels), unchecked=True)
    return labels[: rows.n]


def screen_moves(rows: Rows, centers: np.ndarray, old: np.ndarray) -> Moves:
    """The moves that lead from the `old` labels to those of `screen_all`."""
    labels, moves = _blank_labels(rows), new_moves(rows.n)
    labels[: rows.n] = old
    return first_moves(moves, _label_once(rows, centers, labels, moves))


def nearest_with_margins(
    tiled: TiledRows,
    centers: np.ndarray,
    groups: Groups,
    spreads: np.ndarray,
    stretches: np.ndarray | float = 1.0,
    shrinks: np.ndarray | float = 1.0,
    sags: np.ndarray | float = 0.0,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Each row's nearest centre, its margin as `Margins` defines it, and the length of a step."""
    (rows, quantizer, tiles, start), centers = tiled, as_centers(centers)
    scanner, labels, density = Scanner(quantizer, groups), _blank_labels(rows), quantizer.density
    margins = new_margins(len(labels), groups, spreads, stretches, shrinks, sags * density)
    scanner.scan(rows, tiles, centers, Outputs(labels, margins=margins))
    return labels[start : rows.n], margins.out[start : rows.n], 1 / density
