"""The cheapest moves of rows that bring each cluster's size within bounds.

This is a transport problem, solved by successive shortest paths. The nodes are the clusters, the
potentials are their prices, and an arc is the cheapest move of a row from one cluster to another.
Each cluster has a target size: the upper bound if its price is positive, the lower if negative.
A row may stand for several, and is then split into parts where they go separate ways.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dkm.kernels.base.jit import inline, kernel, routine
from dkm.kernels.base.polling import poll
from dkm.kernels.base.rows import choose_run, load_picks
from dkm.kernels.base.simd import item, put
from dkm.kernels.nearest.priced import Choices, Costs, choose, cost_of
from dkm.model import Prices

_NONE = -1
_LEAST_PATHS, _PATHS_PER_CLUSTER = 100, 8  # before the rows are sorted by their margins again
_ROUNDING = 1e-13


class _Parts(NamedTuple):
    """A linked list for each cluster: the parts that have arrived, then its own by their margin."""

    rows: np.ndarray
    clusters: np.ndarray
    amounts: np.ndarray
    costs: np.ndarray
    margins: np.ndarray  # at the first prices, rounded down; -inf for a part that has moved
    after: np.ndarray
    before: np.ndarray
    firsts: np.ndarray  # (k,)
    used: np.ndarray  # (1,) how many there are


class _Network(NamedTuple):
    arcs: np.ndarray  # (k * k) the least rise in cost; only a lower bound where there is no mover
    movers: np.ndarray  # (k * k) the part that has it
    first_prices: np.ndarray
    prices: np.ndarray
    sizes: np.ndarray
    targets: np.ndarray
    least: int
    most: int
    lengths: np.ndarray  # of the paths from the search's source
    open_lengths: np.ndarray  # the same, but infinite once a cluster is reached
    parents: np.ndarray
    reached: np.ndarray  # clusters, in order


class Transport(NamedTuple):
    prices: np.ndarray
    sizes: np.ndarray
    # The moves.
    rows: np.ndarray
    old: np.ndarray
    new: np.ndarray
    amounts: np.ndarray
    rises: np.ndarray  # in the cost of each row that moves, before prices


@inline
def _decode(costs: Costs, row: int) -> None:
    choose_run(costs.batch, row, 1)
    load_picks(costs.rows, costs.batch, 1)


@routine
def _find_mover(costs: Costs, parts: _Parts, net: _Network, arc: int) -> None:
    old, new = divmod(arc, len(net.prices))
    least, mover, part = np.inf, _NONE, parts.firsts[old]
    offset = net.first_prices[old] - net.first_prices[new]
    while part != _NONE and parts.margins[part] + offset <= least:
        _decode(costs, parts.rows[part])
        rise = cost_of(costs, 0, parts.rows[part], new) - parts.costs[part]
        if rise < least:
            least, mover = rise, part
        part = parts.after[part]
    net.arcs[arc], net.movers[arc] = least, mover


@inline
def _arc(net: _Network, near: int, far: int, sign: int) -> int:
    """A search from a cluster with too many rows follows the moves, and any other goes upstream."""
    return near * len(net.prices) + far if sign > 0 else far * len(net.prices) + near


@inline
def _offer(net: _Network, near: int, far: int, sign: int) -> None:
    step = item(net.arcs, _arc(net, near, far, sign))
    step += sign * (item(net.prices, far) - item(net.prices, near))
    length = item(net.lengths, near) + max(step, 0.0)
    if length < item(net.lengths, far):
        put(net.lengths, far, length)
        put(net.open_lengths, far, length)
        put(net.parents, far, near)


@inline
def _room(net: _Network, j: int, sign: int) -> int:
    """How far a cluster's target may move."""
    return net.most - net.targets[j] if sign > 0 else net.targets[j] - net.least


@inline
def _nearest_open(net: _Network) -> int:
    nearest, least = _NONE, np.inf
    for j in range(len(net.prices)):
        if item(net.open_lengths, j) < least:
            nearest, least = j, item(net.open_lengths, j)
    return nearest


@routine
def _search(costs: Costs, parts: _Parts, net: _Network, source: int, sign: int) -> int:
    """Dijkstra, to a cluster that is off its target the other way, or whose target may move at a
    price of zero. Returns it, with the prices changed so that the path there costs nothing."""
    for j in range(len(net.prices)):
        net.lengths[j] = net.open_lengths[j] = np.inf
    net.lengths[source] = net.open_lengths[source] = 0.0
    end, shortest, count, is_free = _NONE, np.inf, 0, False
    while True:
        poll(0)
        near = _nearest_open(net)
        if near == _NONE or net.lengths[near] >= shortest:
            break
        arc = _arc(net, net.parents[near], near, sign)
        if near != source and net.movers[arc] == _NONE:
            _find_mover(costs, parts, net, arc)
            net.lengths[near] = net.open_lengths[near] = np.inf
            for place in range(count):
                _offer(net, net.reached[place], near, sign)
            continue
        net.reached[count], net.open_lengths[near], count = near, np.inf, count + 1
        if sign * (net.sizes[near] - net.targets[near]) < 0:
            end, shortest, is_free = near, net.lengths[near], False
        elif _room(net, near, sign):
            length = net.lengths[near] + max(-sign * net.prices[near], 0.0)
            if length < shortest:
                end, shortest, is_free = near, length, True
        for far in range(len(net.prices) if net.lengths[near] < shortest else 0):
            _offer(net, near, far, sign)
    for place in range(count if end != _NONE else 0):
        j = net.reached[place]
        net.prices[j] += sign * (shortest - net.lengths[j])
    if is_free:
        net.prices[end] = 0.0
    return end


@inline
def _link(parts: _Parts, part: int, cluster: int) -> None:
    first = parts.firsts[cluster]
    parts.after[part], parts.before[part], parts.clusters[part] = first, _NONE, cluster
    parts.firsts[cluster] = part
    if first != _NONE:
        parts.before[first] = part


@inline
def _unlink(parts: _Parts, net: _Network, part: int) -> None:
    after, before, cluster = parts.after[part], parts.before[part], parts.clusters[part]
    if after != _NONE:
        parts.before[after] = before
    if before != _NONE:
        parts.after[before] = after
    else:
        parts.firsts[cluster] = after
    for arc in range(cluster * len(net.prices), (cluster + 1) * len(net.prices)):
        put(net.movers, arc, _NONE if item(net.movers, arc) == part else item(net.movers, arc))


@routine
def _move(costs: Costs, parts: _Parts, net: _Network, part: int, new: int, amount: int) -> None:
    row, k = parts.rows[part], len(net.prices)
    net.sizes[parts.clusters[part]] -= amount
    net.sizes[new] += amount
    parts.amounts[part] -= amount
    if not parts.amounts[part]:
        _unlink(parts, net, part)
    other = parts.firsts[new] if parts.used[0] > costs.rows.n else _NONE
    while other != _NONE and parts.margins[other] == -np.inf:
        if parts.rows[other] == row:
            parts.amounts[other] += amount
            return
        other = parts.after[other]
    if parts.amounts[part]:
        part = parts.used[0]
        parts.used[0] += 1
    _link(parts, part, new)
    _decode(costs, row)
    parts.rows[part], parts.amounts[part], parts.margins[part] = row, amount, -np.inf
    parts.costs[part] = cost_of(costs, 0, row, new)
    for j in range(k):
        rise, arc = cost_of(costs, 0, row, j) - parts.costs[part], new * k + j
        if rise <= net.arcs[arc]:  # `_find_mover` settles ties, whatever the lower bounds were
            net.movers[arc] = part if rise < net.arcs[arc] else _NONE
            net.arcs[arc] = rise


@inline
def _send(costs: Costs, parts: _Parts, net: _Network, source: int, end: int, sign: int) -> None:
    """As many rows along the path as it takes."""
    lack, count, j = sign * (net.targets[end] - net.sizes[end]), 0, end
    amount = sign * (net.sizes[source] - net.targets[source])
    amount = min(amount, lack if lack > 0 else _room(net, end, sign))
    while j != source:
        net.reached[count] = mover = net.movers[_arc(net, net.parents[j], j, sign)]
        amount, count, j = min(amount, parts.amounts[mover]), count + 1, net.parents[j]
    net.targets[end] += 0 if lack > 0 else sign * amount
    j = end
    for place in range(count):
        _move(costs, parts, net, net.reached[place], j if sign > 0 else net.parents[j], amount)
        j = net.parents[j]


@kernel
def _link_all(parts: _Parts, order: np.ndarray) -> None:
    for part in order:
        _link(parts, part, parts.clusters[part])


@kernel
def _follow_paths(costs: Costs, parts: _Parts, net: _Network, paths: int) -> bool:
    """Returns whether it stopped early, after so many or for lack of room."""
    for sign in (1, -1):
        for source in range(len(net.prices)):
            while sign * (net.sizes[source] - net.targets[source]) > 0:
                if not paths or parts.used[0] + len(net.prices) > len(parts.rows):
                    return True
                end = _search(costs, parts, net, source, sign)
                if end == _NONE:
                    break
                _send(costs, parts, net, source, end, sign)
                paths -= 1
    return False


def _new_parts(chosen: Choices, amounts: np.ndarray, prices: np.ndarray, paths: int) -> _Parts:
    n, k = len(amounts), len(prices)
    margins = chosen.margins - _ROUNDING * (chosen.costs + np.abs(prices).max())
    given = np.arange(n), chosen.labels.astype(np.int64), amounts, chosen.costs, margins
    room = n + k + 4 * paths * bool(amounts.max() > 1)
    columns = [np.resize(column, room) for column in given]
    columns += [
        np.empty(room, np.int64),
        np.empty(room, np.int64),
        np.full(k, _NONE),
        np.array([n]),
    ]
    parts = _Parts(*columns)
    # With the row's place in their last bits no two keys are equal, so any sort gives one order.
    keys = np.maximum(margins, 0.0).view(np.int64) >> n.bit_length() << n.bit_length()
    parts.margins[:n] = np.where(margins > 0, keys.view(float), np.minimum(margins.min(), 0.0))
    _link_all(parts, np.sort(keys | given[0])[::-1] & ((1 << n.bit_length()) - 1))
    return parts


def transport(
    costs: Costs, prices: Prices, amounts: np.ndarray, sizes: np.ndarray, least: int, most: int
) -> Transport:
    """Row i stands for `amounts[i]` of the rows that `sizes` counts, and any others stay put.

    If that leaves too few to move, some sizes are still out of bounds afterwards.
    """
    k, values, first = len(sizes), np.array(prices.values, float), None
    arcs, movers = np.empty(k * k), np.empty(k * k, np.int32)
    search = *np.empty((2, k)), *np.empty((2, k), np.int64)
    paths, has_more = max(_LEAST_PATHS, _PATHS_PER_CLUSTER * k), True
    # Arcs take longer to find as prices leave those that the margins hold for, so start afresh.
    while has_more:
        arcs[:], movers[:] = np.inf, _NONE
        chosen = choose(costs, replace(prices, values=values), arcs)
        first = first or chosen
        change = np.bincount(chosen.labels, amounts, k) - np.bincount(first.labels, amounts, k)
        now = sizes + change.astype(np.int64)
        targets = np.where(values > 0, most, np.where(values < 0, least, now.clip(least, most)))
        net = _Network(arcs, movers, values.copy(), values, now, targets, least, most, *search)
        parts = _new_parts(chosen, amounts, values, paths)
        has_more = _follow_paths(costs, parts, net, paths)
        paths += paths // 8  # tied rows go back at each start, and must not keep it from ending
    assert first is not None
    used = slice(parts.used[0])
    has_moved = parts.clusters[used] != first.labels[parts.rows[used]]
    moved = np.flatnonzero(has_moved & (parts.amounts[used] > 0))
    rows, new = parts.rows[moved].astype(np.int32), parts.clusters[moved].astype(np.int32)
    rises = parts.costs[moved] - first.costs[rows]
    return Transport(values, now, rows, first.labels[rows], new, parts.amounts[moved], rises)
