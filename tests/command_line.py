"""Run the command line: in this process, or in one that can be signalled."""

import io
import json
import multiprocessing
import os
import resource
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from dkm.cli import main
from dkm.storage.arrays import LabelSink

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["warm_process"])


def dkm(*words, status=0):
    """The command's stdout and stderr."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        code = main(list(map(str, words)))
    assert code == status, err.getvalue()
    return out.getvalue(), err.getvalue()


def summary_of(*words):
    return json.loads(dkm(*words, "--json")[0])


def refusal(*words):
    """The one message of a command that is refused."""
    out, err = dkm(*words, status=2)
    assert out == "" and "Traceback" not in err and err.count("dkm: error: ") == 1
    return err.partition("dkm: error: ")[2]


def start(words, log, prepare=None):
    """The command in a process of its own. `prepare` runs there first."""
    return fork(_run, list(map(str, words)), log, prepare)


def fork(function, *arguments):
    """Call a function in a new process, which starts at once: see warm_process.py."""
    process = PROCESSES.Process(target=function, args=arguments)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        process.start()
    return process


def _run(words, log, prepare):
    if prepare:
        prepare()
    with Path(log).open("a", buffering=1) as file, redirect_stdout(file), redirect_stderr(file):
        sys.exit(main(words))


def limit_files(size):
    """Writes past this size fail, as on a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def die_while_labelling():
    write = LabelSink.write
    LabelSink.write = lambda *args: (write(*args), os.kill(os.getpid(), signal.SIGKILL))
