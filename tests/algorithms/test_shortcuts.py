"""Ways round the plain screen, which must change nothing: direct distances, and packed windows."""

from unittest import mock

import dask
import numpy as np
import oracle
import pytest
import scipy.sparse
from fitting import bits, blobs, fit
from hypothesis import given, settings
from problems import problems

from dkm import KMeans
from dkm.errors import InputError
from dkm.kernels.nearest import scan
from dkm.passes import windows


def directly():
    return mock.patch.object(scan, "_LEAST_SCREENED_TERMS", np.inf)


@settings(max_examples=60)
@given(problems(most_rows=200, most_k=40))
def test_small_inputs_get_the_oracles_labels(problem):
    rows, start = problem
    expected = oracle.nearest(rows.astype(float), start)
    with directly():
        assert np.array_equal(KMeans.from_centers(start).predict(rows), expected)


@pytest.mark.parametrize("store", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_small_fit_has_the_screens_bits(store, metric):
    rows = store(blobs(500, 6, 7, spread=1.0).round(1))
    screened = fit(rows, 7, metric=metric, init="forgy")
    with directly():
        assert bits(fit(rows, 7, metric=metric, init="forgy")) == bits(screened)


def test_a_faulty_row_among_few_is_refused():
    with directly(), pytest.raises(InputError):
        KMeans.from_centers(np.eye(2)).predict(np.array([[0.0, 1.0], [np.inf, 0.0]]))


@pytest.mark.parametrize("algorithm", ["macqueen", "hartigan-wong"])
@pytest.mark.parametrize("has_gaps", [False, True])
def test_windows_that_threads_share_give_the_bits_of_visiting_every_row(algorithm, has_gaps):
    rows = blobs(40_000, 5, 30, spread=1.5).astype(np.float32)
    rows[7 :: 11 if has_gaps else len(rows), 0] = np.nan if has_gaps else 0
    options = {"init": rows[:7].astype(float).repeat(3, 0) + np.arange(21)[:, None] / 50}
    options |= {"algorithm": algorithm, "max_iter": 12, "missing": "skip"}
    with mock.patch("dkm.algorithms.epochs._Costs.screen_pays", lambda *_: False):
        expected = bits(fit(rows, **options))
    with (
        mock.patch.object(windows, "_THREAD_TERMS", 1),
        mock.patch("dkm.algorithms.epochs._SCREEN_CYCLES", 0),
        mock.patch("dkm.algorithms.epochs._Costs.screen_pays", lambda *_: True),
        dask.config.set(num_workers=3),
    ):
        assert bits(fit(rows, block_rows=15_001, **options)) == expected


@pytest.mark.parametrize("algorithm", ["macqueen", "hartigan-wong"])
@pytest.mark.parametrize(("d", "k"), [(3, 37), (300, 19), (300, 3)])
def test_centres_that_jump_after_a_move_lead_to_the_oracles_moves(algorithm, d, k):
    rows = blobs(200, d, 2, spread=0.3)
    model = fit(rows, init=rows[:k], algorithm=algorithm, max_iter=3)
    centers, *_ = oracle.epochs(rows, rows[:k], algorithm == "hartigan-wong", max_iter=3)
    assert np.array_equal(model.cluster_centers_, centers)
