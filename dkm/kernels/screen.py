"""The nearest centre for each row of one tile: screened on the lattice, decided in float64.

A score is half a squared lattice distance, less half the row's squared norm.
"""

from typing import Any, NamedTuple

import numpy as np

from dkm.kernels import simd
from dkm.kernels.distance import new_stack, squared_distance, wins
from dkm.kernels.groups import Groups
from dkm.kernels.instructions import PANEL, panel_products
from dkm.kernels.jit import inline, routine
from dkm.kernels.lattice import FAR, WILD, Lattice, Targets
from dkm.kernels.rows import Batch, Rows, aligned_empty, load_picks, new_batch
from dkm.kernels.simd import TILE, item, load_tile, store, tile_integers


class Bench(NamedTuple):
    """Working space for one tile."""

    batch: Batch
    stack: np.ndarray
    chosen: np.ndarray  # the groups to try
    listed: np.ndarray  # their centres
    minima: np.ndarray  # (chosen, TILE) each row's best score in each chosen group
    labels: np.ndarray  # (TILE,)
    uppers: np.ndarray  # (TILE,) bounds on each row's distance to its centre, in steps


def new_bench(rows: Rows, groups: Groups) -> Bench:
    return Bench(
        new_batch(rows),
        new_stack(),
        np.empty(groups.number + TILE, np.int32),
        np.empty(len(groups.members) + PANEL, np.int32),
        aligned_empty((groups.number + PANEL) * TILE, np.int32),
        np.empty(TILE, np.int32),
        np.empty(TILE, np.float32),
    )


@inline
def list_centers(bench: Bench, groups: Groups, chosen: int) -> None:
    """Spell out the members of the chosen groups, and fill up the last panel."""
    for i in range(chosen):
        first = item(bench.chosen, i) * groups.size
        for member in range(groups.size):
            simd.put(bench.listed, i * groups.size + member, item(groups.members, first + member))
    for filler in range(PANEL):
        simd.put(bench.listed, chosen * groups.size + filler, len(groups.places))


@inline
def compete(
    words: np.ndarray, at: int, pairs: int, targets: Targets, bench: Bench, chosen: int, size: int
) -> tuple[Any, Any]:
    """Each row's best and second-best score among the listed centres. Fills labels and minima."""
    best = second = group_best = tile_integers(FAR)
    labels = tile_integers(item(bench.listed, 0))
    finished = 0
    for first in range(0, chosen * size, PANEL):
        products = panel_products(words, at, pairs, targets.words, bench.listed, first)
        for p in range(PANEL):
            center = item(bench.listed, first + p)
            score = products[p] + item(targets.half_norms, center)
            labels = simd.where(score < best, center, labels)
            second = simd.minimum(second, simd.maximum(best, score))
            best = simd.minimum(best, score)
            if size == 1:
                store(bench.minima, (first + p) * TILE, score)
            else:
                group_best = simd.minimum(group_best, score)
        if size > 1 and (first + PANEL) & (size - 1) == 0:
            store(bench.minima, finished * TILE, group_best)
            group_best, finished = tile_integers(FAR), finished + 1
    store(bench.labels, 0, labels)
    return best, second


@inline
def lattice_distance(score: Any, half_norms: Any) -> Any:
    return simd.sqrt(simd.maximum(simd.to_float32(score + half_norms), 0.0) * 2.0)


@inline
def lower_bound(bench: Bench, i: int, best: Any, second: Any, half_norms: Any, error: float) -> Any:
    """On each row's distance to the centres of the i-th chosen group, its own excepted."""
    score = load_tile(bench.minima, i * TILE)
    return lattice_distance(simd.where(score == best, second, score), half_norms) - error


@inline
def in_doubt(
    bench: Bench,
    targets: Targets,
    any_pulled: bool,
    best: Any,
    second: Any,
    half_norms: Any,
    error: float,
) -> int:
    """Set the upper bounds, and return a bit for each row whose label the screen cannot settle."""
    # Both half norms were rounded down, which may have taken 1 from the score.
    uppers = lattice_distance(best + 1, half_norms) + error
    store(bench.uppers, 0, uppers)
    close = lattice_distance(second, half_norms) - error <= uppers
    doubtful = simd.lane_bits(close | (half_norms == WILD))
    if any_pulled:
        for lane in range(TILE):
            doubtful |= np.int64(item(targets.pulled, item(bench.labels, lane))) << lane
    return doubtful


@routine
def decide(
    rows: Rows,
    row: int,
    lattice: Lattice,
    targets: Targets,
    bench: Bench,
    chosen: int,
    size: int,
    lane: int,
    half_norm: int,
) -> None:
    """Settle one row by direct distances to the centres that its scores leave in the running."""
    bench.batch.picks[0] = row
    load_picks(rows, bench.batch, 1)
    values, centers = bench.batch.values, targets.centers
    screened = np.int64(bench.labels[lane])
    holder = screened, squared_distance(values, 0, centers, screened)
    reach = np.sqrt(holder[1]) * lattice.density + lattice.error
    limit = np.inf if half_norm == WILD else 0.5 * reach * reach - half_norm
    for i in range(chosen):
        if item(bench.minima, i * TILE + lane) > limit:
            continue
        for place in range(i * size, (i + 1) * size):
            center = np.int64(item(bench.listed, place))
            if center < len(centers) and center != screened:
                challenger = center, squared_distance(values, 0, centers, center)
                if wins(values[0], centers, rows.d, False, bench.stack, challenger, holder):
                    holder = challenger
    bench.labels[lane] = holder[0]
    upper = np.sqrt(holder[1]) * lattice.density * (1 + 1e-6)
    bench.uppers[lane] = np.inf if half_norm == WILD else upper
