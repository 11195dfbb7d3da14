"""One rule matches features in `predict`, `init` and `partial_fit`."""

import anndata
import numpy as np
import pandas as pd
import pytest
import rioxarray
import xarray as xr
from georeferenced import write_tiff

from dkm import KMeans
from dkm.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PendingDeprecationWarning")

IMAGE = np.random.default_rng(0).normal(size=(3, 12, 10))
ROWS = IMAGE.reshape(3, -1).T


def fit(data, **options):
    return KMeans(4, **{"init": "forgy", "random_state": 0, **options}).fit(data)


def assert_same_labels(model, data):
    assert np.array_equal(np.ravel(model.predict(data)), np.ravel(model.labels_))


@pytest.fixture
def scene(tmp_path):
    with write_tiff(tmp_path / "scene.tif", IMAGE) as file:
        file.descriptions = ("red", "green", "blue")
    return tmp_path / "scene.tif"


def test_repeated_band_numbers_match_by_position(tmp_path):
    write_tiff(tmp_path / "all.tif", IMAGE).close()
    joined = xr.DataArray(IMAGE, {"band": [1, 1, 1]}, ("band", "y", "x"))
    model = fit(joined)
    for data in (tmp_path / "all.tif", joined, pd.DataFrame(ROWS, columns=list("123"))):
        assert_same_labels(model, data)
    assert_same_labels(fit(tmp_path / "all.tif"), joined)


def test_other_repeated_names_match_only_in_the_same_order():
    cells = anndata.AnnData(ROWS, var=pd.DataFrame(index=list("aab")))
    model = fit(cells)
    assert_same_labels(model, cells)
    with pytest.raises(InputError, match="more than one feature is called 'a'"):
        model.predict(anndata.AnnData(ROWS, var=pd.DataFrame(index=list("bac"))))


def test_band_numbers_are_no_positions_in_an_array(tmp_path):
    write_tiff(tmp_path / "all.tif", IMAGE).close()
    with pytest.raises(InputError, match="4 features"):
        fit(tmp_path / "all.tif").predict(np.ones((5, 4)))


def test_stacked_features_match_by_coordinate():
    coordinates = {"lat": [10.0, 20.0, 30.0], "lon": np.arange(10)}
    field = xr.DataArray(IMAGE, coordinates, ("lat", "time", "lon"))
    model = fit(field.stack(cell=("lat", "lon")))
    assert_same_labels(model, field[::-1].stack(cell=("lat", "lon")))
    assert_same_labels(model, field.stack(cell=("lon", "lat")).reset_index("cell"))
    plain = fit(field.stack(cell=("lat", "lon")).reset_index("cell"))
    assert_same_labels(plain, field.stack(cell=("lon", "lat")).reset_index("cell"))
    assert_same_labels(plain, field[::-1].stack(cell=("lat", "lon")))
    with pytest.raises(InputError, match=r"no feature 'lat=10\.0 lon=0'"):
        model.predict(field.assign_coords(lat=[20.0, 30.0, 40.0]).stack(cell=("lat", "lon")))


def test_selected_bands_keep_their_descriptions(scene):
    image = rioxarray.open_rasterio(scene)
    backwards = image.sel(band=[3, 2, 1])
    model = fit(image)
    assert_same_labels(model, backwards)
    assert_same_labels(model, backwards.assign_attrs(long_name=("blue", "green", "red")))
    subset = fit(image.sel(band=[3, 1]))
    assert subset.feature_names_in_.tolist() == ["blue", "red"]
    assert_same_labels(subset, scene)


def test_bands_that_have_lost_their_numbers_are_not_misnamed(scene):
    backwards = rioxarray.open_rasterio(scene).sel(band=[3, 2, 1]).drop_vars("band")
    assert not hasattr(fit(backwards), "feature_names_in_")
    model = fit(scene)
    for image in (backwards, backwards * 1):
        with pytest.raises(InputError, match="lost its band coordinate"):
            model.predict(image)
    assert_same_labels(model, backwards.assign_attrs(long_name=("blue", "green", "red")))


def test_pixels_as_init(scene):
    start = rioxarray.open_rasterio(scene).sel(band=[3, 1, 2]).isel(y=0, x=slice(4)).T
    found, expected = (fit(scene, init=init).cluster_centers_ for init in (start, ROWS[:4]))
    assert np.array_equal(found, expected)


def test_init_and_partial_fit_match_by_name(tmp_path):
    frame = pd.DataFrame(ROWS, columns=list("abc"))
    expected = fit(frame, init=ROWS[:4], max_iter=1)
    start = frame[:4][list("cab")]
    labelled = xr.DataArray(start, dims=("cluster", "feature"))
    fit(start, init=start).save(tmp_path / "earlier.zarr")
    for init in (start, labelled, labelled.T, pd.DataFrame(ROWS[:4]), tmp_path / "earlier.zarr"):
        found = fit(frame, init=init, max_iter=1)
        assert np.array_equal(found.cluster_centers_, expected.cluster_centers_)
    for wrong in (start.rename(columns={"a": "z"}), start.assign(z=1.0)):
        with pytest.raises(InputError, match="same features"):
            fit(frame, init=wrong)
    one = KMeans(4, init=ROWS[:4]).partial_fit(frame).partial_fit(frame)
    other = KMeans(4, init=start).partial_fit(frame).partial_fit(frame[list("bca")])
    assert np.array_equal(one.cluster_centers_, other.cluster_centers_)


@pytest.mark.parametrize("variables", ["", "a", "ab"])
def test_other_dates_are_named_as_the_cause(variables):
    def series(start):
        cube = xr.DataArray(IMAGE, {"time": pd.date_range(start, periods=3)}, ("time", "y", "x"))
        return xr.Dataset(dict.fromkeys(variables, cube)) if variables else cube

    model = fit(series("2020"), feature_dim="time")
    assert_same_labels(model, series("2020").isel(time=[2, 0, 1]))
    with pytest.raises(InputError, match=r"dates differ.*2020-01-01.*2021-01-01"):
        model.predict(series("2021"))


def test_no_other_dimension_stands_in_for_the_dates():
    square = xr.DataArray(ROWS[:3], {"time": pd.date_range("2020", periods=3)}, ("time", "place"))
    model = KMeans(2, feature_dim="time", random_state=0).fit(square)
    with pytest.raises(InputError, match="dates differ"):
        model.predict(square.assign_coords(time=pd.date_range("2021", periods=3)))
