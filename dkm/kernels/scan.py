"""Label rows tile by tile, passing over the centres that bounds rule out.

A tile keeps one "slack" for each group of centres: how much farther, at the least, any of its rows
is from that group than from its own centre. Moving centres use slack up, and only the groups with
none left are tried. With similar rows side by side, that is a small part of all pairs.
"""

from typing import Any, NamedTuple

import numpy as np

from dkm.kernels import simd
from dkm.kernels.groups import Groups
from dkm.kernels.jit import inline, kernel
from dkm.kernels.lattice import Lattice, Targets, Tiles, aim, pack_tile, tile_words
from dkm.kernels.rows import NO_INDEX, NO_INT32, Rows
from dkm.kernels.screen import (
    Bench,
    compete,
    decide,
    in_doubt,
    lattice_distance,
    list_centers,
    lower_bound,
)
from dkm.kernels.simd import TILE, item, load_tile, lowest_bit, put, store

PLACE_BITS = 22  # the low bits of a sort key
_NO_FLOAT32 = np.empty(0, np.float32)
_LANE_NUMBERS = np.arange(TILE, dtype=np.int32)


class Bounds(NamedTuple):
    slack: np.ndarray = _NO_FLOAT32  # (tiles * len(group_shifts),) in steps
    shifts: np.ndarray = _NO_FLOAT32  # (k,) how far each centre has moved since the last scan
    group_shifts: np.ndarray = _NO_FLOAT32  # the largest in each group, padded to whole tiles


class Moves(NamedTuple):
    """The rows that changed cluster."""

    rows: np.ndarray = NO_INT32
    old: np.ndarray = NO_INT32
    new: np.ndarray = NO_INT32


class Horizons(NamedTuple):
    """How long each row is sure to stay in its cluster, if no centre exceeds its speed.

    That is the least, over other centres b, of (shrink_b * distance_b - stretch_a * distance_a)
    / (speed_a + speed_b), in steps. Hartigan's rule needs the two factors; Lloyd's has them at 1.
    """

    out: np.ndarray = _NO_FLOAT32
    speeds: np.ndarray = _NO_FLOAT32
    stretches: np.ndarray = _NO_FLOAT32
    group_speeds: np.ndarray = _NO_FLOAT32
    group_shrinks: np.ndarray = _NO_FLOAT32


class Outputs(NamedTuple):
    """What a scan writes. Arrays follow the tiles' order, and empty ones are not asked for."""

    labels: np.ndarray  # padded to whole tiles; holds the last labels if `moves` is asked for
    bounds: Bounds = Bounds()
    moves: Moves = Moves()
    horizons: Horizons = Horizons()
    sort_keys: np.ndarray = NO_INDEX


@inline
def _choose_groups(out: Outputs, groups: Groups, bench: Bench, tile: int, present: int) -> int:
    """Charge the centres' shifts to a tile's slack, and choose the groups that have none left."""
    slack, shifts, group_shifts = out.bounds
    labels = load_tile(out.labels, tile * TILE)
    own_shift, owners = np.float32(0.0), 0
    while present:
        owner = item(out.labels, tile * TILE + lowest_bit(present))
        own_shift = max(own_shift, item(shifts, owner))
        put(bench.labels, owners, owner)
        owners += 1
        present &= simd.lane_bits(labels != owner)
    chosen = 0
    for first in range(0, len(group_shifts), TILE):
        at = tile * len(group_shifts) + first
        charge = load_tile(group_shifts, first) + own_shift
        left = load_tile(slack, at) - charge
        store(slack, at, left)
        # A centre that lost last time loses again if neither it nor the winner has moved.
        spent = simd.lane_bits((left <= 0.0) & (charge > 0.0))
        while spent:
            put(bench.chosen, chosen, first + lowest_bit(spent))
            chosen, spent = chosen + 1, spent & (spent - 1)
    if not chosen:
        return 0
    for i in range(owners):
        group = item(groups.places, item(bench.labels, i)) >> lowest_bit(groups.size)
        put(bench.chosen, chosen, group)
        chosen += not _among(bench.chosen, chosen, group)
    return chosen


@inline
def _among(values: np.ndarray, count: int, wanted: int) -> bool:
    found = 0
    for first in range(0, count, TILE):
        inside = load_tile(_LANE_NUMBERS, 0) < count - first
        found |= simd.lane_bits(inside & (load_tile(values, first) == wanted))
    return found != 0


@inline
def _renew_slack(
    bounds: Bounds, bench: Bench, tile: int, chosen: int, count: int, ranks: Any
) -> None:
    present = load_tile(_LANE_NUMBERS, 0) < count
    uppers = simd.where(present, load_tile(bench.uppers, 0), -np.inf)
    for i in range(chosen):
        slack = simd.min_lane(lower_bound(bench, i, *ranks) - uppers)
        put(bounds.slack, tile * len(bounds.group_shifts) + item(bench.chosen, i), slack)


@inline
def _write_horizons(horizons: Horizons, bench: Bench, tile: int, chosen: int, ranks: Any) -> None:
    at = tile * TILE
    for lane in range(TILE):
        label = item(bench.labels, lane)
        put(horizons.out, at + lane, item(horizons.speeds, label))
        put(bench.uppers, lane, item(bench.uppers, lane) * item(horizons.stretches, label))
    speeds, uppers = load_tile(horizons.out, at), load_tile(bench.uppers, 0)
    least = simd.tile_floats(np.inf)
    for i in range(chosen):
        margin = lower_bound(bench, i, *ranks) * item(horizons.group_shrinks, i) - uppers
        least = simd.minimum(least, margin / (speeds + item(horizons.group_speeds, i)))
    store(horizons.out, at, least)


@inline
def _write_sort_keys(
    keys: np.ndarray, groups: Groups, bench: Bench, tile: int, count: int, ranks: Any
) -> None:
    """Order rows by cluster, then by the runner-up's group, then by their margin."""
    _, second, half_norms, _ = ranks
    runners = simd.tile_integers(0)
    for i in range(groups.number):
        runners = simd.where(load_tile(bench.minima, i * TILE) == second, i, runners)
    store(bench.minima, 0, runners)
    margins = lattice_distance(second, half_norms) - load_tile(bench.uppers, 0)
    store(bench.minima, TILE, simd.to_int32(simd.sqrt(simd.maximum(margins, 0.0))))
    for lane in range(count):
        wild = item(bench.uppers, lane) == np.inf
        cluster = 0xFFFF if wild else item(groups.places, item(bench.labels, lane)) & 0xFFFF
        key = (
            cluster << 24
            | (item(bench.minima, lane) & 0xFFFF) << 8
            | item(bench.minima, TILE + lane)
        )
        put(keys, tile * TILE + lane, key << PLACE_BITS | (tile * TILE + lane))


@inline
def _row_at(tiles: Tiles, place: int) -> int:
    return item(tiles.order, place) if tiles.order.size else place


@inline
def _list_moves(
    out: Outputs, tiles: Tiles, bench: Bench, tile: int, present: int, moved: int
) -> int:
    changed = simd.lane_bits(load_tile(out.labels, tile * TILE) != load_tile(bench.labels, 0))
    changed &= present
    while changed:
        lane = lowest_bit(changed)
        put(out.moves.rows, moved, _row_at(tiles, tile * TILE + lane))
        put(out.moves.old, moved, item(out.labels, tile * TILE + lane))
        put(out.moves.new, moved, item(bench.labels, lane))
        moved, changed = moved + 1, changed & (changed - 1)
    return moved


@kernel
def scan(
    rows: Rows,
    lattice: Lattice,
    tiles: Tiles,
    targets: Targets,
    groups: Groups,
    bench: Bench,
    out: Outputs,
) -> tuple[int, int]:
    """Label all rows. Returns the number of moves, and of (tile, group) pairs tried."""
    any_pulled = aim(targets, lattice)
    chosen = groups.number
    for group in range(chosen):
        bench.chosen[group] = group
    list_centers(bench, groups, chosen)
    moved = tried = 0
    for tile in range(-(-rows.n // TILE)):
        count = min(TILE, rows.n - tile * TILE)
        present = (1 << count) - 1
        if out.bounds.slack.size:
            chosen = _choose_groups(out, groups, bench, tile, present)
            if not chosen:
                continue
            list_centers(bench, groups, chosen)
        tried += chosen
        slot = tile if tiles.packed else 0
        if not tiles.packed:
            pack_tile(rows, bench.batch, lattice, tiles, tile, slot)

        at, pairs = slot * tile_words(rows), (rows.d + 1) // 2
        best, second = compete(tiles.words, at, pairs, targets, bench, chosen, groups.size)
        ranks = best, second, load_tile(tiles.half_norms, slot * TILE), lattice.error
        doubtful = in_doubt(bench, targets, any_pulled, *ranks) & present
        while doubtful:
            lane = lowest_bit(doubtful)
            row, half_norm = (
                _row_at(tiles, tile * TILE + lane),
                tiles.half_norms[slot * TILE + lane],
            )
            decide(rows, row, lattice, targets, bench, chosen, groups.size, lane, half_norm)
            doubtful &= doubtful - 1

        if out.moves.rows.size:
            moved = _list_moves(out, tiles, bench, tile, present, moved)
        store(out.labels, tile * TILE, load_tile(bench.labels, 0))
        if out.bounds.slack.size:
            _renew_slack(out.bounds, bench, tile, chosen, count, ranks)
        if out.horizons.out.size:
            _write_horizons(out.horizons, bench, tile, chosen, ranks)
        elif out.sort_keys.size:
            _write_sort_keys(out.sort_keys, groups, bench, tile, count, ranks)
    return moved, tried
