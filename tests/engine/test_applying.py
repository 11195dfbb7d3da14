"""`predict` and `transform` on new rows, against the naive oracle."""

import numpy as np
import oracle
import pytest
from fitting import blobs, fit

from dkm.errors import InputError


def distances(rows, model, metric="euclidean"):
    table = oracle.costs(oracle.embed(rows, metric), model.cluster_centers_, metric)
    return np.sqrt(table) if metric == "euclidean" else table


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("place", [0, 1, 4999])  # only the first is among the lattice's probes
def test_predict_notices_a_faulty_value_anywhere(dtype, place):
    rows = blobs(5000, 11, 6).astype(dtype)
    strict, lenient = (fit(rows, 6, missing=missing) for missing in ("error", "skip"))
    rows[place, 10] = np.nan
    with pytest.raises(InputError, match=f"Row {place} .* NaN"):
        strict.predict(rows)
    expected = lenient.labels_.copy()
    expected[place] = -1
    assert np.array_equal(lenient.predict(rows), expected)
    for value in [np.inf, -np.inf] + [1e151] * (dtype == "f8"):
        rows[place, 10] = value
        with pytest.raises(InputError, match=f"Row {place} .* infinity"):
            lenient.predict(rows)


def test_predict_refuses_rows_that_are_all_too_large():
    rows = blobs(500, 3, 4)
    with pytest.raises(InputError, match="too large"):
        fit(rows, 4).predict(rows * 1e140 + 1e152)


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8"])
@pytest.mark.parametrize("spread", [1e-1, 1e-3, 1e-6])
def test_centres_huddled_among_scattered_rows_are_told_apart(dtype, spread):
    random = np.random.default_rng(0)
    rows = (random.random((3000, 200)) * 255).astype(dtype)
    centers = rows.mean(axis=0, dtype=float) + 70 * spread * random.normal(size=(9, 200))
    model = fit(centers, init=centers)
    assert np.array_equal(model.predict(rows), oracle.nearest(rows.astype(float), centers))


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
@pytest.mark.parametrize(("d", "k"), [(3, 5), (70, 3), (70, 37), (1100, 20)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-12), ("f4", 1.5e-6)])
def test_transform_keeps_its_digits_near_and_far(metric, d, k, dtype, tolerance):
    rows = (blobs(300, d, k, spread=200) + 1e3).astype(dtype)
    model = fit(rows, k, metric=metric, init="forgy", max_iter=3)
    rows[7] *= 1e25
    found = model.transform(rows)
    assert found.dtype == dtype
    assert found == pytest.approx(distances(rows, model, metric), rel=tolerance, abs=1e-15)


@pytest.mark.parametrize("units", [1e-36, 1e-22, 1e22, 1e34])
def test_transform_of_float32_rows_in_any_units(units):
    rows = (blobs(200, 64, 20) * units).astype("f4")
    model = fit(rows, 20)
    assert model.transform(rows) == pytest.approx(distances(rows, model), rel=1.5e-6, abs=0)


@pytest.mark.parametrize(("dtype", "answer"), [("u1", "f4"), ("f2", "f4"), ("i4", "f8")])
def test_transform_answers_in_the_smaller_float_that_holds_the_rows(dtype, answer):
    rows = np.random.default_rng(0).integers(0, 200, (100, 50)).astype(dtype)
    model = fit(rows, 18)
    assert model.transform(rows).dtype == answer
    assert model.transform(rows) == pytest.approx(distances(rows, model), rel=1.5e-6)
