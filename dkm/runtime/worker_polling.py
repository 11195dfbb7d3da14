"""What a poll does on a worker: learn of a cancellation, and tell the client of progress."""

import time
from collections.abc import Callable
from typing import Any

from dkm.polling import Callback, Cancelled

TOPIC = "dkm-progress"
_REPORT_SECONDS = 0.5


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
