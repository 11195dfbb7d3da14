"""Lloyd's algorithm with bounds on the clusters' sizes.

For fixed centres the best labels solve a transport problem, whose dual gives each cluster a price.
A pass labels all rows at the last prices, and the problem is solved for a sample of them. That
gives new prices, and the moves by which the sums are corrected. Small data is its own sample.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dkm.algorithms.assignment import Assignment
from dkm.algorithms.lloyd import lloyd
from dkm.algorithms.size_bounds import SizeBounds
from dkm.algorithms.state import RunState, Stopping
from dkm.kernels.base.random import Numbers, stream
from dkm.kernels.base.rows import Moves, as_rows, embed
from dkm.kernels.nearest.priced import Costs, costs_for
from dkm.kernels.transport import Transport, transport
from dkm.model import Prices, Space
from dkm.passes.assigners import PartialSums, RunningSums
from dkm.passes.base import Run
from dkm.passes.dataset import Dataset
from dkm.passes.priced import AssignPriced

_JITTER = 1e-6  # of a row's mean cost
_LEAST_JITTER = 1e-280
_MOST_ESTIMATED = 0.05  # of a cluster's weight may be moved on the word of a sample
_MOST_PASSES = 8  # for one iteration
_MOST_SWAPS, _MOST_FAILURES = 8, 2
_PROMISING = 3  # the prices' range, over a row's mean cost
# How far the last labels may be from the best, pass by pass, as a share of the objective.
_GAPS = (1e-6,) * 3 + (1e-5,) * 3 + (1e-4,) * 6 + (5e-4,) * 12


class _Assigned(NamedTuple):
    """What a pass found at some prices."""

    prices: Prices
    sums: PartialSums
    sizes: np.ndarray
    objective: float  # in squared distances
    sample: Costs
    amounts: np.ndarray  # the rows that each of the sample stands for


class BoundedAssignment(Assignment):
    def __init__(self, data: Dataset, state: RunState, bounds: SizeBounds, start: Prices) -> None:
        super().__init__(data, state)
        self._bounds, self._saved = bounds, state.saved
        values, jitter = self._saved.get("prices", start.values), self._saved.get("jitter")
        self.prices = replace(start, values=values, jitter=jitter or start.jitter)

    def partial_sums(self, centers: np.ndarray, left: int) -> Run[PartialSums]:
        sums, turn = None, 0
        while sums is None:
            found = yield from self._assign(centers, self.prices, turn)
            moves = self._update_prices(found)
            sums, turn = self._corrected(found, moves), turn + 1
            if sums is None and turn == _MOST_PASSES:
                sums = found.sums
            del found  # before the next sample is drawn
        self._saved.save(prices=self.prices.values, jitter=self.prices.jitter, sizes=moves.sizes)
        return sums

    def settle(self, centers: np.ndarray) -> Run[tuple[Prices, float]]:
        """Prices and exceptions that keep the bounds to the row, and their objective."""
        turn = 0
        while True:
            found = yield from self._assign(centers, self.prices, turn)
            moves = self._solve(found, np.ones_like(found.amounts))
            objective = found.objective + math.fsum(moves.rises.tolist())
            gap = _GAPS[turn] if turn < len(_GAPS) else math.inf
            is_near = turn >= len(_GAPS) or self._gap(found, moves) <= gap * objective
            if is_near and self._bounds.hold(moves.sizes):
                prices = _with_exceptions(found, moves)
                if prices.mean_weight:
                    weight = math.fsum(found.sums.weights(weighted=True).tolist())
                    prices = replace(prices, mean_weight=weight / self._bounds.n_rows)
                return prices, objective
            if turn < len(_GAPS):
                self._update_prices(found)
            else:  # each turn now brings the sizes nearer to the bounds, so there is an end
                self.prices = _with_exceptions(found, moves)
            turn += 1
            del found

    def _assign(self, centers: np.ndarray, prices: Prices, turn: int) -> Run[_Assigned]:
        sums, sample = yield AssignPriced(centers, prices, self._summation, stream("sizes", turn))
        drawn, amounts = sample.rows()
        rows = as_rows(drawn.values, drawn.weights, self._data.space)
        costs = costs_for(rows, Numbers(rows.n, 0, drawn.numbers), centers, prices)
        objective = sums.sum_of_squares(self.anchors, centers)
        return _Assigned(prices, sums, sample.cluster_sizes, objective, costs, amounts)

    def _solve(self, found: _Assigned, amounts: np.ndarray) -> Transport:
        bounds = self._bounds.among(int(found.sizes.sum()))
        return transport(found.sample, found.prices, amounts, found.sizes, *bounds)

    def _update_prices(self, found: _Assigned) -> Transport:
        moves, jitter = self._solve(found, found.amounts), self.prices.jitter
        objective = found.objective + math.fsum((moves.rises * moves.amounts).tolist())
        wanted = _jitter_for(objective, int(found.sizes.sum()))
        if not jitter / 8 < wanted < 8 * jitter:  # a change unsettles the prices of equal rows
            jitter = wanted
        self.prices = replace(self.prices, values=moves.prices, jitter=jitter)
        return moves

    def _corrected(self, found: _Assigned, moves: Transport) -> PartialSums | None:
        """The sums after the moves, unless too many of them are estimates."""
        rows, sums = found.sample.rows, found.sums
        if (guessed := found.amounts[moves.rows] > 1).any():
            weights = (
                moves.amounts * guessed * (rows.weights[moves.rows] if rows.weights.size else 1)
            )
            allowed = _MOST_ESTIMATED * sums.weights(rows.weights.size > 0)
            ends = moves.old, moves.new
            if any((np.bincount(j, weights, len(allowed)) > allowed).any() for j in ends):
                return None
        # Doubling is exact, so the moves are added by the binary digits of their amounts.
        for digit in range(int(moves.amounts.max(initial=0)).bit_length()):
            some, change = (moves.amounts >> digit) & 1 > 0, RunningSums(self._summation)
            change.apply(rows, Moves(moves.rows[some], moves.old[some], moves.new[some]))
            part, times = change.report(), 1 << digit
            scaled = part.sums[:] * times, part.counts * times, part.to_anchors * times
            sums += PartialSums(part.rounders, *scaled)
        return replace(sums, moved=None)

    def _gap(self, found: _Assigned, moves: Transport) -> float:
        """The cost after the moves, less the dual's lower bound at the pass's prices."""
        prices = found.prices.values
        targets = np.where(prices > 0, self._bounds.most, self._bounds.least)
        return math.fsum([*moves.rises.tolist(), *(prices * (targets - found.sizes)).tolist()])


def _jitter_for(objective: float, n_rows: int) -> float:
    return max(_JITTER * objective / n_rows, _LEAST_JITTER)


def no_prices(data: Dataset, k: int, objective: float) -> Prices:
    mean_weight = 1.0 if data.source.weighted else None  # until the last labels are settled
    return Prices(np.zeros(k), mean_weight, _jitter_for(objective, data.n_rows))


def _with_exceptions(found: _Assigned, moves: Transport) -> Prices:
    prices = found.prices
    rows = np.append(found.sample.numbers.listed[moves.rows], prices.rows)
    rows, latest = np.unique(rows, return_index=True)
    return replace(prices, rows=rows, labels=np.append(moves.new, prices.labels)[latest])


def bounded_lloyd(data: Dataset, state: RunState, bounds: SizeBounds, start: Prices) -> Run[Prices]:
    """An empty cluster stays where it is, and takes rows once the others' prices have risen."""
    assignment = BoundedAssignment(data, state, bounds, start)
    yield from lloyd(data, state, refills=False, assignment=assignment)
    return assignment.prices


def with_swaps(
    data: Dataset, state: RunState, stopping: Stopping, bounds: SizeBounds, prices: Prices
) -> Run[tuple[RunState, Prices]]:
    """Move the cheapest cluster's centre into the dearest, for as long as that ends better.

    A start that knows no bounds has too few centres where rows are dense, and Lloyd cannot carry
    one across the others.
    """
    saved, failures = state.saved, 0
    for swap in range(_MOST_SWAPS):
        order = np.lexsort((state.saved.get("sizes"), prices.values))
        cheap, dear, objective = order[failures], order[-1 - failures], state.objectives[-1]
        mean_cost = objective / data.space.cost_scale / data.n_rows
        if prices.values[dear] - prices.values[cheap] <= _PROMISING * mean_cost:
            break
        centers, values = np.array(state.centers), prices.values.copy()
        centers[cheap] = centers[dear] + (centers[cheap] - centers[dear]) / 1024
        values[cheap] = values[dear]
        centers = embed(as_rows(centers, None, Space(data.space.metric)))
        tried = RunState(centers, stopping, saved.section(f"swap{swap}"))
        found = yield from bounded_lloyd(data, tried, bounds, replace(prices, values=values))
        if tried.objectives[-1] < 0.999 * objective:
            state, prices, failures = tried, found, 0
        elif (failures := failures + 1) == _MOST_FAILURES:
            break
    return state, prices
