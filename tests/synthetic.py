"""Rows that are easy to cluster, and rows that are hard."""

import numpy as np


def three_groups(n_rows=600, seed=0):
    """Three groups, far apart, in three features."""
    random = np.random.default_rng(seed)
    return 20 * np.eye(3)[random.integers(3, size=n_rows)] + random.normal(size=(n_rows, 3))


def slow_rows(n_rows, n_features=8):
    """Rows without clusters, on which Lloyd's algorithm needs hundreds of iterations."""
    return np.random.default_rng(0).random((n_rows, n_features), dtype=np.float32)
