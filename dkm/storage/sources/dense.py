"""Rows of dense features, gathered from one layer or several."""

import math
from collections.abc import Iterator

import numpy as np

from dkm.storage.boxes import extent, tiles, whole, within
from dkm.storage.source import Box, Values
from dkm.storage.sources.layer import Layer
from dkm.storage.sources.layered import LayeredSource

_TILE_BYTES = 2**22  # of stored values held at once beside the result
_CACHED_BYTES = 2**20
_FEW_FEATURES = 8
_PEEKED_VALUES = 2**20


class DenseSource(LayeredSource):
    def __init__(
        self, shape: tuple[int, ...], layers: list[Layer], order: list[int] | None = None
    ) -> None:
        """`order` gives each feature's place among the layers' columns, if they are shuffled."""
        self.shape, self.layers, self.order = shape, layers, order
        self.n_features = sum(layer.width for layer in layers)
        self.dtype = np.result_type(*{layer.dtype for layer in layers})
        marks = {layer.nodata for layer in layers}
        plain = not any(layer.unsigned or layer.grid.masked for layer in layers)
        if self.dtype.kind != "f" and plain and len(marks) == len(layers[0].nodata) == 1:
            self.nodata_value = layers[0].nodata[0]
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

    def _is_stored_as_rows(self) -> bool:
        layer = self.layers[0]
        return (
            len(self.layers) == 1
            and layer.axes == (*range(len(self.shape)), None)
            and layer.grid.dtype == self.dtype
            and layer.take is None
            and layer.scale is None
        )

    def _read_tiles(self, box: Box) -> tuple[np.ndarray, np.ndarray | None]:
        out, nodata = np.empty((*extent(box), self.n_features), self.dtype), None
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
        counting = (rows[1:] > rows[:-1]).all(axis=0) & (rows == np.round(rows)).all(axis=0)
        scope = "" if count == self.n_rows else f" in the first {count:,} rows"
        return [
            f"Feature {repr(self.feature_names[j]) if self.feature_names else j} is unique and "
            f"counts up{scope}. If it is an ID, leave it out with --id-column or --columns."
            for j in np.flatnonzero(counting)[:5]
        ]


def gathered(
    parts: list[np.ndarray], out: np.ndarray, order: list[int] | None = None
) -> np.ndarray:
    """Put the parts' columns side by side in `out`, a cacheful of rows at a time.

    NumPy's own copy is several times slower where it has to turn columns into rows.
    """
    shape, width = out.shape[:-1], out.shape[-1]
    if (
        len(parts) == 1
        and order is None
        and parts[0].strides[-1] == parts[0].itemsize
        and width > 1
    ):
        out[...] = parts[0]
        return out
    parts = [
        p if p.shape[:-1] == shape else np.broadcast_to(p, (*shape, p.shape[-1])) for p in parts
    ]
    if width <= _FEW_FEATURES:
        columns = [part[..., j] for part in parts for j in range(part.shape[-1])]
        for tile in _runs(shape, _CACHED_BYTES // 4 // (width * out.itemsize)):
            for j, place in enumerate(order or range(width)):
                out[tile][..., j] = columns[place][tile]
        return out
    cells = min(math.prod(shape), max(_CACHED_BYTES // (width * out.itemsize), 2 * len(parts), 64))
    # Padded, since columns that lie a power of two apart evict each other from the cache.
    buffer = np.empty((width, cells + 64 // out.itemsize), out.dtype)
    for tile in _runs(shape, cells):
        held = buffer[:, : math.prod(extent(tile))].reshape(width, *extent(tile))
        rows, start = np.moveaxis(held, 0, -1), 0
        for part in parts:
            rows[..., start : (start := start + part.shape[-1])] = part[tile]
        out[tile] = rows if order is None else rows[..., order]
    return out


def _runs(shape: tuple[int, ...], cells: int) -> Iterator[Box]:
    return tiles(whole(shape), tuple(map(range, shape)), cells)
