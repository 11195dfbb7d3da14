"""What `predict` and `transform` work out for each row."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dkm.kernels.base.arrays import padded
from dkm.kernels.base.decoding import working_type
from dkm.kernels.nearest.labels import nearest_unchecked
from dkm.kernels.tables import tabulate
from dkm.model import Model
from dkm.passes.base import label
from dkm.passes.blocks import Block

PerRow = Callable[[Block, np.ndarray], None]


@dataclass(frozen=True)
class Output:
    """Something that is computed for each row."""

    compute: PerRow
    shape: tuple[int, ...]
    dtype: type[np.generic]
    missing: float

    def __call__(self, block: Block, out: np.ndarray) -> None:
        if block.places is None:
            return self.compute(block, out)
        usable = np.empty((len(block), *self.shape), self.dtype)
        self.compute(block, usable)
        out[:] = self.missing
        out[block.places] = usable
        return None


def _write_labels(centers: np.ndarray, block: Block, out: np.ndarray) -> None:
    out[:] = label(block, centers)


def _write_unchecked(centers: np.ndarray, block: Block, out: np.ndarray) -> None:
    out[:] = nearest_unchecked(block.rows, centers)


def _write_distances(centers: np.ndarray, block: Block, out: np.ndarray) -> None:
    tabulate(block.rows, centers, block.space.metric == "manhattan", out)


def labels_by(model: Model) -> Output:
    return Output(partial(_write_labels, padded(model.centers)), (), np.int32, -1)


def unchecked_labels_by(model: Model) -> Output:
    """May raise FaultyRowsError."""
    return replace(labels_by(model), compute=partial(_write_unchecked, padded(model.centers)))


def distances_to(model: Model, stored: np.dtype) -> Output:
    compute = partial(_write_distances, padded(model.centers))
    return Output(compute, (len(model.centers),), working_type(stored).type, np.nan)
