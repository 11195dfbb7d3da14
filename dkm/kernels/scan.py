"""Label rows tile by tile: prune by bounds, screen on the lattice, and decide the rest exactly."""

from typing import NamedTuple

import numpy as np

from dkm.kernels import simd
from dkm.kernels.arrays import NO_FLOAT32, NO_INDEX
from dkm.kernels.bounds import Bounds, choose_groups, present_in, renew_slack
from dkm.kernels.doubts import (
    Doubts,
    Moves,
    decide,
    has_room,
    new_doubts,
    queue_doubts,
    record_move,
)
from dkm.kernels.groups import Groups
from dkm.kernels.inspection import FaultyRowsError, all_ordinary
from dkm.kernels.jit import inline, kernel
from dkm.kernels.lattice import Lattice, Tiles, pack_tiles, tile_words
from dkm.kernels.rows import Batch, Rows, new_batch
from dkm.kernels.screen import (
    Bench,
    Place,
    Ranks,
    at_least,
    compete,
    list_centers,
    lower_bounds,
    margins,
    new_bench,
    of_own_centers,
    rank,
    shared_errors,
)
from dkm.kernels.simd import TILE, item, load_tile, put, store
from dkm.kernels.targets import Targets, aim

PLACE_BITS = 22  # the low bits of a sort key
_LANE_BITS = (1 << np.arange(TILE)).astype(np.int32)


class Horizons(NamedTuple):
    """How far the centres may stray, each in proportion to its spread, before a row might move.

    That is the least, over other centres b, of (shrink_b * distance_b - stretch_a * distance_a)
    / (spread_a + spread_b), in steps. Hartigan's rule needs the two factors. For a centre that
    travels a line of length 2 * sag, distance_b is sqrt(distance ** 2 - sag ** 2): a horizon that
    holds at both ends of the line then holds all along it.
    """

    out: np.ndarray = NO_FLOAT32
    spreads: np.ndarray = NO_FLOAT32
    stretches: np.ndarray = NO_FLOAT32
    group_spreads: np.ndarray = NO_FLOAT32
    group_shrinks: np.ndarray = NO_FLOAT32
    group_sags: np.ndarray = NO_FLOAT32  # squared


class Outputs(NamedTuple):
    """What a scan writes. Arrays follow the tiles' order, and empty ones are not asked for."""

    labels: np.ndarray  # padded to whole tiles; holds the last labels if `moves` is asked for
    bounds: Bounds = Bounds()
    moves: Moves = Moves()
    horizons: Horizons = Horizons()
    sort_keys: np.ndarray = NO_INDEX


@inline
def _write_horizons(horizons: Horizons, tile: int, bench: Bench, chosen: int, ranks: Ranks) -> None:
    spreads = of_own_centers(horizons.spreads, bench)
    uppers = of_own_centers(horizons.stretches, bench) * ranks.uppers
    # sqrt(distance ** 2 - sag ** 2) is at least distance - sag ** 2 / the least distance.
    nearest_other = at_least(ranks.second, ranks)
    closeness = 1.0 / simd.maximum(nearest_other, 1e-3)
    least = simd.tile_floats(np.inf)
    for i in range(chosen):
        lowers = lower_bounds(bench, i, ranks) - closeness * item(horizons.group_sags, i)
        margin = lowers * item(horizons.group_shrinks, i) - uppers
        least = simd.minimum(least, margin / (spreads + item(horizons.group_spreads, i)))
    store(horizons.out, tile * TILE, least)


@inline
def _write_sort_keys(
    keys: np.ndarray, tile: int, groups: Groups, bench: Bench, chosen: int, ranks: Ranks
) -> None:
    """Order rows by cluster, then by the runner-up's group, then by margin. Wild ones go last."""
    runners = simd.tile_integers(0)
    for i in range(chosen):
        is_runner = load_tile(bench.minima, i * TILE) == ranks.second
        runners = simd.where(is_runner, item(bench.chosen, i) & 0xFFFF, runners)
    steps = simd.to_int32(simd.sqrt(simd.maximum(margins(ranks), 0.0)))
    store(bench.minima, 0, simd.where(ranks.uppers == np.inf, (1 << 31) - 1, runners << 8 | steps))
    for lane in range(TILE):
        minor = np.int64(item(bench.minima, lane))
        cluster = 0xFFFF if minor >> 24 else item(groups.places, item(bench.labels, lane)) & 0xFFFF
        put(keys, tile * TILE + lane, (cluster << 24 | minor) << PLACE_BITS | (tile * TILE + lane))


@inline
def _write_labels(
    out: Outputs, tile: int, settled: int, order: np.ndarray, bench: Bench, moved: int
) -> int:
    old, new = load_tile(out.labels, tile * TILE), load_tile(bench.labels, 0)
    changed = simd.lane_bits(old != new) & settled
    if not changed:
        return moved  # which spares the memory a write
    changed *= out.moves.rows.size > 0
    while changed:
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
    bounded, size, chosen = out.bounds.slack.size > 0, tile_words(rows), groups.number
    for group in range(chosen):
        put(bench.chosen, group, group)
    list_centers(bench, groups, chosen)
    turns = len(out.bounds.due) if bounded else len(out.labels) // TILE
    slots = len(tiles.half_norms) // TILE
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
        ranks = rank(
            best, second, load_tile(tiles.half_norms, slot * TILE), lattice, targets, bench
        )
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
            _write_horizons(out.horizons, tile, bench, chosen, ranks)
        if out.sort_keys.size:
            _write_sort_keys(out.sort_keys, tile, groups, bench, chosen, ranks)
        turn, tried = turn + 1, tried + chosen
    return turn, moved, queued, tried


class Scanner:
    """Scans one set of rows, again and again if need be."""

    def __init__(self, rows: Rows, lattice: Lattice, groups: Groups) -> None:
        self.rows, self.lattice, self.groups = rows, lattice, groups
        self.batch, self._bench = new_batch(rows), new_bench(groups)

    def scan(
        self, tiles: Tiles, centers: np.ndarray, out: Outputs, *, unchecked: bool = False
    ) -> tuple[int, int]:
        """Returns the number of moves, and of (tile, group) pairs tried."""
        rows, batch, groups = self.rows, self.batch, self.groups
        targets, doubts = aim(centers, self.lattice), new_doubts(rows.n, groups)
        turns = len(out.bounds.due) if out.bounds.slack.size else len(out.labels) // TILE
        turn = moved = total = 0
        while turn < turns:
            turn, moved, queued, tried = _screen(
                rows,
                batch,
                self.lattice,
                tiles,
                targets,
                groups,
                self._bench,
                doubts,
                out,
                turn,
                moved,
            )
            total += tried
            if unchecked and not all_ordinary(rows, doubts.rows[:queued]):
                raise FaultyRowsError
            moved = decide(
                rows, batch, centers, groups, doubts, queued, out.labels, out.moves, moved
            )
        return moved, total
