"""The Manhattan screen and the search for medians, against the naive oracle."""

from fractions import Fraction
from unittest import mock

import numpy as np
import oracle
import pytest
import scipy.sparse
from fitting import bits, blobs, fit
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import problems

from dkm.kernels.base.rows import as_rows
from dkm.kernels.nearest import manhattan
from dkm.kernels.nearest.manhattan import nearest_by_manhattan
from dkm.passes import histograms


@settings(max_examples=300)
@given(
    problems(most_rows=300, most_k=150),
    st.sampled_from(["rows", "between", "huddled", "some far", "equal"]),
    st.sampled_from([1, 1, 1e3, 1e17]),
)
def test_the_screen_finds_the_oracles_labels(problem, kind, outlier):
    rows, centers = problem
    random = np.random.default_rng(0)
    if kind == "between":
        centers = (centers + random.permutation(centers)) / 2
    elif kind == "huddled":
        centers = centers / 4000 + rows.astype(float).mean(axis=0)
    elif kind == "some far":
        centers = centers * random.choice([1, 1, 1, 3, 1e4], (len(centers), 1))
    elif kind == "equal":
        centers = centers[[0] * len(centers)]
    if outlier > 1:  # so far out that float64 cannot tell the centres apart
        rows = rows.astype(float)
        rows[::7, -1] *= outlier
    expected = oracle.nearest(rows.astype(float), centers, "manhattan")
    for fewest in (np.inf, 0):
        with mock.patch.multiple(manhattan, _FEWEST_TILED=fewest, _MOST_SHORT=300):
            assert np.array_equal(nearest_by_manhattan(as_rows(rows), centers), expected)


@pytest.mark.parametrize("d", [31, 32, 33, 65, 5000])
def test_the_screens_sums_hold_the_boxs_far_corner(d):
    centers = np.random.default_rng(d).choice([0.0, 1.0], (40, d), p=[0.02, 0.98])
    rows = np.vstack([centers, np.ones((1, d)), np.zeros((1, d))])
    expected = oracle.nearest(rows, centers, "manhattan")
    for stored in (rows, scipy.sparse.csr_array(rows)):
        assert np.array_equal(nearest_by_manhattan(as_rows(stored), centers), expected)


@settings(max_examples=60)
@given(
    st.integers(0, 1000),
    st.sampled_from([1, 3, 9]),
    st.sampled_from([0, 1, 12]),
    st.booleans(),
    st.sampled_from([0, 150, 10**6]),
    st.sampled_from([None, 70]),
)
def test_medians_are_the_oracles_whether_listed_or_binned(seed, d, digits, weighted, most, cut):
    rows = blobs(400, d, 3, seed, spread=1.0).round(digits)
    weights = np.random.default_rng(seed).integers(0, 4, len(rows)) if weighted else None
    start = blobs(4, d, 1, seed + 1, spread=0.5)
    with mock.patch.object(histograms, "_MOST_LISTED", most):
        model = fit(rows, None, weights, cut, init=start, metric="manhattan", max_iter=12)
    centers, labels = oracle.lloyd(rows, start, 12, "manhattan", weights)
    assert np.array_equal(model.cluster_centers_, centers)
    assert np.array_equal(model.labels_, labels)


@pytest.mark.parametrize("digits", [1, 12])
@pytest.mark.parametrize("most", [0, 10**6])
def test_weights_of_any_size_count_exactly_in_a_median(most, digits):
    rows = np.random.default_rng(0).normal(size=(301, 1)).round(digits)
    order, weights = np.argsort(rows[:, 0]), 10.0 ** np.linspace(-30, -10, len(rows))
    weights[order[[0, -1]]] = 1e10  # which cancel, and leave the choice to the lightest
    through = np.cumsum([Fraction(each) for each in weights[order]])
    with mock.patch.object(histograms, "_MOST_LISTED", most):
        model = fit(rows, 1, weights, 50, metric="manhattan")
    assert model.cluster_centers_[0, 0] == rows[order[np.argmax(2 * through > through[-1])], 0]


def test_many_values_give_the_same_bits_for_any_cut():
    rows = blobs(60_000, 12, 5, spread=1.0)
    fits = [fit(rows, 5, block_rows=cut, metric="manhattan", max_iter=6) for cut in (None, 7000)]
    assert bits(fits[0]) == bits(fits[1])
