"""When a run ends. No rule depends on the data's units."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dkm.algorithms.journal import Journal, News

_REASONS = (None, "converged", "tol", "near-ties", "max_iter")
# An objective that is worked out as a difference has lost its digits below this part of its terms.
TRUSTED = 1e-7


@dataclass(frozen=True)
class Limits:
    max_iter: int
    tol: float


@dataclass(frozen=True)
class Step:
    """One iteration."""

    centers: np.ndarray  # after it
    objective: float
    moved: int | None
    telling: bool = True  # a small fall in the objective means that the run is nearly done


class Course:
    """A run's centres and history, and the reason why it has stopped, once it has."""

    def __init__(self, start: np.ndarray, limits: Limits, journal: Journal) -> None:
        self._limits, self.journal = limits, journal
        self.centers: np.ndarray = journal.get("centers", start)
        self.objectives: np.ndarray = journal.get("objectives", np.empty(0))
        self.stop_reason = _REASONS[journal.get("reason", 0)]
        self._last: float = journal.get("last", np.inf)

    def start_from(self, objective: float) -> None:
        self._last = objective

    def record(self, step: Step, stop_reason: str | None, **state: Any) -> None:
        """Write down an iteration, with what else the algorithm needs to go on from it."""
        self.centers, self.objectives = step.centers, np.append(self.objectives, step.objective)
        tol, last = self._limits.tol, self._last
        if stop_reason is None and tol > 0 and step.telling and last - step.objective < tol * last:
            stop_reason = "tol"
        if stop_reason is None and len(self.objectives) >= self._limits.max_iter:
            stop_reason = "max_iter"
        self.stop_reason, self._last = stop_reason, step.objective if step.telling else np.inf
        reason = _REASONS.index(stop_reason)
        self.journal.save(
            centers=self.centers,
            objectives=self.objectives,
            reason=reason,
            last=self._last,
            **state,
        )
        if stop_reason:
            self.journal.drop(*state)
        self.journal.announce(News(len(self.objectives), step.objective, step.moved))
