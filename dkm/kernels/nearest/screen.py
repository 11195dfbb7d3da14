"""Screen one tile of rows against some centres, in int16.

A score is half a squared quantised distance, less half the row's squared norm, times 2 ** zoom.
"""

from typing import Any, NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_empty
from dkm.kernels.base.jit import inline
from dkm.kernels.base.simd import TILE, item, load_tile, put, store, tile_integers
from dkm.kernels.nearest.groups import Groups
from dkm.kernels.nearest.int16 import PANEL, panel_scores
from dkm.kernels.nearest.quantizer import FAR, QuantizedCenters, Quantizer
from dkm.kernels.nearest.tiles import OUT_OF_RANGE


class TileBuffers(NamedTuple):
    """Working space for one tile."""

    chosen: np.ndarray  # the groups to try
    listed: np.ndarray  # their centres
    minima: np.ndarray  # (chosen, TILE) each row's best score in each chosen group
    labels: np.ndarray  # (TILE,)
    spare: np.ndarray  # (TILE,) float32


class TileAddress(NamedTuple):
    """Where a tile's words are, and those of the next to be screened."""

    words: np.ndarray
    pairs: int
    at: int
    coming: int


class Ranks(NamedTuple):
    """For each row of a tile."""

    best: Any  # score
    second: Any
    half_norms: Any
    uppers: Any  # bounds on the distance to the nearest centre, in steps
    error: Any  # of a distance
    zoom: Any


def new_tile_buffers(groups: Groups) -> TileBuffers:
    return TileBuffers(
        np.empty(groups.number + TILE, np.int32),
        np.empty(len(groups.members) + TILE, np.int32),
        aligned_empty((groups.number + PANEL) * TILE, dtype=np.int32),
        np.empty(TILE, np.int32),
        np.empty(TILE, np.float32),
    )


@inline
def list_centers(buffers: TileBuffers, groups: Groups, chosen: int) -> None:
    """Spell out the members of the chosen groups, and fill up the last panel."""
    if groups.size == 1:
        for first in range(0, chosen, TILE):
            store(buffers.listed, first, load_tile(buffers.chosen, first))
    else:
        for i in range(chosen):
            for member in range(0, groups.size, PANEL):
                panel = simd.load_four(
                    groups.members, item(buffers.chosen, i) * groups.size + member
                )
                store(buffers.listed, i * groups.size + member, panel)
    for filler in range(PANEL):
        put(buffers.listed, chosen * groups.size + filler, len(groups.places))


@inline
def score_tile(
    tile: TileAddress, quantized: QuantizedCenters, buffers: TileBuffers, chosen: int, size: int
) -> tuple[Any, Any]:
    """Each row's best and second-best score among the listed centres. Fills labels and minima."""
    best = second = group_best = tile_integers(FAR)
    labels = tile_integers(item(buffers.listed, 0))
    words, pairs, stride = tile.words[tile.at :], tile.pairs, quantized.words.shape[1]
    fetch, finished = tile.coming - tile.at, 0
    for first in range(0, chosen * size, PANEL):
        scores = panel_scores(
            words,
            pairs,
            fetch,
            quantized.words,
            stride,
            quantized.half_norms,
            buffers.listed,
            first,
        )
        fetch = tile.coming - tile.at + pairs * (TILE // 2)  # the coming tile's other half
        for p in range(PANEL):
            labels = simd.where(scores[p] < best, item(buffers.listed, first + p), labels)
            second = simd.minimum(second, simd.maximum(best, scores[p]))
            best = simd.minimum(best, scores[p])
        if size == 1:
            for p in range(PANEL):
                store(buffers.minima, (first + p) * TILE, scores[p])
            continue
        for p in range(PANEL):
            group_best = simd.minimum(group_best, scores[p])
        if (first + PANEL) & (size - 1) == 0:
            store(buffers.minima, finished * TILE, group_best)
            group_best, finished = tile_integers(FAR), finished + 1
    store(buffers.labels, 0, labels)
    return best, second


@inline
def half_square(score: Any, half_norms: Any, zoom: Any) -> Any:
    return simd.to_float32(simd.shift_down(score, zoom) + half_norms)


@inline
def quantized_distance(score: Any, half_norms: Any, zoom: Any) -> Any:
    return simd.sqrt(simd.maximum(half_square(score, half_norms, zoom), 0.0) * 2.0)


@inline
def of_own_centers(values: np.ndarray, buffers: TileBuffers) -> Any:
    for lane in range(TILE):
        put(buffers.spare, lane, item(values, item(buffers.labels, lane)))
    return load_tile(buffers.spare, 0)


@inline
def rank(
    best: Any,
    second: Any,
    half_norms: Any,
    quantizer: Quantizer,
    quantized: QuantizedCenters,
    buffers: TileBuffers,
) -> Ranks:
    error = np.float32(quantizer.error + quantized.error)
    # The half norms and the zoomed score were rounded down, which may have taken 2 in all.
    uppers = quantized_distance(best, half_norms + 2, quantized.zoom) + error
    if quantized.span == np.inf:
        uppers += of_own_centers(quantized.pulls, buffers)
    uppers = simd.where(half_norms == OUT_OF_RANGE, np.inf, uppers)
    return Ranks(best, second, half_norms, uppers, error, quantized.zoom)


@inline
def at_least(score: Any, ranks: Ranks) -> Any:
    """A lower bound on the distance that each row's score stands for."""
    return quantized_distance(score, ranks.half_norms, ranks.zoom) - ranks.error


@inline
def lower_bounds(buffers: TileBuffers, i: int, ranks: Ranks) -> Any:
    """On each row's distance to the centres of the i-th chosen group, its own excepted."""
    score = load_tile(buffers.minima, i * TILE)
    return at_least(simd.where(score == ranks.best, ranks.second, score), ranks)


@inline
def gaps(ranks: Ranks) -> Any:
    """By how much each row's winner is surely ahead."""
    return at_least(ranks.second, ranks) - ranks.uppers


@inline
def shared_errors(ranks: Ranks, quantizer: Quantizer, quantized: QuantizedCenters) -> Any:
    """What `gaps` gives away by counting a row's rounding against it twice.

    From afar all centres lie in much the same direction. Moving a row by e then changes the
    difference of its distances to a and b by at most 2 e |a - b| / (the sum of those distances).
    """
    nearest = simd.maximum(ranks.uppers - (2 * ranks.error + 2), 1.0)
    apart = simd.minimum((quantized.span / 2) / nearest, 1.0)
    return (1.0 - apart) * (2 * quantizer.error)
