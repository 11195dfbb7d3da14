"""What a seeding is given."""

import math
from dataclasses import dataclass

import numpy as np

from dkm.algorithms.state import SavedState
from dkm.kernels.base.arrays import center_bytes
from dkm.kernels.base.random import stream
from dkm.passes.dataset import Dataset
from dkm.passes.samples import DrawnRows
from dkm.settings import LARGE_K
from dkm.source import Source

ROWS_PER_CLUSTER = 6
MANY_CLUSTERS = 512  # from here on, a sample has few rows to spare
# (rows, values): the more rows a search is to hold, the narrower they must be.
_SEARCH_SIZES = (10_000, 8_000_000), (50_000, 4_000_000), (150_000, 1_000_000)
_LARGE_JOB = 2e10  # rows x clusters x features, roughly
_MOST_LEVEL_FEATURES = 8192  # wider rows are mostly sparse, and a step would make them dense
_LARGE_MODEL_BYTES = 64_000_000
_ROWS_PER_COARSE_CELL = 64
_MOST_DOUBLED = 8192  # k; beyond it, the start's one exact pass is most of its time


def starts_in_levels(source: Source, k: int) -> bool:
    """Whether `init="auto"` does, as the global search would take too long."""
    d = source.n_features
    return k >= LARGE_K and d <= _MOST_LEVEL_FEATURES and source.n_rows * k * (d + 32) >= _LARGE_JOB


def neighbour_count(source: Source) -> int:
    """Few will do with few features, and each costs more with many."""
    d = source.n_features
    return min(128, 8 + 3 * d, max(64, 28_000 // d))


def most_centers(source: Source, k: int) -> int:
    """That a start in levels holds. The more there are to choose from, the better it ends."""
    size = k * (center_bytes(source.n_features) + 4 * neighbour_count(source))
    if size > _LARGE_MODEL_BYTES:
        return k + k // 4
    return 2 * k if k <= _MOST_DOUBLED else k + k // 2


def sample_size(source: Source, k: int, method: str = "forgy") -> int:
    """The rows that a seeding holds. Neither the budget nor the stored type may affect this."""
    d = source.n_features
    if method == "auto" and starts_in_levels(source, k):
        return min(_ROWS_PER_COARSE_CELL * math.isqrt(k), _SEARCH_SIZES[0][0], 8_000_000 // d)
    if method == "auto":
        fitting = max(min(rows, values // d) for rows, values in _SEARCH_SIZES)
        return max(ROWS_PER_CLUSTER * k, min(fitting, 10_000 + 5_000 * k))
    if method == "k-means++":
        return max(16 * k, min(2_000 + 128 * k, 4_000_000 // d))
    return max(ROWS_PER_CLUSTER * min(k, MANY_CLUSTERS), k + k // 4, min(2_000, 250_000 // d))


@dataclass(frozen=True)
class Seeding:
    data: Dataset
    k: int
    restart: int
    saved: SavedState

    def stream(self, *names: object) -> int:
        return stream(self.data.reading.seed, self.k, self.restart, *names)

    def random(self, *names: object) -> np.random.Generator:
        return np.random.default_rng(self.stream(*names) % 2**64)

    def saved_centers(self, name: str) -> np.ndarray | None:
        return self.saved.centers(name, self.data.source.n_features)

    def sample(self, method: str = "forgy") -> DrawnRows:
        """The same rows whatever other k share this dataset."""
        size = sample_size(self.data.source, self.k, method)
        return self.data.sample.take(slice(size))
