"""What a seeding is asked for."""

from dataclasses import dataclass

import numpy as np

from dkm.algorithms.journal import Journal
from dkm.passes.blocks import stream
from dkm.passes.dataset import Dataset
from dkm.passes.picks import Picks
from dkm.storage.source import Source

_LEAST_SAMPLE, _USUAL_SAMPLE = 10_000, 50_000
_SAMPLE_VALUES = 4_000_000
ROWS_PER_CLUSTER = 6


def sample_size(source: Source, k: int) -> int:
    """Rows to draw in the first pass. Neither the budget nor the stored type may affect this."""
    fitting = _SAMPLE_VALUES // source.n_features
    return max(ROWS_PER_CLUSTER * k, min(_USUAL_SAMPLE, fitting), min(_LEAST_SAMPLE, 2 * fitting))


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

    @property
    def sample(self) -> Picks:
        """The same rows whatever other k share this dataset."""
        return self.data.sample.take(slice(sample_size(self.data.source, self.k)))
