"""An input as the engine sees it, once its rows are prepared."""

from typing import Any, cast

import numpy as np

from dkm.model import Preparation
from dkm.source import Source


class Prepared:
    """Only describes the rows. They come from `reading.read_block`, which is given the input."""

    in_memory = False  # they are copies, which count against the budget

    def __init__(self, source: Source, preparation: Preparation, pca: int | None) -> None:
        self._source, self.feature_names = source, source.feature_names
        self.n_features, self.dtype, self.sparse = source.n_features, source.dtype, source.sparse
        self.row_bytes = self.reading_bytes = source.row_bytes  # the latter while a row is made
        if preparation.used is not None:
            self.n_features, self.feature_names = int(preparation.used.sum()), None
            unused = 0 if self.sparse else source.n_features - self.n_features
            self.row_bytes -= unused * self.dtype.itemsize
            self.reading_bytes += self.row_bytes
        fills = preparation.fills and self.dtype.kind == "f"
        if fills or preparation.normalize or preparation.log1p:
            stored = (self.row_bytes - 8 - 8 * source.weighted) / (self.dtype.itemsize + 4)
            count = stored if self.sparse else self.n_features
            self._become(self.row_bytes + count * (8 - self.dtype.itemsize))
        if pca := pca if preparation.components is None else len(preparation.components):
            self.n_features, self.sparse = pca, False
            self.feature_names = tuple(f"PC{n + 1}" for n in range(self.n_features))
            self._become(8 * (self.n_features + source.weighted))

    def _become(self, row_bytes: float) -> None:
        self.dtype, self.row_bytes = np.dtype(np.float64), row_bytes
        self.reading_bytes += row_bytes

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "read":
            raise AttributeError(name)
        return getattr(self._source, name)


def prepared(source: Source, preparation: Preparation, pca: int | None = None) -> Source:
    """`pca` is the number of components that are yet to be found."""
    return cast(Source, Prepared(source, preparation, pca)) if preparation or pca else source


def reading_bytes(source: Source) -> float:
    """What a row takes while it is read."""
    return source.reading_bytes if isinstance(source, Prepared) else source.row_bytes
