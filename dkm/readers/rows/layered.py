"""What all inputs share: they are made of layers, one of which may hold weights."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from dkm.boxes import Box, Starts, chunk_sizes, extent
from dkm.errors import InputError
from dkm.readers.grids.grid import changed
from dkm.readers.rows.layer import Layer
from dkm.source import Description, Source


class LayeredSource(Source):
    layers: list[Layer]
    weights: Layer | None = None
    remarks: tuple[str, ...] = ()

    def weigh(self, weights: Layer) -> None:
        self.weights, self.weighted = weights, True

    @property
    def starts(self) -> Starts:
        """Per row axis, the chunk edges of the layer whose chunks are largest."""
        found: list[list[Sequence[int]]] = [[range(size)] for size in self.shape]
        for layer in self.layers:
            for axis, edges in zip(layer.axes, layer.grid.starts or (), strict=False):
                if axis is not None:
                    found[axis].append(edges)
        return tuple(min(reversed(choices), key=len) for choices in found)

    @cached_property
    def chunks(self) -> tuple[tuple[int, ...], ...] | None:  # type: ignore[override]
        if all(layer.grid.starts is None for layer in self.layers):
            return None
        sizes = [chunk_sizes(e, size) for e, size in zip(self.starts, self.shape, strict=True)]
        if len(sizes) > 1:
            sizes = [chunk_sizes(range(0, sum(axis), max(axis)), sum(axis)) for axis in sizes]
        return tuple(sizes)

    def read_weights(self, box: Box) -> np.ndarray | None:
        if self.weights is None:
            return None
        values, missing = self.weights.read(box)
        values = values[..., 0] if missing is None else np.where(missing, np.nan, values[..., 0])
        return np.ascontiguousarray(np.broadcast_to(values, extent(box)), np.float64).reshape(-1)

    def restrict(self, box: Box) -> Self:
        return changed(
            self,
            layers=[layer.restrict(box) for layer in self.layers],
            weights=self.weights and self.weights.restrict(box),
            chunks=None,
            feature_names=None,
            description=Description(),
        )

    def dependencies(self) -> dict[Any, Any]:
        layers = self._all_layers()
        return {key: f for layer in layers for key, f in layer.grid.dependencies().items()}

    def resolve(self, results: dict[Any, Any]) -> Self:
        return changed(
            self,
            layers=[layer.resolve(results) for layer in self.layers],
            weights=self.weights and self.weights.resolve(results),
        )

    def notes(self) -> list[str]:
        grids = {id(layer.grid): layer.grid for layer in self.layers}.values()
        return list(dict.fromkeys([*self.remarks, *(n for grid in grids for n in grid.notes())]))

    def close(self) -> None:
        for layer in self._all_layers():
            layer.grid.close()
        if self.description.ids is not None:
            self.description.ids.close()

    def _all_layers(self) -> list[Layer]:
        return [*self.layers, self.weights] if self.weights else self.layers


def check_size(shape: tuple[int, ...], n_features: int, name: str) -> None:
    """In the words that scikit-learn's users, and its checks, expect."""
    for count, unit in ((math.prod(shape), "row(s)"), (n_features, "feature(s)")):
        if not count:
            raise InputError(
                f"{name} is empty: 0 {unit} (shape={(*shape, n_features)}) while a minimum of 1 "
                "is required."
            )
