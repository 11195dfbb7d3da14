"""Greedy k-means++ on weighted rows that one process holds.

The lattice only rules out rows that a candidate cannot help. Costs are float64, added up in row
order, so every CPU makes the same choices.
"""

from typing import NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_zeros
from dkm.kernels.base.distance import distance
from dkm.kernels.base.jit import inline, kernel, routine
from dkm.kernels.base.rows import Batch, Rows, load_listed, new_batch, weight_of
from dkm.kernels.base.simd import LANES, TILE, item, load, load_tile, put, store
from dkm.kernels.nearest.bounds import present_in
from dkm.kernels.nearest.groups import one_by_one
from dkm.kernels.nearest.screen import Bench, Place, compete, half_square, new_bench
from dkm.kernels.nearest.targets import Targets, aim_into, new_targets
from dkm.kernels.nearest.tiles import WILD, tile_words
from dkm.kernels.starts.pool import Pool, draw, new_pool, set_cost, total_rate


class Trials(NamedTuple):
    """The candidates for one centre, and the rows that each would bring nearer."""

    rows: np.ndarray
    centers: np.ndarray
    targets: Targets
    gains: np.ndarray
    counts: np.ndarray
    helped: np.ndarray  # (trials, n)
    costs: np.ndarray  # likewise
    hopeful: np.ndarray  # (n,) rows that some candidate might help
    hopes: np.ndarray  # (n,) a bit for each such candidate


def _new_trials(count: int, rows: Rows) -> Trials:
    return Trials(
        rows=np.empty(count, np.int32),
        centers=aligned_zeros(count, rows.width),
        targets=new_targets(count, rows.width),
        gains=np.empty(count),
        counts=np.empty(count, np.int64),
        helped=np.empty((count, rows.n), np.int32),
        costs=np.empty((count, rows.n)),
        hopeful=np.empty(rows.n, np.int32),
        hopes=np.empty(rows.n, np.int32),
    )


@inline
def _load_candidates(rows: Rows, batch: Batch, trials: Trials, count: int) -> None:
    for first in range(0, count, batch.size):
        loaded = load_listed(rows, batch, trials.rows[:count], first)
        for at in range(0, loaded * rows.width, LANES):
            store(trials.centers, first * rows.width + at, load(batch.values, at))


@routine
def _screen(pool: Pool, trials: Trials, count: int, bench: Bench) -> int:
    """List the rows that the candidates might bring nearer, and return how many there are."""
    room, lattice, size = trials.targets, pool.lattice, tile_words(pool.rows)
    zoom, _, error = aim_into(trials.centers, lattice, room)
    error, listed = np.float32(error + lattice.error), 0
    for tile in range(-(-pool.rows.n // TILE)):
        place = Place(pool.tiles.words, size // TILE, tile * size, (tile + 1) * size)
        compete(place, room, bench, count, 1)
        half_norms = load_tile(pool.tiles.half_norms, tile * TILE)
        reach = load_tile(pool.reaches, tile * TILE) + error
        limit = simd.where(half_norms == WILD, np.inf, reach * reach * 0.500001)
        hopes = simd.tile_integers(0)
        for j in range(count):
            near = half_square(load_tile(bench.minima, j * TILE), half_norms, zoom) <= limit
            hopes = simd.where(near, hopes | (1 << j), hopes)
        store(bench.labels, 0, hopes)
        lanes = simd.lane_bits(hopes != 0) & present_in(tile, pool.rows.n)
        while lanes:
            lane = simd.lowest_bit(lanes)
            put(trials.hopeful, listed, tile * TILE + lane)
            put(trials.hopes, listed, item(bench.labels, lane))
            listed, lanes = listed + 1, lanes & (lanes - 1)
    return listed


@routine
def _measure(pool: Pool, batch: Batch, trials: Trials, listed: int) -> None:
    """Find each candidate's gain, and the rows that it comes from."""
    n = pool.rows.n
    trials.gains[:], trials.counts[:] = 0.0, 0
    for first in range(0, listed, batch.size):
        for i in range(load_listed(pool.rows, batch, trials.hopeful[:listed], first)):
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
    bench: Bench,
    stream: int,
    fall: float,
    out: np.ndarray,
) -> int:
    for row in range(pool.rows.n):
        set_cost(pool, row, pool.costs[row])
    least_total = total_rate(pool.rates, pool.run_rates) * fall
    for done in range(len(out)):
        if total_rate(pool.rates, pool.run_rates) <= least_total:
            return done
        count = draw(pool, stream, done * len(trials.rows), trials.rows)
        _load_candidates(pool.rows, batch, trials, count)
        _measure(pool, batch, trials, _screen(pool, trials, count, bench))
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
    wanted: int,
    n_trials: int,
    stream: int,
    fall: float,
) -> np.ndarray:
    """The rows that become centres: `wanted`, or fewer once the objective has fallen to `fall`."""
    batch = new_batch(rows)
    pool, trials = new_pool(rows, batch, costs, manhattan), _new_trials(n_trials, rows)
    bench = new_bench(one_by_one(n_trials))
    bench.listed[:] = np.arange(len(bench.listed)).clip(max=n_trials)
    chosen = np.empty(wanted, np.int64)
    return chosen[: _add_centers(pool, batch, trials, bench, stream, fall, chosen)]
