"""A run's state: what it saves after each step to go on with the same bits, and when it stops."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dkm.model import Checkpoint
from dkm.passes.base import laid_out
from dkm.settings import DEFAULT_TOL
from dkm.storage.checkpoints import let_go

_NOISE_SHARE, _MOST_NOISE = 0.5, 0.005
_USUAL_FALL = 0.015  # of the objective, in all iterations after a start in levels
_REASONS = (None, "converged", "tol", "near-ties", "max_iter")
# An objective that is worked out as a difference has lost its digits below this part of its terms.
LEAST_RELIABLE_SHARE = 1e-7


class StepReport(NamedTuple):
    iteration: int = 0
    objective: float | None = None
    moved: int | None = None


@dataclass(frozen=True)
class SavedState:
    """One part of a checkpoint. Arrays that were saved must not be changed afterwards."""

    entries: Checkpoint = field(default_factory=dict)
    reports: list[StepReport] = field(default_factory=list)  # of steps that nobody has yet heard of
    prefix: str = ""

    def section(self, name: str) -> "SavedState":
        return SavedState(self.entries, self.reports, f"{self.prefix}{name}_")

    def get(self, name: str, default: Any = None) -> Any:
        saved = self.entries.get(self.prefix + name)
        return default if saved is None else saved.item() if saved.ndim == 0 else saved

    def centers(self, name: str, d: int) -> np.ndarray | None:
        """Checkpoints of format 1 may have columns of zeros after the d features."""
        saved = self.entries.get(self.prefix + name)
        if saved is None:
            return None
        centers = laid_out(saved if saved.shape[1] == d else saved[:, :d])
        if not np.may_share_memory(centers, saved):  # one copy serves all its names
            self.entries.update({key: centers for key, old in self.entries.items() if old is saved})
            let_go(saved)
        return centers

    def save(self, **values: Any) -> None:
        self.entries.update({self.prefix + name: np.asanyarray(v) for name, v in values.items()})

    def drop(self, *names: str) -> None:
        for name in names:
            self.entries.pop(self.prefix + name, None)

    def report(self, *figures: Any) -> None:
        self.reports.append(StepReport(*figures))


@dataclass(frozen=True)
class Stopping:
    """No rule depends on the data's units."""

    max_iter: int
    tol: float | None  # None for the default


@dataclass(frozen=True)
class Iteration:
    centers: np.ndarray  # after it
    objective: float
    moved: int | None
    comparable: bool = True  # if not, a small fall in the objective says nothing about convergence


class RunState:
    """A run's centres and history, and the reason why it has stopped, once it has."""

    def __init__(self, start: np.ndarray, stopping: Stopping, saved: SavedState) -> None:
        self._stopping, self.saved = stopping, saved
        centers = saved.centers("centers", start.shape[1])
        self.centers = start if centers is None else centers
        self.objectives: np.ndarray = saved.get("objectives", np.empty(0))
        self.stop_reason = _REASONS[saved.get("reason", 0)]
        self.last_objective: float = saved.get("last", np.inf)
        # After a start in levels, the default is to stop at gains that only fit noise.
        noise = min(_NOISE_SHARE * saved.get("noise", 0.0), _MOST_NOISE)
        self.noise: float = noise if stopping.tol is None else 0.0

    @property
    def iterations_left(self) -> int:
        """At most, or a guess where a stop is near."""
        left = self._stopping.max_iter - len(self.objectives)
        return min(left, int(_USUAL_FALL / self.noise)) if self.noise else left

    def record(self, step: Iteration, stop_reason: str | None, **more: Any) -> None:
        """Save an iteration, with what else the algorithm needs to go on from it."""
        self.centers, self.objectives = (
            step.centers,
            np.concatenate([self.objectives, [step.objective]]),
        )
        tol, last = self._stopping.tol, self.last_objective
        tol = max(DEFAULT_TOL, self.noise) if tol is None else tol
        if not stop_reason and tol > 0 and step.comparable and last - step.objective < tol * last:
            stop_reason = "tol"
        if not stop_reason and len(self.objectives) >= self._stopping.max_iter:
            stop_reason = "max_iter"
        self.stop_reason = stop_reason
        self.last_objective = step.objective if step.comparable else np.inf
        ending = {"reason": _REASONS.index(stop_reason), "last": self.last_objective}
        self.saved.save(centers=self.centers, objectives=self.objectives, **ending, **more)
        if stop_reason:
            self.saved.drop(*more)
        self.saved.report(len(self.objectives), step.objective, step.moved)
