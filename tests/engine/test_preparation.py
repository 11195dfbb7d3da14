"""Normalising, logarithms and principal components, against NumPy."""

import pickle

import dask.array
import numpy as np
import oracle
import pytest
import scipy.sparse
from fitting import bits, blobs, fit
from numpy.testing import assert_allclose
from sklearn.base import clone

from dkm import InputError, KMeans, load_model, sweep
from dkm.engine import components

STEPS = {"normalize": 1e4, "log1p": True}
NARROW, WIDE = 60, 1100  # the covariance is held, or only multiplied by


def counts(n, d, seed=0):
    random = np.random.default_rng(seed)
    levels = random.lognormal(-2.5, 1.2, (6, d))
    return random.poisson(levels[random.integers(6, size=n)]).astype(np.float32)


def logged(rows):
    rows = rows.astype(float)
    return np.log1p(1e4 * rows / np.maximum(rows.sum(axis=1, keepdims=True), 1e-300))


def centred(rows, scale=None, weights=None):
    rows = rows - np.average(rows, 0, weights)
    deviations = np.sqrt(np.average(rows**2, 0, weights))
    return rows / np.where(deviations > 0, deviations, 1) if scale == "standardize" else rows


def all_bits(model):
    return bits(model), model.components_.tobytes()


@pytest.mark.parametrize("store", [np.asarray, scipy.sparse.csr_array])
def test_lloyd_on_normalised_logarithms(store):
    rows = counts(400, NARROW)
    rows[7] = 0
    expected = logged(rows)
    model = fit(store(rows), init=expected[:4], **STEPS)
    assert model.labels_.tolist() == oracle.nearest(expected, model.cluster_centers_).tolist()
    assert model.n_iter_ == fit(expected, init=expected[:4]).n_iter_
    means = [expected[model.labels_ == j].mean(axis=0) for j in range(4)]
    assert_allclose(model.cluster_centers_, means, 1e-13)
    given = KMeans.from_centers(model.cluster_centers_, **STEPS)
    assert given.predict(store(rows)).tolist() == model.labels_.tolist()


@pytest.mark.parametrize("d", [NARROW, WIDE])
@pytest.mark.parametrize(
    ("scale", "whiten", "weighted"), [(None, False, False), ("standardize", True, True)]
)
def test_components_and_all_that_follows(d, scale, whiten, weighted):
    rows = counts(700, d)
    weights = np.random.default_rng(1).integers(4, size=700) if weighted else np.ones(700)
    given = weights if weighted else None
    model = fit(scipy.sparse.csr_array(rows), 5, given, pca=8, scale=scale, whiten=whiten, **STEPS)
    scaled, axes = centred(logged(rows), scale, weights), model.components_
    exact = np.linalg.svd(scaled * np.sqrt(weights / weights.sum())[:, None], compute_uv=False) ** 2
    points = scaled @ axes.T
    variances = np.average(points**2, 0, weights)
    assert_allclose(axes @ axes.T, np.eye(8), atol=1e-12)
    assert_allclose(variances, exact[:8], 1e-4)
    assert_allclose(model.explained_variance_, variances, 1e-4)
    assert_allclose(model.explained_variance_ratio_, exact[:8] / exact.sum(), 1e-4)

    points /= np.sqrt(model.explained_variance_) if whiten else 1
    members = [model.labels_ == j for j in range(5)]
    centers, means = (
        np.array([np.average(each[own], 0, weights[own]) for own in members])
        for each in (points, logged(rows))
    )
    assert_allclose(model.cluster_centers_, means, 1e-12)
    assert model.labels_.tolist() == oracle.nearest(points, centers).tolist()
    assert_allclose(model.inertia_, oracle.objective(points, centers, weights=weights), 1e-10)
    assert_allclose(model.transform(rows) ** 2, oracle.costs(points, centers), 1e-5)
    assert model.score(rows, sample_weight=given) == -model.inertia_
    again = clone(model).set_params(init=means).fit(rows, sample_weight=given)
    assert again.labels_.tolist() == model.labels_.tolist() and again.n_iter_ <= 2


@pytest.mark.parametrize("d", [NARROW, WIDE])
def test_the_same_bits_in_any_storage_and_blocks(d, tmp_path):
    rows, options = counts(500, d), {"pca": 7, "scale": "standardize", **STEPS}
    sparse, weights = scipy.sparse.csr_array(rows), np.linspace(0, 3, 500)
    expected = all_bits(model := fit(rows, 4, weights, **options))
    assert all_bits(fit(sparse, 4, weights, block_rows=37, partitions=3, **options)) == expected
    lazy = dask.array.from_array(rows.astype(np.uint8), (130, 50))
    assert all_bits(fit(lazy, 4, weights, block_rows=130, scratch="none", **options)) == expected
    one_by_one = [model.transform(sparse[[n]])[0] for n in range(6)]
    assert np.array_equal(one_by_one, model.transform(rows)[:6])

    model.save(tmp_path / "model")
    for copy in (load_model(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert all_bits(copy) == expected and copy.get_params()["pca"] == 7
        assert np.array_equal(copy.transform(rows), model.transform(rows))


@pytest.mark.slow
def test_the_same_bits_on_a_cluster(client):
    rows, options = scipy.sparse.csr_array(counts(300, WIDE)), {"pca": 5, **STEPS}
    remote = all_bits(fit(rows, 4, block_rows=70, **options))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dkm.passes.runner.active_client", lambda: None)
        assert all_bits(fit(rows, 4, **options)) == remote


@pytest.mark.parametrize("d", [5, WIDE])
def test_features_far_from_zero(d):
    rows = blobs(300, d, 4)
    near, far = fit(rows, 4, pca=3), fit(rows + 1e10, 4, pca=3)
    assert_allclose(far.components_, near.components_, atol=1e-4)
    assert_allclose(far.inertia_, near.inertia_, 1e-4)
    assert all_bits(fit(scipy.sparse.csr_array(rows + 1e10), 4, pca=3)) == all_bits(far)


@pytest.mark.parametrize("d", [6, WIDE])
def test_whitening_does_not_blow_up_rounding(d):
    random = np.random.default_rng(0)
    rows = blobs(200, 2, 3) @ random.normal(size=(2, d))
    two, four = (fit(rows, init=rows[:3], pca=count, whiten=True) for count in (2, 4))
    assert_allclose(four.inertia_, two.inertia_, 1e-4)


@pytest.mark.parametrize(
    "options",
    [{"metric": "cosine"}, {"metric": "manhattan"}, {"algorithm": "macqueen"}, {"sample": 100}],
)
def test_other_methods_and_missing_rows(options):
    rows = counts(300, NARROW)
    rows[[3, 200], 5] = np.nan
    model = fit(rows, 3, block_rows=64, pca=4, missing="skip", **STEPS, **options)
    assert np.flatnonzero(model.labels_ < 0).tolist() == [3, 200]
    assert model.predict(rows).tolist() == model.labels_.tolist()
    means = [logged(rows[model.labels_ == j]).mean(axis=0) for j in range(3)]
    assert_allclose(model.cluster_centers_, means, 1e-12)


@pytest.mark.slow
def test_noise_keeps_its_variance_at_the_tolerance_for_large_data(monkeypatch):
    """No spectrum is flatter, so none converges more slowly."""
    leading = components._leading
    monkeypatch.setattr(components, "_LEAST_WARM_ROWS", 100)
    monkeypatch.setattr(components, "_leading", lambda *a: leading(*a[:3], max(a[3], 3e-3)))
    rows = centred(np.random.default_rng(0).normal(size=(9000, WIDE)))
    kept = (rows @ fit(rows, 2, pca=20, max_iter=1).components_.T).var(axis=0).sum()
    assert kept > 0.99 * np.linalg.eigvalsh(rows.T @ rows / len(rows))[-20:].sum()


def test_components_from_a_sample(monkeypatch):
    monkeypatch.setattr(components, "MOST_ROWS", 1000)
    rows = centred(blobs(5000, 20, 4))
    model = fit(rows, 4, pca=3)
    kept = (rows @ model.components_.T).var(axis=0).sum()
    assert 0.99 < kept / np.linalg.eigvalsh(rows.T @ rows / len(rows))[-3:].sum() < 1 - 1e-6
    assert all_bits(fit(rows, 4, pca=3, block_rows=333)) == all_bits(model)


def test_a_sweep_shares_its_components():
    rows = counts(300, NARROW)
    found = sweep(rows, [2, 4], pca=4, tol=0, **STEPS).model(4)
    assert all_bits(found) == all_bits(fit(rows, 4, pca=4, **STEPS))


def test_later_batches_keep_the_components():
    rows = blobs(400, 6, 3, spread=20)
    model = KMeans(3, pca=2, random_state=0).partial_fit(rows[:200])
    axes = model.components_
    labels = model.partial_fit(rows[200:]).predict(rows)
    assert np.array_equal(model.components_, axes)
    assert_allclose(model.cluster_centers_, [rows[labels == j].mean(axis=0) for j in range(3)])


@pytest.mark.parametrize("store", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (-1, {"log1p": True}, "Row 5 .* -1 or less"),
        (-9, {"normalize": 1}, "Row 5 .* no positive sum"),
        (np.inf, {"normalize": 1, "missing": "skip"}, "Row 5 .* infinity"),
        (np.nan, {"pca": 2}, "Row 5 .* NaN"),
        (1, {"pca": 4}, "more components than the data's 3 features"),
        (1, {"whiten": True}, "`pca`"),
        (1, {"normalize": 0}, "normalize must be a positive number"),
    ],
)
def test_refusals(store, value, options, message):
    rows = np.random.default_rng(0).random((20, 3))
    rows[5, 1] = value
    with pytest.raises(InputError, match=message):
        fit(store(rows), 2, **options)
