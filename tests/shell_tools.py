"""Helpers for tests that run dkm, scripts and daemons as real processes."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
AWKWARD = """a b'c"d $HOME;touch pwned;$(touch pwned)"""  # must pass through every script as text


def _command(words, cwd):
    """Scripts find the `dkm` and `snakemake` of the Python that runs the tests."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {"args": list(map(str, words)), "cwd": cwd, "env": {**os.environ, "PATH": path}}


def run(*words, status=0, cwd=None):
    done = subprocess.run(**_command(words, cwd), capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stdout + done.stderr
    return done


@contextmanager
def background(words, log, cwd=None):
    """A process in a group of its own, which is ended with the block."""
    with log.open("a") as file:
        process = subprocess.Popen(
            **_command(words, cwd), stdout=file, stderr=file, start_new_session=True
        )
    try:
        yield process
    finally:
        for ending in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, ending)
                process.wait(10)


def eventually(condition, seconds=180, log=None):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out. {text_of(log) if log else ''}"
        time.sleep(0.02)
    return value


def text_of(file):
    return file.read_text() if file.exists() else ""
