"""Progress on stderr: one bar in a terminal or a notebook, or timestamped lines in a log."""

import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from dkm.monitor import Monitor
from dkm.storage.location import redact

if TYPE_CHECKING:  # `dkm --help` must not wait for NumPy
    from dkm.model import Progress

REDRAW_SECONDS = 0.2
LONG_SECONDS = 0.5  # a shorter pass gets no bar, and a shorter command never loads tqdm
SILENT_SECONDS = 20.0  # the most that a log goes without a line
_ROWS = "{n_fmt}/{total_fmt} rows, {rate_noinv_fmt}, {remaining} left"
_UNITS: dict[str, Any] = {"unit": " rows", "unit_scale": True}


class _Pass(NamedTuple):
    n_rows: int
    done: Callable[[], float]
    started: float


class Display(Monitor):
    """A thread of its own draws it, so it goes on while the job's thread is in a long call."""

    listens = True

    def __init__(self, stage: str = "Opening the input", *, stays: bool = False) -> None:
        """`stays`: the bar shows from the start, and is left at the end."""
        self._in_notebook = "ipykernel" in sys.modules and hasattr(sys.stderr, "pub_thread")
        self._live, self._stays = self._in_notebook or sys.stderr.isatty(), stays
        self._stage, self._step, self._figures = stage, "", ""  # the last outlasts its stage
        self._started = self._stage_started = self._last_line = time.monotonic()
        self._pass: _Pass | None = None
        self._drawn: _Pass | None = None
        self._bar: Any = None
        self._lock, self._ended = threading.RLock(), threading.Event()

    def say(self, message: str) -> None:
        with self._lock:
            self._stage, self._step = redact(message).rstrip("."), ""
            self._stage_started = time.monotonic()
            self.note(message)

    def note(self, message: str) -> None:
        with self._lock:
            if self._bar is not None and not hasattr(self._bar, "container"):  # a widget's
                self._bar.clear()
            stamp = "" if self._live else time.strftime("%Y-%m-%dT%H:%M:%S%z ")
            print(f"{stamp}{redact(message)}", file=sys.stderr, flush=True)
            self._last_line = time.monotonic()

    def advance(self, progress: "Progress") -> None:
        figures = [] if progress.objective is None else [f"objective {progress.objective:.10g}"]
        figures += [] if progress.moved is None else [f"rows moved {progress.moved:,}"]
        step = "seeding" if progress.stage == "seeding" else f"iteration {progress.iteration}"
        self._step, self._figures = step, "  ".join([step, *figures])
        if not self._live:
            self.note(self._figures)

    @contextmanager
    def following(self, n_rows: int, done: Callable[[], float]) -> Iterator[None]:
        self._pass = _Pass(n_rows, done, time.monotonic()) if n_rows else None
        try:
            yield
        finally:
            self._pass = None

    def __enter__(self) -> Self:
        if self._live and self._stays:
            self._draw()
        threading.Thread(target=self._keep_showing, name="dkm-progress", daemon=True).start()
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self._ended.set()
        with self._lock:
            if self._bar is not None:
                if self._stays and exception[0] is None:
                    self._bar.n, self._bar.desc = self._bar.total, self._figures
                    self._bar.bar_format = "{percentage:3.0f}%|{bar}| {desc}  " + self._elapsed()
                self._bar.close()

    def _keep_showing(self) -> None:
        with suppress(OSError, ValueError):  # a closed stream is for the job itself to report
            while not self._ended.wait(REDRAW_SECONDS):
                with self._lock:
                    now = time.monotonic()
                    if self._ended.is_set():
                        return
                    if self._live and now - self._started > LONG_SECONDS:
                        self._draw()
                    elif not self._live and now - self._last_line > SILENT_SECONDS:
                        self.note(self._describe())

    def _elapsed(self) -> str:
        return f"[{time.monotonic() - self._started:.1f} s]"

    def _describe(self) -> str:
        from tqdm import tqdm

        current, now = self._pass, time.monotonic()
        text = f"{self._stage}: {now - self._stage_started:,.0f} s so far"
        if current is None:
            return text
        figures = int(current.done() * current.n_rows), current.n_rows, now - current.started
        layout = "{percentage:.0f}% of a pass, " + _ROWS
        return f"{text}; {tqdm.format_meter(*figures, bar_format=layout, **_UNITS)}"

    def _draw(self) -> None:
        bar, current, now = self._own_bar(), self._pass, time.monotonic()
        if current is None or now - current.started < LONG_SECONDS:
            step = self._step and self._figures
            bar.bar_format, bar.desc = "{desc}  " + self._elapsed(), step or self._stage
            bar.refresh()
            return
        if current is not self._drawn:
            self._drawn, bar.desc = current, self._step and f"after {self._step}: "
            bar.bar_format = "{desc}{percentage:3.0f}%|{bar}| " + _ROWS
            bar.reset(current.n_rows)
            bar.start_t -= now - current.started
        bar.n = max(bar.n, int(current.done() * current.n_rows))
        bar.refresh()

    def _own_bar(self) -> Any:
        if self._bar is None:
            with warnings.catch_warnings(action="ignore"):  # without ipywidgets, the bar is text
                from tqdm.autonotebook import tqdm

            self._bar = tqdm(
                desc=self._stage,
                total=1,
                bar_format="{desc}",
                file=sys.stderr,
                leave=self._stays,
                smoothing=0,
                **_UNITS,
                **({} if self._in_notebook else _terminal_size()),
            )
        return self._bar


def _terminal_size() -> dict[str, Any]:
    """A terminal that a program has opened may have no size, and tqdm would then draw nothing."""
    with suppress(OSError):
        if min(os.get_terminal_size(sys.stderr.fileno())) > 2:
            return {"dynamic_ncols": True}
    return {"ncols": 79, "nrows": 24}
