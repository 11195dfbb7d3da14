"""Missing values: which features are left out, how gaps are filled, and how many there were."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dkm.errors import InputError
from dkm.kernels.gaps import count_gaps, interpolate
from dkm.model import Preparation
from dkm.passes.blocks import Block, take_rows
from dkm.passes.series import series_of
from dkm.settings import Settings
from dkm.source import Source


def with_data(values: Any, data: np.ndarray) -> Any:
    """Dense or sparse rows like `values`, with other stored values."""
    if isinstance(values, np.ndarray):
        return data.reshape(values.shape)
    return type(values)((data, values.indices, values.indptr), values.shape)


def _used(values: Any, used: np.ndarray | None) -> Any:
    if used is None:
        return values
    return values.compress(used, axis=1) if isinstance(values, np.ndarray) else values[:, used]


def _with_means(values: Any, means: np.ndarray) -> Any:
    is_dense = isinstance(values, np.ndarray)
    stored, fill = (values, means) if is_dense else (values.data, means[values.indices])
    data = np.where(np.isnan(stored), fill, stored)
    is_empty = count_gaps(values)[0] == values.shape[1]
    data[is_empty if is_dense else np.repeat(is_empty, np.diff(values.indptr))] = np.nan
    return with_data(values, data)


def without_gaps(block: Block, preparation: Preparation) -> Block:
    """The features that are used, with their gaps filled. A row with nothing known keeps NaN."""
    values = _used(block.values, preparation.used)
    if preparation.fills and values.dtype.kind == "f":
        if preparation.fill is not None:
            values = _with_means(values, preparation.fill)
        elif preparation.series is not None and preparation.positions is not None:
            data = interpolate(values, preparation.series, preparation.positions)
            values = with_data(values, data)
    return block if values is block.values else replace(block, values=values)


def interpolating(
    preparation: Preparation, source: Source, settings: Settings, is_fitted: bool
) -> Preparation:
    """With the positions of this input's features, if its gaps are to be interpolated.

    A model's own positions hold for an input that has no coordinate.
    """
    if is_fitted and settings.missing == "mean" and preparation.fill is None:
        raise InputError(
            "The model has no means to fill gaps with, since it was not fitted with --missing "
            "mean. Fit it again with that, or choose another --missing."
        )
    if settings.missing != "interpolate" and preparation.positions is None:
        return preparation
    if source.description.field:
        raise InputError(
            "--missing interpolate fills gaps along one feature dimension, but here several hold "
            "the features. Use --missing mean."
        )
    by_band = settings.stack and settings.feature_dim is None
    in_order = np.arange(source.n_features, dtype=float)
    series, positions = np.zeros(source.n_features, int), in_order
    if source.feature_names:
        series, positions = series_of(source.feature_names, source.description.calendar, by_band)
    has_coordinate = any(abs(np.diff(positions)[np.diff(series) == 0]) != 1)
    if preparation.positions is not None and not has_coordinate:
        return preparation
    used = slice(None) if preparation.used is None else preparation.used
    return replace(preparation, fill=None, series=series[used], positions=positions[used])


@dataclass(frozen=True)
class Gaps:
    """What some rows lacked."""

    by_feature: Any = 0  # for each that is used, the rows that lack it
    empty_rows: int = 0  # with nothing known
    filled_values: int = 0
    filled_rows: int = 0

    def __add__(self, other: "Gaps") -> "Gaps":
        return Gaps(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @classmethod
    def of_skipped(cls, values: Any, marker: float | None = None) -> "Gaps":
        by_row, by_feature = count_gaps(values, marker)
        return cls(by_feature, int(np.count_nonzero(by_row == values.shape[1])))

    @classmethod
    def between(cls, stored: Block, usable: Block, preparation: Preparation) -> "Gaps":
        """Of rows as they were read, given those of them that became usable."""
        found, is_usable = cls(), np.ones(len(stored), bool)
        if len(usable) < len(stored):
            is_usable = usable.spread_over_box(np.ones(len(usable), bool), False)
            is_usable = is_usable if stored.places is None else is_usable[stored.places]
            skipped = take_rows(stored.values, np.flatnonzero(~is_usable))
            found = cls.of_skipped(_used(skipped, preparation.used))
        if not preparation.fills:
            return found
        filled = count_gaps(_used(stored.values, preparation.used))[0][is_usable]
        return replace(
            found, filled_values=int(filled.sum()), filled_rows=int(np.count_nonzero(filled))
        )
