"""Each algorithm, metric and scaling against its naive oracle."""

import itertools
from types import SimpleNamespace
from unittest import mock

import numpy as np
import oracle
import pytest
import scipy.sparse
import zarr
from fitting import bits, blobs, fit
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import problems

from dkm import KMeans
from dkm.kernels.nearest.quantizer import fit_quantizer

SPHERICAL = ["cosine", "correlation"]
METHODS = [
    *[("lloyd", metric) for metric in ["euclidean", "manhattan", *SPHERICAL]],
    *[
        (name, metric)
        for name in ("macqueen", "hartigan-wong")
        for metric in ["euclidean", *SPHERICAL]
    ],
]


def naive(algorithm, rows, start, **options):
    if algorithm == "lloyd":
        return oracle.lloyd(rows, start, **options)
    return oracle.epochs(rows, start, algorithm == "hartigan-wong", **options)


@pytest.mark.parametrize(("algorithm", "metric"), METHODS)
@settings(max_examples=8)
@given(st.integers(0, 999), st.integers(3, 20), st.integers(1, 16), st.booleans())
def test_each_method_matches_its_oracle(algorithm, metric, seed, d, k, weighted):
    rows = blobs(150, d, 5, seed)
    weights = np.random.default_rng(seed).integers(0, 4, len(rows)) if weighted else None
    model = fit(
        rows,
        init=rows[:k] + 0.01,
        algorithm=algorithm,
        metric=metric,
        weights=weights,
        block_rows=40,
    )
    centers, labels = naive(algorithm, rows, rows[:k] + 0.01, metric=metric, weights=weights)
    assert np.array_equal(model.labels_, labels)
    assert model.cluster_centers_ == pytest.approx(centers, abs=1e-13)
    embedded = oracle.embed(rows, metric)
    expected = oracle.objective(embedded, centers, metric, 1.0 if weights is None else weights)
    assert model.inertia_ == pytest.approx(expected, rel=1e-12)
    objectives = model.result_.fit.objectives
    assert objectives[-1] == pytest.approx(expected, rel=1e-9)
    assert (np.diff(objectives) <= 1e-12 * objectives[0]).all()
    table = oracle.costs(embedded, centers, metric)
    assert model.transform(rows) == pytest.approx(
        np.sqrt(table) if metric == "euclidean" else table, abs=1e-12
    )


def visit_at_a_time(monkeypatch, rows, screens=(True,)):
    """`screens` says in turn whether one pays."""
    verdicts = itertools.cycle(screens)
    costs = SimpleNamespace(
        most_sent=4 * rows,
        most_unscreened=4 * rows,
        worthwhile_rows=rows,
        screen_pays=lambda _: next(verdicts),
    )
    monkeypatch.setattr("dkm.algorithms.epochs._Costs", lambda *_: costs)


@pytest.mark.parametrize("algorithm", ["macqueen", "hartigan-wong"])
@settings(max_examples=40)
@given(problems(most_rows=400, most_k=70), st.sampled_from([0, 1, 6]), st.booleans())
def test_the_screen_that_follows_the_centres_misses_no_move(algorithm, problem, skew, is_sparse):
    """Beside a fit in which every row meets every centre in float64."""
    rows, start = problem
    weights = np.random.default_rng(0).random(len(rows)) ** skew if skew else None
    rows = scipy.sparse.csr_array(rows.astype(float)) if is_sparse else rows
    job = {"init": start, "algorithm": algorithm, "weights": weights, "max_iter": 5}
    screened = bits(fit(rows, **job))

    def blurred(*arguments):
        return fit_quantizer(*arguments)._replace(error=1e6)

    with mock.patch("dkm.kernels.nearest.packed.fit_quantizer", blurred):
        assert bits(fit(rows, **job)) == screened


@pytest.mark.parametrize("algorithm", ["macqueen", "hartigan-wong"])
def test_centres_that_stray_slowly_lead_to_the_oracles_moves(algorithm):
    """Far rows make the steps coarse, so that a centre is seldom quantised again."""
    rows = blobs(1500, 2, 3, spread=0.5)
    rows[::40] *= 60
    model = fit(rows, init=rows[1:6], algorithm=algorithm, max_iter=4)
    centers, _ = oracle.epochs(rows, rows[1:6], algorithm == "hartigan-wong", max_iter=4)
    assert np.array_equal(model.cluster_centers_, centers)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("algorithm", ["macqueen", "hartigan-wong"])
@pytest.mark.slow
def test_screening_skips_no_row_that_would_move(monkeypatch, algorithm, metric):
    rows = blobs(6000, 3, 9, spread=2)
    rows = rows[np.argsort(rows[:, 0])]
    job = {
        "init": rows[::400],
        "algorithm": algorithm,
        "metric": metric,
        "weights": 1 + np.arange(6000) % 3,
    }
    visit_at_a_time(monkeypatch, len(rows), screens=[False])
    every_row = bits(fit(rows, **job))
    visit_at_a_time(monkeypatch, 40)
    assert bits(fit(rows, **job, block_rows=250, partitions=4)) == every_row
    visit_at_a_time(monkeypatch, 70, screens=[False, True, True, False, False])
    assert bits(fit(rows, **job, block_rows=250, partitions=4)) == every_row
    visit_at_a_time(monkeypatch, 40)
    monkeypatch.setattr("dkm.algorithms.epochs.MOST_HELD_ROWS", 1000)
    assert bits(fit(rows, **job, memory="20kB")) == every_row


@pytest.mark.parametrize("screens", [False, True])
def test_rows_of_a_tiled_cube_are_visited_in_their_own_order(monkeypatch, tmp_path, screens):
    visit_at_a_time(monkeypatch, 100, [screens])
    rows = blobs(3000, 3, 6, spread=2)
    cube = zarr.create_array(
        tmp_path / "cube.zarr", data=rows.reshape(50, 60, 3), chunks=(25, 20, 3)
    )
    tiled = fit(cube, init=rows[:5], algorithm="macqueen", feature_dim=2, block_rows=500)
    flat = fit(rows, init=rows[:5], algorithm="macqueen")
    assert np.array_equal(tiled.cluster_centers_, flat.cluster_centers_)
    assert np.array_equal(np.asarray(tiled.labels_).ravel(), flat.labels_)


def test_medians_are_exact_over_many_orders_of_magnitude():
    rows = 10.0 ** np.random.default_rng(0).uniform(-200, 100, (4001, 2)) * [1, -1]
    for some in (rows, rows[1:]):
        assert np.array_equal(
            fit(some, 1, metric="manhattan").cluster_centers_[0], np.median(some, axis=0)
        )


@pytest.mark.parametrize(("metric", "row"), [("cosine", 0.0), ("correlation", 0.1)])
def test_a_row_with_no_direction_counts_as_missing(metric, row):
    rows = blobs(60, 3, 3)
    rows[17] = row
    with pytest.raises(ValueError, match=r"Row 17 .* no direction"):
        fit(rows, 3, metric=metric)
    model = fit(rows, 3, metric=metric, missing="skip")
    assert np.flatnonzero(model.labels_ < 0).tolist() == [17]
    assert np.array_equal(model.predict(rows), model.labels_)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
@pytest.mark.parametrize("scale", ["center", "standardize"])
def test_scaling_equals_scaling_by_hand(scale, metric):
    rows = np.column_stack([blobs(500, 3, 5) * [1, 1e3, 1e-3] + [0, 1e9, 0], np.full(500, 0.1)])
    weights = 1 + np.arange(500) % 4
    repeated = np.repeat(rows, weights, axis=0)
    mean, deviation = repeated.mean(axis=0), np.append(repeated.std(axis=0)[:3], 1)
    scaled = (rows - mean) / (deviation if scale == "standardize" else 1)
    model = fit(rows, 4, weights, init="forgy", scale=scale, metric=metric)
    by_hand = fit(scaled, 4, weights, init="forgy", metric=metric)
    assert np.array_equal(model.labels_, by_hand.labels_)
    assert np.array_equal(model.predict(rows[:9]), by_hand.labels_[:9])
    assert model.inertia_ == pytest.approx(by_hand.inertia_, rel=1e-6)
    if metric == "euclidean":
        first = model.labels_ == 0
        assert model.cluster_centers_[0] == pytest.approx(
            np.average(rows[first], 0, weights[first])
        )


def test_each_clusters_figures_match_their_definitions():
    rows, weights = blobs(900, 5, 4) + 1e6, np.random.default_rng(0).random(900)
    model = fit(rows, 4, weights, init="forgy", max_iter=1, block_rows=100)
    clusters = model.result_.clusters
    for j, center in enumerate(model.cluster_centers_):
        own = np.flatnonzero(model.labels_ == j)
        mean, squares = (
            np.average(rows[own], 0, weights[own]),
            ((rows[own] - center) ** 2).sum(axis=1),
        )
        assert clusters.counts[j] == len(own)
        assert clusters.means[j] == pytest.approx(mean, rel=1e-14)
        assert clusters.objectives[j] == pytest.approx(weights[own] @ squares, rel=1e-12)
        assert clusters.scatter[j] == pytest.approx(
            weights[own] @ (rows[own] - mean) ** 2, rel=1e-8
        )
        assert clusters.exemplars[j].tolist() == own[np.argsort(squares)[:5]].tolist()


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_batches_of_separate_groups_add_up_to_their_means(metric):
    rows = blobs(900, 4, 3, spread=30)
    model = KMeans(3, metric=metric, random_state=0)
    for batch in (rows[:300], rows[300:302], rows[302:]):
        model.partial_fit(batch)
    whole = fit(rows, init=model.cluster_centers_, metric=metric)
    assert model.cluster_centers_ == pytest.approx(whole.cluster_centers_)
