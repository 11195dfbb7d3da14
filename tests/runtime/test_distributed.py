"""The same bits wherever a fit runs, whatever happens to its workers."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import dask
import numpy as np
import pytest
import zarr
from distributed import Client
from shell_tools import eventually

from dkm import KMeans, engine
from dkm.errors import InputError
from dkm.readers import open_source
from dkm.runtime import cluster_executor
from dkm.runtime.clusters import local_cluster
from dkm.settings import Settings

pytestmark = pytest.mark.slow

K = 12
SMALL_BUDGET = 240_000  # for 3.8 MB of rows: even four workers hold only a quarter
LLOYD = Settings(init="forgy", max_iter=25, tol=0)
JOBS = {
    "lloyd": LLOYD,
    "default": Settings(scale="standardize", max_iter=10),
    "macqueen": Settings(algorithm="macqueen", init="random-partition", max_iter=2),
    "hartigan-wong": Settings(
        algorithm="hartigan-wong", metric="cosine", init="k-means++", max_iter=2
    ),
    "manhattan": Settings(metric="manhattan", init="k-means||", max_iter=3),
}


def outcome(data, settings, observe=None):
    """The centres, labels and inertia as bytes, and the iterations."""
    with open_source(data) as source, engine.open_dataset(source, settings, [K]) as dataset:
        (fit,) = engine.fit(dataset, settings, [K], observe=observe)
        clusters, labels = engine.describe_with_labels(dataset, fit.model)
    labels = np.asarray(labels).astype(np.int64)
    return fit.model.centers.tobytes(), labels.tobytes(), clusters.inertia.hex(), fit.n_iter


@pytest.fixture(scope="module")
def rows():
    """Overlapping groups, in order and far from the origin, where the order of sums shows."""
    random = np.random.default_rng(0)
    groups = np.repeat(random.normal(0, 2, (20, 8)), 3000, axis=0)
    rows = 1000 + groups + random.standard_normal(groups.shape)
    rows[random.choice(len(rows), 50), 3] = np.nan
    return rows


@pytest.fixture(scope="module")
def store(rows, tmp_path_factory):
    path = tmp_path_factory.mktemp("distributed") / "rows.zarr"
    zarr.create_array(path, data=rows, chunks=(1700, 8))
    return path


@pytest.fixture(scope="module")
def expected(rows):
    return {name: outcome(rows, settings) for name, settings in JOBS.items()}


@pytest.fixture(scope="module")
def own_cluster(expected):
    # On a busy machine, Dask would give up a killed worker before its nanny has restarted it.
    patient = dask.config.set({"distributed.deploy.lost-worker-timeout": "10m"})
    with patient, local_cluster(1) as cluster:
        yield cluster


@pytest.fixture
def client(own_cluster, monkeypatch):
    """On a cluster that these tests may resize and harm. It must be left empty."""
    monkeypatch.setattr(cluster_executor, "_ROLL_CALL_SECONDS", 0.05)  # passes here are short
    with Client(own_cluster) as client:
        yield client
        assert_empty(client)


def assert_empty(client):
    def things_held(dask_worker):
        from dkm.runtime import executors

        return len(dask_worker.data) + len(executors._living)

    eventually(lambda: not client.cluster.scheduler.tasks, 20)
    eventually(lambda: not any(client.run(things_held).values()), 20)


def resize(client, workers):
    client.cluster.scale(workers)
    eventually(lambda: len(client.nthreads()) == workers)


def holders(client):
    """The workers that hold a partition."""
    return {worker for worker, keys in client.has_what().items() if "dkm-partitions" in str(keys)}


@pytest.mark.parametrize("name", JOBS)
def test_out_of_core_on_threads(store, expected, name):
    settings = replace(JOBS[name], memory=SMALL_BUDGET)
    assert not engine.plan(open_source(store), settings, [K]).resident
    assert outcome(store, settings) == expected[name]


@pytest.mark.parametrize("workers", [1, 4, 2])
def test_any_number_of_workers_in_memory_or_out_of_core(client, rows, store, expected, workers):
    resize(client, workers)
    used = set()
    assert outcome(store, LLOYD, lambda _: used.update(holders(client))) == expected["lloyd"]
    assert len(used) == workers
    assert outcome(store, replace(LLOYD, memory=SMALL_BUDGET)) == expected["lloyd"]
    assert outcome(rows, LLOYD) == expected["lloyd"]


@pytest.mark.parametrize("name", list(JOBS)[1:])
def test_every_method_on_workers(client, store, expected, name):
    resize(client, 2)
    assert outcome(store, JOBS[name]) == expected[name]


def test_rows_that_fit_are_read_once_because_tasks_return_to_their_workers(client, store):
    resize(client, 2)
    with engine.open_dataset(open_source(store), LLOYD, [K]) as dataset:
        engine.fit(dataset, LLOYD, [K])
        assert dataset.store_reads == 1


@pytest.mark.parametrize(("victims", "memory"), [(1, SMALL_BUDGET), (2, None)], ids=["one", "all"])
def test_workers_killed_in_the_middle_of_a_pass(client, rows, store, expected, victims, memory):
    resize(client, 2)
    doomed = list(client.run(os.getpid).values())[:victims]

    def kill(progress):
        if progress.iteration == 5:
            for pid in doomed:
                os.kill(pid, signal.SIGSTOP)  # so that the next pass cannot end before the kill
                threading.Timer(0.3, os.kill, (pid, signal.SIGKILL)).start()

    data = store if memory else rows
    assert outcome(data, replace(LLOYD, memory=memory), kill) == expected["lloyd"]
    resize(client, 2)
    assert not set(doomed) & set(client.run(os.getpid).values())


def test_workers_that_leave_and_join_during_a_fit(client, store, expected):
    resize(client, 2)
    sizes, used = {3: 1, 10: 2}, {}

    def change(progress):
        used[progress.iteration] = len(holders(client))
        if progress.iteration in sizes:
            resize(client, sizes[progress.iteration])

    assert outcome(store, replace(LLOYD, memory=SMALL_BUDGET), change) == expected["lloyd"]
    assert (used[2], used[9], used[20]) == (2, 1, 2)


def test_two_fits_share_a_cluster(client, rows, store, expected):
    resize(client, 2)
    in_step = threading.Barrier(2, timeout=60)

    def meet(progress):
        if progress.iteration < 10:
            in_step.wait()

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(outcome, store, LLOYD, meet)
        second = pool.submit(outcome, 2 * rows, LLOYD, meet)
    assert first.result() == expected["lloyd"]
    assert second.result()[1] == expected["lloyd"][1]
    centers = [np.frombuffer(future.result()[0]) for future in (first, second)]
    np.testing.assert_array_equal(2 * centers[0], centers[1])


def test_a_fitted_estimator_and_failed_fits_hold_nothing_on_the_cluster(client, store):
    resize(client, 2)
    model = KMeans(K, init="forgy", max_iter=3, missing="skip").fit(store)
    with pytest.raises(InputError, match="NaN") as bad_data:
        KMeans(K).fit(store)
    with pytest.raises(ZeroDivisionError) as interrupted:
        outcome(store, LLOYD, lambda progress: 1 / (3 - progress.iteration))
    assert_empty(client)
    del model, bad_data, interrupted  # a notebook keeps these alive too
