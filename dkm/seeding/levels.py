"""`init="auto"` for large k: a start in two levels, and then steps among neighbours.

About √k coarse centres come from the sample. More than k rows are drawn by their cost under those,
so each coarse cell gets centres by its share of the error. In every step a row meets only the
candidates of its cell: at first the centres in its coarse cell, and later the neighbours of the
centre that was nearest when the cells were fixed. Between steps the centres that are least missed
go, and the worst clusters are split, until k are left.
"""

import math
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from dkm.kernels.base.distances import shifts_between
from dkm.kernels.base.rows import as_rows, embed
from dkm.kernels.nearest.finder import nearest
from dkm.kernels.starts.candidates import Lists, new_lists
from dkm.kernels.starts.relocation import relocate
from dkm.kernels.sums.accumulator import group_means
from dkm.kernels.sums.costs import costs_of
from dkm.model import Space
from dkm.passes.base import Run, laid_out
from dkm.passes.candidates import Cells, StepAmong, StepTotals
from dkm.passes.samples import Draw
from dkm.seeding.base import Seeding, most_centers, neighbour_count
from dkm.seeding.forgy import forgy
from dkm.seeding.neighbours import members_of, neighbours

_COARSE_ITERATIONS = 6
_UNITS_PER_ERROR = 2.0**22  # of a usual row
_TINY = 1e-280
_SPLITS = 0.1  # of k, at a time
_LONG = 1.7  # Lloyd creeps on in one direction, so a longer stride gets there sooner
_FEW_FEATURES = 32  # with so few, steps are cheap, and Lloyd alone is slow to even out the errors
_MOST_BREATHS = 6
_OUTSTANDING = 3  # times the error that nine clusters in ten stay below
_WORTH_A_BREATH = 0.01  # of the objective, in outstanding errors


class _Step(NamedTuple):
    stride: float = _LONG
    surplus: float | None = None  # the share of the extra centres that are left afterwards
    splits: bool = False
    lists_anew: bool = False  # first; otherwise the lists only follow the centres that come and go


_FIXES_CELLS = 2  # the step that begins by doing so
_DESCENT = (
    _Step(1.0),
    _Step(),
    _Step(1.0, 0.75, splits=True, lists_anew=True),
    _Step(),
    _Step(surplus=0.45, splits=True),
    _Step(),
    _Step(surplus=0.2),
    _Step(surplus=0.0),
    _Step(),
)
# Unless the first of these steps shows that it is not needed.
_BREATH = (
    _Step(1.0, 0.2, splits=True),
    _Step(1.0),
    _Step(lists_anew=True),
    _Step(surplus=0.0),
    _Step(),
)


@dataclass(frozen=True)
class _State:
    """All of it is saved after each step."""

    done: int
    centers: np.ndarray
    coarse: np.ndarray
    points: np.ndarray  # that fix the cells
    starts: np.ndarray  # with `members`, the cells' candidates
    members: np.ndarray
    error: float  # of a usual row: its squared distance
    weight: float  # likewise
    precision: float  # to which values are rounded in the sums
    ended: bool = False


def _step_of(state: _State) -> _Step:
    later = state.done - len(_DESCENT)
    return _DESCENT[state.done] if later < 0 else _BREATH[later % len(_BREATH)]


def in_levels(seeding: Seeding) -> Run[np.ndarray]:
    data, saved = seeding.data, seeding.saved.section("levels")
    (n, d), names = (data.n_rows, data.source.n_features), [each.name for each in fields(_State)]
    if saved.get("done") is not None:
        saved.centers("centers", d), saved.centers("points", d)  # which lays them out
        state = _State(*map(saved.get, names))
    elif (first := (yield from _first_state(seeding))) is None:
        return (yield from forgy(seeding))
    else:
        state, first = first, None
    while not state.ended:
        if state.done == _FIXES_CELLS:
            state = replace(state, points=state.centers)
        if _step_of(state).lists_anew:
            count, threads = neighbour_count(data.source), data.runner.plan.threads
            lists = neighbours(state.points, state.centers, state.coarse, count, threads)
            state = replace(state, **lists._asdict())
            del lists
        state = yield from _take_step(seeding, state)
        saved.save(**vars(state))
        saved.report()
    saved.drop(*names)
    # Each centre fits its rows' noise, for about k / rows of the objective. With few features,
    # Lloyd makes real gains in smaller steps than that.
    seeding.saved.save(noise=seeding.k / n * min(1, d / (2 * _FEW_FEATURES)))
    if data.space.spherical:  # a centre with no rows may have strayed
        return embed(as_rows(state.centers, None, Space("cosine")))
    return state.centers


def _first_state(seeding: Seeding) -> Run[_State | None]:
    """None if there are hardly more than k distinct rows."""
    data, k, sample = seeding.data, seeding.k, seeding.sample("auto")
    coarse = sample.take(slice(min(math.isqrt(k), 1 + len(sample) // 8))).as_centers(data.space)
    rows = sample.rows(data.space)._replace(weights=sample.weights / sample.weights.max())
    for _ in range(_COARSE_ITERATIONS):
        coarse = group_means(rows, labels := nearest(rows, coarse), coarse)[0]
    costs = costs_of(rows, labels, coarse)
    usual = float(np.median(costs)) or math.fsum(costs) / len(costs)

    drawn = yield Draw(most_centers(data.source, k), seeding.stream("fine"), coarse, distinct=True)
    if len(drawn) < k:
        return None
    members = members_of(drawn.as_centers(data.space), coarse)
    centers, sizes = drawn.take(np.concatenate(members)), np.array([len(each) for each in members])
    lists = new_lists(sizes[sizes > 0])
    lists.members[: len(centers)] = np.arange(len(centers))
    return _State(
        0,
        centers.as_centers(data.space),
        coarse,
        laid_out(coarse[sizes > 0]),
        *lists,
        usual,
        float(np.median(sample.weights)),
        math.sqrt(usual / coarse.shape[1]) / 2**16,
    )


def _take_step(seeding: Seeding, state: _State) -> Run[_State]:
    data, k, old = seeding.data, seeding.k, state.centers
    step, breaths = _step_of(state), (state.done - len(_DESCENT)) // len(_BREATH)
    may_end = step is _BREATH[0]
    lists = Lists(state.starts, state.members)
    unit = max(state.error * state.weight / _UNITS_PER_ERROR, _TINY)
    totals: StepTotals = yield StepAmong(
        old,
        Cells(f"{k} {seeding.restart} {state.done < _FIXES_CELLS}", state.points),
        lists,
        data.summands.rough_rounders(0 if data.source.weighted else state.precision, data.rounders),
        None if step.surplus is None else unit,
        data.source.n_rows,
        keeps_labels=may_end or state.done + 1 == _FIXES_CELLS,
    )
    centers, usefulness = totals.sums.means(old, data.space.spherical), totals.usefulness
    weights = totals.sums.weights(data.source.weighted) * (totals.sums.counts > 1)
    del totals
    yield None
    if step.stride != 1:
        moves = centers - old
        # A centre that has leapt to another group of rows would only overshoot it.
        moves[shifts_between(old, centers) ** 2 > state.error] = 0
        centers += np.multiply(moves, step.stride - 1, out=moves)
        del moves
    state = replace(state, done=state.done + 1, centers=centers)
    if step.surplus is None:
        return state

    errors = usefulness.errors
    excess = (errors - _OUTSTANDING * np.sort(errors)[len(errors) * 9 // 10]).clip(0)
    is_due = breaths < 2 and data.source.n_features <= _FEW_FEATURES
    is_due |= breaths < _MOST_BREATHS and excess.sum() > _WORTH_A_BREATH * errors.sum()
    if may_end and not is_due:
        return replace(state, ended=True)
    size = k + int(step.surplus * (most_centers(data.source, k) - k))
    centers, lists = relocate(centers, lists, usefulness, size, int(_SPLITS * k * step.splits))
    if len(centers) > size == k and not step.splits:  # the step is taken again
        state = replace(state, done=state.done - 1)
    usual = np.median(np.append(errors[weights > 0] / weights[weights > 0], 0))
    error = unit * max(float(usual), 1 / state.weight)
    return replace(state, centers=centers, starts=lists.starts, members=lists.members, error=error)
