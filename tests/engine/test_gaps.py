"""Filled gaps: against NumPy, and the same however the rows are cut or stored."""

import math
import pickle

import dask
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from command_line import dkm, refusal, summary_of
from fitting import bits, blobs, fit
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dkm import KMeans, load_model
from dkm.errors import InputError
from dkm.kernels.gaps import count_gaps, interpolate
from dkm.passes.series import series_of

DAYS = np.array([0, 1, 5, 6, 20, 45])
TIMES = pd.Timestamp("2024-01-20") + pd.to_timedelta(DAYS, "D")


def interpolated(rows, at):
    filled, order = rows.astype(float), np.argsort(at)
    for row in filled:
        if len(known := order[~np.isnan(row[order])]):
            row[:] = np.interp(at, at[known], row[known])
    return filled


def with_means(rows, weights=None):
    weights = np.ones(len(rows)) if weights is None else weights
    known = ~np.isnan(rows)
    means = [
        math.fsum(column[here] * weights[here]) / math.fsum(weights[here])
        for column, here in zip(rows.astype(float).T, known.T, strict=True)
    ]
    return np.where(known | ~known.any(axis=1, keepdims=True), rows, np.array(means))


def filled(rows, how, at=DAYS):
    return with_means(rows) if how == "mean" else interpolated(rows, at)


def cloudy(n=600, d=6, seed=0):
    rows = np.round(20 * blobs(n, d, 3, seed))
    rows[np.random.default_rng(seed).random(rows.shape) < 0.3] = np.nan
    rows[7:11] = np.nan
    return rows


def cube(rows, times=TIMES):
    return xr.DataArray(rows.T.reshape(6, -1, 20), {"time": times}, ("time", "y", "x"), "ndvi")


def same(model, rows, **options):
    """As a fit of rows that were filled beforehand."""
    expected = fit(rows, model.n_clusters, missing="skip", **options)
    assert np.array_equal(np.ravel(model.labels_), expected.labels_)
    np.testing.assert_allclose(model.cluster_centers_, expected.cluster_centers_, 1e-13, 1e-13)


@settings(deadline=None, derandomize=True, max_examples=60)
@given(
    arrays(float, (5, 11), elements=st.floats(-1e6, 1e6) | st.just(np.nan)),
    st.permutations(np.arange(11.0) ** 2),
)
def test_the_kernels_equal_numpy(rows, at):
    at, series = np.array(at), np.arange(11) % 2
    expected = np.empty_like(rows)
    for number in (0, 1):
        expected[:, series == number] = interpolated(
            rows[:, series == number], at[series == number]
        )
    np.testing.assert_array_equal(interpolate(rows, series, at), expected.ravel())
    for values in (rows, scipy.sparse.csr_array(rows)):
        by_row, by_feature = count_gaps(values)
        assert by_row.tolist() == np.isnan(rows).sum(axis=1).tolist()
        assert by_feature.tolist() == np.isnan(rows).sum(axis=0).tolist()


@pytest.mark.parametrize(
    ("names", "series", "positions"),
    [
        ("jan feb mar", [0, 0, 0], [0, 1, 2]),
        ("450.5 900 600", [0, 0, 0], [450.5, 900, 600]),
        ("1 2 1 2", [0, 0, 0, 0], [0, 1, 2, 3]),
        ("00:00 00:30 02:00", [0, 0, 0], [0, 1800, 7200]),
        ("a:1 a:4 b:1 b:4 height slope", [0, 0, 1, 1, 2, 3], [1, 4, 1, 4, 0, 0]),
        ("a:2024-02-28 a:2024-03-01 b:2024-02-28T10:30", [0, 0, 1], [0, 2, 0]),
        ("A_2024-01-01:red A_2024-01-01:nir B_2024-01-09:red", [0, 1, 0], [0, 0, 8]),
        ("ndvi_20240101 ndvi_20240111 ndvi_20240301 dem", [0, 0, 0, 1], [0, 10, 60, 0]),
        ("20240131:red 20240131:nir 20240202:red", [0, 1, 0], [0, 0, 2]),
        ("ndvi:20240131 ndvi:20240202 ndvi:20240203", [0, 0, 0], [0, 2, 3]),
        ("20100131 20100201 20105000", [0, 0, 0], [20100131, 20100201, 20105000]),
        ("s_2024_01_31 s_2024_02_02 s_2024_02_03", [0, 0, 0], [0, 2, 3]),
        ("MOD.A2023353.h18 MOD.A2024001.h18 MOD.A2024017.h18", [0, 0, 0], [0, 13, 29]),
        ("m_2023-12 m_2024-01 m_2024-03", [0, 0, 0], [0, 31, 91]),
        ("T_20240101T060000 T_20240102T180000", [0, 0], [0, 129_600]),
        ("A_2024-01-01_B4 A_2024-01-01_B8 B_2024-01-09_B8", [0, 1, 1], [0, 0, 8]),
        ("L_20240101_20240110_B4 L_20240101_20240110_B5", [0, 0], [0, 1]),
    ],
)
def test_names_give_the_series(names, series, positions):
    found = series_of(names.split(), by_band=names.startswith("20240131:"))
    assert [each.tolist() for each in found] == [series, positions]


@pytest.mark.parametrize("how", ["interpolate", "mean"])
@pytest.mark.parametrize("options", [{}, {"scale": "standardize", "metric": "cosine"}])
def test_a_fit_is_that_of_filled_rows_however_they_are_cut(how, options):
    rows = cloudy()
    options = options | {"feature_dim": "time"}
    model = fit(cube(rows), 3, missing=how, **options)
    same(model, filled(rows, how), **options | {"feature_dim": None})
    lazy = cube(rows.astype(np.float32)).chunk(time=1, y=7)
    again = fit(lazy, 3, missing=how, block_rows=50, partitions=3, **options)
    assert bits(again) == bits(model)
    gaps = np.isnan(rows[~np.isnan(rows).all(axis=1)])
    for summary in (model.result_.summary, again.result_.summary):
        assert summary["n_skipped"] == len(rows) - len(gaps) >= 4
        assert (summary["n_filled"], summary["n_rows_filled"]) == (gaps.sum(), gaps.any(1).sum())


@pytest.mark.parametrize("how", ["interpolate", "mean"])
def test_other_forms_of_the_same_gaps(how, tmp_path):
    rows = cloudy()
    expected = bits(fit(rows, 3, missing=how))
    counts = np.nan_to_num(rows, nan=-999).astype(np.int16)
    for n, part in enumerate(np.array_split(counts, 3)):
        np.save(tmp_path / f"{n}.npy", part)
    pd.DataFrame(rows, columns=list("abcdef")).to_csv(csv := tmp_path / "rows.csv", index=False)
    for data in (counts, tmp_path / "*.npy", csv, scipy.sparse.csr_array(counts)):
        assert bits(fit(data, 3, missing=how, nodata=-999))[:2] == expected[:2]
    assert bits(fit(np.ma.masked_equal(counts, -999), 3, missing=how)) == expected


def test_means_are_weighted_and_leave_out_a_feature_with_none():
    rows, weights = cloudy(), np.random.default_rng(1).integers(4, size=600) / 4
    wider = np.insert(rows, 2, np.nan, axis=1)
    model = fit(wider, 3, np.where(np.isnan(rows).all(1), np.nan, weights), 70, missing="mean")
    expected = fit(with_means(rows, weights), 3, weights, missing="skip")
    assert np.array_equal(model.labels_, expected.labels_)
    np.testing.assert_array_equal(
        model.cluster_centers_, np.insert(expected.cluster_centers_, 2, np.nan, axis=1)
    )
    rows[300, 1] = np.inf
    with pytest.raises(InputError, match=r"Row 300 .* infinity"):
        fit(rows, 3, missing="mean")


def test_each_variable_is_a_series_of_its_own():
    first, second = cloudy(), cloudy(seed=1)
    data = xr.Dataset({"a": cube(first), "b": cube(second), "c": cube(first)[0].drop_vars("time")})
    rows = np.c_[interpolated(first, DAYS), interpolated(second, DAYS), first[:, 0]]
    same(fit(data, 3, missing="interpolate", feature_dim="time", columns=["a", "b", "c"]), rows)


def test_dates_of_another_calendar():
    rows, units = cloudy(), {"units": "days since 2024-01-20", "calendar": "360_day"}
    data = cube(rows, xr.Variable("time", DAYS, units))
    same(fit(data, 3, missing="interpolate", feature_dim="time"), interpolated(rows, DAYS))


@pytest.mark.parametrize("how", ["interpolate", "mean"])
def test_predict_fills_as_the_fit_did(how, tmp_path):
    rows, new = cloudy(), cloudy(seed=2) + 5
    packing = {"ndvi": {"dtype": "i2", "_FillValue": -999}}
    for name, values in (("old", rows), ("new", new)):
        (tmp_path / name).mkdir()
        for n, part in enumerate((slice(2), slice(2, 6))):
            cube(values)[part].to_netcdf(tmp_path / name / f"{n}.nc", encoding=packing)
    result, labels = tmp_path / "fit.zarr", tmp_path / "new.zarr"
    dkm("fit", tmp_path / "old", "--feature-dim", "time", "--missing", how, "-k", 3, "-o", result)
    summary = summary_of("predict", result, tmp_path / "new", "-o", labels)

    model = load_model(result)
    ready = interpolated(new, DAYS)
    if how == "mean":
        ready = np.where(np.isnan(new) & ~np.isnan(ready), np.nanmean(rows, axis=0), new)
    distances = np.linalg.norm(ready[:, None] - model.cluster_centers_, axis=2)
    expected = np.where(np.isnan(ready[:, 0]), -1, distances.argmin(axis=1))
    assert xr.open_zarr(labels).labels.values.ravel().tolist() == expected.tolist()
    assert summary["n_filled"] == np.isnan(new[expected >= 0]).sum()
    np.testing.assert_allclose(pickle.loads(pickle.dumps(model)).transform(new), distances)


def test_another_year_is_interpolated_by_its_own_dates():
    rows, days = cloudy(), np.array([0, 30, 31, 32, 33, 90])
    model = fit(cube(rows), 3, missing="interpolate", feature_dim="time", match="position")
    later = cube(rows, pd.Timestamp("2025-01-01") + pd.to_timedelta(days, "D"))
    expected = model.transform(interpolated(rows, days))
    np.testing.assert_allclose(model.transform(later).reshape(-1, 3), expected)


def test_given_centres_interpolate_but_have_no_means():
    rows = cloudy()
    ready = interpolated(rows, np.arange(6))
    model = KMeans.from_centers(ready[:3], missing="interpolate")
    expected = KMeans.from_centers(ready[:3], missing="skip").predict(ready)
    assert np.array_equal(model.predict(rows), expected)
    with pytest.raises(InputError, match="no means"):
        model.set_params(missing="mean").predict(rows)


@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_the_features_to_blame_are_named(dtype, tmp_path):
    rows = np.ones((100, 3)) + np.arange(100)[:, None] % 7
    rows[:70, 1] = rows[60:80, 2] = -9
    np.save(path := tmp_path / "rows.npy", rows.astype(dtype))
    words = "fit", path, "--nodata", -9, "-o", tmp_path / "out.zarr", "-k"
    cause = "feature 1 (70.0%), feature 2 (20.0%). Fill gaps with --missing interpolate or --mis"
    assert cause in refusal(*words, 2, "--max-skipped", "1%")
    assert cause in refusal(*words, 30)
    with dask.config.set({"dkm.block-rows": 9}):
        assert cause in dkm(*words, 2)[0]
    advice = cause.replace(" or --mis", ", or fit the model again with --missing mean")
    assert advice in dkm("predict", tmp_path / "out.zarr", path, "-o", tmp_path / "new.zarr")[0]
    with pytest.raises(InputError, match=r"All 20 rows .* 'c' \(100.0%\), 'b' \(50.0%\)"):
        fit(pd.DataFrame(rows[60:80], columns=list("abc")), 2, nodata=-9)


@pytest.mark.parametrize("how", ["interpolate", "mean"])
def test_rows_that_do_not_fit_are_read_once(how, tmp_path):
    rows = cloudy(60_000, 24)
    np.save(tmp_path / "rows.npy", rows)
    model = fit(tmp_path / "rows.npy", 3, missing=how, memory="1MB", block_rows=5000)
    summary = model.result_.summary
    assert summary["store_reads"] == 1 and summary["scratch_reads"] > 0
    assert bits(model) == bits(fit(filled(rows, how, np.arange(24)), 3, missing="skip"))


@pytest.mark.parametrize("how", ["interpolate", "mean"])
def test_on_a_cluster(how, cluster):
    from distributed import Client

    data, options = cube(cloudy()).chunk(y=4), {"missing": how, "feature_dim": "time"}
    expected = fit(data, 3, **options)
    with Client(cluster):
        model = fit(data, 3, block_rows=80, **options)
        assert bits(model) == bits(expected)
    assert model.result_.summary["notes"] == expected.result_.summary["notes"]


def test_a_conversion_keeps_what_is_known_of_a_row(tmp_path):
    rows = cloudy()
    np.save(tmp_path / "rows.npy", np.nan_to_num(rows, nan=-999))
    dkm("convert", tmp_path / "rows.npy", "--nodata", -999, "-o", tmp_path / "rows.zarr")
    np.testing.assert_array_equal(xr.open_zarr(tmp_path / "rows.zarr").X, rows)
