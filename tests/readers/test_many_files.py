"""Many files as one input: as further rows, along a time axis, or as bands."""

import json
import os
import resource

import anndata
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pytest
import scipy.sparse
import xarray as xr
from parts import WRITERS, X, write_parts, write_tiff
from reading import assert_reads, read_all

from dkm.errors import InputError
from dkm.readers import open_source
from dkm.settings import Settings
from dkm.storage.grids import grid_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("count", [1, 7])
def test_a_folder_a_pattern_and_a_list_give_the_rows(tmp_path, kind, count):
    folder = write_parts(tmp_path / "parts [1]", kind, count)
    (folder / "README.txt").write_text("notes")
    for data in (folder, folder / f"*.{kind}", folder / "part?.*", sorted(folder.glob("part*"))):
        assert_reads(open_source(data), X)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["npy", "parquet", "tif", "nc"])
def test_more_files_than_may_be_open(tmp_path, kind):
    write_parts(tmp_path, kind, 1000 if kind == "npy" else 80)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/dev/fd")))  # noqa: PTH208
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 30, limits[1]))
    try:
        assert_reads(open_source(tmp_path, Settings(memory=10**5)), X)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_folder_is_in_natural_order_and_arguments_keep_theirs(tmp_path):
    for n in (1, 2, 10):
        np.save(tmp_path / f"{n}.npy", np.full((n, 1), n, "f4" if n > 1 else "u1"))
    np.save(tmp_path / "3.npy", np.array([]))
    source = open_source(tmp_path)
    assert_reads(source, np.repeat([1, 2, 10], [1, 2, 10])[:, None])
    files = source.description.files
    assert (files.stems, files.shapes) == (["1", "2", "3", "10"], [(1,), (2,), (0,), (10,)])
    assert np.array(files.locate(np.array([0, 2, 3]))).tolist() == [[0, 1, 3], [0, 1, 0]]
    assert_reads(open_source([tmp_path / "2.npy", tmp_path / "1.npy"]), [[2], [2], [1]])


def test_a_path_goes_on_inside_each_file(tmp_path):
    for n, part in enumerate(np.split(X, 2)):
        cells = anndata.AnnData(obs=pd.DataFrame(index=[f"{n}-{j}" for j in range(600)]))
        cells.obsm["pca"] = part
        cells.write_h5ad(tmp_path / f"{n}.h5ad")
    source = open_source(tmp_path / "*.h5ad/obsm/pca")
    assert_reads(source, X)
    assert source.description.ids[599:601].tolist() == ["0-599", "1-0"]
    assert source.description.files.stems == ["0", "1"]


def test_tiles_of_different_sizes_keep_their_own_nodata_and_grid(tmp_path):
    random = np.random.default_rng(1)
    tiles = [random.integers(0, 9, (2, *size), "u1") for size in ((40, 33), (5, 70), (1, 1))]
    blocks = {"tiled": True, "blockxsize": 16, "blockysize": 16}
    for n, tile in enumerate(tiles):
        write_tiff(tmp_path / f"{n}.tif", tile, 1000 * n, nodata=n, **blocks)
    source = open_source(tmp_path)
    rows = [np.where(tile == n, np.nan, tile).reshape(2, -1).T for n, tile in enumerate(tiles)]
    assert_reads(source, np.concatenate(rows))
    grid = grid_of(source.description.files.describe(1), (5, 70))
    assert (grid.transform, grid.crs.to_epsg()) == ((1000, 10, 0, 500, 0, -10), 32633)


def test_tables_are_matched_by_name_and_keep_their_ids_and_weights(tmp_path):
    (tmp_path / "1.csv").write_text("name,x,y,w\n007,1,2.5,1\nb,3,4.5,2\n")
    (tmp_path / "2.csv").write_text("")
    (tmp_path / "3.csv").write_text("w;y;x;name\n3;6,5;5;12\n")
    (tmp_path / "4.csv").write_text("name,x,y,w\nd,7,,4\n")
    source = open_source(tmp_path, Settings(id_column="name", weights="w"))
    assert_reads(source, [[1, 2.5], [3, 4.5], [5, 6.5], [7, np.nan]], [1, 2, 3, 4])
    assert source.description.ids[:].tolist() == ["007", "b", "12", "d"]
    assert source.locate(2).endswith("3.csv. Its ID is 12.")


@pytest.mark.parametrize(
    "odd",
    [
        "x,y,name\r\n30.5,1,a\r\n",
        "\ufeffx,y,name\n\n30.5,1,a",
        "name,y,x\na,1,30.5\n",
        'x,y,name\n30.5,1,"a\nb"\n',
        "x,y,name\n30.5,1,a\n30.5,1,Total\n",
    ],
)
def test_small_text_files_read_together_as_they_do_alone(tmp_path, odd):
    for n in range(60):
        text = odd if n == 30 else "x,y,name\n" + f"{n}.5,1,a\n" * (n % 3)
        (tmp_path / f"{n}.csv").write_bytes(text.encode())
    counts = [1 if n == 30 else n % 3 for n in range(60)]
    source = open_source(tmp_path)
    assert_reads(source, np.repeat([[n + 0.5, 1] for n in range(60)], counts, axis=0))
    assert source.description.files.shapes == [(count,) for count in counts]
    (tmp_path / "40.csv").write_text("x,y,name\n1,2,a\n1,2,a\n1,oops,a\n")
    with pytest.raises(InputError, match=r"40.csv, data row 3"):
        open_source(tmp_path)


@pytest.mark.parametrize("kind", ["csv", "jsonl", "txt"])
def test_small_text_files(tmp_path, monkeypatch, kind):
    monkeypatch.setitem(WRITERS, "txt", np.savetxt)
    source = open_source(write_parts(tmp_path, kind, 200))
    assert_reads(source, X)
    assert len(source.parts.starts) == 1 and len(source.description.files.paths) == 200


def test_a_file_that_does_not_fit_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rows in {"a": X, "b": X[:, :2], "c": X[:0], "d": X[:0]}.items():
        np.save(name, rows)
    for name, text in {"a": "x,y\n1,2\n", "b": "x,z\n1,2\n"}.items():
        (tmp_path / f"{name}.csv").write_text(text)
    (tmp_path / "e.npy").touch()
    for data, message in (
        (["a.npy", "b.npy"], "b.npy has 2 features, but .*a.npy has 3"),
        (["a.npy", "e.npy"], "e.npy is not a .npy file"),
        (["a.npy", "z.npy"], "z.npy does not exist"),
        (["a.npy", "a.csv"], "a.csv is text, but .*a.npy is"),
        (["a.npy", "[a].npy"], "a.npy is named twice"),
        (["c.npy", "d.npy"], "None of the 2 files"),
        ("*.csv", "b.csv lacks 'y' and has 'z' as features, unlike .*a.csv"),
        ("*.tif", "No file matches"),
        (".", "holds both text .'a.csv'.*'a.npy'"),
    ):
        with pytest.raises(InputError, match=message):
            open_source(data)


@pytest.mark.parametrize("blank", [0, 1])
def test_a_column_that_is_blank_throughout_one_file_is_still_a_feature(tmp_path, blank):
    texts = ["x,y,z\n1,2,3\n4,5,6\n"]
    texts.insert(blank, '"x","y","z"\n7,,9\n')
    for n, text in enumerate(texts):
        (tmp_path / f"{n}.csv").write_text(text)
    source, expected = open_source(tmp_path), [[1, 2, 3], [4, 5, 6]]
    expected.insert(2 * blank, [7, np.nan, 9])
    assert source.feature_names == ("x", "y", "z") and not source.description.left_out
    np.testing.assert_array_equal(source.read((slice(0, 3),)).rows, expected)


@pytest.fixture
def weather():
    values = np.random.default_rng(2).normal(size=(2, 6, 4, 5))
    coordinates = {"time": pd.date_range("2020", periods=6, freq="36h"), "lat": [1.0, 2, 3, 4]}
    dims = ("time", "lat", "lon")
    return xr.Dataset({"rain": (dims, values[0]), "wind": (dims, values[1])}, coordinates)


def by_time(data, folder):
    """Each file counts its times from its own first one."""
    for n, steps in enumerate(([0], [1, 2, 3], [], [4, 5])):
        data.isel(time=steps).to_netcdf(folder / f"{n}.nc")
    return folder


@pytest.mark.parametrize("order", [("time", "lat", "lon"), ("lat", "time", "lon")])
def test_files_join_along_time_as_rows(tmp_path, weather, order):
    data = weather.transpose(*order)
    source = open_source(by_time(data, tmp_path), keep=("rain",))
    assert_reads(source, np.stack([data.rain, data.wind], -1))
    time = source.description.coordinates["time"]
    times = xr.decode_cf(xr.Dataset({"t": ("t", time.values[:], time.attrs)})).t.values
    assert source.description.dims == order and (times == data.time.values).all()
    numbers = np.arange(source.n_rows).reshape(source.shape)[source.description.files.box(1)]
    files, rows = source.description.files.locate(numbers.ravel())
    assert set(files) == {1} and rows.tolist() == list(range(60))
    box = (slice(0, 3), slice(0, 4), slice(1, 5))
    kept = np.concatenate(list(source.restrict(box).kept["rain"].batches(box)))
    assert kept.tolist() == data.rain.values[box].ravel().tolist()


@pytest.mark.parametrize("columns", [None, ("wind",), ("rain", "height")])
def test_files_join_along_time_as_features(tmp_path, weather, columns):
    if columns:
        weather["height"] = weather.rain[0].drop_vars("time")
    settings = Settings(feature_dim="time", columns=columns)
    single = open_source(weather, settings)
    source = open_source(by_time(weather, tmp_path), settings)
    assert source.feature_names == single.feature_names and source.shape == (4, 5)
    assert_reads(source, read_all(single)[0])
    for_model = open_source(tmp_path, settings, features=single.feature_names[::-1])
    assert_reads(for_model, read_all(single)[0][:, ::-1])


@pytest.mark.parametrize("along", [None, "time"])
def test_a_year_on_another_grid_is_named(tmp_path, weather, along):
    by_time(weather, tmp_path)
    weather.isel(time=[4, 5]).assign_coords(lat=[2.0, 3, 4, 5]).to_netcdf(tmp_path / "3.nc")
    with pytest.raises(InputError, match=r"3.nc differs from .*0.nc in its lat"):
        open_source(tmp_path, Settings(feature_dim=along))


def test_tiles_with_the_same_times_are_further_rows(tmp_path, weather):
    for n, rows in enumerate(([0], [1, 2, 3])):
        weather.isel(lat=rows).to_netcdf(tmp_path / f"{n}.nc")
    settings = Settings(feature_dim="time")
    assert_reads(open_source(tmp_path, settings), read_all(open_source(weather, settings))[0])


@pytest.mark.parametrize("count", [3, 40])
def test_stacked_bands(tmp_path, count):
    bands = np.random.default_rng(3).integers(0, 200, (count, 6, 7), "u2")
    for n, band in enumerate(bands):
        write_tiff(tmp_path / f"B{n}.tif", band[None], nodata=5)
        np.save(tmp_path / f"B{n}.npy", band)
    rows = np.moveaxis(bands, 0, -1)
    before = psutil.Process().num_fds()
    source = open_source(tmp_path / "*.tif", Settings(stack=True))
    assert_reads(source, np.where(rows == 5, np.nan, rows))
    assert psutil.Process().num_fds() < before + 20
    assert source.feature_names[:3] == ("B0", "B1", "B2") and source.shape == (6, 7)
    assert source.description.coordinates["x"].values[:1].tolist() == [5]
    arrays = tmp_path / "*.npy"
    assert_reads(open_source(arrays, Settings(stack=True, columns="B2,B0")), rows[..., [2, 0]])
    assert_reads(open_source(arrays, Settings(stack=True, exclude="B0")), rows[..., 1:])


@pytest.mark.parametrize(
    ("odd", "message"),
    [({"left": 10}, "origin"), ({"crs": 32634}, "CRS"), ({"bands": np.ones((1, 2, 3))}, "x: 3")],
)
def test_a_band_on_another_grid_is_named(tmp_path, odd, message):
    write_tiff(tmp_path / "a.tif", np.ones((1, 2, 2)))
    write_tiff(tmp_path / "b.tif", **{"bands": np.ones((1, 2, 2))} | odd)
    with pytest.raises(InputError, match=f"b.tif .*{message}"):
        open_source(tmp_path, Settings(stack=True))


@pytest.mark.parametrize("kind", ["csv", "parquet", "arrow", "jsonl", "frame", "dask"])
def test_metadata_gives_ids_weights_and_kept_columns(tmp_path, kind):
    table = pd.DataFrame({"url": [f"u{n}" for n in range(len(X))], "w": X[:, 0], "note": "x"})
    for n, part in enumerate((table[:500], table[:0], table[500:])):
        part.to_csv(tmp_path / f"{n}.csv", index=False)
        part.to_parquet(tmp_path / f"{n}.parquet")
        part.to_feather(tmp_path / f"{n}.arrow")
        lines = (json.dumps(record) + "\n" for record in part.to_dict("records"))
        (tmp_path / f"{n}.jsonl").write_text("".join(lines))
    vectors = write_parts(tmp_path / "vectors", "npy", 3)
    frames = {"frame": table, "dask": dd.from_pandas(table, npartitions=3)}
    metadata = frames.get(kind, tmp_path / f"*.{kind}")
    settings = Settings(metadata=metadata, id_column="url", weights="w")
    source = open_source(vectors, settings, keep=() if kind in frames else ("url",))
    assert_reads(source, X, X[:, 0])
    assert source.description.ids[:].tolist() == table.url.tolist()
    for column in source.kept.values():
        batches = column.batches((slice(499, 501),))
        assert [cell for batch in batches for cell in batch.to_pylist()] == ["u499", "u500"]
    with pytest.raises(InputError, match="has 1,200 rows, but the input has 9"):
        open_source(X[:9], settings)
    with pytest.raises(InputError, match="no column 'uri'"):
        open_source(X, Settings(metadata=metadata, id_column="uri"))


@pytest.mark.parametrize("columns", [None, ("a", "b")])
@pytest.mark.parametrize("blank", [0, 1])
def test_a_feature_that_is_null_throughout_one_file(tmp_path, blank, columns):
    for n in range(2):
        (tmp_path / f"{n}.jsonl").write_text(json.dumps({"a": 0.5, "b": None if n == blank else 2}))
    rows = [[0.5, np.nan if n == blank else 2] for n in range(2)]
    assert_reads(open_source(tmp_path, Settings(columns=columns)), rows)


def test_weights_in_a_table_of_their_own(tmp_path):
    table = pd.DataFrame({"url": "u", "w": X[:, 0].astype(float)})
    table.to_csv(tmp_path / "w.csv", index=False)
    table.to_parquet(tmp_path / "w.parquet")
    for name in ("w.csv", "w.parquet"):
        assert_reads(open_source(X, Settings(weights=tmp_path / name)), X, X[:, 0])
    table.assign(other=0.5).to_parquet(tmp_path / "w.parquet")
    with pytest.raises(InputError, match=r"weights have shape \(1200, 2\)"):
        open_source(X, Settings(weights=tmp_path / "w.parquet"))


def test_weights_in_many_files(tmp_path):
    rows, weights = write_parts(tmp_path / "x", "npy", 7), tmp_path / "w/*.npy"
    write_parts(weights.parent, "npy", 7, X[:, 0])
    for given in (weights, weights.parent):
        assert_reads(open_source(rows, Settings(weights=given)), X, X[:, 0])
    np.save(tmp_path / "w/part0.npy", [1])
    with pytest.raises(InputError, match=r"w/part0.npy has 1, and .*x/part0.npy has 0"):
        open_source(rows, Settings(weights=weights))


def test_years_stack_whatever_their_times(tmp_path, weather):
    for n in range(2):
        weather.rain[n : n + 1].to_netcdf(tmp_path / f"y{n}.nc")
    source = open_source(tmp_path, Settings(stack=True))
    assert_reads(source, np.moveaxis(weather.rain.values[:2], 0, -1))
    assert source.feature_names == ("y0", "y1") and list(source.description.coordinates) == ["lat"]


def test_exclude(tmp_path, weather):
    (tmp_path / "t.csv").write_text("a,b,c,d\n1,2,3,x\n4,oops,6,y\n7,8,9,z\n")
    source = open_source(tmp_path / "t.csv", Settings(exclude="B,d"))
    assert_reads(source, [[1, 3], [4, 6], [7, 9]])
    assert source.description.left_out == ("b", "d")
    for data in (X, scipy.sparse.csr_array(X), write_parts(tmp_path / "p", "npy", 7)):
        assert_reads(open_source(data, Settings(exclude="1")), X[:, [0, 2]])
    assert_reads(open_source(weather, Settings(exclude="rain")), weather.wind.values[..., None])
    for exclude, message in (("3", "no feature '3'"), ("0,1,2", "leaves no")):
        with pytest.raises(InputError, match=message):
            open_source(X, Settings(exclude=exclude))
