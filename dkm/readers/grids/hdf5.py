"""An HDF5 dataset, which a worker opens again by its file's name."""

import os
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dkm.boxes import Box
from dkm.errors import InputError
from dkm.readers.grids.grid import SlicedGrid
from dkm.storage.location import is_url, open_filesystem, redact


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
    return h5py.File(open_seekable(location), "r")


def open_seekable(location: str) -> Any:
    """A local path as it is, or a remote file that can be read at any place."""
    filesystem, path = open_filesystem(location)
    if not is_url(location):
        return path
    file = filesystem.open(path, "rb")
    try:
        file.read(1)  # which fetches a small file whole
        file.seek(-1, os.SEEK_END)
        file.read(1)
        file.seek(0)
    except ValueError:
        raise InputError(
            f"The server of {redact(location)} does not answer range requests, which HDF5 and "
            "NetCDF files need. Download the file."
        ) from None
    return file
