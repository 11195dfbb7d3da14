"""Label rows tile by tile: prune by bounds, screen on the lattice, and decide the rest exactly."""

from typing import NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import NO_INDEX
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.moves import Moves, record_move
from dkm.kernels.base.rows import Batch, Rows, new_batch
from dkm.kernels.base.simd import TILE, item, load_tile, put, store
from dkm.kernels.inspection import FaultyRowsError, all_ordinary
from dkm.kernels.nearest.bounds import Bounds, choose_groups, present_in, renew_slack
from dkm.kernels.nearest.doubts import Doubts, decide, has_room, new_doubts, queue_doubts
from dkm.kernels.nearest.groups import Groups
from dkm.kernels.nearest.horizons import Horizons, write_horizons
from dkm.kernels.nearest.lattice import Lattice
from dkm.kernels.nearest.screen import (
    Bench,
    Place,
    compete,
    list_centers,
    margins,
    new_bench,
    rank,
    shared_errors,
)
from dkm.kernels.nearest.sorting import write_sort_keys
from dkm.kernels.nearest.targets import Targets, aim
from dkm.kernels.nearest.tiles import Tiles, pack_tiles, tile_words

_LANE_BITS = (1 << np.arange(TILE)).astype(np.int32)


class Outputs(NamedTuple):
    """What a scan writes. Arrays follow the tiles' order, and empty ones are not asked for."""

    labels: np.ndarray  # padded to whole tiles; holds the last labels if `moves` is asked for
    bounds: Bounds = Bounds()
    moves: Moves = Moves()
    horizons: Horizons = Horizons()
    sort_keys: np.ndarray = NO_INDEX


@inline
def _write_labels(
    out: Outputs, tile: int, settled: int, order: np.ndarray, bench: Bench, moved: int
) -> int:
    old, new = load_tile(out.labels, tile * TILE), load_tile(bench.labels, 0)
    changed = simd.lane_bits(old != new) & settled
    if not changed:
        return moved  # which spares the memory a write
    while changed and out.moves.rows.size:
        place = tile * TILE + simd.lowest_bit(changed)
        row = item(order, place) if order.size else place
        moved = record_move(
            out.moves, moved, row, item(out.labels, place), item(bench.labels, place % TILE)
        )
        changed &= changed - 1
    store(out.labels, tile * TILE, simd.where((load_tile(_LANE_BITS, 0) & settled) != 0, new, old))
    return moved


@kernel
def _screen(
    rows: Rows,
    batch: Batch,
    lattice: Lattice,
    tiles: Tiles,
    targets: Targets,
    groups: Groups,
    bench: Bench,
    doubts: Doubts,
    out: Outputs,
    turn: int,
    moved: int,
) -> tuple[int, int, int, int]:
    """Screen tiles from the given turn on, until none is left or the queue of doubts is full.

    Returns the next turn, the moves so far, the doubts queued, and the groups tried.
    """
    bounded, chosen = out.bounds.slack.size > 0, groups.number
    for group in range(chosen):
        put(bench.chosen, group, group)
    list_centers(bench, groups, chosen)
    turns = len(out.bounds.due) if bounded else len(out.labels) // TILE
    slots, size = len(tiles.half_norms) // TILE, tile_words(rows)
    queued = tried = 0
    while turn < turns and has_room(doubts, queued, groups):
        tile = item(out.bounds.due, turn) if bounded else turn
        coming = item(out.bounds.due, min(turn + 1, turns - 1)) if bounded else tile + 1
        present = present_in(tile, rows.n)
        slot = tile if tiles.packed else tile % slots
        if bounded:
            chosen = choose_groups(out.bounds, tile, out.labels, present, groups, bench)
            list_centers(bench, groups, chosen)
        elif not tiles.packed and slot == 0:
            pack_tiles(rows, batch, lattice, tiles, tile)

        place = Place(tiles.words, size // TILE, slot * size, coming * size * tiles.packed)
        best, second = compete(place, targets, bench, chosen, groups.size)
        half_norms = load_tile(tiles.half_norms, slot * TILE)
        ranks = rank(best, second, half_norms, lattice, targets, bench)
        doubtful = simd.lane_bits(margins(ranks) <= 0.0) & present
        if doubtful:
            shared = shared_errors(ranks, lattice, targets)
            doubtful &= simd.lane_bits(margins(ranks) + shared <= 0.0)
            queued = queue_doubts(
                doubts, queued, doubtful, tile * TILE, tiles.order, bench, chosen, ranks, shared
            )
        moved = _write_labels(out, tile, present ^ doubtful, tiles.order, bench, moved)

        if bounded:
            renew_slack(out.bounds, tile, rows.n, bench, chosen, ranks)
        if out.horizons.out.size:
            write_horizons(out.horizons, tile, bench, chosen, ranks)
        if out.sort_keys.size:
            write_sort_keys(out.sort_keys, tile, groups, bench, chosen, ranks)
        turn, tried = turn + 1, tried + chosen
    return turn, moved, queued, tried


class Scan(NamedTuple):
    moved: int
    doubted: int
    tried: int  # pairs of a tile and a group


class Scanner:
    """Scans one set of rows, again and again if need be."""

    def __init__(self, rows: Rows, lattice: Lattice, groups: Groups) -> None:
        self.rows, self.lattice, self.groups = rows, lattice, groups
        self.batch, self._bench = new_batch(rows), new_bench(groups)

    def scan(
        self, tiles: Tiles, centers: np.ndarray, out: Outputs, *, unchecked: bool = False
    ) -> Scan:
        """Among `unchecked` rows a faulty one is always in doubt, and raises FaultyRowsError."""
        rows, batch, groups = self.rows, self.batch, self.groups
        doubts = new_doubts(rows.n, groups)
        scene = rows, batch, self.lattice, tiles, aim(centers, self.lattice), groups
        turns = len(out.bounds.due) if out.bounds.slack.size else len(out.labels) // TILE
        turn = moved = doubted = total = 0
        while turn < turns:
            turn, moved, queued, tried = _screen(*scene, self._bench, doubts, out, turn, moved)
            doubted, total = doubted + queued, total + tried
            if unchecked and not all_ordinary(rows, doubts.rows[:queued]):
                raise FaultyRowsError
            moved = decide(
                rows, batch, centers, groups, doubts, queued, out.labels, out.moves, moved
            )
        return Scan(moved, doubted, total)
