"""Publishing a result, and the lock, without the engine."""

import errno
import fcntl
import itertools
import os
import signal
import socket
import sys

import numpy as np
import pytest
import zarr
from command_line import fork
from hypothesis import given, settings
from hypothesis import strategies as st
from stores import snapshot

from dkm.errors import InputError
from dkm.model import Progress
from dkm.storage import checkpoints, lock
from dkm.storage.arrays import LabelSink
from dkm.storage.workspace import Workspace


def publish(output, value, before=lambda: None):
    workspace = Workspace(output, ("fit",))
    with workspace.claimed():
        draft = workspace.new_path("draft")
        group = draft.open_group("w-")
        for name in ("a", "b"):
            group.create_array(name, data=np.full(2, value))
        before()
        workspace.publish(draft, "fit")


def contents(output):
    group = Workspace(output, ("fit",)).output.open_group()
    return {int(value) for name in ("a", "b") for value in group[name][...]}


def publish_until_killed(output, value, changes):
    """Die at once after so many changes to the disk."""
    count = itertools.count()

    def audit(event, arguments):
        if event in ("os.rename", "os.remove", "os.rmdir") and next(count) == changes:
            os.kill(os.getpid(), signal.SIGKILL)

    publish(output, value, before=lambda: sys.addaudithook(audit))


@pytest.mark.slow
def test_a_kill_at_any_step_leaves_the_old_result_or_the_new(tmp_path):
    output, outcomes = tmp_path / "out.zarr", set()
    publish(output, 1)
    for changes in itertools.count():
        (old,), new = contents(output), changes + 2
        process = fork(publish_until_killed, output, new, changes)
        process.join()
        moving = not output.exists()
        with Workspace(output, ("fit",)).claimed():
            assert contents(output) in ([{new}] if moving else [{old}, {new}])
        assert [path.name for path in tmp_path.iterdir()] == ["out.zarr"]
        outcomes.add("moving" if moving else "new" if contents(output) == {new} else "old")
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
    assert outcomes == {"old", "moving", "new"}


def test_the_lock_holds_until_its_run_ends(tmp_path):
    first, second = (Workspace(tmp_path / "out.zarr", ("fit",)) for _ in range(2))
    with first.claimed():
        for _ in range(2):
            with pytest.raises(InputError, match="Another run"), second.claimed():
                pass
    with second.claimed():
        assert second.finished() is None


def test_a_linked_output_is_replaced_where_it_lives(tmp_path):
    publish(tmp_path / "real.zarr", 1)
    (tmp_path / "link.zarr").symlink_to("real.zarr")
    publish(tmp_path / "link.zarr", 2)
    assert (tmp_path / "link.zarr").is_symlink() and contents(tmp_path / "real.zarr") == {2}


def test_patterns_in_a_name_are_only_text(tmp_path):
    for name in ("run1.zarr", "run[1].zarr", "run*.zarr", "run*.zarr"):
        publish(tmp_path / name, len(name))
    assert [contents(path) for path in sorted(tmp_path.iterdir())] == [{9}, {9}, {11}]


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_a_live_run_is_respected_and_a_dead_one_is_not(tmp_path, monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.02)
    first = Workspace(tmp_path / "out.zarr", ("fit",))
    with first.claimed():
        monkeypatch.setattr(socket, "gethostname", lambda: "another node")
        with pytest.raises(InputError, match="Another run"):
            publish(tmp_path / "out.zarr", 1)
        first.lock._lease._released.set()  # as if it had been killed
        first.lock._lease._renewer.join()
        monkeypatch.setattr(lock, "EXPIRE_SECONDS", 0.1)
        publish(tmp_path / "out.zarr", 2)
    assert contents(tmp_path / "out.zarr") == {2} and os.listdir(tmp_path) == ["out.zarr"]  # noqa: PTH208


@pytest.mark.parametrize(
    "name",
    [
        *(f"out.zarr/{folder}notes.txt" for folder in ("", "a/", "a/c/", "a/mine/")),
        *(f"out.zarr.partial/{name}" for name in ("notes.txt", "job.json", "checkpoint.npz")),
    ],
)
def test_the_users_own_files_are_never_deleted(tmp_path, name):
    publish(tmp_path / "out.zarr", 1)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=r"notes\.txt|holds something else"):
        publish(tmp_path / "out.zarr", 2)
    assert snapshot(tmp_path) == before


def test_a_checkpoint_returns_its_arrays_or_says_that_it_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "PIECE_BYTES", 1_000)
    arrays = {
        "large": np.arange(5_000, dtype=np.uint16),
        "columns": np.arange(6.0).reshape(2, 3).T,
        "empty": np.empty((0, 3)),
        "word": np.array("tol"),
    }
    workspace = Workspace(tmp_path / "out.zarr", ("fit",))
    with workspace.claimed(), checkpoints.Checkpointer(workspace) as checkpointer:
        checkpointer.offer(Progress("iterating", 7, None, None, lambda: arrays))
    loaded, iteration = checkpoints.load_checkpoint(workspace)
    assert iteration == 7 and loaded.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)
    content = bytearray(workspace.checkpoint.read())
    content[3_000] ^= 1
    workspace.checkpoint.write(content)
    with pytest.raises(InputError, match="damaged"):
        checkpoints.load_checkpoint(workspace)


def test_a_checkpoint_writes_a_large_array_once_and_survives_a_failed_write(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "OWN_FILE_BYTES", 1_000)
    monkeypatch.setattr(checkpoints, "PIECE_BYTES", 1_500)
    workspace = Workspace(tmp_path / "out.zarr", ("fit",))
    checkpointer, start = (
        checkpoints.Checkpointer(workspace),
        np.arange(800.0).reshape(-1, 8)[:, :3],
    )

    def save(step):
        arrays = {"start": start, "anchors": start, "centers": start + step}
        checkpointer.offer(Progress("iterating", step, None, None, lambda: arrays))
        checkpointer._save()
        return set(tmp_path.glob("*/array-*"))

    def fail(path, arrays, store=checkpoints._store):
        if path == workspace.checkpoint:
            raise OSError("full")
        store(path, arrays)

    with workspace.claimed():
        workspace.record({"command": "fit"})
        first, second = save(1), save(2)
        assert len(first) == len(second) == 2 and len(first & second) == 1
        with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
            patch.setattr(checkpoints, "_store", fail)
            save(3)
    workspace = Workspace(tmp_path / "out.zarr", ("fit",))
    loaded, iteration = checkpoints.load_checkpoint(workspace)
    assert iteration == 2 and loaded["start"] is loaded["anchors"]
    assert np.array_equal(loaded["start"], start) and np.array_equal(loaded["centers"], start + 2)
    min(second).unlink()
    with pytest.raises(InputError, match="damaged"):
        checkpoints.load_checkpoint(workspace)
    with workspace.claimed():
        workspace.forget()
    assert not list(tmp_path.iterdir())


@settings(max_examples=30)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=8), st.integers(1, 7), st.randoms())
def test_uneven_blocks_fill_every_chunk_once_in_any_merge_order(sizes, chunk, random):
    edges = np.cumsum([0, 1, *sizes])
    labels, written = np.arange(edges[-1], dtype=np.int32), []

    class Recording(zarr.storage.MemoryStore):
        async def set(self, key, value):
            written.append(key)
            await super().set(key, value)

    group = zarr.create_group(Recording())
    sink = LabelSink.create(group, labels.shape, (chunk,), ("row",), {}, distances=True)
    parts = [
        sink.write((slice(start, stop),), labels[start:stop], labels[start:stop] / 2)
        for start, stop in itertools.pairwise(edges)
    ]
    while len(parts) > 1:
        at = random.randrange(len(parts) - 1)
        parts[at : at + 2] = [sink.merge(*parts[at : at + 2])]
    assert parts == [[]] and len(written) == len(set(written))
    np.testing.assert_array_equal(group["labels"][...], labels)
    np.testing.assert_array_equal(group["distances"][...], labels / 2)
