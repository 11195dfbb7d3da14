"""Scratch space spares reads of the input, and changes no bit whatever happens to it."""

import os
import resource
import signal
import stat
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import dask
import numpy as np
import pytest
import zarr
from command_line import dkm, refusal, start, summary_of
from fitting import bits, blobs, fit
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from shell_tools import eventually
from skipping import require

from dkm import engine, sweep
from dkm.passes import base, scratch, slabs
from dkm.passes.scratch import Scratch
from dkm.polling import Cancelled
from dkm.readers import open_source
from dkm.runtime.executors import PartitionGroup
from dkm.settings import Settings

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

ROWS = blobs(60_000, 24, 200, spread=1.0).astype("f4")
MEMORY, K = ROWS.nbytes // 8, 60
LLOYD = Settings(init="forgy", max_iter=12, tol=0, memory=MEMORY)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("scratch") / "rows.zarr"
    zarr.create_array(path, data=ROWS, chunks=(1500, 24))
    return path


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    """So that small data has many blocks and slabs, which are dealt several times."""
    monkeypatch.setattr(slabs, "_SLAB_BYTES", 200_000)
    monkeypatch.setattr(slabs, "_DEALT_BYTES", 1_000_000)
    monkeypatch.setattr(slabs, "_DEAL_AGAIN", 0.02)
    with dask.config.set({"dkm.block-rows": 3000}):
        yield


def outcome(data, job, observe=None):
    """The result as bytes, and the reads of the input and of scratch space."""
    with engine.open_dataset(open_source(data), job, [K]) as dataset:
        (found,) = engine.fit(dataset, job, [K], observe=observe)
        (clusters,) = engine.describe(dataset, [found.model])
    result = found.model.centers.tobytes(), clusters.inertia, clusters.counts.tolist()
    return result, dataset.store_reads, dataset.scratch_reads


@pytest.fixture(scope="module")
def expected():
    return outcome(ROWS, replace(LLOYD, memory=None))[0]


def open_files(folder, process="self"):
    found = []
    for link in Path(f"/proc/{process}/fd").iterdir():
        with suppress(FileNotFoundError):
            found += [link] * str(link.readlink()).startswith(f"{folder}/")
    return found


@pytest.mark.parametrize(
    "job",
    [
        {"init": "forgy", "max_iter": 40},
        {"tol": 1e-4},
        {"init": "k-means++", "n_init": 2},
        {"init": "k-means||", "n_init": 6, "max_iter": 3},
        {"sample": 0.5, "max_iter": 5},
        {"metric": "manhattan", "max_iter": 2, "init": "forgy"},
        {"algorithm": "macqueen", "max_iter": 1, "init": "forgy"},
        {"algorithm": "hartigan-wong", "max_iter": 1, "init": "random-partition"},
        {"metric": "correlation", "weights": np.arange(len(ROWS)) % 4},
        {"metric": "cosine", "scale": "standardize"},
    ],
    ids=lambda job: " ".join(map(str, job)),
)
def test_every_method_reads_the_input_once_and_gives_the_same_bits(store, job):
    job = {"k": K, "max_iter": 15} | job
    model = fit(store, **job, memory=MEMORY)
    summary = model.result_.summary
    assert summary["store_reads"] == (2 if "scale" in job else 1)
    assert summary["scratch_reads"] > 1
    assert bits(model) == bits(fit(ROWS, **job))


def test_a_sweep_reads_the_input_once(store):
    swept, in_memory = sweep(store, "2:7", memory=MEMORY), sweep(ROWS, "2:7")
    assert swept.summary["store_reads"] == 1
    assert swept.summary["indices"] == in_memory.summary["indices"]


def test_sparse_rows(tmp_path):
    import dask.array as da

    rows = sparse.random_array((9000, 300), density=0.03, rng=0, format="csr")
    lazy = da.from_array(sparse.csr_matrix(rows), chunks=(500, 300), asarray=False)
    model = fit(lazy, 5, init="forgy", max_iter=6, memory="200kB")
    assert model.result_.summary["store_reads"] == 1
    assert bits(model) == bits(fit(rows, 5, init="forgy", max_iter=6))


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8"])
def test_whole_numbers_are_kept_in_fewer_bytes(tmp_path, dtype):
    rows = np.round(ROWS * 9 + 100)
    rows[40_000:] *= 50  # blocks differ in the type that they need
    if dtype != "i8":
        rows[7, 7], rows[-1] = -0.0, np.nan
    path = zarr.create_array(tmp_path / "x.zarr", data=rows.astype(dtype), chunks=(1500, 24))
    job = {"k": K, "init": "forgy", "max_iter": 12, "missing": "skip"}
    model = fit(path, **job, memory=MEMORY)
    assert model.result_.summary["scratch_reads"] < 12  # each of 14 passes would be a whole read
    assert bits(model) == bits(fit(rows, **job))


@pytest.mark.parametrize("dtype", ["u2", "u4", "u8"])
def test_a_rare_largest_value_is_not_taken_for_a_negative_one(tmp_path, dtype):
    rows = np.abs(ROWS * 9).astype(dtype)
    rows[7::3000, 7] = np.iinfo(dtype).max
    path = zarr.create_array(tmp_path / "x.zarr", data=rows, chunks=(1500, 24))
    job = {"k": 5, "init": "forgy", "max_iter": 2}
    assert bits(fit(path, **job, memory=rows.nbytes // 8)) == bits(fit(rows, **job))


@pytest.mark.filterwarnings("error")
def test_narrowed_blocks_beside_values_beyond_float32(tmp_path):
    rows = ROWS.astype("f8")
    rows[-9000:] *= 1e60
    path = zarr.create_array(tmp_path / "x.zarr", data=rows, chunks=(1500, 24))
    job = {"k": K, "init": "forgy", "max_iter": 4}
    assert bits(fit(path, **job, memory=2 * MEMORY)) == bits(fit(rows, **job))


def test_blocks_that_are_narrowed_after_their_bounds_are_made(tmp_path):
    rows = np.round(ROWS * 9).astype("f8")
    path = zarr.create_array(tmp_path / "x.zarr", data=rows, chunks=(1500, 24))
    job = replace(LLOYD, n_init=5, max_iter=6, memory=rows.nbytes // 2, scratch=tmp_path)

    def harm(progress):
        for file in open_files(tmp_path) if progress.iteration == 1 else []:
            zero(file)

    assert outcome(path, job, harm)[0] == outcome(rows, replace(job, memory=None))[0]


@pytest.mark.parametrize("k", [3, 401])
def test_a_share_with_more_rows_than_expected_keeps_all_its_labels(store, k):
    job = {"k": k, "init": "forgy", "sample": 0.1, "max_iter": 4}
    model = fit(store, **job, memory="300kB", scratch="none", block_rows=1500, partitions=40)
    assert bits(model) == bits(fit(ROWS, **job))


def test_no_room_for_any_boundary_row():
    job = {"k": 60, "init": "forgy", "max_iter": 4, "sample": 0.08, "block_rows": 100}
    assert bits(fit(ROWS[:2400], **job, memory=1000, scratch="none")) == bits(
        fit(ROWS[:2400], **job)
    )


def test_a_stop_does_not_wait_for_the_rest_of_the_slabs(store, monkeypatch):
    update, updated = slabs.OnScratch._update, []
    with engine.open_dataset(open_source(store), LLOYD, [K]) as data:

        def stop(*arguments):
            updated.append(data.runner.close())
            return update(*arguments)

        monkeypatch.setattr(slabs.OnScratch, "_update", stop)
        with pytest.raises(Cancelled):
            engine.fit(data, LLOYD, [K])
    assert len(updated) <= 2 * data.runner.plan.threads


def test_a_first_pass_that_is_run_again_still_gives_the_checksums(store, expected, monkeypatch):
    """As Dask does when the worker that was merging the results dies."""
    run = PartitionGroup.run
    monkeypatch.setattr(PartitionGroup, "run", lambda *all_: [run(*all_), run(*all_)][1])
    model = fit(store, K, init="forgy", max_iter=12, memory=MEMORY)
    assert np.bincount(np.asarray(model.labels_)).tolist() == expected[2]


def odd_rows(random):
    """Rows of any type, which may be sorted, heavy-tailed, whole in part, or missing in part."""
    n, d = random.integers(6000, 14_000), random.choice([9, 24, 40])
    rows = blobs(n, d, 30, random.integers(99), random.choice([0.5, 4]))
    if random.random() < 0.3:
        rows *= random.pareto(1.5, (n, 1)) + 1
    if random.random() < 0.3:
        rows = rows[rows[:, 0].argsort()]
    dtype = np.dtype(random.choice(["f8", "f8", "f4", "f2", "u1", "i8"]))
    rows = (9 * rows + 100).clip(0, 255 if dtype == "u1" else 6e4)
    rows[: random.integers(n)] //= 1
    if dtype.kind == "f" and random.random() < 0.4:
        first = random.integers(n)
        rows[first : first + n // 3, 0] = np.nan
    return rows.astype(dtype)


@pytest.mark.parametrize("seed", range(12))
def test_odd_rows_give_the_same_bits_when_slabs_are_dealt(tmp_path, monkeypatch, seed):
    random, deal, deals = np.random.default_rng(seed), slabs.OnScratch._deal, []
    monkeypatch.setattr(slabs.OnScratch, "_deal", lambda *all_: deals.append(deal(*all_)))
    rows = odd_rows(random)
    job = {"k": random.integers(60, 120), "init": "forgy", "max_iter": 12, "missing": "skip"}
    job |= random.choice([{}, {"scale": "standardize"}, {"metric": "cosine"}, {"sample": 0.7}])
    job |= {"weights": random.integers(0, 4, len(rows)) if seed % 3 == 0 else None}
    path = zarr.create_array(tmp_path / "x.zarr", data=rows, chunks=(400, rows.shape[1]))
    model = fit(path, **job, memory=rows.nbytes // 5, block_rows=400, partitions=2)
    assert deals and bits(model) == bits(fit(rows, **job))


def test_slabs_outlast_the_growth_of_their_file(store, monkeypatch):
    for module in (scratch, slabs):  # as at a hundred times the budget
        monkeypatch.setattr(module, "BYTES_PER_MEMORY_BYTE", 20)
    monkeypatch.setattr(base, "_SLACK_BYTES", 0)
    moved = []
    outcome(store, LLOYD, lambda progress: moved.append(progress.moved))
    assert None not in moved[2:]  # which is what a new assigner reports


def test_tiles_that_the_bounds_settle_are_not_read_back(tmp_path):
    rows = blobs(200_000, 64, 8, spread=9).astype("f4")
    rows[:300] *= np.linspace(1, 9, 300)[:, None]  # keeps a few centres moving
    path = zarr.create_array(tmp_path / "x.zarr", data=rows, chunks=(5000, 64))
    job, reads = replace(LLOYD, memory=rows.nbytes // 8, max_iter=100), []
    with (
        dask.config.set({"dkm.block-rows": 20_000}),
        engine.open_dataset(open_source(path), job, [12]) as data,
    ):
        engine.fit(data, job, [12], observe=lambda _: reads.append(data.scratch_reads))
    first, *_, last = np.diff(reads)
    assert 0 < last < 0.7 and first >= 1


def test_scratch_reads_is_the_systems_own_count(store):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    outcome(store, LLOYD)  # loads whatever code it needs
    before, (_, _, scratch_reads) = bytes_read(), outcome(store, LLOYD)
    from_input = zarr.open_array(store).nbytes_stored()
    assert bytes_read() - before - from_input == pytest.approx(
        scratch_reads * ROWS.nbytes, rel=0.02
    )


def flip_bits(file):
    with file.open("r+b") as opened:
        for position in range(0, file.stat().st_size, 20_011):
            byte = os.pread(opened.fileno(), 1, position)
            os.pwrite(opened.fileno(), bytes([byte[0] ^ 4]), position)


def zero(file):
    size = file.stat().st_size
    os.truncate(file, 0)
    os.truncate(file, size)


def cut_short(file):
    os.truncate(file, 100_000)


@pytest.mark.parametrize("damage", [flip_bits, zero, cut_short])
@pytest.mark.parametrize("iterations", [[4], range(99)], ids=["once", "always"])
def test_damage_costs_reads_and_nothing_else(store, expected, tmp_path, damage, iterations):
    def harm(progress):
        for file in open_files(tmp_path) if progress.iteration in iterations else []:
            damage(file)

    result, store_reads, _ = outcome(store, replace(LLOYD, scratch=tmp_path), harm)
    assert result == expected
    assert store_reads == 2 if len(iterations) == 1 else 2 < store_reads <= 14


def test_the_files_are_private_have_no_name_and_outlive_their_folder(store, expected, tmp_path):
    folder, seen = tmp_path / "new", []

    def look(progress):
        if progress.iteration == 2:
            seen.extend(file.stat() for file in open_files(folder))
            folder.rmdir()

    assert outcome(store, replace(LLOYD, scratch=folder), look)[:2] == (expected, 1)
    assert seen and {(stat.S_IMODE(file.st_mode), file.st_nlink) for file in seen} == {(0o600, 0)}
    assert not open_files(folder)


@pytest.mark.parametrize("share", [0.0, 0.1, 0.3, 0.6])
def test_writes_that_fail_part_way(store, expected, share):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(progress):
        if share > 0.2 and progress.iteration == 1:
            limit()

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * ROWS.nbytes) + 1000, limits[1]))

    try:
        if share < 0.2:
            limit()
        result, store_reads, _ = outcome(store, LLOYD, fill)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result == expected
    assert store_reads == 1 if share > 0.2 else store_reads > 3


@pytest.fixture
def small_disk(tmp_path):
    image, folder = tmp_path / "disk.img", tmp_path / "disk"
    script = 'truncate -s 6M "$0" && mkfs.ext4 -qO ^has_journal -m0 "$0" && mount -o loop "$0" "$1"'
    folder.mkdir()
    mounted = subprocess.run(["sh", "-c", script, image, folder], capture_output=True)
    if mounted.returncode:
        pytest.skip("needs the right to mount a disk")
    yield folder
    subprocess.run(["umount", "-l", folder], check=True)


def test_a_small_disk_is_used_as_far_as_it_goes(store, expected, small_disk):
    free = []

    def look(_):
        disk = os.statvfs(small_disk)
        free.append(disk.f_bavail / disk.f_blocks)

    result, store_reads, scratch_reads = outcome(store, replace(LLOYD, scratch=small_disk), look)
    assert result == expected and store_reads > 1 and scratch_reads > 5
    assert 0.02 < min(free) < 0.2


def test_a_disk_that_fills_during_the_fit(store, expected, small_disk, monkeypatch):
    monkeypatch.setattr(scratch, "room_in", lambda _: 10**12)  # as if others took it meanwhile
    assert outcome(store, replace(LLOYD, scratch=small_disk))[0] == expected


def test_a_folder_in_memory_is_not_used(store, expected):
    require(scratch.is_memory("/dev/shm"), "needs a tmpfs")
    result, store_reads, scratch_reads = outcome(store, replace(LLOYD, scratch="/dev/shm"))
    assert result == expected and store_reads > 3 and scratch_reads == 0


def test_workers_use_their_own_folders_and_can_be_killed(store, expected):
    from distributed import Client

    from dkm.runtime.clusters import local_cluster

    patient = dask.config.set({"distributed.deploy.lost-worker-timeout": "10m"})
    with patient, local_cluster(2) as cluster, Client(cluster) as client:
        places = client.run(lambda dask_worker: (dask_worker.local_directory, os.getpid()))

        def kill(progress):
            if progress.iteration == 4:
                assert all(open_files(*place) for place in places.values())
                os.kill(min(places.values())[1], signal.SIGKILL)

        result, store_reads, _ = outcome(store, replace(LLOYD, memory=MEMORY // 2), kill)
    assert result == expected and 1 < store_reads <= 3


def test_nothing_is_left_after_a_kill(store, tmp_path):
    folder = tmp_path / "scratch"
    job = "fit", store, "-k", 500, "--tol", 0, "--memory", MEMORY, "--scratch", folder
    process = start([*job, "-o", tmp_path / "r.zarr"], tmp_path / "log")
    eventually(lambda: any(file.stat().st_size for file in open_files(folder, process.pid)), 60)
    process.kill()
    process.join()
    assert not list(folder.iterdir())


def test_the_command_line(store, tmp_path):
    job = "fit", store, "-k", 3, "--memory", MEMORY, "-o", tmp_path / "r.zarr"
    plan = summary_of(*job, "--dry-run")
    assert (plan["scratch"], plan["scratch_bytes"]) == (str(tmp_path), ROWS.nbytes)
    assert "none; rows are read again" in dkm(*job, "--dry-run", "--scratch", "none")[0]
    assert "local disk" in refusal(*job, "--scratch", "memory://folder")
    assert "Cannot use" in refusal(*job, "--scratch", store / "zarr.json")
    (tmp_path / "job.toml").write_text('scratch = "none"')
    summary = summary_of(*job, "--config", tmp_path / "job.toml")
    assert summary["scratch_reads"] == 0 and not (tmp_path / "none").exists()
    assert summary_of(*job) == summary  # the same job


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 30_000), st.integers(0, 9)), max_size=25), st.data())
def test_arrays_come_back_whatever_is_written_and_freed(tmp_path_factory, steps, data):
    space, held = Scratch(str(tmp_path_factory.getbasetemp()), np.inf), {}
    for length, key in steps:
        array = np.random.default_rng(length).random((length, 3)).astype("f4")
        held[key] = array, space.write(array)
    for array, spilled in held.values():
        assert np.array_equal(spilled.read(), array)
        if len(array):
            first = data.draw(st.integers(0, len(array) - 1))
            stop = data.draw(st.integers(first + 1, len(array)))
            assert np.array_equal(spilled.read_range(first, stop), array[first:stop])
            runs = np.unique([first // 32, (stop - 1) // 32])
            rows = np.flatnonzero(np.isin(np.arange(len(array)) // 32, runs))
            assert np.array_equal(spilled.read((runs, 32))[rows], array[rows])
