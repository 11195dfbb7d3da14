"""The command line: signals and exit codes. Heavy libraries load only once a command runs."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Any, Self

from dkm.cli.arguments import parse_arguments
from dkm.cli.commands import run
from dkm.cli.display import Display
from dkm.errors import InputError, RunError
from dkm.storage.location import is_storage_error, redact

DONE, FAILED, BAD_INPUT, RESUMABLE = 0, 1, 2, 75
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


def main(argv: Sequence[str] | None = None) -> int:
    with StopSignals() as signals:
        try:
            run(parse_arguments(sys.argv[1:] if argv is None else argv))
            sys.stdout.flush()
        except (Exception, Stopped) as error:
            signals.disarm()
            # A library may wrap the exception that a signal raised inside it.
            return _explain(signals.stop or error)
    return DONE


def _explain(error: BaseException) -> int:
    """Say why the command ended early, and return its exit code."""
    if isinstance(error, Stopped):
        Display().say(f"dkm: stopped by {error}. Run the same command to resume.")
        return RESUMABLE
    if isinstance(error, BrokenPipeError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exit flushes it again
    if isinstance(error, InputError | RunError) or is_storage_error(error):
        message = f"dkm: error: {error}"
    elif isinstance(error, MemoryError):
        message = "dkm: error: Out of memory. Lower --memory, or run where more memory is free."
    else:
        message = "".join(traceback.format_exception(error)).rstrip()
    print(redact(message), file=sys.stderr)
    return BAD_INPUT if isinstance(error, InputError) else FAILED


class Stopped(BaseException):
    """Raised on the main thread. Its message is the signal's name."""


class StopSignals:
    """Turns a request to stop into `Stopped`, so that a job unwinds and saves its checkpoint.

    It raises once: batch systems signal twice, and that must not cut the saving short.
    """

    def __init__(self) -> None:
        self.stop: Stopped | None = None
        self._armed = True

    def __enter__(self) -> Self:
        self._handlers = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}
        self._hook, sys.unraisablehook = sys.unraisablehook, self._retry
        return self

    def __exit__(self, *exception: object) -> None:
        sys.unraisablehook = self._hook
        for number, handler in self._handlers.items():
            # A late signal must not replace the exit code of a process that is already leaving.
            signal.signal(number, signal.SIG_IGN if self.stop else handler)

    def disarm(self) -> None:
        self._armed = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._armed and not isinstance(_root_cause(sys.exception()), Stopped):
            self.stop = Stopped(signal.Signals(number).name)
            raise self.stop

    def _retry(self, unraisable: Any) -> None:
        """Python drops an exception raised in a finalizer, or in a callback from LLVM."""
        if not isinstance(unraisable.exc_value, Stopped):
            self._hook(unraisable)
            return
        target = threading.main_thread().ident, signal.Signals[str(unraisable.exc_value)]
        timer = threading.Timer(0.05, signal.pthread_kill, target)
        timer.daemon = True
        timer.start()


def _root_cause(error: BaseException | None) -> BaseException | None:
    """The exception being handled, or the `Stopped` that led to it."""
    while error is not None and not isinstance(error, Stopped) and error.__context__ is not None:
        error = error.__context__
    return error
