"""Each row's cost under a list of centres that only grows."""

from dataclasses import dataclass

import numpy as np

from dkm.kernels.base.arrays import NO_FLOATS
from dkm.passes.base import Memo, costs, label
from dkm.passes.blocks import Block, span_of

_ALL_BUT_LAST_BITS = -1 << 20


@dataclass
class _KnownCosts:
    """Each block's costs under the first so many of a growing list of centres."""

    centers: np.ndarray
    by_block: dict[int, tuple[int, np.ndarray]]

    def leads_to(self, centers: np.ndarray) -> bool:
        return self.centers is centers or np.array_equal(self.centers, centers[: len(self.centers)])


def least_costs(memo: Memo, block: Block, centers: np.ndarray) -> np.ndarray:
    """Each row's cost at its nearest centre. While centres are only added, only those are tried."""
    known = memo.kept
    if not isinstance(known, _KnownCosts) or not known.leads_to(centers):
        known = _KnownCosts(centers, {})
    known.centers, key = centers, span_of(block.box, block.shape).start
    done, least = known.by_block.get(key, (0, NO_FLOATS))
    if done < len(centers):
        new = centers[done:]
        labels = label(block, new) if len(new) > 1 else np.zeros(len(block), np.int32)
        found = costs(block, labels, new)
        # The last bits may depend on which of two tied centres was tried first.
        found.view(np.int64)[:] &= _ALL_BUT_LAST_BITS
        least = np.minimum(least, found, out=found) if done else found
    if 8 * memo.n_rows <= memo.allowance:
        known.by_block[key] = len(centers), least
        memo.keep(known, 8 * memo.n_rows)
    return least
