"""Centres in groups. The screen keeps one minimum, and one pruning bound, for each group."""

from typing import NamedTuple

import numpy as np

from dkm.kernels.base.arrays import padded
from dkm.kernels.base.simd import TILE
from dkm.kernels.base.sorting import tree_order
from dkm.kernels.nearest.int16 import PANEL

_MOST_AXES = 16  # a tree is not deep enough to split along more


class Groups(NamedTuple):
    size: int  # 1, or a power of two that is at least PANEL
    number: int
    members: np.ndarray  # (number * size,) centres, group after group, filled up with k
    places: np.ndarray  # (k,) where each centre stands in `members`


def one_by_one(k: int) -> Groups:
    each = np.arange(k, dtype=np.int32)
    return Groups(1, k, each, each)


def group_size(k: int, d: int) -> int:
    """Single centres prune best, but their bounds must stay small beside the rows' own work."""
    most_groups = max(128, 4 * d)
    if k <= most_groups and (d > 16 or k <= TILE):
        return 1
    return max(PANEL, 1 << (-(-k // most_groups) - 1).bit_length())


def bounds_per_tile(k: int, d: int) -> int:
    return -(-k // (group_size(k, d) * TILE)) * TILE


def neighbours_together(centers: np.ndarray, size: int = PANEL) -> np.ndarray:
    """Order centres as the leaves of a k-d tree with `size` in each."""
    axes = np.argsort(centers[:: 1 + len(centers) // 256].var(axis=0))[-_MOST_AXES:]
    return tree_order(padded(centers[:, axes]), size)


def group_centers(centers: np.ndarray, d: int, *, by_position: bool) -> Groups:
    k = len(centers)
    size = group_size(k, d)
    if size == 1:
        return one_by_one(k)
    return in_groups(neighbours_together(centers, size) if by_position else np.arange(k), size)


def in_groups(order: np.ndarray, size: int) -> Groups:
    k, number = len(order), -(-len(order) // size)
    members = np.full(number * size, k, np.int32)
    members[:k] = order
    places = np.empty(k, np.int32)
    places[order] = np.arange(k)
    return Groups(size, number, members, places)


def per_group(groups: Groups, values: np.ndarray, reduce: np.ufunc) -> np.ndarray:
    """Reduce a value of each centre to one for each group."""
    ordered = values[groups.members[: len(values)]]
    return reduce.reduceat(ordered, np.arange(0, len(values), groups.size))
