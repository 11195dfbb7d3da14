"""Take away the centres that are least missed, and split the clusters that have most to gain."""

import numpy as np

from dkm.kernels.base.arrays import as_centers, empty_padded
from dkm.kernels.base.jit import kernel
from dkm.kernels.base.simd import LANES, item, load, put, store
from dkm.kernels.starts.candidates import LABEL_BITS, NO_RIVAL, Lists, Usefulness

_NUDGE = 1e-3  # of the way to its rival, either half of a split centre moves
_MOST_LOSS_RATIO = 3


@kernel
def _remove(order: np.ndarray, rivals: np.ndarray, count: int, copies: np.ndarray) -> None:
    """Two centres may each be missed little only because of the other, so a rival stays."""
    for j in order:
        if count and copies[j] == 1 and copies[rivals[j]]:
            copies[rivals[j]], copies[j], count = 2, 0, count - 1


@kernel
def _copy_centers(old: np.ndarray, rivals: np.ndarray, copies: np.ndarray, new: np.ndarray) -> None:
    width, at = old.shape[1], 0
    for j in range(len(old)):
        for copy in range(copies[j]):
            nudge = _NUDGE * (2 * copy + 1 - copies[j])
            for f in range(0, width, LANES):
                own = load(old, j * width + f)
                store(new, at + f, own + (load(old, rivals[j] * width + f) - own) * nudge)
            at += width


@kernel
def _copy_lists(old: Lists, firsts: np.ndarray, starts: np.ndarray, members: np.ndarray) -> None:
    """With no room for the members, they are only counted."""
    at = 0
    for cell in range(len(starts) - 1):
        for place in range(old.starts[cell], old.starts[cell + 1]):
            j = item(old.members, place)
            if members.size:
                put(members, at, item(firsts, j))
                put(members, at + 1, item(firsts, j) + 1)
            at += item(firsts, j + 1) - item(firsts, j)
        if at == starts[cell]:  # all have gone; the next centre in order is likely to be near
            if members.size:
                put(members, at, min(firsts[old.members[old.starts[cell]]], firsts[-1] - 1))
            at += 1
        starts[cell + 1] = at


def relocate(
    centers: np.ndarray, lists: Lists, usefulness: Usefulness, k: int, splits: int
) -> tuple[np.ndarray, Lists]:
    """Make up to so many splits, and come as near to k centres as is safe. The lists follow."""
    n, errors = len(centers), usefulness.errors
    has_rival = usefulness.rivals != NO_RIVAL
    rivals = np.where(has_rival, usefulness.rivals & (1 << LABEL_BITS) - 1, np.arange(n))
    worst = np.argsort(-errors, kind="stable")
    worst = worst[(has_rival & (errors > 0))[worst]][:splits]
    k = min(k, n + len(worst))
    order, copies = np.argsort(usefulness.losses, kind="stable"), np.ones(n, np.int32)
    order, count = order[~np.isin(order, worst)], n + len(worst) - k
    if count and len(order):
        # Rather than lose a centre that is much missed, leave the rest for the next time.
        losses = usefulness.losses[order]
        cheap = losses // _MOST_LOSS_RATIO <= losses[:count][-1]
        _remove(order[cheap], rivals, count, copies)
    copies = copies.clip(max=1)
    copies[worst] = 2

    new = empty_padded(int(copies.sum()), centers.shape[1])
    _copy_centers(as_centers(centers), rivals, copies, new)
    firsts, starts = np.append(0, copies.cumsum()).astype(np.int32), np.zeros_like(lists.starts)
    _copy_lists(lists, firsts, starts, np.empty(0, np.int32))
    members = np.empty(starts[-1] + LANES, np.int32)
    _copy_lists(lists, firsts, starts, members)
    members[starts[-1] :] = 0
    return new[:, : centers.shape[1]], Lists(starts, members)
