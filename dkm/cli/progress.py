"""Progress on stderr: one line that updates on a terminal, timestamped lines in a log."""

import shutil
import sys
import threading
import time
from typing import TYPE_CHECKING, Self

from dkm.jobs.job import Monitor
from dkm.storage.location import redact

if TYPE_CHECKING:  # `dkm --help` must not wait for NumPy
    from dkm.model import Progress

_REDRAW_SECONDS = 0.1
_CLEAR_LINE = "\r\x1b[K"


class Display(Monitor):
    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._started = time.monotonic()
        self._drawn: float | None = None  # when the line that is still open was drawn
        self._lock = threading.RLock()  # the compile notice may come from any thread

    def say(self, message: str) -> None:
        with self._lock:
            self._erase()
            stamp = "" if self._live else time.strftime("%Y-%m-%dT%H:%M:%S%z ")
            print(f"{stamp}{redact(message)}", file=sys.stderr, flush=True)

    def advance(self, progress: "Progress") -> None:
        text = _describe(progress)
        now = time.monotonic()
        if not self._live:
            self.say(text)
        elif self._drawn is None or now - self._drawn > _REDRAW_SECONDS:
            line = f"{text}  [{now - self._started:.1f} s]"
            width = shutil.get_terminal_size().columns - 1  # a wrapped line cannot be redrawn
            print(_CLEAR_LINE + line[:width], end="", file=sys.stderr, flush=True)
            self._drawn = now

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._erase()

    def _erase(self) -> None:
        if self._drawn is not None:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
            self._drawn = None


def _describe(progress: "Progress") -> str:
    parts = ["seeding" if progress.stage == "seeding" else f"iteration {progress.iteration}"]
    if progress.objective is not None:
        parts.append(f"objective {progress.objective:.10g}")
    if progress.moved is not None:
        parts.append(f"rows moved {progress.moved:,}")
    return "  ".join(parts)
