"""An HDF5 dataset, which a worker opens again by its file's name."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dkm.storage.boxes import Box
from dkm.storage.location import open_filesystem
from dkm.storage.sources.grids.grid import SlicedGrid


class Hdf5Grid(SlicedGrid):
    def __init__(self, dataset: h5py.Dataset, location: str | None = None) -> None:
        super().__init__(dataset, dataset.chunks)
        self.location = location or str(Path(dataset.file.filename).absolute())
        self.key = dataset.name

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "array": None}

    def read(self, box: Box) -> np.ndarray:
        if not self.array:  # never opened in this process, or closed by its owner
            self.array = open_hdf5(self.location)[self.key]
        return super().read(box)


def open_hdf5(location: str) -> h5py.File:
    filesystem, path = open_filesystem(location)
    return h5py.File(path if path == location else filesystem.open(path, "rb"), "r")
