"""The seven fixed workloads, and the generators that the other benchmarks draw from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from benchmarks import real_rows

BATCH_ROWS = 100_000  # part of each workload's definition: it fixes the order of the draws


@dataclass(frozen=True)
class Mixture:
    """Overlapping Gaussian groups of unequal size, seen along randomly rotated axes."""

    n_features: int
    n_groups: int
    seed: int
    separation: float  # of the groups' centres, in units of a group's own spread
    decay: float = 0.0  # axis i is scaled by i ** -decay
    unit_length: bool = False

    def batches(self, n_rows: int) -> Iterator[np.ndarray]:
        d = self.n_features
        random = np.random.default_rng(self.seed)
        means = self.separation * random.standard_normal((self.n_groups, d), dtype=np.float32)
        popularity = random.dirichlet([2.0] * self.n_groups)
        axes, _ = np.linalg.qr(random.standard_normal((d, d)))
        axes = axes.astype(np.float32)
        spectrum = np.power(np.arange(1, d + 1), -self.decay).astype(np.float32)
        for first in range(0, n_rows, BATCH_ROWS):
            groups = random.choice(self.n_groups, min(BATCH_ROWS, n_rows - first), p=popularity)
            noise = random.standard_normal((len(groups), d), dtype=np.float32)
            batch = (spectrum * (means[groups] + noise)) @ axes
            yield batch / np.linalg.norm(batch, axis=1)[:, None] if self.unit_length else batch

    def __call__(self, n_rows: int) -> np.ndarray:
        return np.concatenate(list(self.batches(n_rows)))


def image_patches(n_rows: int) -> np.ndarray:
    """6 x 6 RGB patches, from random places in scikit-learn's two sample photographs."""
    from sklearn.datasets import load_sample_images

    photographs = np.array(load_sample_images().images)
    patches = np.lib.stride_tricks.sliding_window_view(photographs, (6, 6), axis=(1, 2))
    grid = patches.shape[:3]
    chosen = np.random.default_rng(3).permutation(np.prod(grid))[:n_rows]
    return patches[np.unravel_index(chosen, grid)].reshape(len(chosen), -1).astype(np.float32)


def uniform_noise(n_rows: int) -> np.ndarray:
    return np.random.default_rng(5).random((n_rows, 64), dtype=np.float32)


@dataclass(frozen=True)
class Workload:
    generate: Callable[[int], np.ndarray]
    n_rows: int
    k: int

    def rows(self, scale: float = 1.0) -> np.ndarray:
        return self.generate(max(2 * self.k, round(self.n_rows * scale)))


BANDS = Mixture(4, 24, seed=1, separation=2.0)
TABLE = Mixture(32, 100, seed=2, separation=1.0, decay=0.5)
EMBEDDINGS = Mixture(768, 3000, seed=4, separation=0.8, decay=0.5, unit_length=True)

WORKLOADS = {
    "bands": Workload(BANDS, 8_000_000, k=16),
    "table": Workload(TABLE, 4_000_000, k=64),
    "patches": Workload(image_patches, 500_000, k=256),
    "noise": Workload(uniform_noise, 1_000_000, k=128),
    "embeddings": Workload(EMBEDDINGS, 100_000, k=1024),
    "tokens": Workload(real_rows.tokens, 500_000, k=1000),
    "sift": Workload(real_rows.sift, 1_000_000, k=256),
}


def forgy_start(rows: np.ndarray, k: int) -> np.ndarray:
    """The start that every contestant is given."""
    return rows[np.random.default_rng(0).choice(len(rows), size=k, replace=False)]
