"""Files on a web server."""

import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import anndata
import numpy as np
import pytest
import rioxarray  # noqa: F401
import xarray as xr
from reading import assert_reads
from werkzeug.exceptions import NotFound
from werkzeug.serving import make_server
from werkzeug.utils import send_file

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


def ranged_server(folder):
    def app(environ, start):
        path = folder / environ["PATH_INFO"].lstrip("/")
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
