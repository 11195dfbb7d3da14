"""When an adaptive cluster grows and shrinks."""

from collections import deque
from statistics import fmean
from typing import Any

from distributed import Adaptive

WINDOW_SECONDS = 5
BUSY_SHARE = 0.75
IDLE_SECONDS = 60  # a cluster must not drop its caches between two passes


class WhileBusy(Adaptive):
    """Doubles the workers while they are all busy.

    Dask's own rule counts waiting tasks, and a fit has none: it makes one task per thread, and cuts
    the work anew when workers arrive. Growth ends where passes get too short to keep them busy.
    """

    def __init__(self, cluster: Any, minimum: int, maximum: int) -> None:
        super().__init__(cluster, "1s", minimum, maximum, wait_count=IDLE_SECONDS)
        self._busy: deque[float] = deque(maxlen=WINDOW_SECONDS)

    async def target(self) -> int:
        tasks = await self.scheduler.processing()  # by worker
        self._busy.append(fmean(map(bool, tasks.values())) if tasks else 1.0)
        if len(self._busy) == WINDOW_SECONDS and fmean(self._busy) >= BUSY_SHARE:
            self._busy.clear()
            return max(len(self.plan), 2 * len(tasks))
        return len(self.plan) if any(self._busy) else 0
