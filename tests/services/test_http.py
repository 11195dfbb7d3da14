"""Files on a web server."""

import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import rioxarray  # noqa: F401
import xarray as xr
import zarr
from command_line import dkm
from reading import assert_reads
from werkzeug.exceptions import Forbidden, NotFound
from werkzeug.serving import make_server
from werkzeug.utils import send_file
from werkzeug.wrappers import Request

from dkm.errors import InputError
from dkm.readers import open_source

X = np.random.default_rng(0).normal(size=(24, 3))


@contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


def plain_server(folder):
    """It answers no range requests."""
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    return ThreadingHTTPServer(("127.0.0.1", 0), handler)


def ranged_server(folder, signature=""):
    def app(environ, start):
        path = folder / environ["PATH_INFO"].lstrip("/")
        if Request(environ).args.get("sig", "") != signature:
            return Forbidden()(environ, start)
        return (send_file(path, environ) if path.is_file() else NotFound())(environ, start)

    return make_server("127.0.0.1", 0, app, threaded=True)


@pytest.mark.parametrize("server", [plain_server, ranged_server])
def test_small_files(tmp_path, server):
    cube = xr.DataArray(X.T.reshape(3, 4, 6), {"y": range(4), "x": range(6)}, ("band", "y", "x"))
    cube.rio.to_raster(tmp_path / "a.tif")
    cube.rename("v").to_netcdf(tmp_path / "a.nc")
    anndata.AnnData(X, obsm={"pca": X}).write_h5ad(tmp_path / "a.h5ad")
    with serving(server(tmp_path)) as url:
        for name in ("a.h5ad", "a.h5ad/obsm/pca", "a.nc", "a.nc/v", "a.tif"):
            assert_reads(open_source(f"{url}/{name}"), X)
        with pytest.raises(InputError, match="does not exist"):
            open_source(f"{url}/b.h5ad")


def test_a_signed_url_serves_every_kind_and_stays_secret(tmp_path):
    frame = pd.DataFrame(X, columns=list("abc"))
    np.save(tmp_path / "a.npy", X)
    zarr.create_array(tmp_path / "a.zarr", data=X, chunks=(4, 3), shards=(12, 3))
    frame.to_csv(tmp_path / "a.csv.xz", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text("\n".join(map(str, X.tolist())))
    (tmp_path / "saved").mkdir()
    frame.to_feather(tmp_path / "saved/a.arrow")
    (tmp_path / "saved/state.json").write_text('{"_data_files": [{"filename": "a.arrow"}]}')
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = X
    names = "a.npy", "a.zarr", "a.csv.xz", "a.parquet", "a.jsonl", "saved", "a.h5/x"
    with serving(ranged_server(tmp_path, "secret+/*=")) as url:
        for name in names:
            assert_reads(open_source(f"{url}/{name}?v=1&sig=secret%2B/*%3D"), X)
            with pytest.raises(InputError, match="403") as refusal:
                open_source(f"{url}/{name}?sig=secret")
            assert "secret" not in str(refusal.value).replace(str(tmp_path), "")
        said = dkm("fit", f"{url}/saved?sig=secret%2B/*%3D", "-k", 2, "-o", tmp_path / "out")
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("out/**/*") if file.is_file())
    assert stored
    assert b"sig=" not in stored + "".join(said).encode()


def test_npy_needs_range_requests(tmp_path):
    np.save(tmp_path / "a.npy", X)
    with serving(plain_server(tmp_path)) as url, pytest.raises(InputError, match="does not answer"):
        open_source(f"{url}/a.npy")


def test_a_large_file_needs_range_requests(tmp_path):
    rows = np.tile(X, (12_000, 1)).reshape(-1, 1000)
    anndata.AnnData(rows).write_h5ad(tmp_path / "a.h5ad")
    with serving(ranged_server(tmp_path)) as url:
        assert np.array_equal(open_source(f"{url}/a.h5ad").read((slice(0, 864),)).rows, rows)
    with serving(plain_server(tmp_path)) as url, pytest.raises(InputError, match="range requests"):
        open_source(f"{url}/a.h5ad")
