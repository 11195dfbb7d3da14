"""Which rows of an input came from which of its files."""

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from dkm.boxes import Box, whole

# A store or a container with the path inside it, or else the last suffix and any compression's.
_SUFFIX = re.compile(
    r"(?i)\.(zarr|zarr\.zip|h5ad|nc4?|cdf|h5|hdf5?|he5)(/.*)?$"
    r"|\.[a-z]\w*(\.(gz|bz2|xz|zst))?$"
)


@dataclass(frozen=True)
class Files:
    """The files in order, empty ones too. Each holds one stretch of the input's `axis`."""

    paths: Sequence[str]  # without credentials
    shapes: Sequence[tuple[int, ...]]  # of each file's own rows
    shape: tuple[int, ...]  # of the input's rows
    axis: int = 0
    # File n's own `InputDescription`, while the input is open.
    describe: Callable[[int], Any] | None = field(default=None, compare=False)
    grids: str = ""  # a digest of where the tiles lie

    @cached_property
    def names(self) -> list[str]:
        return short_names(self.paths)

    @cached_property
    def stems(self) -> list[str]:
        return distinct_stems(self.names)

    @cached_property
    def edges(self) -> np.ndarray:
        """Where each file starts along `axis`, and where the last one ends."""
        across = math.prod(self.shape) // self.shape[self.axis]
        return np.cumsum([0, *(math.prod(shape) // across for shape in self.shapes)])

    def box(self, n: int) -> Box:
        """File n's rows, in their own order."""
        box = list(whole(self.shape))
        box[self.axis] = slice(int(self.edges[n]), int(self.edges[n + 1]))
        return tuple(box)

    def locate(self, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        """The number of each row's file, and the row's number in that file."""
        inner = math.prod(self.shape[self.axis + 1 :])
        before, rest = np.divmod(rows, self.shape[self.axis] * inner)
        n = np.searchsorted(self.edges, rest // inner, "right") - 1
        first, stop = self.edges[n] * inner, self.edges[n + 1] * inner
        return n, before * (stop - first) + rest - first


def common_folder(paths: Sequence[str]) -> str:
    """With its last slash. It lies above any container, so that the file's name is left."""
    shared = os.path.commonprefix([stem(min(paths)), stem(max(paths))])  # noqa: RUF071
    return shared[: shared.rfind("/") + 1]


def short_names(paths: Sequence[str]) -> list[str]:
    start = len(common_folder(paths))
    return [path[start:] for path in paths]


def distinct_stems(names: list[str]) -> list[str]:
    stems = list(map(stem, names))
    return stems if len(set(stems)) == len(stems) else names


def stem(path: str) -> str:
    return _SUFFIX.sub("", path)
