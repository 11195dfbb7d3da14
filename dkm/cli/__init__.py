"""The command line: signals and exit codes. Heavy libraries load only once a command runs."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Any, Self

from dkm.cli.arguments import parse_arguments
from dkm.cli.commands import run
from dkm.errors import InputError, RunError
from dkm.progress import Display
from dkm.storage.location import is_storage_error, redact

DONE, FAILED, BAD_INPUT, RESUMABLE = 0, 1, 2, 75
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
STOPPING_SECONDS = 1.5


def main(argv: Sequence[str] | None = None) -> int:
    with StopSignals(is_process=argv is None) as signals:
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
        _say_stopped(str(error))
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


def _say_stopped(name: str) -> None:
    Display().say(f"dkm: stopped by {name}. Run the same command to resume.")


class Stopped(BaseException):
    """Raised on the main thread. Its message is the signal's name."""


class StopSignals:
    """Turns a request to stop into `Stopped`, so that a job unwinds and saves its checkpoint.

    It raises once: batch systems signal twice, and that must not cut the saving short. A job that
    is slow to unwind is ended outright, which leaves its files as sound as any kill does.
    """

    def __init__(self, is_process: bool = False) -> None:
        """`is_process`: the process ends with the block, and that must be prompt too."""
        self.stop: Stopped | None = None
        self._armed, self._left, self._is_process = True, False, is_process

    def __enter__(self) -> Self:
        # Python's handlers wait for the main thread. This pipe hears of a signal at once.
        heard, self._pipe = os.pipe()
        os.set_blocking(self._pipe, False)
        self._wakeup = signal.set_wakeup_fd(self._pipe, warn_on_full_buffer=False)
        threading.Thread(target=self._enforce, args=(heard,), daemon=True).start()
        self._handlers = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}
        self._hook, sys.unraisablehook = sys.unraisablehook, self._retry
        return self

    def __exit__(self, *exception: object) -> None:
        sys.unraisablehook = self._hook
        signal.set_wakeup_fd(self._wakeup)
        os.close(self._pipe)
        self._left = True
        for number, handler in self._handlers.items():
            # A late signal must not replace the exit code of a process that is already leaving.
            signal.signal(number, signal.SIG_IGN if self.stop else handler)

    def disarm(self) -> None:
        self._armed = False

    def _enforce(self, heard: int) -> None:
        with os.fdopen(heard, "rb", buffering=0) as pipe:
            numbers = (byte[0] for byte in iter(lambda: pipe.read(1), b""))
            number = next((each for each in numbers if each in STOP_SIGNALS), None)
            if number is None:
                return
            time.sleep(STOPPING_SECONDS)
            if self._left and not (self.stop and self._is_process):
                return
            if self._armed:  # on another thread, as stderr may be a full pipe
                name = signal.Signals(number).name
                (saying := threading.Thread(target=_say_stopped, args=(name,))).start()
                saying.join(0.1)
            os._exit(RESUMABLE)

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
