"""Long work polls now and then. That is where it is cancelled, and how its progress is known.

Kernels poll by themselves, several times a second (`kernels/base/polling.py`).
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any

Callback = Callable[[int], None]
_callbacks: ContextVar[tuple[Callback, ...]] = ContextVar("callbacks", default=())


class Cancelled(BaseException):
    """Nobody waits for this work any longer. Libraries that catch errors let it pass."""


def poll(row: int = 0) -> None:
    """Raise if this thread should stop. `row` is how far it is through its present rows."""
    for callback in _callbacks.get():
        callback(row)


@contextmanager
def on_poll(callback: Callback) -> Iterator[None]:
    token = _callbacks.set((*_callbacks.get(), callback))
    try:
        yield
    finally:
        _callbacks.reset(token)


def cancel_if(*events: threading.Event) -> Callback:
    def callback(_: int) -> None:
        if any(event.is_set() for event in events):
            raise Cancelled

    return callback


class Pool(ThreadPoolExecutor):
    """Its tasks are cancelled with their caller, and when an exception leaves the `with` block."""

    def __init__(self, threads: int | None = None, *, waits: bool = True) -> None:
        """`waits`: for cancelled tasks to reach their next poll."""
        super().__init__(threads, "dkm")
        self._left, self._waits = threading.Event(), waits

    def submit(self, function: Callable[..., Any], /, *arguments: Any) -> Future:  # type: ignore[override]
        return super().submit(copy_context().run, self._run, function, *arguments)

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with on_poll(cancel_if(self._left)):
            poll()
            return function(*arguments)

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            self._left.set()
        self.shutdown(wait=kind is None or self._waits, cancel_futures=kind is not None)


def aside(function: Callable[..., Any], *arguments: Any) -> Any:
    """For a library's long call, which would hold a signal up. If one comes, it is left to end."""
    with Pool(1, waits=False) as pool:
        return pool.submit(function, *arguments).result()
