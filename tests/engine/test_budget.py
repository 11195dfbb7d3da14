"""The last two guarantees: bounded memory and few reads."""

import tracemalloc
import uuid
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from fitting import bits, blobs, fit
from hypothesis import given
from hypothesis import strategies as st

from dkm import engine
from dkm.passes.reading import SharedChunks
from dkm.readers import open_source
from dkm.runtime import executors, memory
from dkm.runtime.plan import Demand, Machines, Stage, cut_evenly, make_plan
from dkm.settings import Settings

MEMORY = 4_000_000


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Eight times `MEMORY`."""
    rows = blobs(1_000_000, 8, 40, spread=1.2).astype("f4")
    return zarr.create_array(
        tmp_path_factory.mktemp("large") / "rows.zarr", data=rows, chunks=(20_000, 8)
    )


def reads(model):
    return model.result_.summary["store_reads"]


def test_rows_that_fit_are_read_once(store):
    assert reads(fit(store, 16, tol=1e-5, memory="1GB")) == 1


def test_with_no_scratch_most_iterations_read_nothing_and_none_reads_twice(store):
    source, settings, counts = (
        open_source(store),
        Settings(init="forgy", tol=0, max_iter=200, memory=MEMORY, scratch="none"),
        [],
    )
    with engine.open_dataset(source, settings, [24]) as data:
        (result,) = engine.fit(
            data, settings, [24], observe=lambda _: counts.append(data.store_reads)
        )
    assert result.n_iter > 100
    assert np.diff(counts).max() <= 1 + 1e-9
    assert counts[-1] + 1 <= result.n_iter / 3


@pytest.mark.parametrize(("k", "seed"), [(24, 0), (24, 2), (12, 7)])
def test_the_default_job_takes_a_few_reads(store, k, seed):
    assert reads(fit(store, k, tol=1e-5, memory=MEMORY, scratch="none", random_state=seed)) <= 6


def test_restarts_share_their_reads(store):
    assert (
        reads(fit(store, 8, init="forgy", n_init=4, max_iter=5, memory=MEMORY, scratch="none"))
        <= 1 + 5 + 2
    )


@pytest.mark.parametrize("init", ["auto", "forgy", "random-partition", "k-means++", "k-means||"])
def test_seeding_never_holds_a_table_of_rows_by_centres(init):
    rows = blobs(20_000, 4, 100).astype("f4")
    fit(rows[:500], 5, init=init)
    tracemalloc.start()
    fit(rows, 2000, init=init, max_iter=1, memory="8MB")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16_000_000


def test_a_budget_below_one_chunk_is_refused_with_one_that_would_do(store):
    with pytest.raises(ValueError, match=r"too small.* 2MB would do"):
        fit(store, 3, memory="500kB")
    assert fit(store, 3, memory="2MB", max_iter=1).n_iter_ == 1


def test_a_failed_fit_leaves_no_cache():
    with pytest.raises(ValueError, match="distinct"):
        fit(np.zeros((100, 2)), 2)
    assert not executors._living


@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=3),
    st.integers(1, 5),
    st.integers(1, 7),
)
def test_blocks_cover_each_row_once_and_split_only_shared_chunks(axes, workers, runs):
    shape = tuple(size for size, _ in axes)
    chunks = tuple(
        (chunk,) * (size // chunk) + (size % chunk,) * (size % chunk > 0) for size, chunk in axes
    )
    plan = make_plan(
        Demand(shape, chunks, 8, False, (Stage(1, 1),), 1), Machines(workers, 2, 10**9, True)
    )
    blocks = plan.blocks
    seen = Counter()
    for run in cut_evenly(range(len(blocks)), runs):
        hull = blocks.hull(run)
        for box in map(blocks.box, run):
            assert plan.shared_chunks or all(
                edge.start % chunk == 0 for edge, (_, chunk) in zip(box, axes, strict=True)
            )
            assert all(
                o.start <= i.start and i.stop <= o.stop for i, o in zip(box, hull, strict=True)
            )
            seen.update(np.arange(np.prod(shape)).reshape(shape)[box].ravel().tolist())
    assert seen == Counter(range(np.prod(shape)))


def test_the_default_budget_honours_cgroups_and_slurm(monkeypatch, tmp_path):
    (tmp_path / "job" / "step").mkdir(parents=True)
    (tmp_path / "job" / "memory.max").write_text("1500000000\n")
    (tmp_path / "job" / "step" / "memory.max").write_text("max\n")
    (tmp_path / "job" / "step" / "memory.high").write_text("1400000000\n")
    (tmp_path / "membership").write_text("0::/job/step\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "_local_budget_during", memory._local_budget_during.__wrapped__)
    assert memory.cgroup_limits() == [1_400_000_000, 1_500_000_000]
    assert memory.local_budget() < 1_000_000_000
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "250")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    assert memory.slurm_limits() == [500 << 20]
    assert memory.local_budget() < 150_000_000


@pytest.mark.parametrize(
    ("shape", "chunks"), [((90_000,), (90_000,)), ((90_000,), (31_000,)), ((300, 300), (300, 300))]
)
def test_threads_share_stored_chunks_that_are_too_few_for_them(
    tmp_path, monkeypatch, shape, chunks
):
    rows = blobs(90_000, 64, 9).astype("f4").reshape(*shape, 64)
    rows[..., 5, 3] = np.nan
    store = zarr.create_array(tmp_path / "x.zarr", data=rows, chunks=(*chunks, 64))
    job = {"k": 64, "missing": "skip", "feature_dim": -1, "max_iter": 5}
    read, decoded = type(open_source(store, Settings(feature_dim=-1))).read, []

    def counting(source, box):
        values = read(source, box)
        decoded.append(len(values.rows) * (len(values.rows) > 10_000))  # not the few for notes
        return values

    monkeypatch.setattr(type(open_source(store, Settings(feature_dim=-1))), "read", counting)
    with dask.config.set(num_workers=4):
        assert (
            engine.plan(open_source(store, Settings(feature_dim=-1)), Settings(), [64]).n_partitions
            >= 4
        )
        model = fit(store, **job)
        assert sum(decoded) == 90_000 and reads(model) == 1
        assert np.array_equal(model.predict(store), model.labels_)
    assert bits(model) == bits(fit(rows, **job))


def test_lazy_labels_decode_a_shared_chunk_once_on_each_worker(tmp_path, client):
    rows = blobs(40_000, 8, 9)

    def noted(chunk):
        (tmp_path / uuid.uuid4().hex).touch()
        return chunk

    lazy = da.from_array(rows, chunks=-1).map_blocks(noted, meta=rows[:0])
    model = fit(lazy, 4, block_rows=2000)
    before = len(list(tmp_path.iterdir()))
    assert bits(model) == bits(fit(rows, 4))
    assert len(list(tmp_path.iterdir())) - before <= 2


def test_a_worker_gets_only_its_own_shared_chunks(client):
    rows = blobs(20_000, 8, 9)
    source = open_source(da.from_array(rows, chunks=(5000, 8)).persist())
    part = SharedChunks(source, range(0, 20_001, 5000)).restrict((slice(6000, 10_000),))
    (key, future), *others = part.dependencies().items()
    found = part.resolve({key: future.result()}).read((slice(6000, 7000),))
    assert not others and np.array_equal(found.rows, rows[6000:7000])


@pytest.mark.parametrize("threads", [1, 8])
def test_a_model_that_fills_the_budget_leaves_room_for_blocks(threads):
    demand = Demand((10**6,), None, 1000, False, (Stage(10**8, 10**8),), 10**4)
    with pytest.raises(ValueError, match=" 42MB would do"):
        make_plan(demand, Machines(1, threads, 10**6))
    for budget in range(42, 900):
        assert make_plan(demand, Machines(1, threads, budget * 10**6)).block_bytes > 400_000


def test_one_huge_chunk_of_narrow_rows_needs_only_twice_its_size():
    demand = Demand((10**8,), ((10**8,),), 4, False, (Stage(1, 1),), 20)
    plan = make_plan(demand, Machines(1, 8, 820_000_000))
    assert plan.threads == 8 and plan.n_partitions >= 8
