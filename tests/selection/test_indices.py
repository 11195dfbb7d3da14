"""The parts behind the sampled indices. Whole sweeps meet the oracles in test_sweep.py."""

import naive_indices as naive
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score, silhouette_samples
from threadpoolctl import threadpool_limits

from dkm.model import Sample
from dkm.selection import geometry, resampling, sample_size
from dkm.selection.geometry import MetricSample
from dkm.selection.sample_indices import pairwise_indices


def blobs(seed, n=120, d=3, k=4):
    rng = np.random.default_rng(seed)
    return rng.normal(0, 4, (k, d))[rng.integers(k, size=n)] + rng.normal(size=(n, d))


def cloud_of(rows, metric="euclidean", weights=None):
    weights = np.ones(len(rows)) if weights is None else weights
    return MetricSample(Sample(np.arange(len(rows)), rows, weights), metric)


@settings(max_examples=30)
@given(
    seed=st.integers(0, 999),
    n=st.integers(12, 80),
    d=st.sampled_from([2, 5, 40]),
    metric=st.sampled_from(["euclidean", "manhattan", "cosine"]),
)
def test_pairwise_indices_match_their_definitions(seed, n, d, metric):
    rows = blobs(seed, n, d)
    if metric == "cosine":
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    labels = np.random.default_rng(seed).choice([0, 2, 3], n)
    labels[0] = 7  # alone in its cluster, with unused numbers below it
    found = pairwise_indices(cloud_of(rows, metric), [labels])

    widths = silhouette_samples(rows, labels, metric=metric)
    assert found["silhouette"][0] == pytest.approx(widths.mean(), abs=1e-10)
    assert found["silhouette_se"][0] == pytest.approx(widths.std(ddof=1) / np.sqrt(n), rel=1e-9)
    for index in (naive.dunn, naive.c_index, naive.point_biserial):
        expected = index(*naive.pairs(rows, labels, metric))
        assert found[index.__name__][0] == pytest.approx(expected, rel=1e-9, abs=1e-12)


def test_weights_weigh_each_pair_by_their_product():
    rows, rng = blobs(1, 50), np.random.default_rng(1)
    labels, weights = rng.integers(3, size=50), rng.uniform(0.1, 5, 50)
    found = pairwise_indices(cloud_of(rows, weights=weights), [labels])

    distances, widths = cdist(rows, rows), []
    for i, label in enumerate(labels):
        masks = [(labels == cluster) & (np.arange(50) != i) for cluster in range(3)]
        means = [np.average(distances[i, mask], weights=weights[mask]) for mask in masks]
        own, other = means.pop(label), min(means)
        widths.append((other - own) / max(own, other))
    assert found["silhouette"][0] == pytest.approx(np.average(widths, weights=weights))
    lengths, together = naive.pairs(rows, labels, "euclidean")
    products = np.outer(weights, weights)[np.triu_indices(50, 1)]
    (xx, xy), (_, yy) = np.cov(lengths, ~together, aweights=products)
    assert found["point_biserial"][0] == pytest.approx(xy / np.sqrt(xx * yy))
    assert "c_index" not in found


def test_a_sample_inside_one_cluster_has_no_pairwise_index():
    found = pairwise_indices(cloud_of(blobs(0)), [np.full(120, 3)])
    assert np.isnan(list(found.values())).all()


@pytest.mark.parametrize("ks", [[1, 2, 3, 4, 5, 6], [1, 4, 9]])
def test_gap_and_stability_match_their_definitions(ks):
    rows, ones = blobs(2, 151), np.ones(151)
    gap = resampling.gap_statistic(rows, ones, ks, np.random.default_rng(5))
    np.testing.assert_allclose(
        gap, naive.gap(rows, ks, np.random.default_rng(5), 2000 // 151), rtol=1e-9
    )
    stability = resampling.stability(rows, ones, ks[1:], np.random.default_rng(5))
    np.testing.assert_allclose(stability, naive.stability(rows, ks[1:], np.random.default_rng(5)))


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 2)), min_size=1, max_size=30))
def test_adjusted_rand_matches_scikit_learn(labels):
    left, right = np.array(labels).T
    assert resampling.adjusted_rand(left, right) == pytest.approx(adjusted_rand_score(left, right))


def test_wide_distances_keep_their_digits_between_close_rows_far_from_the_mean():
    rows = blobs(3, 60, 50)
    rows[30:] += 1e8
    rows[1] = rows[0]
    np.testing.assert_allclose(cloud_of(rows).pair_distances(), cdist(rows, rows), 1e-9)


@pytest.mark.parametrize("d", [5, 300])
def test_principal_axes_match_the_singular_vectors(d):
    rows = blobs(4, 400, d)
    rows -= rows.mean(axis=0)
    overlap = np.linalg.svd(rows)[2][:2] @ geometry.principal_axes(rows, 2)
    np.testing.assert_allclose(np.abs(overlap), np.eye(2), atol=1e-6)


def test_blas_threads_do_not_change_a_bit():
    rows, found = blobs(5, 700, 500), []
    for threads in (1, 2):
        with threadpool_limits(threads):
            components = resampling.leading_components(rows, np.ones(len(rows)))
            found.append(components.tobytes() + cloud_of(rows, "cosine").pair_distances().tobytes())
    assert found[0] == found[1]


def test_the_sample_stays_small_for_wide_rows_and_many_clusters():
    assert sample_size(10, 4) == 2_000
    assert sample_size(16_384, 4) == 3_000
    assert sample_size(10, 20_000) * 20_000 * 8 <= 32e6
