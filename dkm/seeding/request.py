"""What a seeding is asked for."""

from dataclasses import dataclass

import numpy as np

from dkm.algorithms.journal import Journal
from dkm.passes.blocks import stream
from dkm.passes.dataset import Dataset
from dkm.passes.picks import Picks
from dkm.storage.source import Source

ROWS_PER_CLUSTER = 6


def sample_size(source: Source, k: int, *, searching: bool) -> int:
    """Rows to draw in the first pass. Neither the budget nor the stored type may affect this."""
    d = source.n_features
    least = max(ROWS_PER_CLUSTER * k, min(10_000, 8_000_000 // d))
    return (
        max(least, min(50_000, 4_000_000 // d), min(150_000, 1_000_000 // d))
        if searching
        else least
    )


@dataclass(frozen=True)
class Request:
    data: Dataset
    k: int
    restart: int
    journal: Journal

    def stream(self, *names: object) -> int:
        return stream(self.data.reading.seed, self.k, self.restart, *names)

    def random(self, *names: object) -> np.random.Generator:
        return np.random.default_rng(self.stream(*names) % 2**64)

    def sample(self, *, searching: bool) -> Picks:
        """The same rows whatever other k share this dataset."""
        size = sample_size(self.data.source, self.k, searching=searching)
        return self.data.sample.take(slice(size))
