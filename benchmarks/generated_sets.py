"""Seeded data sets of many kinds, with a known number of clusters or with none."""

import numpy as np


def spaced_centers(rng, k, d, separation):
    """Random centres whose nearest neighbours are at least `separation` away, and not much more."""
    side, centers = separation * k ** (1 / d) / np.sqrt(d), []
    while len(centers) < k:
        candidate = rng.uniform(-side / 2, side / 2, d)
        if all(np.linalg.norm(candidate - center) >= separation for center in centers):
            centers.append(candidate)
        else:
            side *= 1.003
    return np.array(centers)


def clustered(kind, rng):
    """Rows and their true k. Noise has unit variance, so separations are in standard deviations."""
    k = int(rng.choice([2, 3, 3, 4, 4, 5, 6, 7, 8, 10, 12, 15, 20, 30]))
    d = int(rng.choice([64, 128, 300] if kind == "wide" else [2, 2, 2, 3, 4, 5, 8, 16, 32]))
    n = k * int(rng.integers(12, 40)) if kind == "small" else int(rng.integers(1_500, 6_000))
    separation = rng.uniform(3.5, 5) if kind == "overlapping" else rng.uniform(6, 12)
    if kind == "wide":
        separation = rng.uniform(0.8, 2) * np.sqrt(d)
    centers = spaced_centers(rng, k, d, separation)
    if kind == "boxed":  # as scikit-learn's make_blobs, without clusters that coincide
        while True:
            centers = rng.uniform(-1, 1, (k, d)) * max(10, 1.5 * k ** (2 / d))
            apart = np.linalg.norm(centers[:, None] - centers, axis=2) + 99 * np.eye(k)
            if apart.min() > 4.5:
                break
    if kind == "nested":  # groups of clusters
        groups = spaced_centers(rng, max(k // 3, 1), d, 2.5 * separation)
        members = np.array_split(np.arange(k), len(groups))
        parts = [spaced_centers(rng, len(one), d, separation) for one in members]
        centers = np.vstack(
            [g + part - part.mean(0) for g, part in zip(groups, parts, strict=True)]
        )
    if kind == "grid":
        k, d = max(k, 4), 2
        width = int(np.ceil(np.sqrt(k)))
        centers = np.column_stack(np.divmod(np.arange(k), width)) * rng.uniform(4.5, 9)

    shares = 10 ** rng.uniform(0, 1.2 if kind == "unbalanced" else 0.15, k)
    labels = rng.choice(k, n, p=shares / shares.sum())
    noise = rng.standard_normal((n, d))
    if kind == "heavy-tailed":
        noise = 0.8 * noise / np.sqrt(rng.chisquare(5, (n, 1)) / 5)
    if kind == "varied-spread":
        noise *= rng.uniform(0.35, 1.4, k)[labels, None]
    if kind == "stretched":
        for cluster in range(k):
            turn = np.linalg.qr(rng.standard_normal((d, d)))[0]
            noise[labels == cluster] = (noise[labels == cluster] * rng.uniform(0.3, 1.6, d)) @ turn
    rows = centers[labels] + noise
    if kind == "background":  # 3% of the rows belong to no cluster
        rows[: n // 33] = rng.uniform(rows.min(0), rows.max(0), (n // 33, d))
    return rows, k


def unclustered(kind, rng):
    n = int(rng.choice([60, 150, 400, 1_000, 3_000, 8_000]))
    d = int(rng.choice([1, 2, 2, 3, 5, 10, 30, 100]))
    stretch = 10 ** rng.uniform(-0.7, 0.7, d)

    def tilted(rows):
        return rows * stretch @ np.linalg.qr(rng.standard_normal((d, d)))[0]

    return {
        "uniform": lambda: rng.random((n, d)),
        "uniform-stretched": lambda: rng.random((n, d)) * stretch,
        "gaussian": lambda: rng.standard_normal((n, d)),
        "gaussian-stretched": lambda: rng.standard_normal((n, d)) * stretch,
        "skewed": lambda: rng.lognormal(0, 0.7, (n, d)),
        "long-tailed": lambda: rng.standard_t(4, (n, d)),
        "uniform-tilted": lambda: tilted(rng.random((n, d))),
        "gaussian-tilted": lambda: tilted(rng.standard_normal((n, d))),
    }[kind]()


CLUSTERED = [
    "even",
    "boxed",
    "overlapping",
    "unbalanced",
    "varied-spread",
    "stretched",
    "heavy-tailed",
    "background",
    "nested",
    "grid",
    "small",
    "wide",
]
UNCLUSTERED = [
    "uniform",
    "uniform-stretched",
    "gaussian",
    "gaussian-stretched",
    "skewed",
    "long-tailed",
    "uniform-tilted",
    "gaussian-tilted",
]
