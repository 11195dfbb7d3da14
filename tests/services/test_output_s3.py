"""Results, checkpoints and the lease on a real S3 server."""

import functools
import json
import os
import signal
import socket

import cloudpickle
import dask.array
import fsspec
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from command_line import die_while_labelling, dkm, refusal, start, summary_of
from s3 import ACCESS_KEY, SECRET_KEY
from stores import store
from synthetic import three_groups

from dkm import KMeans, load_model, sweep
from dkm.errors import InputError, RunError
from dkm.storage import lock
from dkm.storage.paths import StoragePath
from dkm.storage.workspace import Workspace


@pytest.fixture
def bucket(s3):
    return s3


def objects(bucket):
    filesystem = fsspec.filesystem("s3", use_listings_cache=False)
    return filesystem.cat(filesystem.find(bucket.url))


def die_at_the_commit():
    copy = StoragePath.copy

    def dying(self, target):
        if target.path.endswith("out.zarr/zarr.json"):
            os.kill(os.getpid(), signal.SIGKILL)
        copy(self, target)

    StoragePath.copy = dying


def connect_then(environment, action):
    os.environ.update(environment)
    action()


def test_a_job_on_a_failing_store_matches_a_local_one_and_keeps_no_secret(bucket, tmp_path):
    data = store(tmp_path / "data.zarr", three_groups())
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
    assert "k was 3" in refusal(*words[:3], 2, *words[4:])
    stored = objects(bucket)
    assert not any(".partial" in key or SECRET_KEY.encode() in stored[key] for key in stored)


@pytest.mark.parametrize("name", ["L.npy", "folder"])
def test_labels_in_a_bucket_are_known_by_the_receipt_in_their_result(bucket, tmp_path, name):
    data, labels = store(tmp_path / "data.zarr", three_groups()), f"{bucket.url}/{name}"
    words = ("fit", data, "-o", f"{bucket.url}/out.zarr", "--labels", labels, "--overwrite", "-k")
    file = StoragePath.at(labels) / ("data.npy" if name == "folder" else "")
    for k in (3, 2, 2):
        dkm(*words, k)
        with file.open() as stored:
            np.testing.assert_array_equal(np.load(stored), xr.open_zarr(words[3]).labels)
    assert not any(".partial" in key for key in objects(bucket))
    file.write(b"mine")
    assert all("never replaced" in refusal(*words, k) for k in (2, 3)) and file.read() == b"mine"


@pytest.mark.parametrize("runs_in_bucket", [False, True])
def test_grouped_rows_in_a_bucket(bucket, tmp_path, monkeypatch, runs_in_bucket):
    words = ("fit", store(tmp_path / "data.zarr", three_groups()), "-k", 3, "-o")
    dkm(*words, tmp_path / "out.zarr", "--grouped", tmp_path / "rows")
    if runs_in_bucket:  # as for workers
        monkeypatch.setattr("dkm.jobs.grouped.active_client", object)
        monkeypatch.setattr("dkm.engine.grouping._LEAST_SORTED", 5000)
        monkeypatch.setattr("dkm.engine.grouping._MOST_SORTED", 5000)
    dkm(*words, f"{bucket.url}/out.zarr", "--grouped", f"{bucket.url}/rows")
    found = {
        key.partition("/")[2]: v for key, v in objects(bucket).items() if "out.zarr" not in key
    }
    assert found == {f"rows/{file.name}": file.read_bytes() for file in tmp_path.glob("rows/*")}


def test_kills_while_labelling_and_publishing_are_resumed(bucket, tmp_path):
    output = f"{bucket.url}/out.zarr"
    words = (
        "fit",
        store(tmp_path / "data.zarr", three_groups()),
        "-o",
        output,
        "--overwrite",
        "-k",
    )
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
    message = refusal("fit", store(tmp_path / "data.zarr", three_groups()), "-k", 3, "-o", output)
    assert message.startswith(f"Cannot write {output}")


@pytest.mark.parametrize("option", [("--table", "t.csv"), ("--report", "r.html")])
def test_a_table_or_report_that_cannot_be_written_is_refused_before_the_fit(
    bucket, tmp_path, option
):
    fit = (
        "fit",
        store(tmp_path / "data.zarr", three_groups()),
        "-k",
        3,
        "-o",
        tmp_path / "out.zarr",
    )
    for words in ((), ("--dry-run",)):
        message = refusal(*fit, option[0], f"{bucket.url}-absent/{option[1]}", *words)
        assert "bucket does not exist" in message
    denied = "403 Forbidden", "AccessDenied", "Access Denied"
    bucket.intercept = lambda environ, _: environ["REQUEST_METHOD"] == "PUT" and denied
    assert "Access Denied" in refusal(*fit, option[0], f"{bucket.url}/{option[1]}")
    assert [path.name for path in tmp_path.iterdir()] == ["data.zarr"]


def test_a_store_that_cannot_be_reached_is_worth_a_retry(bucket, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    local, remote = store(tmp_path / "data.zarr", three_groups()), f"{bucket.url}/x.zarr"
    for words in (
        ("fit", local, "-k", 3, "-o", remote),
        ("fit", remote, "-k", 3, "-o", tmp_path / "out.zarr"),
        ("fit", f"{os.environ['AWS_ENDPOINT_URL']}/x.npy", "-k", 3, "-o", tmp_path / "out.zarr"),
        ("predict", remote, local, "-o", tmp_path / "out.zarr"),
    ):
        _, err = dkm(*words, status=1)
        assert "not connect" in err and "Traceback" not in err


def test_a_lock_whose_request_lands_but_is_sent_again_is_held(bucket):
    def lose_the_answer(environ, application):
        if "HTTP_IF_NONE_MATCH" not in environ or bucket.failures:
            return None
        list(application(environ, lambda *_: None))
        return "503 Slow Down", "SlowDown", "Slow down"

    bucket.intercept = lose_the_answer
    workspace = Workspace(f"{bucket.url}/out.zarr", ("fit",))
    with workspace.claimed():
        workspace.lock.confirm()
    assert bucket.failures == 1 and not fsspec.filesystem("s3").find(bucket.url)


def test_a_store_without_conditional_writes_is_named_as_the_cause(bucket):
    answer = "501 Not Implemented", "NotImplemented", "A header is not implemented"
    bucket.intercept = lambda environ, _: "HTTP_IF_NONE_MATCH" in environ and answer
    workspace = Workspace(f"{bucket.url}/out.zarr", ("fit",))
    with pytest.raises(InputError, match="no conditional writes"), workspace.claimed():
        pass


def test_a_model_needs_no_right_to_list_and_a_users_object_in_it_is_kept(bucket, tmp_path):
    data, model = store(tmp_path / "data.zarr", three_groups()), f"{bucket.url}/out.zarr"
    fitted = summary_of("fit", data, "-k", 3, "-o", model)
    fsspec.filesystem("s3").pipe_file(f"{model}/details/notes.txt", b"mine")
    assert "details/notes.txt" in refusal("fit", data, "-k", 2, "-o", model, "--overwrite")
    bucket.may_list = False
    labelled = summary_of("predict", model, data, "-o", tmp_path / "labels.zarr")
    assert labelled["counts"] == fitted["counts"]


def test_an_expired_token_is_named_as_the_cause(bucket, tmp_path):
    bucket.intercept = lambda *_: ("400 Bad Request", "TokenRefreshRequired", "Refresh the token")
    data, remote = store(tmp_path / "data.zarr", three_groups()), f"{bucket.url}/out.zarr"
    assert "Refresh the token" in refusal("fit", data, "-k", 3, "-o", remote)
    assert "expired" in refusal("predict", remote, data, "-o", tmp_path / "out.zarr")


def test_no_key_or_row_reaches_a_pickle(bucket, tmp_path):
    rows = three_groups()
    url = bucket.upload(store(tmp_path / "rows.zarr", rows), "rows.zarr")
    keys = {"key": ACCESS_KEY, "secret": SECRET_KEY}
    array = zarr.open_array(url, mode="r", storage_options=keys)
    model = KMeans(3, random_state=0).fit(array)
    model.save(f"{bucket.url}/model.zarr")
    lazy = KMeans(3).fit(dask.array.from_zarr(url, storage_options=keys))
    secrets = [ACCESS_KEY.encode(), SECRET_KEY.encode(), *(x.tobytes() for x in rows.ravel())]
    for one in (model, lazy, sweep(array, "2:3"), load_model(f"{bucket.url}/model.zarr")):
        content = cloudpickle.dumps(one)
        assert not any(secret in content for secret in secrets)
