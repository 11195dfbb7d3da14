"""Missing and packed values in rasters and cubes, against GDAL and netCDF4."""

import netCDF4
import numpy as np
import pandas as pd
import pytest
import rasterio
import rasterio.shutil
import rioxarray
import xarray as xr
import zarr
from command_line import dkm, summary_of
from fsspec.implementations.memory import MemoryFileSystem
from georeferenced import as_labels, write_tiff
from PIL import Image
from rasterio.enums import ColorInterp
from reading import assert_reads

from dkm import load_model
from dkm.errors import InputError
from dkm.readers import open_source
from dkm.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PendingDeprecationWarning")

IMAGE = np.random.default_rng(0).integers(0, 9, (3, 12, 10), np.uint8)
MASK = np.random.default_rng(1).random((12, 10)) > 0.2
NONE = Settings(nodata="none")


def pixels(image, valid=True):
    return np.where(valid, image, np.nan).transpose(1, 2, 0)


@pytest.mark.parametrize(
    ("nodata", "stored"), [(-3.40282e38, np.finfo("f4").min), (-9999, np.float32(-9999.001))]
)
@pytest.mark.parametrize("has_mask", [False, True])
def test_rounded_nodata(tmp_path, nodata, stored, has_mask):
    image = np.where(IMAGE == 0, stored, IMAGE).astype("f4")
    with write_tiff(tmp_path / "a.tif", image, nodata=nodata) as file:
        assert np.array_equal(file.read_masks() > 0, IMAGE > 0)
        if has_mask:
            file.write_mask(MASK)
    valid = (IMAGE > 0) & (MASK if has_mask else True)
    assert_reads(open_source(tmp_path / "a.tif"), pixels(IMAGE, valid))


@pytest.mark.parametrize("suffix", ["msk", "MSK"])
def test_a_mask_beside_a_remote_file_and_nodata(tmp_path, suffix):
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False),
        write_tiff(tmp_path / "a.tif", IMAGE, nodata=0) as file,
    ):
        file.write_mask(MASK)
    for name in ("a.tif", f"a.tif.{suffix}"):
        MemoryFileSystem().put_file(tmp_path / name.lower(), f"/{suffix}/{name}")
    for path in (tmp_path / "a.tif", f"memory://{suffix}/a.tif"):
        assert_reads(open_source(path), pixels(IMAGE, (IMAGE > 0) & MASK))
        assert_reads(open_source(path, NONE), pixels(IMAGE, MASK))
    assert "value 0 marks missing" in open_source(tmp_path / "a.tif").notes()[0]


@pytest.mark.parametrize("last", ["Byte", "Float32"])
def test_a_vrt_with_nodata_for_each_band(tmp_path, last):
    write_tiff(tmp_path / "a.tif", IMAGE).close()
    bands = "".join(
        f'<VRTRasterBand dataType="{kind}" band="{n}"><NoDataValue>{n}</NoDataValue><SimpleSource>'
        f"<SourceFilename>{tmp_path}/a.tif</SourceFilename><SourceBand>{n}</SourceBand>"
        "</SimpleSource></VRTRasterBand>"
        for n, kind in enumerate(["Byte", "Byte", last], 1)
    )
    path = tmp_path / "a.vrt"
    path.write_text(f'<VRTDataset rasterXSize="10" rasterYSize="12">{bands}</VRTDataset>')
    assert_reads(open_source(path), pixels(IMAGE, np.reshape([1, 2, 3], (3, 1, 1)) != IMAGE))


@pytest.mark.parametrize("how", [{}, {"masked": True}, {"chunks": {"y": 5}}, {"cache": True}])
@pytest.mark.parametrize("has_alpha", [False, True])
def test_a_rioxarray_object_has_its_files_mask(tmp_path, how, has_alpha):
    stored = np.concatenate([IMAGE, 255 * MASK[None]]).astype("u1") if has_alpha else IMAGE
    with write_tiff(tmp_path / "a.tif", stored) as file:
        if has_alpha:
            file.colorinterp = [*file.colorinterp[:3], ColorInterp.alpha]
        else:
            file.write_mask(MASK)
    image = rioxarray.open_rasterio(tmp_path / "a.tif", **how)
    image = image.load() if "cache" in how else image
    expected = pixels(IMAGE, MASK)
    assert_reads(open_source(image), expected)
    part = image.sel(band=[3, 1]).isel(y=slice(None, None, -2), x=[7, 2, 3])
    assert_reads(open_source(part.T), expected[::-2, [7, 2, 3]][..., [2, 0]].transpose(1, 0, 2))
    if "masked" not in how:
        with pytest.raises(InputError, match="masked=True"):
            open_source(image.stack(pixel=("y", "x")))


def test_computed_integers_with_no_coordinates(tmp_path):
    xr.Dataset({"v": (("row", "band"), IMAGE[0].astype("i2"), {"nodata": 0})}).to_netcdf(
        tmp_path / "a.nc"
    )
    write_tiff(tmp_path / "a.tif", IMAGE.astype("i2"), nodata=0).close()
    image = rioxarray.open_rasterio(tmp_path / "a.tif")
    assert_reads(open_source((image - 3).drop_vars(image.coords)), pixels(IMAGE - 3.0))
    assert_reads(open_source(xr.load_dataset(tmp_path / "a.nc").v - 3), IMAGE[0] - 3.0)


@pytest.mark.parametrize("count", [3, 5])
def test_an_alpha_band_is_a_mask(tmp_path, count):
    bands = np.concatenate([IMAGE, IMAGE])[:count]
    image = np.concatenate([bands, 255 * MASK[None]]).astype("u1")
    with write_tiff(tmp_path / "a.tif", image) as file:
        file.colorinterp = [*file.colorinterp[:count], ColorInterp.alpha]
    source = open_source(tmp_path / "a.tif")
    assert source.description.left_out == (str(count + 1),)
    assert_reads(source, pixels(bands, MASK))
    named = open_source(tmp_path / "a.tif", Settings(columns=("1", str(count + 1))))
    assert_reads(named, pixels(image[[0, count]], MASK))


@pytest.mark.parametrize("units", ["days", "months"])
@pytest.mark.parametrize("levels", [(), (1,)])
def test_netcdf_times_and_the_geotiff_that_gdal_makes(tmp_path, units, levels):
    dims = ("time", *("level",) * len(levels), "lat", "lon")
    cube = xr.DataArray(IMAGE.reshape(3, *levels, 12, 10).astype("i2"), dims=dims, name="v")
    cube = cube.assign_coords({dim: -np.arange(size) * 1.0 for dim, size in cube.sizes.items()})
    cube.time.attrs["units"] = f"{units} since 2000-01-01"
    cube.lat.attrs["units"], cube.lon.attrs["units"] = "degrees_north", "degrees_east"
    cube.to_netcdf(tmp_path / "a.nc")
    rasterio.shutil.copy(tmp_path / "a.nc", tmp_path / "a.tif", driver="GTiff")
    assert_reads(open_source(tmp_path / "a.tif"), pixels(IMAGE))
    source = open_source(tmp_path / "a.nc", Settings(feature_dim="time"))
    assert_reads(source, pixels(IMAGE))
    assert source.feature_names[1] in ("1999-12-31", "-1 months since 2000-01-01")


def test_a_tiff_of_several_pages_is_refused(tmp_path):
    first, *others = map(Image.fromarray, IMAGE)
    first.save(tmp_path / "a.tif", save_all=True, append_images=others)
    with pytest.raises(InputError, match="has 3 pages"):
        open_source(tmp_path / "a.tif")


def test_computed_arrays_are_taken_as_they_are(tmp_path):
    with write_tiff(tmp_path / "a.tif", IMAGE.astype("i2"), nodata=0) as file:
        file.scales = (0.5,) * 3
    opened = rioxarray.open_rasterio(tmp_path / "a.tif")
    built = xr.DataArray(IMAGE, dims=opened.dims, attrs={"nodata": 0, "scale_factor": 0.5})
    for raw in (opened, opened.chunk().sel(band=[1, 2, 3]), built):
        assert_reads(open_source(raw), pixels(IMAGE / 2, IMAGE > 0))
        for computed in (raw > 4, raw * raw.scale_factor, (raw - 2.0) / (raw + 2.0)):
            assert_reads(open_source(computed), pixels(computed.values))
    assert_reads(open_source(opened - 3), pixels(IMAGE - 3.0))
    assert "ignored: nodata 0, scale_factor" in open_source(opened - 3).notes()[0]
    far = opened.where(opened > 0, -9999).assign_attrs(_FillValue=-9999)
    assert_reads(open_source(far.astype("f4")), pixels(IMAGE, IMAGE > 0))


@pytest.mark.parametrize("nodata", [0, -9999])
@pytest.mark.parametrize("coordinates", [{}, {"x": np.arange(10.0)}])
def test_nodata_from_zarr_holds_or_gets_a_warning(tmp_path, caplog, nodata, coordinates):
    values = np.where(IMAGE > 0, IMAGE.astype("i2"), nodata)
    cube = xr.DataArray(values, coordinates, ("band", "y", "x"), "v", {"nodata": nodata})
    cube.to_zarr(tmp_path / "a.zarr")
    lazy = xr.open_zarr(tmp_path / "a.zarr").v
    for same in (tmp_path / "a.zarr", lazy, lazy.compute(), lazy.persist(), lazy.copy().load()):
        assert_reads(open_source(same), pixels(IMAGE, IMAGE > 0))
    assert_reads(open_source(lazy.astype("f4"), Settings(nodata=nodata)), pixels(IMAGE, IMAGE > 0))
    assert_reads(open_source(lazy - 3, Settings(nodata="none")), pixels(values - 3.0))
    assert not caplog.text
    for computed in (lazy - 3, (lazy - 3).compute(), lazy.astype("i4"), lazy.astype("f4")):
        caplog.clear()
        open_source(computed)
        assert f"declares the nodata value {nodata}" in caplog.text


def test_the_fill_value_of_zarr_v2_is_named_and_can_be_ignored(tmp_path):
    path = tmp_path / "a.zarr"
    attributes = {"_ARRAY_DIMENSIONS": ["band", "y", "x"]}
    zarr.create_array(path, data=IMAGE, zarr_format=2, attributes=attributes)
    summary = summary_of("fit", path, "-k", 2, "-o", tmp_path / "skipped.zarr")
    assert summary["n_skipped"] == (IMAGE == 0).any(axis=0).sum()
    assert all(words in summary["notes"][0] for words in ("value 0", "fill_value", "--nodata none"))
    summary = summary_of("fit", path, "-k", 2, "-o", tmp_path / "all.zarr", "--nodata", "none")
    assert (summary["n_skipped"], summary["notes"]) == (0, [])
    again = summary_of("predict", tmp_path / "all.zarr", path, "-o", tmp_path / "again.zarr")
    assert again["counts"] == summary["counts"]
    assert load_model(tmp_path / "all.zarr").predict(path).min() == 0


@pytest.mark.parametrize("inside", ["", "scale0", "scale0/image"])
def test_a_nested_ome_level(tmp_path, inside):
    scales = [{"axes": list("cyx"), "datasets": [{"path": "scale0/image"}]}]
    group = zarr.create_group(tmp_path, zarr_format=2, attributes={"multiscales": scales})
    group.create_array("scale0/image", data=IMAGE, attributes={"_ARRAY_DIMENSIONS": list("cyx")})
    assert_reads(open_source(tmp_path / inside), pixels(IMAGE))


@pytest.mark.parametrize(
    ("dtype", "attrs"),
    [
        ("f4", {}),
        ("i1", {}),
        ("i2", {"scale_factor": 0.5}),
        ("i2", {"missing_value": np.int16(2)}),
        ("i2", {"valid_range": np.int16([1, 7]), "scale_factor": -0.1, "add_offset": 3.0}),
        ("i2", {"valid_range": [0.5, 7.5]}),
        ("f4", {"valid_min": np.float32(1.5)}),
        ("f8", {"valid_max": 7}),
        ("i1", {"_Unsigned": "true", "valid_range": np.int8([1, -56])}),
    ],
)
def test_netcdf_reads_as_netcdf4_reads_it(tmp_path, dtype, attrs):
    path = tmp_path / "a.nc"
    with netCDF4.Dataset(path, "w", format="NETCDF3_CLASSIC") as file:
        for dim, size in zip(("band", "y", "x"), IMAGE.shape, strict=True):
            file.createDimension(dim, size)
        variable = file.createVariable("v", dtype, ("band", "y", "x"))
        variable[:, :-1] = IMAGE[:, :-1]  # the last line is never written
        variable[0, 0, :2] = [-56, -55]
        variable.setncatts(attrs)
    with netCDF4.Dataset(path) as file:
        expected = pixels(file["v"][:].astype(float).filled(np.nan))
    MemoryFileSystem().put_file(path, "/cubes/a.nc")
    for data in (path, path / "v", "memory://cubes/a.nc", xr.open_dataset(path).v):
        assert_reads(open_source(data), expected)
    raw = open_source(path, NONE).read((slice(0, 12), slice(0, 10)))
    assert raw.nodata is None


def test_bytes_that_are_declared_signed(tmp_path):
    values = np.uint8([[200, 1], [255, 2]])
    attrs = {"_Unsigned": "false", "missing_value": np.uint8(255)}
    xr.DataArray(values, attrs=attrs, name="v").to_netcdf(tmp_path / "a.nc")
    assert_reads(open_source(tmp_path / "a.nc"), [[-56, 1], [np.nan, 2]])


@pytest.mark.parametrize("link", ["bounds", "climatology"])
def test_variables_that_describe_others_are_left_out(tmp_path, link):
    dims = ("time", "y", "x")
    data = xr.Dataset(
        {
            "a": (dims, IMAGE, {"ancillary_variables": "flag", "cell_measures": "area: size"}),
            "area": (dims, IMAGE + 1),
            "flag": (dims, IMAGE % 2),
            "size": (dims[1:], MASK * 1.0),
            "edges": (("time", "side"), np.ones((3, 2))),
        },
        {"time": ("time", [1, 2, 3], {link: "edges"})},
    )
    data.to_netcdf(tmp_path / "a.nc")
    data.to_zarr(tmp_path / "a.zarr")
    for given in (data, tmp_path / "a.nc", tmp_path / "a.zarr"):
        source = open_source(given)
        assert source.feature_names == ("a", "area")
        assert sorted(source.description.left_out) == ["edges", "flag", "size"]


def test_a_netcdf_variable_keeps_its_crs_and_packed_coordinates(tmp_path):
    x = 10 + np.arange(10) / 4
    cube = xr.DataArray(IMAGE, {"x": x, "y": np.arange(12)}, ("band", "y", "x"), name="v")
    cube.x.encoding.update(dtype="i2", scale_factor=0.25, add_offset=10.0, _FillValue=-1)
    cube.rio.write_crs(32633).to_netcdf(tmp_path / "a.nc")
    assert as_labels(open_source(tmp_path / "a.nc/v")).rio.crs == "EPSG:32633"
    table = tmp_path / "t.csv"
    dkm("fit", tmp_path / "a.nc/v", "-k", 2, "-o", tmp_path / "out.zarr", "--table", table)
    assert pd.read_csv(table).x[:10].tolist() == x.tolist()
