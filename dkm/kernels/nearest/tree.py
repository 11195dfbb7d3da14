"""A tree of boxes over the centres, for few features. All of it is float64, so any range will do.

A node has LANES children side by side, one in each lane: boxes or, in a leaf, centres.
"""

from typing import Any, NamedTuple

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_empty, padded
from dkm.kernels.base.distances import NEAR_TIE
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.rows import Batch, Rows, load_listed, load_run, new_batch
from dkm.kernels.base.simd import LANES, floats, item, lane_bits, load, lowest_bit, put, store
from dkm.kernels.base.sorting import order_by, tree_order
from dkm.kernels.nearest.ranking import Ranking, new_ranking, offer

_CACHED_BYTES = 1 << 20  # with more leaves than this, rows take turns by their place in the tree
_LARGEST = np.finfo(float).max  # empty lanes are farther
_ENDS = np.minimum, np.maximum


class Tree(NamedTuple):
    """Node 0 is the root. A child's number is negative for a leaf: -1 - the leaf's own."""

    boxes: np.ndarray  # (nodes, d, 2, LANES) the children's least and greatest values
    first_children: np.ndarray  # the others follow, away from 0
    leaves: np.ndarray  # (leaves, d, LANES)
    order: np.ndarray  # the centre in each lane of the leaves


class _Stack(NamedTuple):
    nodes: np.ndarray
    gaps: np.ndarray
    spare: np.ndarray


def _sideways(points: np.ndarray, fill: float) -> np.ndarray:
    """(n, d) as (n / LANES, d, LANES)."""
    (n, d), whole = points.shape, len(points) // LANES
    out = aligned_empty(-(-n // LANES), d, LANES)
    out[:whole] = points[: whole * LANES].reshape(whole, LANES, d).transpose(0, 2, 1)
    out[whole:] = fill
    out[whole:, :, : n % LANES] = points[whole * LANES :].T
    return out


def build_tree(centers: np.ndarray) -> Tree:
    points = padded(centers)
    order, points = tree_order(points, LANES), points[:, : centers.shape[1]]
    leaves = _sideways(points, np.inf)
    levels: list[np.ndarray] = []
    low, high = (end.reduceat(points, np.arange(0, len(points), LANES)) for end in _ENDS)
    while not levels or len(low) > 1:
        levels.insert(0, np.stack([_sideways(low, np.inf), _sideways(high, -np.inf)], axis=2))
        low, high = levels[0][:, :, 0].min(axis=2), levels[0][:, :, 1].max(axis=2)
    ends = np.cumsum([len(level) for level in levels])
    firsts = [end + LANES * np.arange(len(level)) for end, level in zip(ends, levels, strict=True)]
    firsts[-1] = ends[-1] - 1 - firsts[-1]
    boxes = np.concatenate(levels, out=aligned_empty(ends[-1], *levels[0].shape[1:]))
    return Tree(boxes, np.concatenate(firsts), leaves, order)


@inline
def _to_boxes(tree: Tree, node: int, row: np.ndarray) -> Any:
    d, total = tree.leaves.shape[1], floats(0.0)
    for f in range(d):
        at, value = (node * d + f) * 2 * LANES, item(row, f)
        nearest = simd.maximum(
            load(tree.boxes, at), simd.minimum(load(tree.boxes, at + LANES), value)
        )
        total = simd.multiply_add(nearest - value, nearest - value, total)
    return total


@inline
def _to_centers(tree: Tree, leaf: int, row: np.ndarray) -> Any:
    d, total = tree.leaves.shape[1], floats(0.0)
    for f in range(d):
        difference = load(tree.leaves, (leaf * d + f) * LANES) - item(row, f)
        total = simd.multiply_add(difference, difference, total)
    return total


@inline
def _least_lane(values: Any) -> int:
    return lowest_bit(lane_bits(values == simd.min_lane(values)) | 1 << LANES - 1)


@inline
def _child(tree: Tree, node: int, lane: int) -> int:
    first = item(tree.first_children, node)
    return first + lane if first > 0 else first - lane


@inline
def _search(
    tree: Tree, row: np.ndarray, centers: np.ndarray, stack: _Stack, ranking: Ranking
) -> int:
    """Fill the ranking, and return the number of nodes visited."""
    size, limit = len(ranking.labels), _LARGEST
    node = depth = filled = visits = 0
    while True:
        squares = _to_boxes(tree, node, row) if node >= 0 else _to_centers(tree, -1 - node, row)
        visits, wanted = visits + 1, lane_bits(squares <= limit)
        store(stack.spare, 0, squares)
        # The nearest child goes first: it sets the limit that rules most others out.
        first = _least_lane(squares) if filled < size or (wanted and node < 0) else -1
        if node >= 0:
            others = wanted if first < 0 else wanted & ~(1 << first)
            while others:
                put(stack.nodes, depth, _child(tree, node, lowest_bit(others)))
                put(stack.gaps, depth, item(stack.spare, lowest_bit(others)))
                depth, others = depth + 1, others & (others - 1)
            if first >= 0 and wanted:
                node = _child(tree, node, first)
                continue
        while wanted and node < 0:
            j, square = item(tree.order, (-1 - node) * LANES + first), item(stack.spare, first)
            filled = offer(ranking, filled, row, centers, j, square)
            if filled == size:
                limit = item(ranking.squares, size - 1) * (1 + 4 * NEAR_TIE) + 1e-300
            wanted &= lane_bits(squares <= limit) & ~(1 << first)
            first = lowest_bit(wanted | 1 << LANES)
        while depth and item(stack.gaps, depth - 1) > limit:
            depth -= 1
        if not depth:
            return visits
        depth -= 1
        node = item(stack.nodes, depth)


@kernel
def _rank_rows(
    rows: Rows,
    batch: Batch,
    order: np.ndarray,
    tree: Tree,
    centers: np.ndarray,
    stack: _Stack,
    ranking: Ranking,
    out: np.ndarray,
) -> int:
    visits, size = 0, len(ranking.labels)
    for first in range(0, len(order), batch.size):
        for i in range(load_listed(rows, batch, order, first)):
            visits += _search(tree, batch.values[i], centers, stack, ranking)
            for place in range(size):
                put(out, item(order, first + i) * size + place, item(ranking.labels, place))
    return visits


@kernel
def _descend(rows: Rows, batch: Batch, tree: Tree, out: np.ndarray) -> None:
    """For each row, a node just above the leaves that is near it."""
    for first in range(0, rows.n, batch.size):
        for i in range(load_run(rows, batch, first)):
            node = 0
            while item(tree.first_children, node) > 0:
                gaps = _to_boxes(tree, node, batch.values[i])
                node = min(_child(tree, node, _least_lane(gaps)), len(tree.boxes) - 1)
            put(out, first + i, node)


def search_tree(rows: Rows, tree: Tree, centers: np.ndarray, out: np.ndarray) -> float:
    """Fill `out` (n, m) with each row's nearest centres. Returns the cycles, roughly."""
    batch, order = new_batch(rows), np.arange(rows.n, dtype=np.int32)
    if tree.leaves.nbytes > _CACHED_BYTES:
        _descend(rows, batch, tree, order)
        order = order_by(order, len(tree.boxes))
    deepest = LANES * len(centers).bit_length()
    stack = _Stack(np.empty(deepest, np.int64), np.empty(deepest), aligned_empty(LANES))
    ranking = new_ranking(out.shape[1], rows.d)
    visits = _rank_rows(rows, batch, order, tree, centers, stack, ranking, out)
    return float(visits * (36 + 2 * rows.d))
