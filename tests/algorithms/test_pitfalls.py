"""The ways in which k-means programs are known to go wrong."""

import dask.array as da
import numpy as np
import oracle
import pytest
from fitting import bits, blobs, fit
from scipy import sparse

from dkm import KMeans

random = np.random.default_rng(0)


def test_many_float32_rows_do_not_saturate_a_sum():
    rows = np.tile(np.array([[1], [2]], "f4"), (10_000_000, 1))
    assert fit(rows, 1).cluster_centers_.tolist() == [[1.5]]


def test_float16_rows_do_not_overflow_a_sum():
    assert fit(np.full((100, 1), 1000, "f2"), 1).cluster_centers_.tolist() == [[1000]]


def test_every_float16_value_is_decoded_as_numpy_does():
    values = np.arange(2**16, dtype="u2").view("f2")
    values = values[np.isfinite(values)][:, None]
    model = fit(np.zeros((1, 1)), 1, metric="manhattan")
    assert np.array_equal(model.transform(values), np.abs(values.astype(float)))


@pytest.mark.parametrize(
    "rows",
    [
        (np.repeat([0, 10, 1e6, 1e6 + 10], 200)[:, None] + random.normal(size=(800, 2))).astype(
            "f4"
        ),
        1e10 + random.normal(size=(800, 3)),
        (1e9 + random.integers(0, 50, (800, 3))).astype("i4"),
        (1e20 * (1 + random.random((800, 3)) / 100)).astype("f4"),
        np.vstack([random.random((799, 2)), [[3.4e38, 3.4e38]]]).astype("f4"),
        1e-120 * random.normal(size=(800, 3)),
        1e140 * random.normal(size=(800, 3)),
    ],
)
def test_extreme_values_get_the_references_labels(rows):
    model = fit(rows, init=rows[::200])
    centers, labels = oracle.lloyd(rows, rows[::200])
    assert np.array_equal(model.labels_, labels)
    assert model.inertia_ == pytest.approx(oracle.objective(rows.astype(float), centers), rel=1e-12)
    assert fit(rows, 4, tol=1e-5).inertia_ <= 1.02 * model.inertia_


@pytest.mark.parametrize("far", [1e10, 1e15, 1e30])
@pytest.mark.parametrize("algorithm", ["lloyd", "macqueen"])
def test_a_far_row_does_not_blind_the_stopping_rule(far, algorithm):
    near = random.random((3000, 2))
    alone = fit(near, init=near[:8], tol=1e-4, algorithm=algorithm)
    start = np.vstack([near[:8], [[0.9 * far, far]]])
    both = fit(np.vstack([near, [[far, far]]]), init=start, tol=1e-4, algorithm=algorithm)
    assert both.n_iter_ == alone.n_iter_
    assert np.array_equal(both.cluster_centers_[:8], alone.cluster_centers_)


def test_a_tiny_inertia_keeps_its_digits():
    rows = np.array([[-1.0001], [-0.9999], [0.9999], [1.0001]], "f4")
    assert fit(rows, 2).inertia_ == pytest.approx(4.0e-8, rel=1e-3)


@pytest.mark.parametrize("dtype", ["u1", "i2"])
def test_integer_rows_have_fractional_centres(dtype):
    model = fit(np.array([[1], [2], [250], [255]], dtype), 2)
    assert sorted(model.cluster_centers_.ravel()) == [1.5, 252.5]


@pytest.mark.parametrize("init", ["auto", "forgy", "k-means++", "k-means||"])
def test_units_change_nothing(init):
    rows = blobs(3000, 3, 12, spread=1.5).astype("f4")
    plain, scaled = (fit(rows * factor, 9, init=init, tol=1e-4) for factor in (1, 2.0**-14))
    assert np.array_equal(plain.labels_, scaled.labels_)
    assert plain.n_iter_ == scaled.n_iter_


@pytest.mark.parametrize("algorithm", ["lloyd", "macqueen", "hartigan-wong"])
@pytest.mark.parametrize(
    ("limits", "reason"), [({"max_iter": 2}, "max_iter"), ({"tol": 0.02}, "tol"), ({}, "converged")]
)
def test_labels_and_inertia_belong_to_the_returned_centres(algorithm, limits, reason):
    rows = blobs(2000, 2, 20, spread=2)
    model = fit(rows, init=rows[:11], algorithm=algorithm, **limits)
    assert model.result_.fit.stop_reason == reason
    assert np.array_equal(model.labels_, oracle.nearest(rows, model.cluster_centers_))
    assert model.inertia_ == pytest.approx(
        oracle.objective(rows, model.cluster_centers_), rel=1e-13
    )


def test_weights_count_in_the_inertia():
    assert fit(np.array([[0], [2]]), 1, weights=[3, 3]).inertia_ == 6


def test_empty_clusters_take_the_farthest_distinct_rows_in_order():
    rows = np.array([[10.0], [11], [12], [30], [30], [-8], [20]])
    model = fit(rows, init=[[500.0], [11], [600], [11]], max_iter=1, block_rows=2)
    assert model.cluster_centers_.ravel().tolist() == [30, 15, -8, 20]


@pytest.mark.parametrize("init", ["auto", "forgy", "random-partition", "k-means++", "k-means||"])
def test_too_few_distinct_rows_are_refused_with_both_numbers(init):
    with pytest.raises(ValueError, match=r"k=5 .* 3 distinct"):
        fit(np.tile([[1.0], [0.0], [-0.0], [2.0]], (50, 1)), 5, init=init)
    with pytest.raises(ValueError, match=r"k=5 .* 4 rows"):
        fit(np.eye(4), 5, init=init)


@pytest.mark.parametrize("init", ["auto", "forgy", "k-means++", "k-means||"])
def test_rare_distinct_rows_are_found_among_duplicates(init):
    rows = np.zeros((300_000, 2), "f4")
    rows[[5, 150_000, 299_999], 0] = 1, 2, 3
    assert sorted(fit(rows, 4, init=init).cluster_centers_[:, 0]) == [0, 1, 2, 3]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("n", "far"), [(100_000, 20), (1_000_000, 5), (4_000_000, 3)])
@pytest.mark.slow
def test_default_settings_find_a_rare_far_group(seed, n, far):
    rows = np.random.default_rng(seed).normal(size=(n, 2))
    rows[-far:] += 1000
    model = KMeans(2, random_state=seed).fit(rows)
    assert sorted(np.bincount(model.labels_)) == [far, n - far]


def test_default_settings_find_several_rare_far_groups():
    rows = blobs(1_000_000, 3, 4, spread=10).astype("f4")
    rows[:18] += np.repeat(1e4 * np.vstack([np.eye(3), -np.eye(3)]), 3, axis=0)
    assert sorted(np.bincount(KMeans(10, random_state=0).fit(rows).labels_))[:6] == [3] * 6


@pytest.mark.parametrize(
    "cut",
    [
        lambda rows: da.from_array(rows, chunks=((1000, 0, 1000), 4)),
        lambda rows: da.from_array(rows, chunks=((1,) * 10 + (1990,), 4)),
        lambda rows: da.from_array(rows, chunks=(300, 4))[da.ones(2000, dtype=bool, chunks=300)],
        lambda rows: da.from_array(rows, chunks=(700, 1)),
    ],
)
def test_odd_chunks_give_an_ordinary_fit(cut):
    rows = blobs(2000, 4, 6)
    assert bits(fit(cut(rows), 5, block_rows=5)) == bits(fit(rows, 5))


def test_one_nan_in_the_last_chunk_is_named_or_skipped():
    rows = blobs(1000, 3, 4)
    rows[-1, 1] = np.nan
    with pytest.raises(ValueError, match=r"Row 999 .*NaN"):
        fit(rows, 4, block_rows=100)
    skipped = fit(rows, init=rows[:4], missing="skip", block_rows=100)
    assert skipped.labels_[-1] == -1
    assert skipped.inertia_ == fit(rows[:-1], init=rows[:4]).inertia_


@pytest.mark.parametrize("value", [np.inf, -np.inf, 1e200])
def test_infinity_is_always_an_error(value):
    rows = blobs(50, 3, 2)
    rows[7] = value, np.nan, 0
    with pytest.raises(ValueError, match=r"Row 7 .*infinity"):
        fit(rows, 2, missing="skip")


@pytest.mark.parametrize("offset", [0, 1e9, 1e15])
def test_hartigan_wong_ends_on_near_ties_and_says_why(offset):
    rows = offset + np.array([(x, y) for x in range(12) for y in range(12)]) * 0.375
    for seed in range(10):
        model = fit(
            rows, 7, init="forgy", algorithm="hartigan-wong", random_state=seed, max_iter=10**6
        )
        assert model.result_.fit.stop_reason in ("converged", "near-ties")


@pytest.mark.parametrize("dtype", ["i8", "f4", "f8"])
@pytest.mark.parametrize("outlier", [1e3, 1e12, 1e18])
def test_an_outlier_spoils_no_other_clusters_sum_of_squares(dtype, outlier):
    rows = np.rint(blobs(3000, 2, 3, spread=40) * 3).astype(dtype)
    rows[100] = outlier
    model = fit(rows, 4)
    squares = ((rows - model.cluster_centers_[model.labels_]) ** 2).sum(axis=1)
    expected = np.bincount(model.labels_, squares)
    assert model.result_.clusters.objectives == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("row", [0, 350, 699])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_the_first_pass_notices_a_faulty_value_anywhere(form, row, value, cause):
    rows = blobs(700, 40, 3) * (np.arange(40) % 20 == 3)
    rows[row, 23] = value
    with pytest.raises(ValueError, match=f"Row {row} .*{cause}"):
        fit(form(rows), 3)


def test_a_sample_smaller_than_k_is_blamed_on_the_sample():
    with pytest.raises(ValueError, match="Raise sample"):
        fit(np.random.default_rng(0).random((1000, 2)), 500, sample=2)
