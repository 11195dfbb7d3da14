"""Label rows where each cluster has a price: by the least of weight * squared distance + price.

The int16 screen gives a lower bound for each centre. Those that may be a row's best or second best
are then measured in float64, so no result depends on the screen's rounding.
"""

from typing import Any, NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import NO_FLOATS, aligned_empty, as_centers
from dkm.kernels.base.distances import squared_distance
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.random import Numbers, mix, number_of, uniform_at
from dkm.kernels.base.rows import Batch, Rows, choose_run, load_picks, new_batch, weight_of
from dkm.kernels.base.simd import TILE, item, load_tile, put, store, tile_floats, tile_integers
from dkm.kernels.nearest.int16 import PANEL, panel_scores
from dkm.kernels.nearest.quantizer import (
    QuantizedCenters,
    Quantizer,
    fit_quantizer,
    quantize_centers,
)
from dkm.kernels.nearest.screen import quantized_distance
from dkm.kernels.nearest.tiles import OUT_OF_RANGE, Tiles, new_tiles, pack_from
from dkm.model import Prices

_FLOAT32_ROUNDING, _FLOAT64_ROUNDING = 1e-5, 1e-14
_LEAST_FLOAT32, _MOST_FLOAT32 = 1e-25, 1e37


class Costs(NamedTuple):
    """What it costs to put each of some rows in each cluster, before its price."""

    rows: Rows
    numbers: Numbers
    batch: Batch
    centers: np.ndarray
    jitter: float


class Choices(NamedTuple):
    """For each row."""

    labels: np.ndarray
    costs: np.ndarray  # before the price
    margins: np.ndarray  # how much more the best other cluster would cost, with prices


class _Screen(NamedTuple):
    """Bounds are float32, and stand for `(cost + price - least_price) * scale`."""

    quantizer: Quantizer
    quantized: QuantizedCenters
    tiles: Tiles
    listed: np.ndarray  # all centres, and fillers
    prices: np.ndarray
    least_price: float
    scale: float
    rounding: float  # of a cost with its price
    bounds: np.ndarray  # (centres, TILE)
    likeliest: np.ndarray  # (2, TILE) the centres with the least bounds
    spare: np.ndarray  # (TILE,) float32
    totals: np.ndarray  # (2, TILE) the least two costs with their prices
    winners: np.ndarray  # (TILE,)


@inline
def cost_of(costs: Costs, place: int, row: int, j: int) -> float:
    """For a row that has been decoded into this place of the batch."""
    square = squared_distance(costs.batch.values, place, costs.centers, j)
    jitter = costs.jitter * uniform_at(mix(number_of(costs.numbers, row)), j)
    return weight_of(costs.rows, row) * square + jitter


@inline
def _bound_tile(rows: Rows, screen: _Screen, k: int, factors: Any) -> None:
    quantized, half_norms = screen.quantized, load_tile(screen.tiles.half_norms, 0)
    factors = simd.where(half_norms == OUT_OF_RANGE, 0.0, factors)
    error = np.float32(screen.quantizer.error + quantized.error)
    words, stride, pairs = screen.tiles.words, quantized.words.shape[1], (rows.d + 1) // 2
    least = second = tile_floats(np.inf)
    winners = runners_up = tile_integers(0)
    for first in range(0, k, PANEL):
        scores = panel_scores(
            words, pairs, 0, quantized.words, stride, quantized.half_norms, screen.listed, first
        )
        for p in range(PANEL):
            length = quantized_distance(scores[p], half_norms, quantized.zoom) - error
            length = simd.maximum(length, 0.0)
            bounds = length * length * factors + item(screen.prices, first + p)
            store(screen.bounds, (first + p) * TILE, bounds)
            runners_up = simd.where(bounds < second, first + p, runners_up)
            runners_up = simd.where(bounds < least, winners, runners_up)
            winners = simd.where(bounds < least, first + p, winners)
            second = simd.minimum(second, simd.maximum(least, bounds))
            least = simd.minimum(least, bounds)
    store(screen.likeliest, 0, winners)
    store(screen.likeliest, TILE, runners_up)


@inline
def _measure(
    costs: Costs, prices: np.ndarray, screen: _Screen, row: int, j: int, out: Choices
) -> None:
    lane = row % TILE
    cost = cost_of(costs, lane, row, j)
    total, least = cost + item(prices, j), item(screen.totals, lane)
    put(screen.totals, TILE + lane, min(item(screen.totals, TILE + lane), max(least, total)))
    if total < least or (total == least and j < item(screen.winners, lane)):
        put(screen.totals, lane, total)
        put(screen.winners, lane, j)
        put(out.costs, row, cost)


@inline
def _find_best_two(
    costs: Costs, prices: np.ndarray, screen: _Screen, first: int, count: int, out: Choices
) -> None:
    store(screen.spare, 0, tile_floats(-1.0))
    for lane in range(count):
        screen.totals[0, lane] = screen.totals[1, lane] = np.inf
        for place in range(min(2, len(prices))):
            _measure(costs, prices, screen, first + lane, screen.likeliest[place, lane], out)
        limit = (screen.totals[1, lane] - screen.least_price + screen.rounding) * screen.scale
        put(screen.spare, lane, limit * (1 + _FLOAT32_ROUNDING) + _LEAST_FLOAT32)
    limits = load_tile(screen.spare, 0)
    winners, runners_up = load_tile(screen.likeliest, 0), load_tile(screen.likeliest, TILE)
    for j in range(len(prices)):
        near = load_tile(screen.bounds, j * TILE) <= limits
        lanes = simd.lane_bits(near & (winners != j) & (runners_up != j))
        while lanes:
            _measure(costs, prices, screen, first + simd.lowest_bit(lanes), j, out)
            lanes &= lanes - 1


@inline
def _lower_moves(
    prices: np.ndarray, screen: _Screen, row: int, out: Choices, moves: np.ndarray
) -> None:
    first, unit = item(out.labels, row) * len(prices), (1 - _FLOAT32_ROUNDING) / screen.scale
    offset = screen.least_price - screen.rounding - item(out.costs, row) * (1 + _FLOAT64_ROUNDING)
    for j in range(len(prices)):
        total = (item(screen.bounds, j * TILE + row % TILE) - _LEAST_FLOAT32) * unit
        put(moves, first + j, min(item(moves, first + j), total + offset - item(prices, j)))


@kernel
def _choose(
    costs: Costs, prices: np.ndarray, screen: _Screen, out: Choices, moves: np.ndarray
) -> None:
    rows, batch = costs.rows, costs.batch
    per_weight = screen.scale / screen.quantizer.density**2
    for first in range(0, rows.n, TILE):
        count = min(TILE, rows.n - first)
        pack_from(rows, batch, screen.quantizer, screen.tiles, first // TILE)
        for lane in range(TILE):
            put(screen.spare, lane, weight_of(rows, first + min(lane, count - 1)) * per_weight)
        _bound_tile(rows, screen, len(prices), load_tile(screen.spare, 0))
        choose_run(batch, first, count)
        load_picks(rows, batch, count)
        _find_best_two(costs, prices, screen, first, count, out)
        for lane in range(count):
            row, least = first + lane, screen.totals[0, lane]
            label = item(out.labels, row)
            if label < 0 or label == item(screen.winners, lane):
                put(out.labels, row, item(screen.winners, lane))
                put(out.margins, row, screen.totals[1, lane] - least)
            else:
                put(out.costs, row, cost_of(costs, lane, row, label))
                put(out.margins, row, least - (item(out.costs, row) + item(prices, label)))
            if moves.size:
                _lower_moves(prices, screen, row, out, moves)


def _new_screen(rows: Rows, centers: np.ndarray, prices: np.ndarray) -> _Screen:
    quantizer, tiles, k = fit_quantizer(rows, centers), new_tiles(rows, packed=False), len(prices)
    heaviest = float(rows.weights.max(initial=0)) or 1.0
    scale, least = min(quantizer.density**2 / heaviest, 1e300), float(prices.min())
    narrow = np.full(k + PANEL, np.inf, np.float32)
    with np.errstate(over="ignore"):
        narrow[:k] = np.minimum((prices - least) * scale, _MOST_FLOAT32)
    return _Screen(
        quantizer,
        quantize_centers(centers, quantizer),
        tiles._replace(half_norms=tiles.half_norms[:TILE]),  # one at a time
        np.minimum(np.arange(k + PANEL, dtype=np.int32), k),
        narrow,
        least,
        scale,
        _FLOAT64_ROUNDING * float(np.abs(prices).max()),
        aligned_empty((k + PANEL) * TILE, dtype=np.float32),
        np.empty((2, TILE), np.int32),
        np.empty(TILE, np.float32),
        np.empty((2, TILE)),
        np.zeros(TILE, np.int32),
    )


def costs_for(rows: Rows, numbers: Numbers, centers: np.ndarray, prices: Prices) -> Costs:
    rows = rows if prices.mean_weight else rows._replace(weights=NO_FLOATS)
    return Costs(rows, numbers, new_batch(rows, least=TILE), as_centers(centers), prices.jitter)


def choose(costs: Costs, prices: Prices, moves: np.ndarray = NO_FLOATS) -> Choices:
    """Ties go to the lowest index. Any `moves` (k * k) get a lower bound on the least that the cost
    rises if a row of one cluster goes to another."""
    n, first, listed = costs.numbers
    out = Choices(np.full(n, -1, np.int32), np.empty(n), np.empty(n))
    if n and len(prices.rows):
        index = listed if len(listed) else np.arange(first, first + n)
        places = np.searchsorted(prices.rows, index).clip(max=len(prices.rows) - 1)
        out.labels[:] = np.where(prices.rows[places] == index, prices.labels[places], -1)
    if n:
        values = np.array(prices.values, float)  # one type for Numba
        _choose(costs, values, _new_screen(costs.rows, costs.centers, values), out, moves)
    return out


def priced_labels(rows: Rows, numbers: Numbers, centers: np.ndarray, prices: Prices) -> np.ndarray:
    return choose(costs_for(rows, numbers, centers, prices), prices).labels
