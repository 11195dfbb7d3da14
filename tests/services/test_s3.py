import pickle
import traceback

import anndata
import numpy as np
import pandas as pd
import parts
import pytest
import rioxarray  # noqa: F401
import xarray as xr
import zarr
from reading import assert_reads, read_all
from s3 import ACCESS_KEY, SECRET_KEY

from dkm.errors import InputError
from dkm.readers import open_source
from dkm.storage.location import open_store, overlaps, redact

X = np.random.default_rng(0).normal(size=(24, 3))


@pytest.mark.parametrize("shards", [None, (8, 3)])
def test_zarr_through_failing_requests(s3, shards):
    store = open_store(f"{s3.url}/x.zarr", read_only=False)
    zarr.create_array(store, data=X, chunks=(4, 3), shards=shards)
    s3.fail_every = 7
    source = open_source(f"{s3.url}/x.zarr")
    np.testing.assert_array_equal(read_all(source, step=16)[0], X)
    assert source.notes() == []
    assert s3.failures > 0
    assert SECRET_KEY.encode() not in pickle.dumps(source)


@pytest.mark.parametrize("location", ["start", "end"])
def test_an_empty_shard_is_damage(s3, tmp_path, location):
    shards = {"shape": (8, 3), "index_location": location}
    zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(4, 3), shards=shards)
    (tmp_path / "x.zarr/c/1/0").write_bytes(b"")
    with pytest.raises(InputError, match=f"c/1/0 of {s3.url}/x.zarr is damaged"):
        read_all(open_source(s3.upload(tmp_path / "x.zarr", "x.zarr")))


def test_every_kind_of_file(s3, tmp_path):
    frame = pd.DataFrame(X, columns=list("abc"))
    cube = xr.DataArray(X.T.reshape(3, 4, 6), {"y": range(4), "x": range(6)}, ("band", "y", "x"))
    np.save(tmp_path / "x.npy", np.asfortranarray(X))
    frame.to_csv(tmp_path / "x.csv.gz", index=False)
    (tmp_path / "parts").mkdir()
    frame[:10].to_parquet(tmp_path / "parts/0.parquet")
    frame[10:].to_parquet(tmp_path / "parts/1.parquet")
    cube.rio.to_raster(tmp_path / "x.tif")
    cube.to_netcdf(tmp_path / "x.nc")
    cube.to_dataset(name="v").to_zarr(tmp_path / "x.zarr", zarr_format=2)
    anndata.AnnData(X).write_h5ad(tmp_path / "x.h5ad")
    for path in sorted(tmp_path.iterdir()):
        assert_reads(open_source(s3.upload(path, path.name)), X)
    s3.may_list = False
    for name in ("x.npy", "x.csv.gz", "parts/0.parquet", "x.tif", "x.nc", "x.h5ad"):
        np.testing.assert_array_equal(read_all(open_source(f"{s3.url}/{name}"))[0][:10], X[:10])


@pytest.mark.parametrize("kind", ["npy", "zarr", "csv", "tif", "nc"])
def test_many_files(s3, tmp_path, kind):
    url = s3.upload(parts.write_parts(tmp_path / "p", kind, 3), "p")
    for data in (url, f"{url}/*.{kind}"):
        source = open_source(data)
        assert_reads(source, parts.X)
        assert source.description.files.paths[-1] == f"{url}/part2.{kind}"
    assert SECRET_KEY.encode() not in pickle.dumps(source.restrict((slice(0, 1200),)))


def test_refusals_name_the_cause_and_no_credentials(s3):
    cases = {
        f"{s3.url}/nothing.zarr": "does not exist",
        f"{s3.url}-other/x.csv": "does not exist",
        s3.url.replace("://", f"://{ACCESS_KEY}:{SECRET_KEY}@") + "/x.zarr": "cannot hold cred",
        f"{s3.url}/x.npy?secret={SECRET_KEY}": "cannot hold credentials",
    }
    for url, message in cases.items():
        with pytest.raises(InputError, match=message) as caught:
            open_source(url)
        assert SECRET_KEY not in "".join(traceback.format_exception(caught.value))
    s3.deny = True
    with pytest.raises(InputError, match=r"Cannot read .* Forbidden"):
        open_source(f"{s3.url}/x.zarr")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at s3://key:se/cr+et@bucket/x: no", "at s3://bucket/x: no"),
        ("'https://token@host.test/x.zarr?sig=abc/0.0'", "'https://host.test/x.zarr'"),
        ("https://host.test:9000/me@home/x", "https://host.test:9000/me@home/x"),
        ("/data/what?/a:b@c.csv", "/data/what?/a:b@c.csv"),
    ],
)
def test_redaction(text, expected):
    assert redact(text) == expected


def test_overlapping_locations(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "a.zarr")
    assert overlaps(tmp_path / "link/X", f"file://{tmp_path}/a.zarr/")
    assert overlaps("s3://b/a.zarr", "s3://b/a.zarr/X")
    assert not overlaps(tmp_path / "a.zarr", tmp_path / "a.zarr2")


def test_each_chunk_costs_one_request(s3):
    url = f"{s3.url}/x.zarr"
    zarr.create_array(open_store(url, read_only=False), data=X, chunks=(4, 3))
    for data in (url, zarr.open_array(url, mode="r")):
        source = open_source(data)
        s3.requests.clear()
        np.testing.assert_array_equal(source.read((slice(0, 24),)).rows, X)
        assert [method for method, _ in s3.requests] == ["GET"] * 6
        s3.requests.clear()
        source.notes()
        assert sum("/c/" in path for _, path in s3.requests) <= 2


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_zarr_is_read_without_the_right_to_list(s3, tmp_path, zarr_format):
    rows = np.vstack([X[:20], np.zeros((4, 3))])  # a chunk of fill values is not stored
    zarr.create_array(tmp_path / "x.zarr", data=rows, chunks=(4, 3), zarr_format=zarr_format)
    xr.Dataset({"v": (("row", "feature"), X)}).to_zarr(tmp_path / "g.zarr", zarr_format=zarr_format)
    array, group = (s3.upload(tmp_path / name, name) for name in ("x.zarr", "g.zarr"))
    s3.may_list = False
    for url, expected in ((group, X), (f"{group}/v", X), (array, rows)):
        source = open_source(url)
        np.testing.assert_array_equal(read_all(source)[0], expected)
    assert "may not be listed" in source.notes()[0]
    s3.deny = True
    with pytest.raises((InputError, PermissionError)):
        read_all(source)


@pytest.mark.parametrize("layout", [{}, {"shards": (8, 3)}])
@pytest.mark.parametrize(
    "answer",
    [
        ("400 Bad Request", "TokenRefreshRequired", "The token must be refreshed"),
        ("403 Forbidden", "AccessDenied", "Access Denied"),
    ],
)
def test_a_refused_chunk_is_neither_damage_nor_absent(s3, layout, answer):
    store = open_store(f"{s3.url}/x.zarr", read_only=False)
    zarr.create_array(store, data=X, chunks=(4, 3), **layout)
    source = open_source(f"{s3.url}/x.zarr")
    s3.intercept = lambda environ, _: "/c/" in environ["PATH_INFO"] and answer
    with pytest.raises(OSError, match=answer[2]):
        read_all(source)
