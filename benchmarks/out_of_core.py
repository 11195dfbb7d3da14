"""Measure dkm on Zarr stores larger than its memory budget. Needs Linux, for /proc.

scratch  each workload at 8 times the budget beside its time in memory, through the command line
memory   peak RSS and the time for each row, at 8 and 80 times the budget
peers    dask-ml on the same two workers, and scikit-learn with the array in memory
virtual  exact counts on more than 2^31 rows
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from dask.utils import parse_bytes

from benchmarks import measure
from benchmarks.measure import in_new_process, print_header, print_row, timed
from benchmarks.peers import dask_ml_lloyd, installed_peers, sklearn_lloyd
from benchmarks.workloads import WORKLOADS, forgy_start

JOBS = {"default": [], "50 iterations": ["--init=forgy", "--max-iter=50", "--tol=0"]}
WORKERS = 2
ENVIRONMENT = dict(os.environ)  # before a LocalCluster puts its workers' allocator settings in it


@dataclass(frozen=True)
class Store:
    path: Path
    k: int

    @classmethod
    def make(cls, workload: str, times: int, options: argparse.Namespace) -> "Store":
        """A workload's rows, `times` the budget in size. Reused if the folder has it already."""
        mixture, k = WORKLOADS[workload].generate, WORKLOADS[workload].k
        n_rows = times * options.budget // (4 * mixture.n_features)
        path = options.folder / f"{workload}-{times}x{options.budget}.zarr"
        if not path.exists():
            draft = path.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            chunk_bytes = min(measure.CHUNK_BYTES, options.budget // 32)
            measure.write_store(draft, mixture.batches(n_rows), n_rows, chunk_bytes)
            draft.rename(path)
        return cls(path, k)

    @classmethod
    def whole(cls, workload: str, folder: Path) -> "Store":
        store = cls(folder / f"{workload}.zarr", WORKLOADS[workload].k)
        if not store.path.exists():
            rows = WORKLOADS[workload].rows()
            measure.write_store(store.path, [rows], len(rows), 2_000_000)
        return store

    @property
    def array(self) -> zarr.Array:
        return zarr.open_array(self.path, mode="r")

    def __str__(self) -> str:
        n_rows, d = self.array.shape
        name = self.path.name.partition("-")[0]
        return f"{name}: {n_rows:,} x {d}, k={self.k}, {self.array.nbytes / 1e9:.2f} GB"


def run(
    store: Store, *options: str, cold: bool = False, killed_after: float | None = None
) -> dict[str, Any]:
    """The summary of `dkm fit`, with the whole command's time, peak memory and reads.

    With `killed_after`, those of the run that follows a kill after so many seconds.
    """
    measure.touch_memory(2 << 30)
    with tempfile.TemporaryDirectory(dir=store.path.parent) as folder:
        command = [sys.executable, "-m", "benchmarks.measured_command", "cold" if cold else "warm"]
        command += ["fit", str(store.path), f"-k{store.k}", *options, "--json", f"-o{folder}/r"]
        if killed_after is not None:
            with suppress(subprocess.TimeoutExpired):
                subprocess.run(command, env=ENVIRONMENT, capture_output=True, timeout=killed_after)
        wall, done = timed(
            lambda: subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
        )
    if done.returncode:
        raise RuntimeError(done.stderr)
    summary, _, counters = done.stdout.rstrip().rpartition("\n")
    return json.loads(summary) | json.loads(counters) | {"wall": wall}


def scratch(options: argparse.Namespace) -> None:
    titles = "In memory (s)", "Scratch (s)", "Ratio", "store_reads", "scratch_reads"
    print_header(
        "Workload",
        "Job",
        "Where",
        *titles,
        "By the system",
        "From the disk",
        "RSS over the budget (MB)",
    )
    with ExitStack() as stack:
        places = {"threads": [], "cold": [], "none": ["--scratch=none"]}
        if "workers" in options.where:
            client = stack.enter_context(measure.worker_processes(WORKERS))
            places["workers"] = [f"--scheduler={client.scheduler.address}"]
        for name in options.workloads:
            store = Store.whole(name, options.folder)
            size, stored = store.array.nbytes, store.array.nbytes_stored()
            for (job, flags), where in product(JOBS.items(), options.where):
                remote = where == "workers"
                budget = size // 8 // (WORKERS if remote else 1)
                if name == options.workloads[0] and job == "default":
                    run(store, *places[where], f"--memory={budget}")  # compiles and loads kernels
                if remote or where == options.where[0]:
                    held = run(store, *flags, *places[where] * remote)
                out = run(store, *flags, *places[where], f"--memory={budget}", cold=where == "cold")
                assert (out["inertia"], out["counts"]) == (held["inertia"], held["counts"])
                by_system = (
                    out["bytes_read"] - held["bytes_read"] - (out["store_reads"] - 1) * stored
                ) / size
                own = [
                    f"{by_system:.1f}",
                    f"{out['from_disk'] / size:.1f}",
                    f"{(out['peak'] - budget) / 1e6:.0f}",
                ]
                times = held["wall"], out["wall"], out["wall"] / held["wall"]
                figures = (*times, out["store_reads"], out.get("scratch_reads", 0))
                print_row(
                    name, job, where, *(f"{x:.2f}" for x in figures), *([""] * 3 if remote else own)
                )


def memory(options: argparse.Namespace) -> None:
    print_header(
        "Store", "Job", "Times the budget", "Seconds", "Per row (ns)", "RSS over the budget (MB)"
    )
    for name, (job, flags) in product(("table", "embeddings"), JOBS.items()):
        for times in (8, 80):
            store = Store.make(name, times, options)
            found = run(store, *flags, f"--memory={options.budget}")
            seconds, over = found["seconds"], (found["peak"] - options.budget) / 1e6
            per_row = 1e9 * seconds / store.array.shape[0]
            print_row(store, job, times, f"{seconds:.1f}", f"{per_row:.0f}", f"{over:.0f}")


def dkm_on_cluster(store: Store, start: np.ndarray, iterations: int, budget: int | None) -> tuple:
    from dkm import KMeans

    with measure.worker_processes(WORKERS):
        model = KMeans(store.k, init=start, max_iter=3, tol=0, memory=budget)
        model.fit(store.path)  # the workers load their code
        seconds, _ = timed(lambda: model.set_params(max_iter=iterations).fit(store.path))
    return seconds, model.n_iter_


def dask_ml_on_cluster(store: Store, start: np.ndarray, counts: list[int], fits: bool) -> list:
    import dask.array as da

    def fit(iterations: int) -> None:
        rows = da.from_zarr(store.path)
        dask_ml_lloyd(rows.persist() if fits else rows, start, iterations)

    with measure.worker_processes(WORKERS):
        dask_ml_lloyd(da.from_zarr(store.path).blocks[: 2 * WORKERS], start, 1)
        return [timed(lambda count=count: fit(count))[0] for count in counts]


def sklearn_in_memory(store: Store, start: np.ndarray, iterations: int) -> float:
    rows = store.array[:]
    sklearn_lloyd(rows[: 8 * store.k], start, 1)
    return timed(lambda: sklearn_lloyd(rows, start, iterations))[0]


def race(store: Store, iterations: int, budget: int | None, peer_iterations: int) -> None:
    """Print the rows for one case. Without a budget, the data fits."""
    start = forgy_start(store.array[:100_000], store.k)
    fits = budget is None
    own, done = in_new_process(dkm_on_cluster, store, start, iterations, budget)

    def show(library: str, seconds: float, note: str = "") -> None:
        case = "fits" if fits else "8x the budget"
        print_row(case, library, done, f"{seconds:.1f}", f"{seconds / own:.1f}x", note)

    show("dkm", own)
    if peer_iterations >= done:
        show("dask-ml", in_new_process(dask_ml_on_cluster, store, start, [done], fits)[0])
    elif peer_iterations > 1:
        counts = [1, peer_iterations]
        times = in_new_process(dask_ml_on_cluster, store, start, counts, fits)
        projected = np.polyval(np.polyfit(counts, times, 1), done)
        show("dask-ml", projected, f"extrapolated from 1 and {peer_iterations} iterations")
    if not fits:
        seconds = in_new_process(sklearn_in_memory, store, start, done)
        show("scikit-learn", seconds, "all in memory, loading not timed")


def peers(options: argparse.Namespace) -> None:
    store = Store.make("table", 8, options)
    peer_iterations = options.peer_iterations if installed_peers(["dask-ml"]) else 0
    print(f"\n{store}; {WORKERS} workers, which share the budget when the data does not fit.")
    print_header("Data", "Library", "Iterations", "Seconds", "Over dkm", "Note")
    race(store, min(50, options.iterations), None, peer_iterations)
    race(store, options.iterations, options.budget // WORKERS, peer_iterations)


def virtual(options: argparse.Namespace) -> None:
    """Rows of 1 and 2 in turn, but for one pair in 2,048, which is 200 and 201."""
    import dask.array as da

    from dkm import KMeans

    period = np.resize(np.uint8([1, 2]), (4096, 1))
    period[:2] += 199
    block = np.tile(period, (1024, 1))
    n_blocks = -(-options.virtual_rows // len(block))
    rows = da.map_blocks(block.copy, chunks=((len(block),) * n_blocks, (1,)), dtype=block.dtype)
    rare = len(rows) // 2048
    model = KMeans(2, init=np.array([[0.0], [100.0]]), memory=options.budget)
    seconds, _ = timed(lambda: model.fit(rows))
    print_header(f"{len(rows):,} rows, in {seconds:.0f} s", "Found", "Expected", "Exact")
    for name, found, expected in (
        ("counts", model.result_.clusters.counts.tolist(), [len(rows) - rare, rare]),
        ("centres", model.cluster_centers_.ravel().tolist(), [1.5, 200.5]),
        ("inertia", model.inertia_, len(rows) / 4),
    ):
        print_row(name, found, expected, "yes" if found == expected else "**no**")


SECTIONS = {
    "scratch": scratch,
    "memory": memory,
    "peers": peers,
    "virtual": virtual,
}


def main() -> None:
    parser = measure.section_parser("out_of_core", __doc__)
    add = parser.add_argument
    add(
        "--budget",
        type=parse_bytes,
        default="128MB",
        help="sets the size of the stores for memory and peers",
    )
    add("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    places = ["threads", "cold", "none", "workers"]
    add("--where", nargs="+", choices=places, default=places, help="cold: with no page cache")
    add("--iterations", type=int, default=200, help="of the long fit")
    add("--peer-iterations", type=int, default=6, help="the most for dask-ml; 0 leaves it out")
    add("--virtual-rows", type=int, default=2**31 + 2**24)
    add("--folder", type=Path, help="keep the stores here for the next run")
    options = parser.parse_args()
    print(f"Budget: {options.budget / 1e6:.0f} MB.")
    with tempfile.TemporaryDirectory() as scratch:
        options.folder = options.folder or Path(scratch)
        measure.run_sections(SECTIONS, options)


if __name__ == "__main__":
    main()
