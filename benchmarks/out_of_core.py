"""Measure dkm on Zarr stores larger than its memory budget. Needs Linux, for /proc.

memory   peak RSS and the time of a pass, at 8 and 80 times the budget
reads    store reads of a long fit at 8 times the budget, by dkm's count and the system's
default  store reads of the default job on each workload, at 8 times the budget
peers    dask-ml on the same two workers, and scikit-learn with the array in memory
virtual  exact counts on more than 2^31 rows
"""

import argparse
import io
import json
import shutil
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from dask.utils import parse_bytes

from benchmarks import measure
from benchmarks.measure import in_new_process, print_header, print_row, timed
from benchmarks.peers import dask_ml_lloyd, installed_peers, sklearn_lloyd
from benchmarks.workloads import WORKLOADS, forgy_start

INTERPRETER_BYTES = 400e6  # allowed on top of the budget
WORKERS = 2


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

    @property
    def array(self) -> zarr.Array:
        return zarr.open_array(self.path, mode="r")

    def __str__(self) -> str:
        n_rows, d = self.array.shape
        name = self.path.name.partition("-")[0]
        return f"{name}: {n_rows:,} x {d}, k={self.k}, {self.array.nbytes / 1e9:.2f} GB"


def own_counter(file: str, name: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self", file).read_text().splitlines())
    return int(fields[name].split()[0])


def command_line_fit(store: Store, budget: int, iterations: int | None = None) -> dict[str, Any]:
    """The summary of `dkm fit`, with this process's peak memory and the bytes that it read.

    It runs so many iterations from a Forgy start, or else the default job.
    """
    from dkm.cli import main

    options = [f"-k{store.k}", f"--memory={budget}"]
    if iterations:
        options += ["--init=forgy", f"--max-iter={iterations}", "--tol=0"]
    before = own_counter("io", "rchar")
    with (
        tempfile.TemporaryDirectory(dir=store.path.parent) as folder,
        redirect_stdout(io.StringIO()) as summary,
        redirect_stderr(io.StringIO()) as log,
    ):
        status = main(["fit", str(store.path), *options, "--json", f"-o{folder}/r"])
    if status:
        raise RuntimeError(log.getvalue())
    read = own_counter("io", "rchar") - before
    peak = 1024 * own_counter("status", "VmHWM")
    return json.loads(summary.getvalue()) | {"bytes_read": read, "peak": peak}


def iteration_costs(store: Store, budget: int, iterations: int) -> np.ndarray:
    """The seconds and the store reads of each iteration."""
    from dkm import engine
    from dkm.readers import open_source
    from dkm.settings import Settings

    settings = Settings(init="forgy", max_iter=iterations, tol=0, memory=budget)
    marks = []
    with engine.open_dataset(open_source(store.path), settings, [store.k]) as data:
        engine.fit(
            data,
            settings,
            [store.k],
            observe=lambda _: marks.append((time.perf_counter(), data.store_reads)),
        )
    return np.diff(marks, axis=0)


def memory(options: argparse.Namespace) -> None:
    limit = options.budget + INTERPRETER_BYTES
    print_header(
        "Store",
        "Times the budget",
        f"Peak RSS (MB; limit {limit / 1e6:.0f})",
        "Slowest iteration (s)",
        "Per row (ns)",
        "Most reads in an iteration",
    )
    in_new_process(command_line_fit, Store.make("table", 8, options), options.budget, 3)  # compiles
    for times in (8, 80):
        store = Store.make("table", times, options)
        peak = in_new_process(command_line_fit, store, options.budget, 5)["peak"]
        seconds, reads = in_new_process(iteration_costs, store, options.budget, 5).max(axis=0)
        per_row = 1e9 * seconds / store.array.shape[0]
        verdict = f"{peak / 1e6:.0f}" + (" **over**" if peak > limit else "")
        print_row(store, times, verdict, f"{seconds:.2f}", f"{per_row:.0f}", f"{reads:.2f}")


def reads(options: argparse.Namespace) -> None:
    print_header("Store", "Iterations", "store_reads", "By the system", "Seconds", "Peak RSS (MB)")
    for workload in ("bands", "table"):
        store = Store.make(workload, 8, options)
        summary = in_new_process(command_line_fit, store, options.budget, options.iterations)
        print_row(
            store,
            summary["n_iter"],
            f"{summary['store_reads']:.1f}",
            f"{summary['bytes_read'] / store.array.nbytes_stored():.1f}",
            f"{summary['seconds']:.1f}",
            f"{summary['peak'] / 1e6:.0f}",
        )
    print("\nThe system's count is `rchar`, which also holds the code that Python loads.")


def default(options: argparse.Namespace) -> None:
    print_header("Store", "Iterations", "store_reads", "Seconds", "Peak RSS over the budget (MB)")
    for name, workload in WORKLOADS.items():
        rows, store = workload.rows(), Store(options.folder / f"{name}-whole.zarr", workload.k)
        budget = rows.nbytes // 8
        if not store.path.exists():
            measure.write_store(store.path, [rows], len(rows), budget // 32)
        summary = in_new_process(command_line_fit, store, budget)
        print_row(
            store,
            summary["n_iter"],
            f"{summary['store_reads']:.1f}",
            f"{summary['seconds']:.1f}",
            f"{(summary['peak'] - budget) / 1e6:.0f}",
        )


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
    "memory": memory,
    "reads": reads,
    "default": default,
    "peers": peers,
    "virtual": virtual,
}


def main() -> None:
    parser = measure.section_parser("out_of_core", __doc__)
    add = parser.add_argument
    add("--budget", type=parse_bytes, default="128MB", help="sets the size of every store")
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
