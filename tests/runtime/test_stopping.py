"""Real signals during work that would never end, and what a long pass shows meanwhile."""

import fcntl
import os
import pty
import re
import signal
import struct
import sys
import termios
import threading
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import dask
import numpy as np
import pytest
from command_line import start, summary_of
from distributed import Client
from shell_tools import eventually, text_of

from dkm import KMeans, progress
from dkm.engine.memory import to_label
from dkm.errors import RunError
from dkm.kernels.base.rows import as_rows
from dkm.kernels.direct import nearest_directly
from dkm.passes.base import BlockPass
from dkm.passes.reading import reading_for
from dkm.passes.runner import Runner
from dkm.polling import Cancelled, Pool, aside, poll
from dkm.progress import Display
from dkm.readers import open_source
from dkm.runtime import cluster_executor
from dkm.runtime.clusters import local_cluster
from dkm.settings import Settings
from dkm.storage import checkpoints

ROWS = np.random.default_rng(0).normal(size=(400_000, 8))


@pytest.fixture(autouse=True)
def ctrl_c_as_in_a_script():
    """Other tests import dask-jobqueue, which takes it over."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def run_pass(summarize):
    source = open_source(ROWS, Settings())
    with closing(Runner(source, to_label(source, 1000), 50_000_000)) as runner:
        assert runner.plan.n_blocks > 1

        @dataclass
        class Own(BlockPass):  # local, so that workers get its code
            merge = staticmethod(max)

            def summarize(self, block):
                return summarize(block) or 0

        runner.run(reading_for(source, Settings(), None), {0: Own()})


def endless(folder):
    """For a pass. Each thread that is in it has a file in the folder."""

    def summarize(block):
        (mark := Path(folder, f"{os.getpid()}-{threading.get_ident()}")).touch()
        try:
            while True:  # only the kernel polls
                nearest_directly(as_rows(block.values), block.values[:500], True)
        finally:
            mark.unlink()

    return summarize


@contextmanager
def interrupted_once(condition):
    def interrupt():
        eventually(condition)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        yield


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_every_thread_of_a_pass(threads, tmp_path):
    expected = KMeans(3, random_state=0).fit(ROWS[:20_000]).inertia_
    with dask.config.set(num_workers=threads), interrupted_once(lambda: any(tmp_path.iterdir())):
        run_pass(endless(tmp_path))
    eventually(lambda: not any(tmp_path.iterdir()))
    assert KMeans(3, random_state=0).fit(ROWS[:20_000]).inertia_ == expected


def test_ctrl_c_stops_the_workers_too(client, tmp_path):
    with interrupted_once(lambda: len(list(tmp_path.iterdir())) == 2):
        run_pass(endless(tmp_path))
    eventually(lambda: not any(tmp_path.iterdir()))
    eventually(lambda: not any(client.run(lambda dask_worker: dask_worker.active_keys).values()))


def test_a_pool_cancels_its_tasks_and_theirs():
    def forever():
        started.set()
        while True:
            poll()

    def nested():
        with Pool(1) as inner:
            inner.submit(forever).result()

    started = threading.Event()
    with pytest.raises(ZeroDivisionError), Pool(1) as pool:
        running, queued = pool.submit(nested), pool.submit(forever)
        started.wait()
        _ = 1 / 0
    assert isinstance(running.exception(), Cancelled) and queued.cancelled()


def hang_in_the_second_checkpoint():
    store, stored = checkpoints._store, []

    def hang(path, arrays):
        if stored:
            print("hanging", flush=True)
            threading.Event().wait()
        store(path, arrays)
        stored.append(path)

    checkpoints._store, Display.advance = hang, lambda *_: time.sleep(0.3)


@pytest.mark.slow
def test_a_job_that_cannot_unwind_still_exits_75_and_resumes(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS[:20_000])
    words, log = ("fit", tmp_path / "rows.npy", "-k", 9, "--init", "forgy"), tmp_path / "log"
    process = start((*words, "-o", tmp_path / "a"), log, hang_in_the_second_checkpoint)
    eventually(lambda: "hanging" in text_of(log), log=log)
    process.terminate()
    process.join()
    assert process.exitcode == 75 and text_of(log).count("stopped by SIGTERM") == 1
    resumed, whole = (summary_of(*words, "-o", tmp_path / name) for name in "ab")
    assert resumed["resumed_from"] is not None and resumed["inertia"] == whole["inertia"]


def part_way(until):
    """For a pass: the first block ends, and the others wait half-way for a file."""

    def summarize(block):
        while block.number and not until.exists():
            poll(len(block) // 2)
            time.sleep(0.01)

    return summarize


def when(condition, action):
    def wait():
        try:
            eventually(condition)
        finally:
            action()

    threading.Thread(target=wait, daemon=True).start()


PART = r" [1-9]\d?%.* [\d.]+k/400k rows, [\d.]+k? rows/s, \d\d:\d\d left"


@pytest.mark.parametrize("size", [(24, 80), (0, 0)])
def test_a_terminal_shows_a_bar_for_a_long_pass_and_erases_it(size, tmp_path, monkeypatch):
    leader, follower = pty.openpty()
    fcntl.ioctl(follower, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))
    screen = []

    def shows_a_bar():
        screen.append(os.read(leader, 2**16).decode(errors="replace"))
        return re.search(PART, "".join(screen))

    with os.fdopen(follower, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        when(shows_a_bar, (tmp_path / "go").touch)
        with Display() as display:
            display.say("Writing labels.")
            run_pass(part_way(tmp_path / "go"))
    with suppress(OSError):  # once all that was written has been read
        while True:
            assert shows_a_bar() and screen[-1]
    os.close(leader)
    first, last = "".join(screen).split("\r\n")
    assert first == "Writing labels." and not last.split("\r")[-2].strip()
    assert max(map(len, last.split("\r"))) <= 80


@pytest.mark.parametrize("place", ["threads", pytest.param("client", marks=pytest.mark.slow)])
def test_a_log_hears_how_far_a_long_pass_is(place, request, tmp_path, monkeypatch):
    if place == "client":
        request.getfixturevalue("client")
    monkeypatch.setattr(progress, "SILENT_SECONDS", 0.1)
    with (log := tmp_path / "log").open("w") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", file)
        when(lambda: re.search(PART, text_of(log)), (tmp_path / "go").touch)
        with Display() as display:
            display.say("Writing labels.")
            run_pass(part_way(tmp_path / "go"))
    assert re.search(rf"^\d{{4}}-\S+ Writing labels: \d+ s so far;{PART}$", text_of(log), re.M)


@pytest.mark.slow
def test_a_lost_worker_is_logged_and_an_empty_local_cluster_ends_the_fit(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(cluster_executor, "_EMPTY_SECONDS", 1.0)
    with local_cluster(1) as cluster, Client(cluster) as client, Display():
        (address,) = client.nthreads()
        when(lambda: any(tmp_path.iterdir()), lambda: cluster.sync(cluster.workers[0].close))
        with pytest.raises(RunError, match="no worker for 1 s"):
            run_pass(endless(tmp_path))
    assert capsys.readouterr().err.count(f"Lost the worker {address}; workers left: 0") == 1


def test_verbose_logs_the_stages_and_iterations_and_changes_no_bit(capsys):
    quiet = KMeans(3, random_state=0).fit(ROWS[:2000])
    assert capsys.readouterr() == ("", "")
    model = KMeans(3, random_state=0, verbose=1).fit(ROWS[:2000])
    np.testing.assert_array_equal(model.predict(ROWS[:2000]), quiet.labels_)
    out, err = capsys.readouterr()
    lines = [line.partition(" ")[2] for line in err.splitlines()]
    assert out == "" and model.inertia_ == quiet.inertia_
    assert lines[:2] == ["Reading 2,000 rows.", "Clustering 2,000 rows of 8 features."]
    assert lines[-2].startswith(f"iteration {model.n_iter_}  objective")
    assert lines[-1] == "Labelling the rows."


def test_ctrl_c_does_not_wait_for_a_call_that_is_made_aside():
    started, released = threading.Event(), threading.Event()
    with interrupted_once(started.is_set):
        aside(lambda: (started.set(), released.wait()))
    released.set()
    assert aside(max, 1, 2) == 2
