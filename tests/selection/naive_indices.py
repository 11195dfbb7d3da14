"""Each quality index, straight from its definition. Nothing here comes from the product."""

from itertools import combinations

import numpy as np
from sklearn.metrics import adjusted_rand_score


def groups(rows, labels):
    return [rows[labels == label] for label in np.unique(labels)]


def squares(rows):
    return ((rows - rows.mean(axis=0)) ** 2).sum()


def wcss(rows, labels):
    return sum(map(squares, groups(rows, labels)))


def explained_variance(rows, labels):
    return 1 - wcss(rows, labels) / squares(rows)


def ball_hall(rows, labels):
    return np.mean([squares(group) / len(group) for group in groups(rows, labels)])


def distances_between_means(rows, labels):
    means = [group.mean(axis=0) for group in groups(rows, labels)]
    return [np.linalg.norm(a - b) for a, b in combinations(means, 2)]


def pbm(rows, labels):
    def spread(group):
        return np.linalg.norm(group - group.mean(axis=0), axis=1).sum()

    parts = groups(rows, labels)
    widest = max(distances_between_means(rows, labels))
    return (spread(rows) / sum(map(spread, parts)) * widest / len(parts)) ** 2


def ray_turi(rows, labels):
    return wcss(rows, labels) / len(rows) / min(distances_between_means(rows, labels)) ** 2


def xie_beni(rows, labels):
    memberships = (labels[:, None] == np.unique(labels)).astype(float)
    means = memberships.T @ rows / memberships.sum(axis=0)[:, None]
    compactness = (memberships**2 * ((rows[:, None] - means) ** 2).sum(axis=2)).sum()
    return compactness / (len(rows) * min(distances_between_means(rows, labels)) ** 2)


def ratkowsky_lance(rows, labels):
    shares = [explained_variance(column, labels) for column in rows.T if np.ptp(column)]
    return np.sqrt(np.mean(shares) / len(np.unique(labels)))


def bic(rows, labels):
    """Of spherical Gaussians that share one variance."""
    (n, d), parts = rows.shape, groups(rows, labels)
    variance = wcss(rows, labels) / (d * (n - len(parts)))
    likelihood = sum(
        np.log(len(group) / n)
        - d / 2 * np.log(2 * np.pi * variance)
        - ((row - group.mean(axis=0)) ** 2).sum() / (2 * variance)
        for group in parts
        for row in group
    )
    parameters = (len(parts) - 1) + len(parts) * d + 1
    return parameters * np.log(n) - 2 * likelihood


def hartigan(w, k, n):
    return (w[k] / w[k + 1] - 1) * (n - k - 1)


def krzanowski_lai(w, k, d):
    def difference(k):
        return (k - 1) ** (2 / d) * w[k - 1] - k ** (2 / d) * w[k]

    return abs(difference(k) / difference(k + 1))


def elbow(w, k):
    def steepness(k):
        return np.log(w[k - 1] / w[k]) / np.log(k / (k - 1))

    return steepness(k) - steepness(k + 1)


def pairs(rows, labels, metric):
    """Each pair's distance, and whether its rows share a cluster."""
    left, right = np.triu_indices(len(rows), 1)
    a, b = rows[left], rows[right]
    if metric == "correlation":
        a, b = a - a.mean(axis=1, keepdims=True), b - b.mean(axis=1, keepdims=True)
    if metric in ("cosine", "correlation"):
        distances = 1 - (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    else:
        distances = np.linalg.norm(a - b, ord=1 if metric == "manhattan" else 2, axis=1)
    return distances, labels[left] == labels[right]


def dunn(distances, together):
    return distances[~together].min() / distances[together].max()


def c_index(distances, together):
    ordered, count = np.sort(distances), together.sum()
    least, greatest = ordered[:count].sum(), ordered[-count:].sum()
    return (distances[together].sum() - least) / (greatest - least)


def point_biserial(distances, together):
    return np.corrcoef(distances, ~together)[0, 1]


def separated(rows, labels):
    """The clusters with a valley 1.5 standard errors deep on the way to their nearest neighbour."""
    parts = groups(rows, labels)
    means, count = np.array([group.mean(axis=0) for group in parts]), 0
    for a in range(len(parts)):
        b = np.argsort(np.linalg.norm(means - means[a], axis=1))[1]
        length, along, across = ((means[a] - means[b]) ** 2).sum(), [], []
        for number, (row, label) in enumerate(zip(rows, labels, strict=True)):
            ends = means.copy()
            if len(parts[label]) > 1:  # the row's own mean is taken without it
                ends[label] = rows[(labels == label) & (np.arange(len(rows)) != number)].mean(0)
            to_a, to_b = ((row - ends[a]) ** 2).sum(), ((row - ends[b]) ** 2).sum()
            along.append((to_a - to_b + length) / (2 * length))
            across.append(to_a - along[-1] ** 2 * length)
        along, across = np.array(along), np.array(across)
        tube = across <= 1.5 * across[(labels == a) | (labels == b)].mean()
        near, middle, far = (np.sum(tube & (abs(along - at) < 1 / 6)) for at in (0, 0.5, 1))
        count += min(near, far) - middle > 1.5 * np.sqrt(max(min(near, far) + middle, 1))
    return count


def to_centers(rows, centers):
    return ((rows[:, None] - np.array(centers)) ** 2).sum(axis=2)


def rough_fits(rows, ks, rng):
    """For each k: add the best of six k-means++ draws until there are k, and iterate four times."""
    centers, fits = [rows.mean(axis=0)], []
    for k in ks:
        while len(centers) < k:
            running = np.cumsum(to_centers(rows, centers).min(axis=1))
            drawn = rows[np.searchsorted(running, rng.random(6) * running[-1])]
            centers.append(min(drawn, key=lambda c: to_centers(rows, [*centers, c]).min(1).sum()))
        for _ in range(4):
            labels = to_centers(rows, centers).argmin(axis=1)
            centers = [rows[labels == j].mean(0) if j in labels else centers[j] for j in range(k)]
        fits.append(list(centers))
    return fits


def gap(rows, ks, rng, references=5):
    def log_w(table):
        return np.log([to_centers(table, c).min(1).sum() for c in rough_fits(table, ks, rng)])

    observed = log_w(rows)
    expected = [log_w(rng.uniform(rows.min(0), rows.max(0), rows.shape)) for _ in range(references)]
    return np.mean(expected, 0) - observed, np.std(expected, 0) * np.sqrt(1 + 1 / references)


def stability(rows, ks, rng, resamples=4):
    halves = [rows[rng.permutation(len(rows))[: (len(rows) + 1) // 2]] for _ in range(resamples)]
    runs = [[to_centers(rows, c).argmin(1) for c in rough_fits(half, ks, rng)] for half in halves]
    return [
        np.mean([adjusted_rand_score(a[place], b[place]) for a, b in combinations(runs, 2)])
        for place in range(len(ks))
    ]
