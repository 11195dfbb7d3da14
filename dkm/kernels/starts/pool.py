"""Weighted rows, each with its cost so far, from which rows are drawn in proportion to both."""

from typing import NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_zeros, whole_tiles
from dkm.kernels.base.chance import uniform_at
from dkm.kernels.base.jit import inline, routine
from dkm.kernels.base.rows import Batch, Rows, weight_of
from dkm.kernels.base.simd import LANES, floats, item, load, put
from dkm.kernels.nearest.lattice import Lattice, fit_lattice
from dkm.kernels.nearest.tiles import Tiles, new_tiles, pack_tiles

_RUN = 128  # rows whose rates are added up together, so that a draw can skip them together


class Pool(NamedTuple):
    rows: Rows
    lattice: Lattice
    tiles: Tiles
    manhattan: bool
    costs: np.ndarray  # at the nearest centre so far
    reaches: np.ndarray  # float32: the same as a Euclidean distance in steps, or more
    rates: np.ndarray  # weight times cost, padded with zeros to whole runs
    run_rates: np.ndarray  # NaN where the sum is out of date


def new_pool(rows: Rows, batch: Batch, costs: np.ndarray, manhattan: bool) -> Pool:
    """`set_cost` must be called for each row."""
    lattice, tiles, runs = fit_lattice(rows), new_tiles(rows, packed=True), -(-rows.n // _RUN)
    pack_tiles(rows, batch, lattice, tiles, 0)
    reaches = aligned_zeros(whole_tiles(rows.n), dtype=np.float32)
    rates = aligned_zeros(runs * _RUN)
    return Pool(rows, lattice, tiles, manhattan, costs, reaches, rates, np.empty(runs))


@inline
def set_cost(pool: Pool, row: int, cost: float) -> None:
    # No Manhattan distance is shorter than the Euclidean one.
    steps = (cost if pool.manhattan else np.sqrt(cost)) * pool.lattice.density
    pool.costs[row], pool.reaches[row] = cost, steps * 1.000001 + 0.001
    pool.rates[row], pool.run_rates[row // _RUN] = cost * weight_of(pool.rows, row), np.nan


@routine
def total_rate(rates: np.ndarray, run_rates: np.ndarray) -> float:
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
def draw(pool: Pool, stream: int, first_throw: int, out: np.ndarray) -> int:
    """Fill `out` with rows drawn without replacement, while any has a cost. Returns how many."""
    count = 0
    while count < len(out):
        total = total_rate(pool.rates, pool.run_rates)
        if total == 0.0:
            break
        run, mark = _find(pool.run_rates, uniform_at(stream, first_throw + count) * total)
        row = run * _RUN + _find(pool.rates[run * _RUN : (run + 1) * _RUN], mark)[0]
        out[count], pool.rates[row], pool.run_rates[run] = row, 0.0, np.nan
        count += 1
    for row in out[:count]:
        set_cost(pool, row, pool.costs[row])
    return count
