"""Results, checkpoints and the lease on a real S3 server."""

import functools
import json
import os
import signal
import socket

import fsspec
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from command_line import blobs, die_while_labelling, dkm, refusal, start, store, summary_of
from s3 import SECRET_KEY, s3  # noqa: F401

from dkm import load_model
from dkm.errors import InputError, RunError
from dkm.storage import lock
from dkm.storage.place import Place
from dkm.storage.workspace import Workspace


@pytest.fixture
def bucket(s3):  # noqa: F811
    return s3


def objects(bucket):
    filesystem = fsspec.filesystem("s3", use_listings_cache=False)
    return filesystem.cat(filesystem.find(bucket.url))


def die_at_the_commit():
    copy = Place.copy

    def dying(self, target):
        if target.path.endswith("out.zarr/zarr.json"):
            os.kill(os.getpid(), signal.SIGKILL)
        copy(self, target)

    Place.copy = dying


def connect_then(environment, action):
    os.environ.update(environment)
    action()


def test_a_job_on_a_failing_store_matches_a_local_one_and_keeps_no_secret(bucket, tmp_path):
    data = store(tmp_path / "data.zarr", blobs())
    local = summary_of("fit", data, "-k", 3, "-o", tmp_path / "out.zarr")
    words = ("fit", bucket.upload(data, "data.zarr"), "-k", 3, "-o", f"{bucket.url}/out.zarr")
    bucket.fail_every = 101
    assert summary_of(*words)["inertia"] == local["inertia"] and bucket.failures
    bucket.fail_every = 0
    dkm(*words, "--distances", "--table", f"{bucket.url}/labels.parquet")
    result = xr.open_zarr(words[-1]).load()
    np.testing.assert_array_equal(result["labels"], load_model(tmp_path / "out.zarr").labels_)
    table = pd.read_parquet(f"{bucket.url}/labels.parquet")
    np.testing.assert_array_equal(table["distance"], result["distances"])
    assert "k was 3" in refusal(*words, "-k", 2)
    stored = objects(bucket)
    assert not any(".partial" in key or SECRET_KEY.encode() in stored[key] for key in stored)


def test_kills_while_labelling_and_publishing_are_resumed(bucket, tmp_path):
    output = f"{bucket.url}/out.zarr"
    words = ("fit", store(tmp_path / "data.zarr", blobs()), "-o", output, "--overwrite", "-k")
    dkm(*words, 2)

    def killed(action):
        prepare = functools.partial(connect_then, bucket.environment, action)
        process = start((*words, 3), tmp_path / "log", prepare)
        process.join()
        return process.exitcode == -signal.SIGKILL

    assert killed(die_while_labelling) and load_model(output).n_clusters == 2
    assert killed(die_at_the_commit)
    with pytest.raises(InputError, match="not finished"):
        load_model(output)
    out, err = dkm(*words, 3, "--json")
    assert json.loads(out)["resumed_from"] and "already holds" in err
    assert np.bincount(load_model(output).labels_.compute()).tolist() == json.loads(out)["counts"]
    assert not any(".partial" in key for key in objects(bucket))


def test_a_lease_holds_across_machines_until_its_holder_falls_silent(bucket, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.05)
    first = Workspace(f"{bucket.url}/out.zarr", ("fit",))
    with first.claimed():
        for host in (socket.gethostname(), "elsewhere"):
            monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
            second = Workspace(f"{bucket.url}/out.zarr", ("fit",))
            with pytest.raises(InputError, match="Another run"), second.claimed():
                pass
        first.lock._released.set()  # as if its machine had frozen
        first.lock._renewer.join()
        monkeypatch.setattr(lock, "EXPIRE_SECONDS", 0.2)
        with second.claimed(), pytest.raises(RunError, match="took over"):
            first.lock.confirm()


@pytest.mark.parametrize("fault", ["denied", "no bucket"])
def test_an_output_that_cannot_be_written_is_refused_at_once(bucket, tmp_path, fault):
    bucket.deny = fault == "denied"
    output = f"{bucket.url}{'' if bucket.deny else '-absent'}/out.zarr"
    message = refusal("fit", store(tmp_path / "data.zarr", blobs()), "-k", 3, "-o", output)
    assert message.startswith(f"Cannot write {output}")
