"""Greedy k-means++ on weighted rows that one process holds.

The screen only rules out rows that a candidate cannot help. Costs are float64, added up in row
order, so every CPU makes the same choices.
"""

from typing import NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_zeros, whole_tiles
from dkm.kernels.base.distances import distance
from dkm.kernels.base.jit import inline, kernel, routine
from dkm.kernels.base.random import Rates, draw_row, new_rates, set_rate, total_rate
from dkm.kernels.base.rows import Batch, Rows, load_listed, new_batch, weight_of
from dkm.kernels.base.simd import LANES, TILE, item, load, load_tile, put, store
from dkm.kernels.nearest.bounds import present_in
from dkm.kernels.nearest.groups import one_by_one
from dkm.kernels.nearest.quantizer import (
    QuantizedCenters,
    Quantizer,
    fit_quantizer,
    new_quantized,
    quantize_into,
)
from dkm.kernels.nearest.screen import (
    TileAddress,
    TileBuffers,
    half_square,
    new_tile_buffers,
    score_tile,
)
from dkm.kernels.nearest.tiles import OUT_OF_RANGE, Tiles, new_tiles, pack_tiles, tile_words


class Pool(NamedTuple):
    rows: Rows
    quantizer: Quantizer
    tiles: Tiles
    manhattan: bool
    costs: np.ndarray  # at the nearest centre so far
    reaches: np.ndarray  # float32: the same as a Euclidean distance in steps, or more
    rates: Rates


def new_pool(rows: Rows, costs: np.ndarray, manhattan: bool) -> Pool:
    """`set_cost` must be called for each row."""
    quantizer, tiles = fit_quantizer(rows), new_tiles(rows, packed=True)
    pack_tiles(rows, quantizer, tiles)
    reaches = aligned_zeros(whole_tiles(rows.n), dtype=np.float32)
    return Pool(rows, quantizer, tiles, manhattan, costs, reaches, new_rates(rows.n))


@inline
def set_cost(pool: Pool, row: int, cost: float) -> None:
    # No Manhattan distance is shorter than the Euclidean one.
    steps = (cost if pool.manhattan else np.sqrt(cost)) * pool.quantizer.density
    pool.costs[row], pool.reaches[row] = cost, steps * 1.000001 + 0.001
    set_rate(pool.rates, row, cost * weight_of(pool.rows, row))


@routine
def draw(pool: Pool, marks: np.ndarray, distinct: bool, out: np.ndarray) -> int:
    """Fill `out` with rows drawn by their rates, while any has a cost. Returns how many."""
    count = 0
    while count < len(out):
        total = total_rate(pool.rates)
        if total == 0.0:
            break
        out[count] = draw_row(pool.rates, marks[count] * total)
        if distinct:
            set_rate(pool.rates, out[count], 0.0)
        count += 1
    for row in out[:count]:
        set_cost(pool, row, pool.costs[row])
    return count


class Trials(NamedTuple):
    """The candidates for one centre, and the rows that each would bring nearer."""

    rows: np.ndarray
    centers: np.ndarray
    quantized: QuantizedCenters
    gains: np.ndarray
    counts: np.ndarray
    helped: np.ndarray  # (trials, n)
    costs: np.ndarray  # likewise
    promising: np.ndarray  # (n,) rows that some candidate might help
    hopes: np.ndarray  # (n,) a bit for each such candidate


def _new_trials(count: int, rows: Rows) -> Trials:
    return Trials(
        rows=np.empty(count, np.int32),
        centers=aligned_zeros(count, rows.width),
        quantized=new_quantized(count, rows.width),
        gains=np.empty(count),
        counts=np.empty(count, np.int64),
        helped=np.empty((count, rows.n), np.int32),
        costs=np.empty((count, rows.n)),
        promising=np.empty(rows.n, np.int32),
        hopes=np.empty(rows.n, np.int32),
    )


@inline
def _load_candidates(rows: Rows, batch: Batch, trials: Trials, count: int) -> None:
    for first in range(0, count, batch.size):
        loaded = load_listed(rows, batch, trials.rows[:count], first)
        for at in range(0, loaded * rows.width, LANES):
            store(trials.centers, first * rows.width + at, load(batch.values, at))


@routine
def _screen(pool: Pool, trials: Trials, count: int, buffers: TileBuffers) -> int:
    """List the rows that the candidates might bring nearer, and return how many there are."""
    room, quantizer, size = trials.quantized, pool.quantizer, tile_words(pool.rows)
    zoom, _, error = quantize_into(trials.centers, quantizer, room)
    error, listed = np.float32(error + quantizer.error), 0
    for tile in range(-(-pool.rows.n // TILE)):
        place = TileAddress(pool.tiles.words, size // TILE, tile * size, (tile + 1) * size)
        score_tile(place, room, buffers, count, 1)
        half_norms = load_tile(pool.tiles.half_norms, tile * TILE)
        reach = load_tile(pool.reaches, tile * TILE) + error
        limit = simd.where(half_norms == OUT_OF_RANGE, np.inf, reach * reach * 0.500001)
        hopes = simd.tile_integers(0)
        for j in range(count):
            near = half_square(load_tile(buffers.minima, j * TILE), half_norms, zoom) <= limit
            hopes = simd.where(near, hopes | (1 << j), hopes)
        store(buffers.labels, 0, hopes)
        lanes = simd.lane_bits(hopes != 0) & present_in(tile, pool.rows.n)
        while lanes:
            lane = simd.lowest_bit(lanes)
            put(trials.promising, listed, tile * TILE + lane)
            put(trials.hopes, listed, item(buffers.labels, lane))
            listed, lanes = listed + 1, lanes & (lanes - 1)
    return listed


@routine
def _measure(pool: Pool, batch: Batch, trials: Trials, listed: int) -> None:
    """Find each candidate's gain, and the rows that it comes from."""
    n = pool.rows.n
    trials.gains[:], trials.counts[:] = 0.0, 0
    for first in range(0, listed, batch.size):
        for i in range(load_listed(pool.rows, batch, trials.promising[:listed], first)):
            row, hopes = item(batch.picks, i), np.int64(item(trials.hopes, first + i))
            while hopes:
                j = simd.lowest_bit(hopes)
                cost = distance(batch.values, i, trials.centers, j, pool.manhattan)
                if cost < item(pool.costs, row):
                    at = j * n + item(trials.counts, j)
                    put(trials.helped, at, row)
                    put(trials.costs, at, cost)
                    trials.gains[j] += (item(pool.costs, row) - cost) * weight_of(pool.rows, row)
                    trials.counts[j] += 1
                hopes &= hopes - 1


@kernel
def _add_centers(
    pool: Pool,
    batch: Batch,
    trials: Trials,
    buffers: TileBuffers,
    marks: np.ndarray,
    distinct: bool,
    fall: float,
    out: np.ndarray,
) -> int:
    for row in range(pool.rows.n):
        set_cost(pool, row, pool.costs[row])
    least_total = total_rate(pool.rates) * fall
    for done in range(len(out)):
        if total_rate(pool.rates) <= least_total:
            return done
        count = draw(pool, marks[done], distinct, trials.rows)
        _load_candidates(pool.rows, batch, trials, count)
        _measure(pool, batch, trials, _screen(pool, trials, count, buffers))
        best = 0
        for j in range(count):
            best = j if trials.gains[j] > trials.gains[best] else best
        for i in range(trials.counts[best]):
            set_cost(pool, trials.helped[best, i], trials.costs[best, i])
        out[done] = trials.rows[best]
    return len(out)


def add_centers(
    rows: Rows,
    costs: np.ndarray,
    manhattan: bool,
    marks: np.ndarray,
    fall: float = 0.0,
    distinct: bool = True,
) -> np.ndarray:
    """The rows that become centres, or fewer once the objective has fallen to `fall` of itself.

    `marks`, (centres, trials), are uniform random numbers. Trials may be kept `distinct`.
    """
    batch, (wanted, n_trials) = new_batch(rows), marks.shape
    pool, trials = new_pool(rows, costs, manhattan), _new_trials(n_trials, rows)
    buffers = new_tile_buffers(one_by_one(n_trials))
    buffers.listed[:] = np.arange(len(buffers.listed)).clip(max=n_trials)
    chosen = np.empty(wanted, np.int64)
    return chosen[: _add_centers(pool, batch, trials, buffers, marks, distinct, fall, chosen)]
