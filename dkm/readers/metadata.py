"""IDs, weights and kept columns from other files, which have a row for each input row."""

from dataclasses import replace
from typing import Self

import numpy as np

from dkm.boxes import Box
from dkm.errors import InputError
from dkm.readers.arrays import Array, copy_with
from dkm.readers.options import ReadOptions
from dkm.readers.rows import ArraySource, ColumnGroup
from dkm.settings import Settings
from dkm.source import Coordinate


class _Weights(Array):
    """A source's weights, or else its one feature."""

    dtype = np.dtype(np.float64)

    def __init__(self, table: ArraySource) -> None:
        self.table, self.shape = table, table.shape

    def read(self, box: Box) -> np.ndarray:
        if self.table.weighted:
            return np.asarray(self.table.read_weights(box))
        values = self.table.read(box)
        weights = values.rows[:, 0].astype(self.dtype)
        return weights if values.nodata is None else np.where(values.nodata, np.nan, weights)

    def restrict(self, box: Box) -> Self:
        return copy_with(self, table=self.table.restrict(box))

    def dependencies(self) -> dict[object, object]:
        return self.table.dependencies()

    def resolve(self, results: dict[object, object]) -> Self:
        return copy_with(self, table=self.table.resolve(results))


def metadata_options(options: ReadOptions) -> ReadOptions:
    given = options.settings
    settings = Settings(weights=given.weights, id_column=given.id_column, memory=given.memory)
    return replace(options, settings=settings, features=None, is_metadata=True, name="The metadata")


def add_metadata(source: ArraySource, table: ArraySource, options: ReadOptions) -> None:
    """What the input has itself comes first."""
    if table.n_features:
        raise InputError("--metadata must be a table, such as Parquet or CSV files.")
    if len(source.shape) > 1:
        raise InputError(
            f"--metadata needs an input of plain rows, but its rows have shape {source.shape}."
        )
    if table.n_rows != source.n_rows:
        raise InputError(
            f"The metadata has {table.n_rows:,} rows, but the input has {source.n_rows:,}."
            f"{_first_mismatch(source, table)}"
        )
    source.owned = (*source.owned, table)
    source.kept = {**table.kept, **source.kept}
    if table.weighted and not source.weighted:
        source.set_weights(ColumnGroup(_Weights(table), (0,)))
    described, name = source.description, table.description.id_name
    asked = (options.settings.id_column or "").casefold()
    if name and (
        described.id_name is None or asked == name.casefold() != described.id_name.casefold()
    ):
        ids = {name: Coordinate(described.dims, table.description.ids)}
        source.description = replace(
            described, coordinates=described.coordinates | ids, id_name=name
        )
    elif not (asked or table.weighted or table.kept):
        advice = "Name its columns in --id-column, --weights or --keep."
        source.known_notes += (f"Nothing is taken from the metadata. {advice}",)


def add_weights(source: ArraySource, weights: ArraySource) -> None:
    """From files of weights, which match the input's files."""
    if weights.shape != source.shape or len(source.shape) > 1 or weights.n_features > 1:
        raise InputError(
            f"The weights have shape {(*weights.shape, weights.n_features)}, but the input's rows "
            f"have {source.shape}.{_first_mismatch(source, weights)}"
        )
    source.owned = (*source.owned, weights)
    source.set_weights(ColumnGroup(_Weights(weights), (0,)))


def _first_mismatch(source: ArraySource, table: ArraySource) -> str:
    ours, theirs = source.description.files, table.description.files
    if not ours or not theirs:
        return ""
    if len(ours.paths) != len(theirs.paths):
        return f" They are in {len(theirs.paths):,} and {len(ours.paths):,} files."
    rows, others = np.diff(ours.edges), np.diff(theirs.edges)
    if rows[n := int(np.argmax(rows != others))] == others[n]:
        return ""
    return f" {theirs.paths[n]} has {others[n]:,}, and {ours.paths[n]} has {rows[n]:,}."
