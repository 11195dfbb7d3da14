"""Kernels call Python now and then, which changes nothing unless it raises."""

from types import SimpleNamespace

import numpy as np
import pytest

from dkm.kernels.base import polling
from dkm.kernels.base.arrays import as_centers
from dkm.kernels.base.rows import as_rows
from dkm.kernels.direct import nearest_directly
from dkm.kernels.nearest.finder import Finder
from dkm.kernels.nearest.scan import screen_all
from dkm.kernels.nearest.sieve import sift
from dkm.kernels.nearest.tree import build_tree, search_tree
from dkm.kernels.starts.breathing import search
from dkm.kernels.starts.local_search import new_points
from dkm.kernels.starts.plusplus import add_centers
from dkm.polling import Cancelled, on_poll

ROWS = np.random.default_rng(0).normal(size=(3000, 6))
CENTERS = ROWS[:40] + 0.01


def by_tree(rows):
    out = np.empty((rows.n, 1), np.int32)
    search_tree(rows, build_tree(CENTERS), as_centers(CENTERS), out)
    return out


def by_sieve(rows):
    sift(rows, Finder(CENTERS)._own_sieve(rows, None), out := np.empty((rows.n, 1), np.int32))
    return out


def breathing(rows):
    points = new_points(rows, CENTERS, np.ones(rows.n))
    return search(points, np.empty(0, np.int32), 5, 7, 1e6, 3, 0).labels[: rows.n]


KERNELS = {
    "screen": lambda rows: screen_all(rows, CENTERS),
    "manhattan": lambda rows: nearest_directly(rows, CENTERS, True),
    "tree": by_tree,
    "sieve": by_sieve,
    "breathing": breathing,
    "k-means++": lambda rows: add_centers(rows, np.full(rows.n, 9.0), False, np.full((9, 2), 0.3)),
}


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=list(KERNELS))
def test_polls_follow_the_rows_change_no_bit_and_can_end_a_kernel(kernel, monkeypatch):
    rows, heard = as_rows(ROWS), []
    expected = kernel(rows)
    at_once = SimpleNamespace(start_new_thread=lambda _, flag: polling._due.put(flag, 1))
    monkeypatch.setattr(polling, "_thread", at_once)
    polling._due.fill(1)
    with on_poll(heard.append):
        np.testing.assert_array_equal(kernel(rows), expected)
    assert np.diff(np.unique([0, *heard, rows.n])).max() <= 128

    def cancel_near_the_end(_):
        heard.pop()
        if len(heard) < 3:
            raise Cancelled

    with pytest.raises(Cancelled), on_poll(cancel_near_the_end):
        kernel(rows)
    assert len(heard) == 2
    np.testing.assert_array_equal(kernel(rows), expected)
