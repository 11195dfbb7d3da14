"""MacQueen's and Hartigan's rule: visit rows in order, and update two centres after each move."""

import hashlib
from typing import NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import as_centers, padded
from dkm.kernels.base.distances import new_stack, squared_distance, wins
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.polling import poll
from dkm.kernels.base.rows import Batch, Rows, load_picks, new_batch, weight_of
from dkm.kernels.base.simd import TILE, item, load_tile, put
from dkm.kernels.nearest.bounds import present_in
from dkm.kernels.nearest.following import (
    AT_ONCE,
    DriftLimit,
    Followers,
    TileCosts,
    candidates,
    follow,
    highest_cost,
    holds_for,
    new_followers,
    unsettled,
    with_moved,
    with_panel,
)
from dkm.kernels.nearest.int16 import PANEL
from dkm.kernels.nearest.packed import TiledRows
from dkm.kernels.nearest.tiles import pack_from, tile_words
from dkm.kernels.sums.accumulator import Accumulator, add_row, means_of, update_center

# A smaller saving, as a fraction, may be rounding: taking it could send a row back and forth.
_LEAST_SAVING = 1e-12


class SequentialState(NamedTuple):
    """What a move changes, and the rule that calls for one."""

    accumulator: Accumulator
    centers: np.ndarray
    masses: np.ndarray
    followers: Followers
    hartigan: bool
    spherical: bool
    stack: np.ndarray


@inline
def _joining_cost(square: float, mass: float, weight: float, spherical: bool) -> float:
    """The rise in the sum of squares, per unit of weight, when a row joins a cluster."""
    after = mass + weight
    if spherical:
        # w - (|S + wx| - |S|), rearranged so that nothing cancels
        after = 0.5 * (after + np.sqrt(max(after * after - mass * weight * square, 0.0)))
    return mass / after * square


@inline
def _leaving_saving(square: float, mass: float, weight: float, spherical: bool) -> float:
    after = mass - weight
    if spherical:
        length = np.sqrt(after * after + mass * weight * square)
        if after <= 0.0:
            return 2.0 * (length - after) / weight
        after = 0.5 * (after + length)
    return mass / after * square if after > 0.0 else 0.0


@inline
def _best_cluster(
    state: SequentialState, tiled: TiledRows, batch: Batch, i: int, own: int, weight: float
) -> tuple[int, float]:
    """Where the batch's row i belongs, and what moving there saves."""
    centers, masses, spherical, values = state.centers, state.masses, state.spherical, batch.values
    holder, lane = (own, squared_distance(values, i, centers, own)), item(batch.picks, i) & TILE - 1
    saving = _leaving_saving(holder[1], item(masses, own), weight, spherical)
    least = saving * (1 - _LEAST_SAVING)
    staying = saving if state.hartigan else holder[1]
    highest = highest_cost(state.followers, tiled.quantizer, lane, staying)
    for first in range(0, len(centers), AT_ONCE):
        left = candidates(state.followers, lane, first, highest)
        left &= ~((own - first == own % AT_ONCE) << (own % AT_ONCE))
        while left:
            j, left = first + simd.lowest_bit(left), left & (left - 1)
            challenger = j, squared_distance(values, i, centers, j)
            cost = _joining_cost(challenger[1], item(masses, j), weight, spherical)
            if state.hartigan:
                is_better = cost < least
            else:
                d, stack = tiled.rows.d, state.stack
                is_better = wins(values[i], centers, d, False, stack, challenger, holder)
            if is_better:
                holder, least = challenger, cost
    return holder[0], weight * (saving - least)


@inline
def _change(state: SequentialState, j: int, values: np.ndarray, i: int, weight: float) -> bool:
    """Add a row to cluster j, or take it out. Returns whether its follower is still near enough."""
    add_row(state.accumulator, j, values, i, weight)
    mass = update_center(state.accumulator, j, state.spherical, state.centers)
    put(state.masses, j, mass)
    return holds_for(state.followers.limit, state.centers, j, mass)


@inline
def _load_lanes(rows: Rows, batch: Batch, tile: int, lanes: int) -> int:
    """Decode as many of a tile's rows as fit, and return their lanes."""
    count, left = 0, lanes
    while left and count < batch.size:
        put(batch.picks, count, tile * TILE + simd.lowest_bit(left))
        count, left = count + 1, left & (left - 1)
    load_picks(rows, batch, count)
    return lanes ^ left


@kernel
def _visit(
    tiled: TiledRows,
    batch: Batch,
    labels: np.ndarray,
    state: SequentialState,
    limit: DriftLimit,
    saved: float,
) -> tuple[int, int, float, bool]:
    """Visit the rows until they, or the limit, run out.

    Returns the place reached, the moves, `saved` plus the fall in the sum of squares, and whether
    the limit still holds.
    """
    rows, quantizer, tiles, start = tiled
    followers, centers, moves = state.followers, state.centers, 0
    for j in range(len(centers)):
        follow(followers, quantizer, centers, j, item(state.masses, j), limit)
    slots, size = len(tiles.half_norms) // TILE, tile_words(rows)
    packed_from = 0 if tiles.packed else -slots
    for tile in range(start // TILE, -(-rows.n // TILE)):
        poll(tile * TILE)
        if tile >= packed_from + slots:
            pack_from(rows, batch, quantizer, tiles, tile)
            packed_from = tile
        slot, nothing = tile - packed_from, simd.tile_floats(np.inf)
        words, half_norms = tiles.words[slot * size :], load_tile(tiles.half_norms, slot * TILE)
        costs = TileCosts(load_tile(labels, tile * TILE), half_norms, nothing, nothing)
        for first in range(0, len(centers), PANEL):
            fetch = size + size // 2 * (first > 0)  # the next tile, half at a time
            costs = with_panel(costs, followers, words, size // TILE, first, fetch)
        ahead = present_in(tile, rows.n) & (-1 << max(start - tile * TILE, 0))
        due, loaded, i = unsettled(costs, followers, quantizer) & ahead, 0, 0
        while due:
            if (due ^ loaded) & (due ^ (due - 1)):
                loaded, i = _load_lanes(rows, batch, tile, due), -1
            i, ahead = i + 1, ahead & ~(due ^ (due - 1))
            row, due, loaded = item(batch.picks, i), due & ahead, loaded & ahead
            old, weight = np.int64(item(labels, row)), weight_of(rows, row)
            if weight == 0.0 or item(state.accumulator.counts, old) == 1:
                continue
            new, saving = _best_cluster(state, tiled, batch, i, old, weight)
            if new == old:
                continue
            put(labels, row, new)
            moves, saved, holds, strayed = moves + 1, saved + saving, True, False
            for j, change in ((old, -weight), (new, weight)):  # type: ignore[assignment]
                if not _change(state, j, batch.values, i, change):
                    holds &= follow(followers, quantizer, centers, j, item(state.masses, j), limit)
                    strayed = True
            if not holds:
                return row + 1, moves, saved, False
            if strayed:
                costs = with_moved(costs, followers, words, size // TILE, old, new)
                due |= unsettled(costs, followers, quantizer) & ahead
    return rows.n, moves, saved, True


class MovingCenters:
    """Centres that follow their accumulator, row by row."""

    def __init__(
        self,
        accumulator: Accumulator,
        centers: np.ndarray,
        hartigan: bool,
        spherical: bool,
        heaviest: float,
    ) -> None:
        means, self.masses = means_of(accumulator, centers, spherical)
        whole = padded(means)
        followers = new_followers(len(whole), whole.shape[1], float(heaviest * hartigan))
        self.centers, self.hartigan = whole[:, : centers.shape[1]], hartigan
        self._state = SequentialState(
            accumulator, whole, self.masses, followers, hartigan, spherical, new_stack()
        )

    def digest(self) -> int:
        hashed = hashlib.blake2b(self._state.centers.data, digest_size=8)
        return int.from_bytes(hashed.digest(), signed=True)

    def visit(
        self, tiled: TiledRows, labels: np.ndarray, limit: DriftLimit, saved: float
    ) -> tuple[int, int, float, bool]:
        """See `_visit`. `labels` fill whole tiles."""
        limit = limit._replace(centers=as_centers(limit.centers))
        return _visit(tiled, new_batch(tiled.rows), labels, self._state, limit, saved)
