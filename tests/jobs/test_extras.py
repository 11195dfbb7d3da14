"""Each extra output is whole or absent, and replaces only what dkm wrote."""

import errno
import os
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import zarr
from command_line import dkm, limit_files, refusal, start
from stores import snapshot

from dkm.storage.paths import StoragePath

OUTPUTS = [
    ("--labels", "L.npy"),
    ("--labels", "L.tif"),
    ("--labels", "L.nc"),
    ("--labels", "folder"),
    ("--centers", "C.npy"),
    ("--centers", "C.csv"),
]
each_output = pytest.mark.parametrize(("option", "name"), OUTPUTS)


@pytest.fixture(autouse=True)
def fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("image.npy", np.random.default_rng(0).normal(size=(30, 40, 2)))
    start = ("--feature-dim", 2, "--init", "forgy", "--max-iter", 2)
    return "fit", tmp_path / "image.npy", *start, "-o", tmp_path / "out.zarr", "-k"


def content(name):
    path = Path(name)
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [file.read_bytes() for file in files]


def file_of(name):
    return Path(name, "image.npy") if name == "folder" else Path(name)


def no_attributes(*_):
    raise OSError(errno.ENOTSUP, "Operation not supported")


@each_output
@pytest.mark.parametrize("attributes", [True, False])
def test_added_without_a_refit_and_replaced_only_on_request(
    fit, option, name, attributes, monkeypatch
):
    if not attributes:
        monkeypatch.setattr(os, "setxattr", no_attributes, raising=False)
    dkm(*fit, 3)
    out, err = dkm(*fit, 3, option, name)
    assert name in out and "already holds" in err and "Clustering" not in err
    first, written = content(name), file_of(name).stat().st_mtime_ns
    dkm(*fit, 3, option, name)
    assert file_of(name).stat().st_mtime_ns == written
    dkm(*fit, 2, "--overwrite")  # which leaves the output of the other job behind
    assert "Add --overwrite" in refusal(*fit, 2, option, name) and content(name) == first
    dkm(*fit, 2, option, name, "--overwrite")
    assert content(name) != first
    dkm(*fit, 3, option, name, "--overwrite")
    assert content(name) == first and not list(Path().glob(".*"))


@each_output
@pytest.mark.parametrize("edited", [True, False])
def test_a_users_file_is_never_replaced(fit, option, name, edited, monkeypatch):
    dkm(*fit, 3, *((option, name) if edited else ()))
    file_of(name).parent.mkdir(exist_ok=True)
    with file_of(name).open("ab") as file:
        file.write(b"mine")
    before = snapshot(".")
    monkeypatch.delattr("dkm.engine.open_dataset")  # the refusal comes before any read
    for k in (3, 2):
        assert "never replaced" in refusal(*fit, k, option, name, "--overwrite")
        assert snapshot(".") == before


@each_output
def test_a_copy_that_lost_its_receipt_still_counts_as_done(fit, option, name):
    dkm(*fit, 3, option, name)
    Path(name).rename("moved")
    file_of(name).parent.mkdir(exist_ok=True)
    file_of(name).write_bytes(*content("moved"))
    before = snapshot(".")
    dkm(*fit, 3, option, name)
    assert snapshot(".") == before


def test_what_a_user_adds_to_a_folder_is_kept(fit):
    Path("folder").mkdir()  # an empty one is free
    dkm(*fit, 3, "--labels", "folder")
    Path("folder/.DS_Store").touch()
    dkm(*fit, 2, "--labels", "folder", "--overwrite")
    mine = Path("folder/mine")
    for add in (mine.touch, mine.mkdir, partial(mine.symlink_to, "image.npy")):
        add()
        dkm(*fit, 2, "--labels", "folder")
        assert "never replaced" in refusal(*fit, 3, "--labels", "folder", "--overwrite")
        mine.rmdir() if mine.is_dir() else mine.unlink()
    Path("file").touch()
    Path("L.npy").mkdir()
    for name in ("file", "L.npy"):
        assert "never replaced" in refusal(*fit, 2, "--labels", name, "--overwrite")
    for name in ("image.npy", ".", "out.zarr/more"):
        assert "would change" in refusal(*fit, 2, "--labels", name, "--overwrite")


def die_before_moving(name):
    for method in ("rename", "replace"):

        def dying(self, target, move=getattr(Path, method)):  # noqa: B008
            if Path(target).name == name:
                os.kill(os.getpid(), signal.SIGKILL)
            return move(self, target)

        setattr(Path, method, dying)


@pytest.mark.slow
@each_output
def test_a_kill_leaves_the_old_one_or_none_and_a_rerun_tidies_up(fit, option, name, tmp_path):
    dkm(*fit, 3, option, name)
    new = content(name)
    dkm(*fit, 2, option, name, "--overwrite")
    old = content(name)
    words = (*fit, 3, option, tmp_path / name, "--overwrite")
    process = start(words, os.devnull, partial(die_before_moving, name))
    process.join()
    assert process.exitcode == -signal.SIGKILL and list(Path().glob(".*.partial"))
    assert not Path(name).exists() or content(name) == old
    assert "already holds" in dkm(*words)[1]
    assert content(name) == new and not list(Path().glob(".*"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["L.npy", "L.tif", "L.nc", "folder"])
def test_a_disk_that_fills_at_the_last_byte_leaves_nothing(fit, name, tmp_path):
    words = (*fit, 200, "--labels", tmp_path / name)
    dkm(*words)
    size = file_of(name).stat().st_size
    StoragePath.at(name).remove()
    process = start(words, tmp_path / "log", partial(limit_files, size - 1))
    process.join()
    assert process.exitcode == 1 and "Traceback" not in Path("log").read_text()
    assert sorted(os.listdir()) == ["image.npy", "log", "out.zarr"]  # noqa: PTH208


def test_a_config_files_outputs_lie_beside_it(fit):
    Path("job").mkdir()
    Path("job/job.toml").write_text('labels = "L.npy"\ncenters = "C.csv"\nmax-skipped = "1%"')
    dkm(*fit, 3, "--config", "job/job.toml")
    np.testing.assert_array_equal(np.load("job/L.npy"), zarr.open_array("out.zarr/labels"))
    assert Path("job/C.csv").exists()
