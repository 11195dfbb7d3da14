"""Choosing k: quality indices, and the vote among them."""

MAX_SAMPLE_BYTES = 32_000_000
ROWS_PER_CLUSTER = 5  # with fewer, on average, a sample says nothing about the clusters
# A sweep's default. A k that splits real clusters creeps on for dozens of iterations, each of them
# a read for the whole sweep, and gains too little to move an index.
SWEEP_TOL = 1e-4


def sample_size(k: int, n_features: int) -> int:
    """The rows that sampled indices use: ten for each cluster, within bounds."""
    wanted = min(max(2_000, 10 * k), 3_000)
    return max(min(wanted, MAX_SAMPLE_BYTES // (8 * n_features)), 20)


def plot_rows(k: int, n_features: int, most_bytes: int = 2**23) -> int:
    """The rows that the plots use. Every stored fit pays for their pairs, so wide ones are few."""
    return min(sample_size(k, n_features), 1 + most_bytes // (8 * n_features))
