"""Guess the centres' route by running Lloyd ahead on the rows that the workers have kept.

Those are the rows near a boundary, so the guess is good. It only decides which rows are kept next.
"""

from collections.abc import Callable

import numpy as np

from dkm.kernels.nearest.shifts import shifts_between
from dkm.passes.assign import Guess, Peek
from dkm.passes.base import Run
from dkm.passes.boundary import Route
from dkm.passes.ledger import Totals

_MOST_STEPS, _WAYPOINTS = 16, 4
_MOVERS_SHARE = 0.14  # of the kept rows; the others make the margin around the route
_STRIDE, _OVERSHOOT = 1.8, 2.0
# A centre's spread is its guessed stray, plus a part of its leg, plus a part of the mean of those.
_LEG_PART, _MEAN_PART = 0.3, 0.3


def standing(centers: np.ndarray) -> Route:
    return Route(centers, centers, np.ones(len(centers)))


def forecast(
    centers: np.ndarray, guess: Guess, epoch: str, move: Callable[[Totals, np.ndarray], np.ndarray]
) -> Run[Route]:
    """`guess` is the answer for `centers`, and `move` makes new centres from totals."""
    waypoints, end, movers, spacing = [], centers, 0, 1
    for step in range(1, _MOST_STEPS + 1):
        if guess.totals is None or not guess.totals.moved:
            break
        movers += guess.totals.moved
        if movers > _MOVERS_SHARE * guess.kept * (2 if step == 1 else 1):
            break
        # Lloyd creeps on in one direction, so longer strides find the same route in fewer passes.
        end = end + (_STRIDE if step > 1 else 1) * (move(guess.totals, end) - end)
        if step % spacing == 0:
            waypoints.append(end)
        if len(waypoints) > _WAYPOINTS:
            waypoints, spacing = waypoints[1::2], 2 * spacing
        guess = yield Peek(end, epoch)
    even = Route(centers, end, np.ones(len(centers)))
    strays = np.max([np.zeros(len(centers)), *map(even.strays, waypoints)], axis=0)
    spreads = strays + _LEG_PART * shifts_between(centers, end)
    # The guess runs out of kept rows before the centres would stop, and length costs little.
    end = centers + _OVERSHOOT * (end - centers)
    return Route(centers, end, spreads / spreads.mean() + _MEAN_PART) if spreads.any() else even
