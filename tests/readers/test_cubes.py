import dask.array as da
import numpy as np
import pandas as pd
import pytest
import rioxarray
import xarray as xr
import zarr
from georeferenced import as_labels, write_tiff
from hypothesis import given, settings
from hypothesis import strategies as st
from reading import assert_reads, read_all

from dkm.errors import InputError
from dkm.readers import open_source
from dkm.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")

DIMS = ("time", "y", "x")


@pytest.fixture
def dataset():
    values = np.random.default_rng(0).uniform(1, 50, size=(3, 3, 6, 7))
    values[0, 0, 1, 2] = values[1, 2, 4, 4] = np.nan
    data = xr.Dataset(
        {name: (DIMS, layer) for name, layer in zip(("red", "nir", "blue"), values, strict=True)},
        {
            "time": pd.date_range("2020-01-01", periods=3),
            "y": np.arange(6.0)[::-1],
            "x": np.arange(7.0),
            "area": (("y", "x"), np.arange(42.0).reshape(6, 7)),
        },
    ).rio.write_crs(32633)
    data.red.encoding.update(dtype="i2", scale_factor=0.01, add_offset=3.0, _FillValue=-9999)
    data.nir.encoding.update(dtype="u2", scale_factor=np.float32(0.1), _FillValue=0)
    data.blue.encoding.update(dtype="f4", _FillValue=-1.0)
    return data


def rows_of(data, names):
    return data[list(names)].to_dataarray().transpose(*DIMS, "variable").values


@pytest.mark.parametrize("kind", ["zarr2", "zarr3", "netcdf", "netcdf3"])
def test_packed_variables_read_as_xarray_reads_them(dataset, tmp_path, kind):
    path = tmp_path / ("cube.nc" if "netcdf" in kind else "cube.zarr")
    if kind == "netcdf3":
        dataset.nir.encoding.update(dtype="i1", _Unsigned="true", scale_factor=0.2, _FillValue=-1)
        dataset.to_netcdf(path, format="NETCDF3_64BIT")
    elif kind == "netcdf":
        dataset.to_netcdf(path, encoding={"blue": {"chunksizes": (1, 4, 4), "zlib": True}})
    else:
        dataset.nir.encoding["scale_factor"] = 0.1
        dataset.chunk(time=1, y=4).to_zarr(path, zarr_format=int(kind[-1]))
    settings = Settings(columns=("nir", "red", "blue"))
    decoded = xr.open_dataset(path)
    opened = [xr.open_dataset(path), xr.open_dataset(path, chunks={}, mask_and_scale=False)]
    for data in (path, *opened):
        source = open_source(data, settings)
        assert source.declares_nodata
        assert_reads(source, rows_of(decoded, settings.columns))
        labels = as_labels(source)
        assert labels.rio.crs == dataset.rio.crs
        xr.testing.assert_equal(labels.coords.to_dataset(), dataset.coords.to_dataset())


def test_variables_are_matched_by_name_and_by_dimension(dataset):
    dataset["nir"] = dataset.nir.transpose("x", "time", "y")
    dataset["height"] = dataset.area * 2
    source = open_source(dataset, Settings(weights="area"), features=("height", "red", "nir"))
    assert source.description.left_out == ("blue",)
    weights = dataset.area.broadcast_like(dataset.red).transpose(*DIMS)
    assert_reads(source, rows_of(dataset, ["height", "red", "nir"]), weights)
    with pytest.raises(InputError, match="no variable 'green', 'swir'"):
        open_source(dataset, features=("green", "red", "swir"))
    with pytest.raises(InputError, match=r"differ in their dimensions.*height \(y: 6, x: 7\)"):
        open_source(dataset)


def test_time_as_the_feature_axis(dataset, tmp_path):
    with pytest.raises(InputError, match=r"time \(length 3\), y \(length 6\), x \(length 7\)"):
        open_source(dataset.red)
    source = open_source(dataset.red, Settings(feature_dim="time"))
    assert source.feature_names == ("2020-01-01", "2020-01-02", "2020-01-03")
    expected = dataset.red.transpose("y", "x", "time")
    assert_reads(source, expected)
    dataset.drop_encoding().isel(time=[2, 0, 1]).to_zarr(tmp_path / "c.zarr")
    again = open_source(
        tmp_path / "c.zarr/red", Settings(feature_dim=0), features=source.feature_names
    )
    assert_reads(again, expected)
    assert set(again.description.coordinates) >= {"x", "y", "area"}

    settings = Settings(feature_dim="time", columns=("red", "nir"))
    both = open_source(dataset, settings)
    expected = np.concatenate([dataset.red, dataset.nir]).transpose(1, 2, 0)
    assert both.feature_names[3] == "nir:2020-01-01"
    assert_reads(both, expected)
    assert_reads(open_source(tmp_path / "c.zarr", settings, features=both.feature_names), expected)


def test_one_variable_is_one_feature(dataset):
    assert_reads(open_source(dataset, Settings(columns=("red",))), rows_of(dataset, ["red"]))


def test_stacked_rows_keep_their_levels(dataset):
    table = dataset.to_dataarray().stack(cell=DIMS)
    source = open_source(table)
    assert_reads(source, table.T)
    np.testing.assert_array_equal(as_labels(source).time, table.time)


def test_irregular_dask_chunks_give_a_regular_grid():
    cube = np.arange(2 * 9 * 8.0).reshape(2, 9, 8)
    source = open_source(da.from_array(cube, ((1, 1), (2, 4, 3), (5, 3))), Settings(feature_dim=0))
    assert source.chunks == ((4, 4, 1), (5, 3))
    assert_reads(source, cube.transpose(1, 2, 0))


@pytest.mark.parametrize(
    ("dtype", "nodata", "hit"), [("f4", -3.4e38, True), ("u1", 7, True), ("u1", -249, False)]
)
def test_nodata_is_compared_in_the_stored_type(dtype, nodata, hit):
    array = np.ones((4, 2), dtype)
    array[1, 0] = np.array(nodata).astype(dtype)
    rows, _ = read_all(open_source(array, Settings(nodata=nodata)))
    assert np.isnan(rows).any(axis=1).tolist() == [False, hit, False, False]


def test_geotiff(tmp_path):
    image = np.random.default_rng(0).integers(0, 30, (3, 40, 50), np.uint16)
    path = tmp_path / "scene.TIF"
    with write_tiff(path, image, nodata=0, tiled=True, blockxsize=16, blockysize=16) as file:
        file.scales, file.offsets = (0.5, 2, 1), (1, 0, -3)
        file.descriptions = ("red", "green", "blue")
    expected = np.where(image == 0, np.nan, image).transpose(1, 2, 0) * (0.5, 2, 1) + (1, 0, -3)
    source = open_source(path)
    assert (source.feature_names, source.chunks[0]) == (("red", "green", "blue"), (16, 16, 8))
    assert_reads(source, expected)
    for columns in (("blue", "red"), ("3", "1")):
        assert_reads(open_source(path, Settings(columns=columns)), expected[..., [2, 0]])
    labels, original = as_labels(source), rioxarray.open_rasterio(path)
    assert (labels.rio.crs, labels.rio.transform()) == (original.rio.crs, original.rio.transform())


def test_a_geotiff_mask_and_damage(tmp_path):
    image = np.random.default_rng(0).integers(0, 255, (3, 200, 50), np.uint8)
    path = tmp_path / "scene.tif"
    with write_tiff(path, image) as file:
        file.write_mask(image[0] > 9)
    assert_reads(open_source(path), np.where(image[0] > 9, image, np.nan).transpose(1, 2, 0))
    write_tiff(path, image).close()
    path.write_bytes(path.read_bytes()[:20_000])
    with pytest.raises(InputError, match="Cannot read"):
        read_all(open_source(path))


def test_ome_zarr(tmp_path):
    image = np.arange(2 * 4 * 6).reshape(2, 4, 6)
    axes = [{"name": "stain", "type": "channel"}, {"name": "y"}, {"name": "x"}]
    levels = [
        {"path": f"s{n}", "coordinateTransformations": [{"type": "scale", "scale": [1, n, n]}]}
        for n in (1, 2)
    ]
    omero = {"channels": [{"label": "DAPI"}, {"label": "GFP"}]}
    attributes = {"ome": {"multiscales": [{"axes": axes, "datasets": levels}], "omero": omero}}
    group = zarr.create_group(tmp_path, attributes=attributes)
    group["s1"], group["s2"] = image, image[:, ::2, ::2]
    source = open_source(tmp_path)
    assert source.feature_names == ("DAPI", "GFP")
    assert_reads(source, image.transpose(1, 2, 0))
    assert as_labels(open_source(tmp_path / "s2")).x.values.tolist() == [0, 2, 4]


@pytest.mark.parametrize("chunks", [(1, 120, 100), (2, 70, 100)])
def test_chunks_of_whole_bands_are_staged_when_rows_do_not_fit(tmp_path, chunks):
    cube = np.random.default_rng(0).normal(size=(16, 120, 100))
    zarr.create_array(
        tmp_path / "c.zarr", data=cube, chunks=chunks, dimension_names=["band", *"yx"]
    )
    assert open_source(tmp_path / "c.zarr").chunks[1] == (100,)
    settings = Settings(memory=2**20, columns=tuple(map(str, [9, *range(8)])))
    with open_source(tmp_path / "c.zarr", settings, temporary=tmp_path / "scratch") as source:
        assert source.chunks is None
        assert_reads(source, cube[[9, *range(8)]].transpose(1, 2, 0))
    assert not list((tmp_path / "scratch").iterdir())


@settings(max_examples=30)
@given(st.integers(1, 40), st.sampled_from([(3, 5), (70, 900)]), st.randoms())
def test_any_number_of_bands_in_any_order(count, shape, random):
    cube = np.random.default_rng(0).integers(0, 1000, (count, *shape))
    order = random.sample(range(count), random.randint(1, count))
    array = da.from_array(cube, (random.randint(1, count), -1, -1), name=False)
    source = open_source(array, Settings(feature_dim=0, columns=tuple(map(str, order))))
    rows = source.read(tuple(slice(0, size) for size in shape)).rows
    assert np.array_equal(rows, cube[order].reshape(len(order), -1).T)
