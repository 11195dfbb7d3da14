"""How the layers below a job tell whoever watches it what is going on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Self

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
