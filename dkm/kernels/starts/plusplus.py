"""Greedy k-means++ on weighted rows that one process holds.

The lattice only rules out rows that a candidate cannot help. Costs are float64, added up in row
order, so every CPU makes the same choices.
"""

from typing import NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_zeros, whole_tiles
from dkm.kernels.base.chance import uniform_at
from dkm.kernels.base.distance import distance
from dkm.kernels.base.jit import inline, kernel, routine
from dkm.kernels.base.rows import Batch, Rows, load_listed, new_batch, weight_of
from dkm.kernels.base.simd import LANES, TILE, floats, item, load, load_tile, put, store
from dkm.kernels.nearest.bounds import present_in
from dkm.kernels.nearest.groups import one_by_one
from dkm.kernels.nearest.lattice import Lattice, fit_lattice
from dkm.kernels.nearest.screen import Bench, Place, compete, half_square, new_bench
from dkm.kernels.nearest.targets import Targets, aim_into, new_targets
from dkm.kernels.nearest.tiles import WILD, Tiles, new_tiles, pack_tiles, tile_words

_RUN = 128  # rows whose rates are added up together, so that a draw can skip them together


class Pool(NamedTuple):
    rows: Rows
    lattice: Lattice
    tiles: Tiles
    manhattan: bool
    costs: np.ndarray  # at the nearest centre so far
    reaches: np.ndarray  # float32: the same as a Euclidean distance in steps, or more
    rates: np.ndarray  # weight times cost, padded with zeros to whole runs
    run_rates: np.ndarray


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


@inline
def _set_cost(pool: Pool, row: int, cost: float) -> None:
    # No Manhattan distance is shorter than the Euclidean one.
    steps = (cost if pool.manhattan else np.sqrt(cost)) * pool.lattice.density
    pool.costs[row], pool.reaches[row] = cost, steps * 1.000001 + 0.001
    pool.rates[row], pool.run_rates[row // _RUN] = cost * weight_of(pool.rows, row), np.nan


@routine
def _total_rate(rates: np.ndarray, run_rates: np.ndarray) -> float:
    """Also adds up afresh the runs that are marked NaN."""
    total = 0.0
    for run in range(len(run_rates)):
        if np.isnan(item(run_rates, run)):
            sums = floats(0.0)
            for at in range(run * _RUN, (run + 1) * _RUN, LANES):
                sums += load(rates, at)
            put(run_rates, run, simd.sum_lanes(sums))
        total += item(run_rates, run)
    return total


@inline
def _find(rates: np.ndarray, mark: float) -> tuple[int, float]:
    """The place where the running sum of rates passes the mark, and by how much it is short."""
    found = 0
    for place in range(len(rates)):
        rate = item(rates, place)
        found = place if rate > 0.0 else found
        if mark < rate:
            break
        mark -= rate
    return found, mark


@routine
def _draw(pool: Pool, trials: Trials, stream: int, first_throw: int) -> int:
    """Draw candidates without replacement, in proportion to their rates. Returns how many."""
    count = 0
    while count < len(trials.rows):
        total = _total_rate(pool.rates, pool.run_rates)
        if total == 0.0:
            break
        run, mark = _find(pool.run_rates, uniform_at(stream, first_throw + count) * total)
        row = run * _RUN + _find(pool.rates[run * _RUN : (run + 1) * _RUN], mark)[0]
        trials.rows[count], pool.rates[row], pool.run_rates[run] = row, 0.0, np.nan
        count += 1
    for row in trials.rows[:count]:
        _set_cost(pool, row, pool.costs[row])
    return count


@routine
def _screen(pool: Pool, trials: Trials, count: int, bench: Bench) -> int:
    """List the rows that the candidates might bring nearer, and return how many there are."""
    room, lattice, size = trials.targets, pool.lattice, tile_words(pool.rows)
    zoom, _, error = aim_into(trials.centers, lattice, room)
    error, listed = np.float32(error + lattice.error), 0
    for tile in range(-(-pool.rows.n // TILE)):
        compete(
            Place(pool.tiles.words, size // TILE, tile * size, (tile + 1) * size),
            room,
            bench,
            count,
            1,
        )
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
        _set_cost(pool, row, pool.costs[row])
    least_total, width = _total_rate(pool.rates, pool.run_rates) * fall, pool.rows.width
    for done in range(len(out)):
        if _total_rate(pool.rates, pool.run_rates) <= least_total:
            return done
        count = _draw(pool, trials, stream, done * len(trials.rows))
        for first in range(0, count, batch.size):
            for at in range(
                0, load_listed(pool.rows, batch, trials.rows[:count], first) * width, LANES
            ):
                store(trials.centers, first * width + at, load(batch.values, at))
        _measure(pool, batch, trials, _screen(pool, trials, count, bench))
        best = 0
        for j in range(count):
            best = j if trials.gains[j] > trials.gains[best] else best
        for i in range(trials.counts[best]):
            _set_cost(pool, trials.helped[best, i], trials.costs[best, i])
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
    n, batch, lattice, tiles = (
        rows.n,
        new_batch(rows),
        fit_lattice(rows),
        new_tiles(rows, packed=True),
    )
    pack_tiles(rows, batch, lattice, tiles, 0)
    runs = -(-n // _RUN)
    reaches = aligned_zeros(whole_tiles(n), dtype=np.float32)
    pool = Pool(
        rows, lattice, tiles, manhattan, costs, reaches, aligned_zeros(runs * _RUN), np.empty(runs)
    )
    trials = Trials(
        rows=np.empty(n_trials, np.int32),
        centers=aligned_zeros(n_trials, rows.width),
        targets=new_targets(n_trials, rows.width),
        gains=np.empty(n_trials),
        counts=np.empty(n_trials, np.int64),
        helped=np.empty((n_trials, n), np.int32),
        costs=np.empty((n_trials, n)),
        hopeful=np.empty(n, np.int32),
        hopes=np.empty(n, np.int32),
    )
    bench = new_bench(one_by_one(n_trials))
    bench.listed[:] = np.arange(len(bench.listed)).clip(max=n_trials)
    chosen = np.empty(wanted, np.int64)
    return chosen[: _add_centers(pool, batch, trials, bench, stream, fall, chosen)]
