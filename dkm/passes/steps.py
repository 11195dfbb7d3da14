"""The steps that rescale and project the rows of a block."""

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from dkm.errors import RowError
from dkm.kernels.base.rows import as_rows
from dkm.kernels.projection import grouped, project
from dkm.kernels.rescaling import as_floats, log1p, scale_to_sum
from dkm.model import Preparation, Space
from dkm.passes.blocks import Block
from dkm.passes.gaps import with_data

_FAR = 100  # deviations between zero and a feature's mean


def row_error(block: Block, row: int, fault: str) -> RowError:
    number = int(block.index()[row])
    cell = tuple(map(int, np.unravel_index(number, block.shape)))
    name = f"Row {number}" if len(cell) == 1 else f"The cell at {cell}"
    return RowError(f"{name} (counting from 0) {fault}", number)


@dataclass(frozen=True)
class ProjectedBlock(Block):
    """Projected rows."""

    origin: int = 0  # their fingerprint before
    unprojected: Block | None = None  # the same rows, where a pass asks for them

    @classmethod
    def of(cls, block: Block, preparation: Preparation) -> "ProjectedBlock":
        own = {each.name: getattr(block, each.name) for each in fields(block)}
        own["values"] = projected(block.values, preparation)
        return cls(**own, origin=block.fingerprint())

    def fingerprint(self) -> int:
        """One that is known before the components are, and does not depend on their last bits."""
        return self.origin


def rescaled(block: Block, preparation: Preparation) -> Block:
    """Normalise, then take logarithms. Zeros stay zeros, so sparse rows stay sparse."""
    if not (preparation.normalize or preparation.log1p):
        return block
    rows = block.values
    values, flat = as_floats(rows if block.is_dense else rows.data)
    starts = np.arange(len(block) + 1) * rows.shape[1] if block.is_dense else block.rows.starts
    if preparation.normalize and (row := scale_to_sum(flat, starts, preparation.normalize)) >= 0:
        raise row_error(block, row, "has no positive sum, so --normalize cannot scale it.")
    if preparation.log1p:
        if flat.min(initial=0) <= -1:
            row = int(np.searchsorted(starts, (flat <= -1).argmax(), "right")) - 1
            raise row_error(block, row, "holds a value of -1 or less, which --log1p cannot take.")
        log1p(flat)
    return replace(block, values=with_data(rows, values))


class Centring(NamedTuple):
    """The mean in two parts. Taking it all from the rows would make sparse ones dense."""

    before: np.ndarray  # taken from the rows, where they would otherwise lose digits
    after: np.ndarray  # the rest, which is taken from their products

    @classmethod
    def of(cls, mean: np.ndarray, deviation: np.ndarray) -> "Centring":
        before = np.where(np.abs(mean) > _FAR * deviation, mean, 0.0)
        return cls(before, mean - before)

    @property
    def space(self) -> Space:
        return Space(offset=self.before if self.before.any() else None)


class Projection:
    """`(rows - mean) @ axes`."""

    def __init__(self, centring: Centring, axes: np.ndarray) -> None:
        self._space, self._table, self._count = centring.space, grouped(axes), axes.shape[1]
        self._origin = project(as_rows(centring.after[None]), self._table, self._count)

    def __call__(self, values: Any) -> np.ndarray:
        out = project(as_rows(values, None, self._space), self._table, self._count)
        out -= self._origin
        return out


_projections: WeakKeyDictionary[Preparation, Projection] = WeakKeyDictionary()


def projected(values: Any, preparation: Preparation) -> Any:
    components, mean, deviation = preparation.components, preparation.mean, preparation.deviation
    if components is None or mean is None or deviation is None:
        return values
    if (projection := _projections.get(preparation)) is None:
        axes = components.T / preparation.divisors[:, None]
        axes = axes if preparation.whitening is None else axes / preparation.whitening
        projection = _projections[preparation] = Projection(Centring.of(mean, deviation), axes)
    return projection(values)


def unprojected(points: np.ndarray, preparation: Preparation) -> np.ndarray:
    """The rows in the components' span that project to these points."""
    assert preparation.components is not None
    points = points if preparation.whitening is None else points * preparation.whitening
    rows = project(
        as_rows(np.array(points)), grouped(preparation.components), len(preparation.divisors)
    )
    return rows * preparation.divisors + preparation.mean
