"""Jobs in real processes that are killed, signalled, doubled or starved of disk."""

import functools
import json
import os
import random
import re
import signal
import time

import pytest
from command_line import die_while_labelling, dkm, limit_files, refusal, start, summary_of
from shell_tools import eventually, text_of
from stores import snapshot, store, stored_bits
from synthetic import slow_rows

from dkm import load_model
from dkm.cli import Stopped, StopSignals
from dkm.errors import InputError
from dkm.progress import Display


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A fit of 120 iterations, and the bits of its uninterrupted run."""
    folder = tmp_path_factory.mktemp("resume")
    data = store(folder / "data.zarr", slow_rows(40_000), chunk_rows=5_000)
    words = ("fit", data, "-k", 20, "--init", "forgy", "--tol", 0, "--max-iter", 120)
    assert summary_of(*words, "-o", folder / "whole.zarr")["n_iter"] == 120
    return words, stored_bits(folder / "whole.zarr")


def slow_down(seconds=0.05):
    """Stretch each iteration, so that a quick fit lasts long enough to be hit."""
    advance = Display.advance
    Display.advance = lambda self, progress: (advance(self, progress), time.sleep(seconds))


def last_iteration(log):
    return int([0, *re.findall(r" iteration (\d+) ", text_of(log))][-1])


@pytest.mark.slow
def test_twenty_kills_at_random_moments_change_no_bit(job, tmp_path):
    (words, expected), output = job, tmp_path / "out.zarr"
    moments, resumed = random.Random(0), []
    for attempt in range(20):
        log = tmp_path / f"{attempt}.log"
        process = start((*words, "-o", output, "--memory", f"{100 + attempt}MB"), log, slow_down)
        if attempt % 4:  # the others die as they start
            eventually(functools.partial(last_iteration, log), log=log)
        time.sleep(moments.uniform(0, 0.5))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL, text_of(log)
        assert not output.exists()
        resumed += map(int, re.findall(r"Resuming from iteration (\d+)", text_of(log)))
    assert resumed == sorted(resumed) and len(set(resumed)) > 5
    with pytest.raises(InputError, match="not finished"):
        load_model(output)
    assert summary_of(*words, "-o", output)["resumed_from"] >= resumed[-1]
    assert stored_bits(output) == expected and not (tmp_path / "out.zarr.partial").exists()


def test_a_kill_while_labelling_keeps_the_old_result_and_the_fit(job, tmp_path):
    (words, expected), output = job, tmp_path / "out.zarr"
    dkm(*words[:3], 2, *words[4:], "-o", output)
    old = snapshot(output)
    process = start((*words, "-o", output, "--overwrite"), tmp_path / "log", die_while_labelling)
    process.join()
    assert process.exitcode == -signal.SIGKILL and snapshot(output) == old
    out, err = dkm(*words, "-o", output, "--overwrite", "--json")
    assert json.loads(out)["resumed_from"] == 120 and "objective" not in err
    assert stored_bits(output) == expected


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_the_last_iteration_and_exits_75(job, tmp_path, number):
    (words, expected), log = job, tmp_path / "log"
    words = (*words, "-o", tmp_path / "out.zarr")
    process = start(words, log, slow_down)
    eventually(lambda: last_iteration(log) >= 2, log=log)
    assert "Another run" in refusal(*words)
    for _ in range(2):  # as a batch system and the job's script may both do
        os.kill(process.pid, number)
    process.join()
    assert process.exitcode == 75 and "Traceback" not in text_of(log)
    assert "--seed was 0, and is now 1" in refusal(*words, "--seed", 1)
    assert summary_of(*words)["resumed_from"] - last_iteration(log) in (0, 1)
    assert stored_bits(tmp_path / "out.zarr") == expected


def test_a_checkpoint_is_never_used_for_other_values(job, tmp_path):
    rows, output = slow_rows(2_000), tmp_path / "out.zarr"
    words = ("fit", store(tmp_path / "data.zarr", rows), *job[0][2:], "-o", output)
    start(words, tmp_path / "log", die_while_labelling).join()
    rows[1_234, 5] = 0.5
    store(tmp_path / "data.zarr", rows)
    assert "other values" in refusal(*words)
    assert summary_of(*words, "--overwrite")["resumed_from"] is None


@pytest.mark.parametrize("size", [1_000, 20_000])  # too small for the checkpoint; for the result
def test_a_full_disk_loses_no_finished_result(job, tmp_path, size):
    (words, expected), output = job, tmp_path / "out.zarr"
    dkm(*words[:3], 2, *words[4:], "-o", output)
    old = snapshot(output)
    words = (*words, "-o", output, "--overwrite")
    process = start(words, os.devnull, functools.partial(limit_files, size))
    process.join()
    assert process.exitcode == 1 and snapshot(output) == old
    dkm(*words)
    assert stored_bits(output) == expected


def test_a_signal_that_python_drops_in_a_finalizer_is_raised_again():
    class Signalled:
        def __del__(self):
            signal.raise_signal(signal.SIGUSR1)

    before = {number: signal.getsignal(number) for number in signal.valid_signals()}
    with StopSignals() as signals:
        with pytest.raises(Stopped, match="SIGUSR1"):
            Signalled()
            time.sleep(30)
        signals.stop = None  # so that the handlers are restored
    assert {number: signal.getsignal(number) for number in before} == before
