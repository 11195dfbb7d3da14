"""Bounds on the clusters' sizes hold to the row, at the cost that a linear program finds."""

import dask.array as da
import numpy as np
import pytest
from fitting import bits, blobs, fit
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import linprog

from dkm import KMeans, engine
from dkm.algorithms import bounded
from dkm.errors import InputError
from dkm.passes import priced
from dkm.readers import open_source
from dkm.settings import Settings


def sizes_of(model):
    labels = np.asarray(model.labels_)
    return np.bincount(labels[labels >= 0], minlength=model.n_clusters)


def costs_to(model, rows, weights):
    if model.metric != "euclidean":
        rows = rows - (model.metric == "correlation") * rows.mean(axis=1, keepdims=True)
        rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    costs = np.square(rows[:, None] - model.cluster_centers_).sum(axis=2)
    costs /= 1 if model.metric == "euclidean" else 2
    return costs if weights is None else costs * weights[:, None]


def least_cost(costs, least, most):
    """Of a linear program, in which rows with equal costs are one variable."""
    costs, copies = np.unique(costs, axis=0, return_counts=True)
    (n, k), unit = costs.shape, costs.mean() or 1.0
    by_row, by_cluster = (
        sparse.kron(sparse.eye(n), [[1] * k]),
        sparse.kron([[1] * n], sparse.eye(k)),
    )
    limits = sparse.vstack([by_cluster, -by_cluster]), [most] * k + [-least] * k
    return linprog(costs.ravel() / unit, *limits, by_row, copies).fun * unit


def check(model, rows, least, most, weights=None):
    sizes, costs = sizes_of(model), costs_to(model, rows, weights)
    assert least <= sizes.min() and sizes.max() <= most
    assert sizes.tolist() == model.result_.summary["counts"]
    own = costs[np.arange(len(rows)), model.labels_].sum()
    assert model.inertia_ == pytest.approx(own, rel=1e-9, abs=1e-14 * costs.sum())
    assert own <= 1.001 * least_cost(costs, least, most) + 1e-14 * costs.sum()


@st.composite
def problems(draw, n_rows):
    random = np.random.default_rng(draw(st.integers(0, 10**6)))
    n, k, d = draw(n_rows), draw(st.integers(2, 9)), draw(st.sampled_from([3, 5, 20]))
    rows = blobs(n, d, draw(st.integers(1, 6)), random.integers(99), draw(st.sampled_from([1, 99])))
    rows = rows[random.integers(draw(st.sampled_from([12, 150, min(n, 400)])), size=n) % n]
    rows[: int(n * draw(st.sampled_from([0, 0.3, 0.8])))] = rows[-1]
    weights = draw(st.sampled_from([None, [0.0, 1, 2], [0.01, 1, 30]]))
    weights = weights and random.choice(weights, n)
    assume(len(np.unique(rows if weights is None else rows[weights > 0], axis=0)) >= k)
    least = int(n // k * draw(st.sampled_from([0, 0.7, 1])))
    most = int(-(-n // k) * draw(st.sampled_from([1, 1.2, k])))
    return rows * draw(st.sampled_from([1e-30, 1, 1e30])), k, weights, least, most


METRICS = st.sampled_from(["euclidean", "euclidean", "cosine", "correlation"])


@settings(max_examples=60)
@given(problems(st.integers(10, 300)), METRICS, st.sampled_from([1, 300]))
def test_the_last_labels_are_the_cheapest_within_bounds(problem, metric, max_iter):
    rows, k, weights, least, most = problem
    options = {"size_min": least, "size_max": most, "metric": metric, "max_iter": max_iter}
    check(fit(rows, k, weights, **options), rows, least, most, weights)


@pytest.fixture
def small_samples(monkeypatch):
    """So that a few thousand rows are treated as millions are."""
    monkeypatch.setattr(priced, "_USUAL_ROWS", 0)


@pytest.mark.slow
@pytest.mark.usefixtures("small_samples")
@settings(max_examples=30)
@given(problems(st.integers(2000, 8000)), METRICS)
def test_rows_beyond_the_sample_are_as_cheap_and_no_cut_changes_them(problem, metric):
    rows, k, weights, least, most = problem
    options = {"size_min": least, "size_max": most, "metric": metric, "max_iter": 4}
    model = fit(rows, k, weights, **options)
    check(model, rows, least, most, weights)
    assert bits(fit(rows, k, weights, 333, 3, **options)) == bits(model)


@pytest.mark.usefixtures("small_samples")
def test_exceptions_alone_reach_the_bounds_if_prices_do_not(monkeypatch):
    monkeypatch.setattr(bounded, "_GAPS", ())
    model = fit(blobs(20_000, 2, 3), 5, size_min="1x", size_max="1x", sample=50)
    assert sizes_of(model).tolist() == [4000] * 5


@pytest.mark.slow
def test_a_million_equal_rows_are_split_with_few_exceptions():
    rows = np.zeros((1_000_000, 2), np.uint8)
    rows[::100] = np.random.default_rng(0).integers(1, 20, (10_000, 2))
    model = fit(rows, 10, size_max="1x", max_iter=1, memory="16MB")
    assert sizes_of(model).tolist() == [100_000] * 10
    assert len(model.result_.fit.model.prices.rows) < 1000


@pytest.mark.usefixtures("small_samples")
def test_as_many_clusters_as_distinct_rows():
    rows = np.repeat([[0.0], [1], [5]], [7000, 1500, 500], axis=0)
    check(fit(rows, 3, size_max=3000), rows, 0, 3000)


@pytest.mark.parametrize("bounds", [{"size_max": "1.1x"}, {"size_min": "0.9x"}])
def test_the_default_start_moves_centres_to_where_the_bounds_bind(bounds):
    rows = blobs(1500, 2, 9, seed=10, spread=20)
    unmoved = fit(rows, init=fit(rows, 12).cluster_centers_, **bounds)
    assert fit(rows, 12, **bounds).inertia_ < 0.9 * unmoved.inertia_


def test_converged_centres_are_their_clusters_means():
    rows = blobs(600, 3, 4)
    model = fit(rows, 6, size_min=100, size_max=100)
    means = [rows[model.labels_ == j].mean(axis=0) for j in range(6)]
    assert model.converged_ and np.allclose(model.cluster_centers_, means, rtol=1e-13, atol=0)


@pytest.mark.parametrize("options", [{}, {"n_init": 3, "init": "forgy"}, {"sample": 0.5}])
def test_bounds_that_do_not_bind_change_no_bit(options):
    rows = blobs(2000, 4, 5)
    free = fit(rows, 8, **options)
    least, most = sizes_of(free).min(), sizes_of(free).max()
    model = fit(rows, 8, size_min=least, size_max=most, **options)
    assert bits(model) == bits(free) and model.result_.summary["sizes"]["cost"] == 0
    tighter = fit(rows, 8, size_max=most - 1, **options)
    assert sizes_of(tighter).max() < most
    assert tighter.result_.summary["sizes"]["unbounded_inertia"] == free.inertia_


@pytest.mark.usefixtures("small_samples")
def test_the_form_of_the_rows_and_the_budget_change_no_bit():
    rows = np.random.default_rng(0).poisson(0.5, (30_000, 12)).astype(np.uint8)
    options = {"size_min": "0.98x", "size_max": "1.02x", "init": "forgy", "max_iter": 5}
    expected = bits(fit(rows, 7, **options))
    for other in (rows.astype("f4"), sparse.csr_array(rows)):
        assert bits(fit(other, 7, **options)) == expected
    for scratch in (None, "none"):
        lazy = da.from_array(rows.astype(float), (1000, 12))
        assert bits(fit(lazy, 7, memory="1MB", scratch=scratch, **options)) == expected


@pytest.mark.usefixtures("small_samples")
@pytest.mark.parametrize("start", [{"init": "forgy", "n_init": 2}, {}])
def test_a_resume_from_any_checkpoint_changes_no_bit(start):
    rows, ks, saved = blobs(3000, 3, 3), [4, 7], []
    asked = Settings(size_max="1x", max_iter=4, **start)

    def outcome(**options):
        with engine.open_dataset(open_source(rows), asked, ks) as data:
            models = [each.model for each in engine.fit(data, asked, ks, **options)]
        return [(m.centers.tolist(), m.prices.values.tolist(), list(m.prices.rows)) for m in models]

    expected = outcome(observe=lambda progress: saved.append(progress.checkpoint()))
    assert len(saved) >= 8 and all(outcome(resume=each) == expected for each in saved)


@pytest.mark.slow
def test_workers_change_no_bit(request):
    rows = blobs(40_000, 3, 3).round()
    options = {"size_min": "1x", "max_iter": 3, "init": "forgy", "block_rows": 5000}
    expected = fit(rows, 5, **options)
    request.getfixturevalue("client")
    assert bits(fit(rows, 5, **options)) == bits(expected)
    assert sizes_of(expected).tolist() == [8000] * 5


@pytest.mark.parametrize("weight", [None, 1000.0])
def test_predict_gives_like_data_like_sizes(weight):
    fitted, new = np.split(np.random.default_rng(0).exponential(size=(20_000, 2)), 2)
    model = fit(fitted, 5, weight and np.full(10_000, weight), size_min="1x", size_max="1x")
    labels = model.predict(new)
    assert np.abs(np.bincount(labels) - 2000).max() < 150
    assert np.array_equal(model.predict(new[::-1]), labels[::-1])
    assert (model.predict(fitted) != model.labels_).sum() <= 10
    costs = costs_to(model, new, None)
    assert model.score(new) == pytest.approx(-costs[np.arange(len(new)), labels].sum())
    assert np.array_equal(model.nearest(new, 1)[:, 0], costs.argmin(axis=1))


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"size_min": "0.9x", "size_max": "1.1x"}, (13, 15)), ({"size_min": "1x"}, (14, 100))],
)
def test_multiples_are_rounded_inwards(options, expected):
    sizes = fit(blobs(100, 2, 2), 7, **options).result_.summary["sizes"]
    assert (sizes["size_min"], sizes["size_max"]) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size_min": 26}, "4 clusters need 104 rows, but there are 100. Give at most 25"),
        ({"size_max": 24}, "4 clusters hold 96 rows, but there are 100. Give at least 25"),
        ({"size_max": "0.9x"}, "1x or more"),
        ({"size_min": "1.1x"}, "up to 1x"),
        ({"size_max": 1.05}, "such as 1.05x"),
        ({"size_max": "nanx"}, "such as 1.05x"),
        ({"size_max": 0}, "from 1"),
        ({"size_max": 50, "metric": "manhattan"}, "manhattan metric"),
        ({"size_min": 5, "algorithm": "macqueen"}, "Use lloyd"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        fit(blobs(100, 2, 2), 4, **options)


def test_partial_fit_is_refused():
    with pytest.raises(InputError, match="all rows at once"):
        KMeans(4, size_max=50).partial_fit(blobs(100, 2, 2))
