"""Naive k-means in float64, written from the definitions. It imports nothing from dkm."""

import math

import numpy as np


def embed(rows, metric="euclidean"):
    rows = np.asarray(rows, dtype=float)
    if metric == "correlation":
        rows = rows - rows.mean(axis=1, keepdims=True)
    if metric in ("cosine", "correlation"):
        rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    return rows


def costs(rows, centers, metric="euclidean"):
    differences = rows[:, None, :] - centers[None, :, :]
    if metric == "manhattan":
        return np.abs(differences).sum(axis=2)
    return (differences**2).sum(axis=2) * (1.0 if metric == "euclidean" else 0.5)


def nearest(rows, centers, metric="euclidean"):
    return costs(rows, centers, metric).argmin(axis=1)


def objective(rows, centers, metric="euclidean", weights=1.0):
    return math.fsum(costs(rows, centers, metric).min(axis=1) * weights)


def center_of(rows, weights, metric="euclidean"):
    if metric == "manhattan":
        return np.median(np.repeat(rows, weights.astype(int), axis=0), axis=0)
    mean = np.array([math.fsum(column * weights) for column in rows.T]) / math.fsum(weights)
    return mean if metric == "euclidean" else mean / np.linalg.norm(mean)


def update(rows, weights, centers, metric):
    """One Lloyd iteration. Returns the labels that it used, and the new centres."""
    table = costs(rows, centers, metric)
    labels, new, taken = table.argmin(axis=1), centers.copy(), []
    farthest = iter(np.argsort(-table.min(axis=1), kind="stable"))
    for j in range(len(centers)):
        if weights[labels == j].sum() > 0:
            new[j] = center_of(rows[labels == j], weights[labels == j], metric)
            continue
        new[j] = next(rows[i] for i in farthest if weights[i] and tuple(rows[i]) not in taken)
        taken.append(tuple(new[j]))
    return labels, new


def lloyd(rows, start, max_iter=300, metric="euclidean", weights=None):
    """Returns the centres, and each row's nearest."""
    rows, centers = embed(rows, metric), embed(start, metric)
    weights = np.ones(len(rows)) if weights is None else np.asarray(weights, float)
    for _ in range(max_iter):
        centers, before = update(rows, weights, centers, metric)[1], centers
        if np.array_equal(centers, before):
            break
    return centers, nearest(rows, centers, metric)


def changes(rows, weights, labels, centers, i, metric):
    """How the objective would change if row i moved to each cluster."""
    k, own, weight = len(centers), labels[i], weights[i]
    if metric == "euclidean":
        sizes = np.bincount(labels, weights, k)
        squares = ((rows[i] - centers) ** 2).sum(axis=1) * weight
        change = (
            sizes / (sizes + weight) * squares - sizes[own] / (sizes[own] - weight) * squares[own]
        )
    else:
        sums = np.array([weights[labels == j] @ rows[labels == j] for j in range(k)])
        lengths = np.linalg.norm(sums, axis=1)
        leaving = lengths[own] - np.linalg.norm(sums[own] - weight * rows[i])
        change = leaving + lengths - np.linalg.norm(sums + weight * rows[i], axis=1)
    change[own] = 0.0
    return change


def epochs(rows, start, hartigan, max_iter=300, metric="euclidean", weights=None):
    """MacQueen or Hartigan-Wong. Returns the centres, and each row's nearest."""
    rows = embed(rows, metric)
    weights = np.ones(len(rows)) if weights is None else np.asarray(weights, float)
    labels, centers = update(rows, weights, embed(start, metric), metric)
    for _ in range(max_iter):
        before = labels.copy()
        for i, old in enumerate(before):
            if not weights[i] or np.count_nonzero(weights[labels == old]) == 1:
                continue
            squares = ((rows[i] - centers) ** 2).sum(axis=1)
            if hartigan:
                change = changes(rows, weights, labels, centers, i, metric)
                labels[i] = change.argmin() if change.min() < -1e-12 * squares[old] else old
            else:
                labels[i] = squares.argmin()
            for j in {old, labels[i]} if labels[i] != old else ():
                centers[j] = center_of(rows[labels == j], weights[labels == j], metric)
        if np.array_equal(labels, before):
            break
    return centers, nearest(rows, centers, metric)
