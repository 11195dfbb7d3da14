"""How far a pass has got: on one partition, and on a cluster's workers."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from dkm.polling import Callback, Cancelled, on_poll, poll

TOPIC = "dkm-progress"
_REPORT_SECONDS = 0.5


@dataclass
class Meter:
    """Of one partition. A row counts each time that it is visited."""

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


def expect_rows(count: int) -> None:
    """The present task has so many more to visit."""
    _meter.get(Meter()).total += count


def count_rows(count: int) -> None:
    """The present task has finished with so many more."""
    meter = _meter.get(Meter())
    meter.done, meter.row = meter.done + count, 0
    poll()


def in_touch(worker: Any, reports: bool, done: Callable[[], float]) -> Callback:
    """For a task's threads on a worker: they stop once the client has let the task go."""
    task, last = worker.state.tasks[worker.get_current_task()], time.monotonic()

    def callback(_: int) -> None:
        nonlocal last
        if task.state == "cancelled":
            raise Cancelled
        if reports and (now := time.monotonic()) > last + _REPORT_SECONDS:
            last = now
            worker.log_event(TOPIC, (*task.key, done()))

    return callback


def reported(client: Any, name: str) -> dict[int, float]:
    """The share that is done, for each task of a pass that has reported."""
    return {number: done for _, (of, number, done) in client.get_events(TOPIC) if of == name}
