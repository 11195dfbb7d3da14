"""How the layers below a job tell whoever watches it what is going on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from dkm.polling import on_poll, poll

if TYPE_CHECKING:  # `dkm --help` must not wait for NumPy
    from dkm.model import Progress


class Monitor:
    """Hears how a job goes, inside its `with` block. This one says nothing."""

    listens = False

    def say(self, message: str) -> None:
        """A stage begins."""

    def note(self, message: str) -> None:
        """Something has happened, and the stage goes on."""

    def advance(self, progress: "Progress") -> None:
        pass

    @contextmanager
    def following(self, n_rows: int, done: Callable[[], float]) -> Iterator[None]:
        """A pass runs in this block. Any thread may ask what share of it is `done`."""
        yield

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._token)


_current = ContextVar("monitor", default=Monitor())  # noqa: B039
current_monitor = _current.get


@dataclass
class Meter:
    """How far a task has got. A row counts each time that it is visited."""

    total: int = 0
    done: int = 0
    row: int = 0  # in the present block, at the last poll

    def hear(self, row: int) -> None:
        self.row = max(self.row, row)

    @property
    def share(self) -> float:
        return min(1.0, (self.done + self.row) / max(1, self.total))


_meter: ContextVar[Meter] = ContextVar("meter")


@contextmanager
def metered(meter: Meter) -> Iterator[None]:
    token = _meter.set(meter)
    try:
        with on_poll(meter.hear):
            poll()
            yield
        meter.done = meter.total = 1
    finally:
        _meter.reset(token)


@contextmanager
def counting(n_rows: int) -> Iterator[None]:
    """For a pass that no executor runs."""
    with metered(meter := Meter(n_rows)), current_monitor().following(n_rows, lambda: meter.share):
        yield


def expect_rows(count: int) -> None:
    """The present task has so many more to visit."""
    _meter.get(Meter()).total += count


def count_rows(count: int) -> None:
    """The present task has finished with so many more."""
    meter = _meter.get(Meter())
    meter.done, meter.row = meter.done + count, 0
    poll()
