"""Fields as rows: a fit is that of the flattened cells, and its centres lie on their grid."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from command_line import dkm, refusal, summary_of
from fitting import bits, blobs, fit

from dkm import KMeans, load_model
from dkm.errors import InputError

LAND = np.add.outer(np.arange(5), np.arange(7)) < 3
GRID = {"lat": np.linspace(70, 30, 5), "lon": np.linspace(-60, 30, 7)}


def fields(seed=0):
    values = np.where(LAND, np.nan, np.round(10 * blobs(120, 35, 3, seed)).reshape(-1, 5, 7))
    coordinates = {"time": pd.date_range("2001-01-01", periods=120), **GRID}
    return xr.DataArray(values, coordinates, name="sst")


def check(model, data, **options):
    flat = data.values.reshape(len(data), -1)
    used = ~np.isnan(flat).all(axis=0)
    expected = fit(flat[:, used], model.n_clusters, **options)
    assert np.array_equal(model.labels_, expected.labels_)
    assert np.array_equal(model.cluster_centers_[:, used], expected.cluster_centers_)
    assert np.isnan(model.cluster_centers_[:, ~used]).all()


@pytest.mark.parametrize("options", [{}, {"scale": "standardize"}, {"metric": "correlation"}])
def test_a_fit_is_that_of_the_known_cells_in_any_layout(options):
    data = fields()
    model = fit(data, 3, feature_dim="lat,lon", **options)
    check(model, data, **options)
    turned = data.transpose("lon", "time", "lat").chunk(lon=3, time=25, lat=2)
    assert bits(fit(turned, 3, feature_dim=["lat", "lon"], block_rows=25, **options)) == bits(model)
    assert bits(fit(data.values, 3, feature_dim="-2,-1", **options)) == bits(model)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Packed NetCDF files, a month each, and a result of them."""
    folder = tmp_path_factory.mktemp("fields")
    (folder / "months").mkdir()
    for month, part in fields().groupby("time.month"):
        packing = {"sst": {"dtype": "i2", "_FillValue": -999}}
        part.to_netcdf(folder / "months" / f"{month}.nc", encoding=packing)
    words = "fit", folder / "months", "--feature-dim", "lat,lon", "-k", 3, "-o", folder / "fit.zarr"
    dkm(*words, "--centers", folder / "centers.csv", "--grouped", folder / "grouped")
    return folder


def test_the_result_has_maps(folder):
    data, result = fields(), xr.open_zarr(folder / "fit.zarr").load()
    groups = data.groupby(result.labels)
    for name, expected in (("centers", groups.mean()), ("spread", groups.std())):
        xr.testing.assert_allclose(
            result[name], expected.drop_vars("labels").rename(labels="cluster")
        )
    assert result.summary["n_always_missing"] == LAND.sum()
    check(load_model(folder / "fit.zarr"), data)
    grouped = pd.read_parquet(folder / "grouped").sort_values("time")
    np.testing.assert_array_equal(np.stack(grouped.features), data.values.reshape(120, -1))


def test_predict_finds_the_cells_by_their_coordinates(folder, tmp_path):
    model, data = load_model(folder / "fit.zarr"), fields(seed=1)
    costs = np.nansum((data.values.reshape(120, 1, -1) - model.cluster_centers_) ** 2, axis=2)
    expected = costs.argmin(axis=1)
    wider = data.fillna(0).reindex(lat=np.arange(10.0, 90, 10)).transpose("lon", "lat", "time")
    wider.to_netcdf(tmp_path / "wider.nc")
    for n, words in enumerate(
        [(folder / "fit.zarr",), (folder / "centers.csv", "--feature-dim=lat,lon")]
    ):
        dkm("predict", words[0], tmp_path / "wider.nc", *words[1:], "-o", tmp_path / f"{n}.zarr")
        assert np.array_equal(xr.open_zarr(tmp_path / f"{n}.zarr").labels, expected)
    assert np.array_equal(model.predict(data.values.reshape(120, -1)), expected)
    assert model.predict(data[5]).tolist() == [expected[5]]
    centers = xr.open_zarr(folder / "fit.zarr").centers
    given = KMeans.from_centers(centers, feature_dim="lat,lon")
    assert np.array_equal(given.predict(wider), expected)
    with pytest.raises(InputError, match="has no feature 'lat=70"):
        model.predict(data[:, 1:])


def test_a_model_keeps_its_grid_when_saved_pickled_or_refitted(folder, tmp_path):
    data, stored = fields(), xr.open_zarr(folder / "fit.zarr")
    loaded = load_model(folder / "fit.zarr")
    refitted = fit(data, 3, feature_dim="lat,lon", init=stored.centers)
    for n, model in enumerate((loaded, pickle.loads(pickle.dumps(loaded)), refitted)):
        model.save(tmp_path / f"{n}.zarr")
        xr.testing.assert_identical(xr.open_zarr(tmp_path / f"{n}.zarr").centers, stored.centers)
    words = "fit", folder / "months", "--feature-dim", "lat,lon", "--init", folder / "fit.zarr"
    assert summary_of(*words, "-k", 3, "-o", tmp_path / "again.zarr")["drift"]["max"] == 0
    assert np.isnan(loaded.partial_fit(data).cluster_centers_).sum() == 3 * LAND.sum()


def test_variables_in_a_sweep(tmp_path):
    data = xr.Dataset({"sst": fields(), "slp": fields().fillna(1)})
    data.chunk(time=-1, lat=2, lon=3).to_zarr(tmp_path / "in.zarr", consolidated=False)
    words = "--columns", "sst,slp", "--feature-dim", "lat,lon", "--memory", "100kB", "-k", "2:4"
    assert (
        summary_of("sweep", tmp_path / "in.zarr", *words, "-o", tmp_path / "o.zarr")["best_k"] == 3
    )
    centers = xr.open_zarr(tmp_path / "o.zarr", group="k2").centers
    assert centers.sizes == {"cluster": 2, "variable": 2, "lat": 5, "lon": 7}
    assert centers["variable"].values.tolist() == ["sst", "slp"]
    check(load_model(tmp_path / "o.zarr", 2), data.to_dataarray().transpose("time", ...))


def test_cells_that_are_sometimes_missing(tmp_path):
    data = fields()
    data[3, 4, 4] = data[9] = np.nan
    for how in ("skip", "mean"):
        model = fit(data, 3, feature_dim="lat,lon", missing=how)
        check(model, data, missing=how)
        assert np.flatnonzero(model.labels_ < 0).tolist() == ([3, 9] if how == "skip" else [9])
    data.to_netcdf(path := tmp_path / "in.nc")
    words = "fit", path, "-k", 3, "-o", tmp_path / "out.zarr", "--feature-dim"
    assert "one feature dimension" in refusal(*words, "lat,lon", "--missing", "interpolate")
    assert "has no axis 'long'" in refusal(*words, "lat,long")
    assert "'lat' more than once" in refusal(*words, "lat,1")


def test_a_conversion_is_still_of_fields(folder, tmp_path):
    dkm("convert", folder / "months", "--feature-dim", "lat,lon", "-o", tmp_path / "in.zarr")
    dkm("fit", tmp_path / "in.zarr", "-k", 3, "-o", tmp_path / "out.zarr")
    results = (xr.open_zarr(path).centers for path in (tmp_path / "out.zarr", folder / "fit.zarr"))
    xr.testing.assert_identical(*results)


def test_gaps_scaling_and_components_on_a_cluster(cluster, tmp_path):
    from distributed import Client

    data, options = fields(), {"missing": "mean", "scale": "standardize", "pca": 4}
    data.values[np.random.default_rng(0).random(data.shape) < 0.1] = np.nan
    model = fit(data, 3, feature_dim="lat,lon", **options)
    check(model, data.fillna(data.mean("time")), **options)
    data.chunk(time=10, lat=2).to_zarr(tmp_path / "in.zarr", consolidated=False)
    with Client(cluster):
        for given in (tmp_path / "in.zarr", data.chunk(time=30, lon=4)):
            again = fit(given, 3, feature_dim="lat,lon", block_rows=10, **options)
            assert bits(again) == bits(model)
            assert again.result_.summary["store_reads"] <= 3


def test_predict_records_that_the_model_filled_gaps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fields().to_netcdf("sst.nc")
    dkm("fit", "sst.nc", "--feature-dim", "lat,lon", "--missing", "mean", "-k", 3, "-o", "fit")
    dkm("predict", "fit", "sst.nc", "-o", "new")
    assert xr.open_zarr("new").attrs["settings"]["missing"] == "mean"


@pytest.mark.slow
def test_a_global_grid_of_quarter_degrees_fits_and_a_finer_one_is_refused():
    values = np.broadcast_to(np.uint8([0, 9, 1])[:, None, None], (3, 721, 1440))
    model = KMeans(2, init="forgy", feature_dim=[1, 2], random_state=0).fit(values)
    assert sorted(model.cluster_centers_[:, -1]) == [0.5, 9]
    with pytest.raises(InputError, match="1,048,576"):
        model.fit(np.broadcast_to(np.uint8(0), (3, 1801, 3600)))


def test_cells_match_whatever_the_type_of_their_coordinates():
    data = fields().assign_coords(lat=np.float32(GRID["lat"] + 0.1))
    other = data.assign_coords(lat=data.lat.astype(float), lon=data.lon.astype(int))[:, ::-1]
    for hold in (lambda x: x, lambda x: xr.Dataset({"a": x, "b": -x})):
        model = fit(hold(data), 3, feature_dim="lat,lon")
        assert np.array_equal(model.predict(hold(other)), model.labels_)
        with pytest.raises(InputError, match="no feature"):
            model.predict(hold(other.assign_coords(lat=other.lat + 0.001)))


def test_the_maps_of_several_variables_serve_as_centres(tmp_path):
    data = xr.Dataset({"a": fields(), "b": fields(1)})
    model = fit(data, 3, feature_dim="lat,lon", tol=0)
    model.save(tmp_path / "m.zarr")
    centers = xr.open_zarr(tmp_path / "m.zarr").centers.load()
    given = KMeans.from_centers(centers).set_params(feature_dim="lat,lon")
    assert np.array_equal(given.predict(data), model.labels_)
    again = KMeans(3, init=centers, feature_dim="lat,lon").fit(data[["b", "a"]])
    assert np.array_equal(again.labels_, model.labels_)


def test_weights_on_a_grid_go_by_their_coordinates():
    data = fields().fillna(0)
    expected = fit(data, 3, feature_dim="time").fit(
        data, sample_weight=GRID["lat"].repeat(7).reshape(5, 7)
    )
    for weights in (data.lat, data.lat[::-1], (data.lon * 0 + data.lat).sortby("lat")):
        model = fit(data, 3, feature_dim="time").fit(data, sample_weight=weights)
        assert bits(model) == bits(expected)


def test_predict_advises_only_what_a_model_allows(folder, tmp_path):
    data = fields()
    data[:, 4, 4] = np.nan
    data.to_netcdf(tmp_path / "new.nc")
    words = "predict", folder / "fit.zarr", tmp_path / "new.nc", "-o", tmp_path / "new.zarr"
    assert "Fit the model again with --missing mean" in refusal(*words, "--max-skipped", 1)
    assert "Fit the model again with --missing mean" in summary_of(*words)["notes"][-1]
