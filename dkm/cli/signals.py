"""Turn a request to stop into an exception, so that a job unwinds and saves its checkpoint."""

import signal
import sys
import threading
from types import FrameType
from typing import Any, Self

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class Stopped(BaseException):
    """Raised on the main thread. Its message is the signal's name."""


class StopSignals:
    """Raises `Stopped` once. Batch systems signal twice, and that must not cut the saving short."""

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
