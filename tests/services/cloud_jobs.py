"""Jobs on an emulator of Google's or Azure's storage: `python cloud_jobs.py gs|az FOLDER`.

Run it only where loopback is the one network, since these libraries may look for credentials.
"""

import base64
import os
import socket
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import zarr
from shell_tools import eventually
from stores import stored_bits

X = np.random.default_rng(0).normal(size=(400, 3))
KEY = base64.b64encode(b"a key that only this emulator knows").decode()
ENDPOINT = "http://127.0.0.1:10000"


def start_gs(folder):
    os.environ.update(
        STORAGE_EMULATOR_HOST=ENDPOINT,
        FSSPEC_GS='{"token": "anon", "project": "test"}',
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",  # which needs Google's gRPC service
    )
    # With Python's backlog of five, concurrent requests wait for many seconds.
    program = (
        "import runpy, socketserver; socketserver.TCPServer.request_queue_size = 512;"
        "runpy.run_module('gcp_storage_emulator', run_name='__main__')"
    )
    words = "start --host 127.0.0.1 --port 10000 --in-memory --quiet"
    return [sys.executable, "-c", program, *words.split(), "--default-bucket", "data"]


def start_az(folder):
    os.environ.update(
        AZURITE_ACCOUNTS=f"test:{KEY}",
        AZURE_STORAGE_CONNECTION_STRING=connection(f"AccountName=test;AccountKey={KEY}"),
    )
    words = "--blobHost 127.0.0.1 --blobPort 10000 --inMemoryPersistence --skipApiVersionCheck"
    return ["azurite-blob", *words.split(), "--silent", "--disableTelemetry"]


def connection(credentials):
    return f"DefaultEndpointsProtocol=http;{credentials};BlobEndpoint={ENDPOINT}/test"


def is_up():
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", 10000)) == 0


def dkm(*words, code=0):
    from dkm.cli import main

    with redirect_stdout(said := StringIO()), redirect_stderr(said):
        found = main([str(word) for word in words])
    assert found == code, (words, found, said.getvalue())
    return said.getvalue()


def write_inputs(folder):
    table = pa.table({"v": X.tolist()})
    (folder / "parts").mkdir(parents=True)
    np.save(folder / "a.npy", X)
    zarr.create_array(folder / "a.zarr", data=X, chunks=(50, 3), shards=(200, 3))
    pyarrow.feather.write_feather(table, folder / "a.arrow", chunksize=150)
    for n in range(2):
        pq.write_table(table[200 * n :][:200], folder / f"parts/{n}.parquet")
    with h5py.File(folder / "a.h5", "w") as file:
        file["x"] = X
    return "a.npy", "a.zarr", "a.arrow", "parts", "parts/*.parquet", "a.h5/x"


def check(scheme, folder):
    import fsspec

    from dkm.readers import open_source

    root, filesystem = f"{scheme}://data", fsspec.filesystem(scheme, use_listings_cache=False)
    if scheme == "az":
        filesystem.mkdir("data")
    names = write_inputs(folder / "in")
    filesystem.put(f"{folder}/in", f"{root}/in", recursive=True)
    for name in names:
        rows = open_source(f"{root}/in/{name}").read((slice(0, len(X)),)).rows
        assert np.array_equal(rows, X), name

    dkm("fit", folder / "in/a.npy", "-k", 3, "-o", folder / "local")
    job = "fit", f"{root}/in/a.zarr", "-k", 3, "-o", f"{root}/out", "--table", f"{root}/t.csv"
    said = dkm(*job) + dkm(*job) + dkm(*job, "--seed", 5, code=2)
    dkm("predict", f"{root}/out", f"{root}/in/parts", "-o", f"{root}/labels", "--overwrite")
    filesystem.get(f"{root}/out", f"{folder}/remote", recursive=True)
    assert stored_bits(folder / "remote") == stored_bits(folder / "local")
    assert len(filesystem.cat_file("data/t.csv").splitlines()) == len(X) + 1
    assert "does not exist" in dkm("fit", f"{root}/b.npy", "-k", 3, "-o", folder / "no", code=2)
    said += dkm("fit", f"{root}/in/a.npy?sig=hidden", "-k", 3, "-o", folder / "no", code=2)
    secrets = ["hidden", KEY]
    if scheme == "az":
        said += check_sas(folder, secrets)
    stored = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
    stored += b"".join(filesystem.cat(filesystem.find("data")).values())
    assert not any(secret in said or secret.encode() in stored for secret in secrets), said


def check_sas(folder, secrets):
    import fsspec
    from azure.storage.blob import generate_container_sas

    said = ""
    for key, code in ((KEY, 0), (KEY[::-1].strip("=") + "=", 2)):
        sas = generate_container_sas(
            "test", "data", key, permission="racwdl", expiry="2200-01-01T00:00:00Z"
        )
        secrets.append(sas.rpartition("sig=")[2][:20])
        os.environ["AZURE_STORAGE_CONNECTION_STRING"] = connection(f"SharedAccessSignature={sas}")
        fsspec.get_filesystem_class("az").clear_instance_cache()
        said += dkm("fit", "az://data/in/a.zarr", "-k", 3, "-o", "az://data/sas", code=code)
        for name in ("a.zarr", "a.npy"):
            url, out = f"{ENDPOINT}/test/data/in/{name}?{sas}", folder / f"{code}{name}.out"
            said += dkm("fit", url, "-k", 3, "-o", out, "--report", f"{out}.html", code=code)
    return said


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"], __doc__
    scheme, folder = sys.argv[1], Path(sys.argv[2])
    command = {"gs": start_gs, "az": start_az}[scheme](folder)
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as emulator:
        try:
            eventually(is_up)
            check(scheme, folder)
        finally:
            emulator.kill()
