"""What a partition keeps on its worker between passes. Losing it costs time and nothing else."""

import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any

Cache = dict[str, Any]

_living: weakref.WeakSet["Home"] = weakref.WeakSet()


class Home:
    """A partition and its cache.

    On a cluster this is a task's result, so Dask sends later tasks to it, makes a new one if its
    worker dies, and frees it when the client goes away.
    """

    def __init__(self, partition: Any, cache_bytes: int) -> None:
        self.partition, self._cache_bytes = partition, cache_bytes
        self._shelf: list[Cache] = []
        self._closed = threading.Event()
        _living.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Home, (self.partition, self._cache_bytes)

    def __sizeof__(self) -> int:
        # Dask moves tasks whose inputs look cheap to move.
        return max(1 << 20, min(self._cache_bytes // 16, 64 << 20))

    def run(self, work: Callable[..., Any], argument: Any) -> Any:
        """Call `work(partition, cache, allowance, cancelled, argument)`."""
        # The cache is off the shelf meanwhile: a task that fails cannot leave it half updated.
        try:
            cache = self._shelf.pop()
        except IndexError:
            cache = {}
        if not self._closed.is_set():
            _living.add(self)  # again, if this is a retry
        # All partitions in a process share its budget, those of other fits included.
        allowance = self._cache_bytes // max(1, len(_living))
        try:
            result = work(self.partition, cache, allowance, self._closed.is_set, argument)
        except BaseException as error:
            # The fit may be over, but a worker holds the traceback until it next collects garbage.
            traceback.clear_frames(error.__traceback__)
            cache.clear()
            _living.discard(self)
            raise
        self._shelf[:] = [] if self._closed.is_set() else [cache]
        return result

    def close(self) -> None:
        self._closed.set()
        self._shelf.clear()
        _living.discard(self)
