"""Rows of dense features, gathered from one layer or several."""

import numpy as np

from dkm.boxes import Box, extent, tiles, within
from dkm.readers.rows.gather import gathered
from dkm.readers.rows.layer import Layer
from dkm.readers.rows.layered import LayeredSource
from dkm.source import Values

_TILE_BYTES = 2**22  # of stored values held at once beside the result
_PEEKED_VALUES = 2**20


class DenseSource(LayeredSource):
    def __init__(
        self, shape: tuple[int, ...], layers: list[Layer], order: list[int] | None = None
    ) -> None:
        """`order` gives each feature's place among the layers' columns, if they are shuffled."""
        self.shape, self.layers, self.order = shape, layers, order
        self.n_features = sum(layer.width for layer in layers)
        self.dtype = np.result_type(*{layer.dtype for layer in layers})
        self.nodata_value = self._only_nodata_value()
        self.in_memory = all(layer.grid.in_memory for layer in layers)

    def read(self, box: Box) -> Values:
        if self._is_stored_as_rows():
            values, missing = self.layers[0].read(box)
            if not (values.flags.c_contiguous and values.flags.aligned):
                values = gathered([values], np.empty(values.shape, self.dtype))
        else:
            values, missing = self._read_tiles(box)
        rows = values.reshape(-1, self.n_features)
        return Values(rows, self.read_weights(box), None if missing is None else missing.ravel())

    def _only_nodata_value(self) -> int | None:
        has_more = (each.grid.masked or each.valid != (None, None) for each in self.layers)
        if self.dtype.kind == "f" or any(has_more):
            return None
        declared, *others = {layer.nodata for layer in self.layers}
        return declared[0] if len(declared) == 1 and not others else None

    def _is_stored_as_rows(self) -> bool:
        layer = self.layers[0]
        return (
            len(self.layers) == 1
            and layer.axes == (*range(len(self.shape)), None)
            and layer.grid.dtype == self.dtype
            and layer.take is None
            and layer.scale is None
            and layer.view is None
        )

    def _read_tiles(self, box: Box) -> tuple[np.ndarray, np.ndarray | None]:
        out = np.empty((*extent(box), self.n_features), self.dtype)
        nodata = None
        stored = sum(layer.span.stop - layer.span.start for layer in self.layers)
        for tile in tiles(box, self.starts, max(1, _TILE_BYTES // (stored * out.itemsize))):
            place = within(tile, box)
            parts, gaps = zip(*(layer.read(tile) for layer in self.layers), strict=True)
            gathered(list(parts), out[place], self.order)
            for missing in gaps:
                if missing is not None:
                    nodata = np.zeros(extent(box), bool) if nodata is None else nodata
                    nodata[place] |= missing
        return out, nodata

    def notes(self) -> list[str]:
        return [*super().notes(), *self._note_counters()]

    def _note_counters(self) -> list[str]:
        """Flag features that look like an ID."""
        count = min(self.n_rows, 10_000, max(10, _PEEKED_VALUES // self.n_features))
        if len(self.shape) > 1 or count < 5:
            return []
        rows = self.read((slice(0, count),)).rows
        hopeful = np.flatnonzero((rows[1:5] > rows[:4]).all(axis=0))  # a quick way to rule most out
        some = rows[:, hopeful]
        counting = (some[1:] > some[:-1]).all(axis=0) & (some == np.round(some)).all(axis=0)
        scope = "" if count == self.n_rows else f" in the first {count:,} rows"
        return [
            f"Feature {repr(self.feature_names[j]) if self.feature_names else j} is unique and "
            f"counts up{scope}. If it is an ID, leave it out with --id-column or --columns."
            for j in hopeful[counting][:5]
        ]
