"""What keeps a large model small in memory and on the wire changes no bit."""

import pickle
import tracemalloc
from dataclasses import astuple

import dask
import numpy as np
import oracle
import pytest
import zarr
from distributed import Client
from fitting import bits, blobs, fit
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from dkm import engine
from dkm.kernels.base.arrays import as_centers, whole_tiles
from dkm.kernels.base.rows import as_rows
from dkm.kernels.nearest.bounds import sorted_places
from dkm.kernels.nearest.quantizer import fit_quantizer
from dkm.kernels.nearest.scan import Outputs, Scanner
from dkm.kernels.nearest.tiles import new_tiles
from dkm.model import Model, Space
from dkm.passes import labelling, sums
from dkm.passes.assigners import PartialSums, groups_of
from dkm.passes.blocks import Block
from dkm.passes.samples import pick
from dkm.passes.scratch import ScratchError
from dkm.readers import open_source
from dkm.selection import plot_data
from dkm.settings import Settings

ROWS = blobs(3000, 11, 50).astype("f4")


def as_if_large(patch):
    patch.setattr(sums, "_SMALL_BYTES", 0)
    patch.setattr(sums, "_VALUES_AT_ONCE", 100)
    patch.setattr(labelling, "_SHARING_CLUSTERS", 0)
    patch.setattr(labelling, "_SHARING_VALUES", 0)


def described(model):
    return bits(model), [np.asarray(each).tobytes() for each in astuple(model.result_.clusters)]


@pytest.mark.parametrize("kind", ["dense", "sparse", "weighted", "streamed", "damaged"])
@pytest.mark.parametrize("algorithm", ["lloyd", "macqueen"])
def test_split_and_shared_sums_give_the_bits_of_whole_ones(kind, algorithm, monkeypatch, tmp_path):
    rows, job = ROWS, {"k": 40, "init": "forgy", "max_iter": 4, "algorithm": algorithm}
    if kind == "sparse":
        rows = sparse.csr_array(ROWS * (ROWS > 3))
    elif kind == "weighted":
        job["weights"] = np.arange(len(ROWS)) % 3
    elif kind != "dense":
        rows = zarr.create_array(tmp_path / "rows.zarr", data=ROWS, chunks=(100, 11))
        job["memory"] = 50_000
    expected = described(fit(rows, **job))
    as_if_large(monkeypatch)
    visit, failures = labelling.Describe.visit, {3, 20} if kind == "damaged" else set()

    def failing(self, cache, state, block):
        if block.number in failures:
            failures.remove(block.number)
            raise ScratchError(damaged=True)
        return visit(self, cache, state, block)

    monkeypatch.setattr(labelling.Describe, "visit", failing)
    with dask.config.set(num_workers=3):
        assert described(fit(rows, block_rows=100, partitions=5, **job)) == expected
    assert not failures


def test_only_the_clusters_that_a_task_touches_are_sent():
    random, k, parts = np.random.default_rng(0), 5000, []
    for _ in range(3):
        whole, touched = np.zeros((k, 2, 32)), random.choice(k, 100, replace=False)
        whole[touched] = random.integers(-9, 9, (100, 2, 32))
        parts.append(PartialSums(np.zeros((2, 32)), whole, np.bincount(touched, minlength=k)))
    sent = pickle.dumps(parts[0].beside(parts[1]))
    assert len(sent) < 200 * 2 * 32 * 8 + 9 * k
    total = pickle.loads(pickle.dumps(pickle.loads(sent).beside(parts[2])))
    assert np.array_equal(total.sums[:], sum(part.sums for part in parts))


@pytest.mark.slow
def test_a_cluster_gives_a_large_model_the_same_bits(cluster):
    rows = np.random.default_rng(0).integers(0, 200, (1300, 4100)).astype("u1")
    job = {"k": 1024, "init": "forgy", "max_iter": 1, "block_rows": 400}
    with Client(cluster):
        on_workers = described(fit(rows, **job))
    assert described(fit(rows, **job)) == on_workers


@settings(deadline=None)
@given(
    st.lists(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 12)), min_size=1), min_size=1),
    st.integers(1, 12),
    st.booleans(),
    st.booleans(),
)
def test_a_sample_is_the_rows_with_the_least_keys(blocks, count, distinct, is_sparse):
    pairs = np.array([pair for block in blocks for pair in block], float)
    halves, first = [None, None], 0
    for number, size in enumerate(map(len, blocks)):
        own, first = slice(first, first + size), first + size
        values = np.repeat(pairs[own, 1:], 2, axis=1).astype(["u1", "f4"][number % 3 > 0])
        values = sparse.csr_array(values) if is_sparse else values
        block = Block(number, (own,), (len(pairs),), Space(), values)
        keys = pairs[own, 0].copy()
        halves[number % 2] = pick(halves[number % 2], block, keys, count, distinct=distinct)
    drawn = halves[0].merge(pickle.loads(pickle.dumps(halves[1]))) if halves[1] else halves[0]

    order = sorted(range(len(pairs)), key=lambda row: pairs[row, 0])
    if distinct:
        order = [r for at, r in enumerate(order) if pairs[r, 1] not in pairs[order[:at], 1]]
    assert drawn.index.tolist() == order[:count]
    assert drawn.as_centers(Space())[:, 1].tolist() == pairs[order[:count], 1].tolist()


def test_the_seedings_rows_are_let_go():
    job = Settings(init="forgy", max_iter=1)
    with engine.open_dataset(open_source(blobs(20_000, 2, 9)), job, [12_000]) as data:
        before = data.sample.index
        engine.fit(data, job, [12_000])
        assert len(before) == 15_000 and data.sample.index.tolist() == before[:10_000].tolist()


def test_restarts_at_large_k_start_from_unlike_rows():
    starts, job = [], Settings(init="forgy", max_iter=1, n_init=2)
    with engine.open_dataset(open_source(blobs(30_000, 2, 9)), job, [3000]) as data:
        engine.fit(data, job, [3000], observe=lambda step: starts.append(step.checkpoint()))
    first, second = (set(map(tuple, starts[-1][f"k3000_{n}_start"])) for n in range(2))
    assert len(first) == len(second) == 3000 and len(first & second) < 400


@pytest.mark.slow
def test_a_fit_holds_few_copies_of_its_centres():
    rows = np.random.default_rng(0).integers(0, 200, (1300, 4096)).astype("u1")
    fit(rows[:50], 5, init="forgy")
    tracemalloc.start()
    with dask.config.set(num_workers=2):
        fit(rows, 1024, init="forgy", max_iter=3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 9.5 * 1024 * 4096 * 8


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_plots_find_the_two_nearest_of_many_centres(metric, monkeypatch):
    monkeypatch.setattr(plot_data, "_SCREENED", 200)
    rows, centers = (oracle.embed(each, metric) for each in (ROWS[:40], ROWS[40:]))
    labels, widths = plot_data._by_centers(rows, Model(Space(metric), centers))
    costs = oracle.costs(rows, centers, metric)
    own, other = np.sort(costs ** (0.5 if metric == "euclidean" else 1))[:, :2].T
    assert labels.tolist() == costs.argmin(axis=1).tolist()
    assert widths == pytest.approx(1 - own / other)


@pytest.mark.parametrize("k", [70_000, 200_000])
def test_rows_are_sorted_by_all_bits_of_their_cluster(k):
    random = np.random.default_rng(0)
    centers = as_centers(random.random((k, 2)))
    rows, groups = as_rows(random.random((2000, 2))), groups_of(centers[:, :2])
    out = Outputs(np.empty(whole_tiles(2000), np.int32), sort_keys=np.empty(2048, np.int64))
    scanner = Scanner(fit_quantizer(rows, centers), groups)
    scanner.scan(rows, new_tiles(rows, packed=False), centers, out)
    places = groups.places[out.labels[sorted_places(out.sort_keys[:2000])]]
    # A row that is rechecked is sorted by the screen's guess.
    assert np.corrcoef(places, np.arange(2000))[0, 1] > 0.99
