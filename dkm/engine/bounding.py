"""Go on from fits whose clusters are too large or too small, until the size bounds hold."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dkm.algorithms.bounded import BoundedAssignment, bounded_lloyd, no_prices, with_swaps
from dkm.algorithms.size_bounds import SizeBounds, size_bounds
from dkm.algorithms.state import RunState, SavedState, Stopping
from dkm.engine.opening import restarts, searches
from dkm.kernels.sums.exact import to_float
from dkm.model import Prices
from dkm.passes.dataset import Dataset
from dkm.passes.labelling import Label
from dkm.settings import Settings

_SHARES = 1 / 256, 1 / 16
_LEAST_ROWS_PER_CLUSTER, _LEAST_ROWS = 200, 10_000  # in a share
# A pass costs several of plain Lloyd's, which prunes. So shares, and many rows, stop sooner.
_COARSE_TOL, _MANY_ROWS = 1e-4, 200_000
_MOST_SWAPPED_CLUSTERS = 128  # among more, a few swaps gain little


class End(NamedTuple):
    state: RunState
    prices: Prices | None = None
    unbounded_inertia: float | None = None


@dataclass
class _BoundedRun:
    fit: int  # which of the job's
    bounds: SizeBounds
    saved: SavedState
    state: RunState
    prices: Prices


def within_bounds(
    data: Dataset,
    training: Dataset,
    settings: Settings,
    states: list[RunState],
    report: Callable[[], None],
) -> list[End]:
    """The best restart for each k. One that keeps the bounds by itself is left as it is."""
    totals = data.run_passes([Label(state.centers) for state in states])
    ends, runs, count = [], [], restarts(settings)
    for fit, first in enumerate(range(0, len(states), count)):
        best = min(range(first, first + count), key=lambda run: totals[run].total_cost)
        k, objective = len(states[best].centers), to_float(totals[best].total_cost)
        bounds = size_bounds(settings, data.n_rows, k)
        if bounds.hold(totals[best].counts):
            ends.append(End(states[best]))
            continue
        ends.append(End(states[best], None, objective * data.space.cost_scale))
        prices = no_prices(data, k, objective)
        runs += [
            _BoundedRun(fit, bounds, s.saved, s, prices) for s in states[first : first + count]
        ]

    stopping = Stopping(settings.max_iter, settings.tol)
    for share in _SHARES:
        part = training.share(share)
        some = [run for run in runs if _is_worth(part.n_rows, len(run.state.centers))]
        _iterate(part, some, replace(stopping, tol=_COARSE_TOL), f"{round(1 / share)}", report)
    if settings.tol is None and training.n_rows >= _MANY_ROWS:
        stopping = replace(stopping, tol=_COARSE_TOL)
    _iterate(training, runs, stopping, "all", report)
    if searches(settings) and training.n_rows < _MANY_ROWS:
        few = [run for run in runs if len(run.state.centers) <= _MOST_SWAPPED_CLUSTERS]
        steps = [with_swaps(training, run.state, stopping, run.bounds, run.prices) for run in few]
        for run, end in zip(few, training.run_together(steps, report), strict=True):
            run.state, run.prices = end

    settling = [
        BoundedAssignment(
            data, RunState(run.state.centers, stopping, SavedState()), run.bounds, run.prices
        ).settle(run.state.centers)
        for run in runs
    ]
    least = np.full(len(ends), np.inf)
    for run, (prices, objective) in zip(runs, data.run_together(settling), strict=True):
        if objective < least[run.fit]:
            least[run.fit] = objective
            ends[run.fit] = ends[run.fit]._replace(state=run.state, prices=prices)
    return ends


def _is_worth(n_rows: int, k: int) -> bool:
    """A share finds the centres' and prices' way cheaply, unless it is too thin to show it."""
    return n_rows >= max(_LEAST_ROWS, _LEAST_ROWS_PER_CLUSTER * k)


def _iterate(
    data: Dataset,
    runs: list[_BoundedRun],
    stopping: Stopping,
    name: str,
    report: Callable[[], None],
) -> None:
    for run in runs:
        run.state = RunState(run.state.centers, stopping, run.saved.section(f"bounded_{name}"))
    steps = [bounded_lloyd(data, run.state, run.bounds, run.prices) for run in runs]
    for run, prices in zip(runs, data.run_together(steps, report), strict=True):
        run.prices = prices
