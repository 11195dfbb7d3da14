"""Measure dkm at large k, beside its peers and any other checkout of dkm.

defaults  each library's default job, with a label for every row
flat      10 exact iterations from Forgy, beside the peers with their samples and levels off
predict   labels for given centres
low-d     the same iterations with 2 to 4 features
huge      100,000 and 1,000,000 clusters through the command line, then killed and resumed
recall    a faiss IVF index from dkm's centres, beside one that faiss trains

Each contestant has a process of its own, and an untimed run that loads its code.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from dask.utils import parse_bytes

from benchmarks import measure, real_rows
from benchmarks.measure import in_new_process, print_header, print_row, timed, wcss_of
from benchmarks.out_of_core import Store, run
from benchmarks.peers import DKM, PEERS, faiss_labels, installed_peers
from benchmarks.workloads import Mixture, Workload, forgy_start

REAL = {
    "tokens": Workload(real_rows.tokens, 500_000, k=4096),
    "sift": Workload(real_rows.sift, 1_000_000, k=16_384),
}
HUGE = {
    "sift": Workload(real_rows.sift, 4_000_000, k=100_000),
    "points": Workload(Mixture(8, 2000, seed=6, separation=2.0), 20_000_000, k=1_000_000),
}
LOW_D_ROWS, LOW_D_FEATURES, LOW_D_CLUSTERS = 1_000_000, (2, 3, 4), (250, 1000, 10_000)
ITERATIONS = 10
LISTS, QUERIES, NEIGHBOURS, PROBES = 4096, 2000, 10, (1, 4, 16, 64)
Options = argparse.Namespace


def scaled(workload: Workload, scale: float) -> tuple[np.ndarray, int]:
    """A share of the rows, with as many for each cluster."""
    rows = workload.rows()
    return rows[: round(len(rows) * scale)], max(2, round(workload.k * scale))


@contextmanager
def saved(rows: np.ndarray) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        np.save(file := Path(folder, "rows.npy"), rows)
        yield file


def contestants(options: Options, able: Callable[[Any], Any] = bool) -> Iterator[tuple[str, Any]]:
    """Each one's name, and the folder that it is imported from if that is not the usual one."""
    yield "dkm", None
    yield from ((f"dkm in {folder.name}", folder) for folder in options.checkouts)
    yield from ((name, None) for name in installed_peers(options.peers) if able(PEERS[name]))


def import_from(checkout: Path | None) -> None:
    if checkout is not None:
        sys.path.insert(0, str(checkout))
        import dkm

        if not Path(dkm.__file__).is_relative_to(checkout):
            raise SystemExit(f"{checkout} is not a checkout of dkm.")


def race(name: str, checkout: Path | None, job: Callable, file: Path, k: int, repeats: int) -> Any:
    """The seconds and the outcome of `job(contestant, rows, k)`."""
    import_from(checkout)
    contestant, rows = PEERS.get(name, DKM), np.load(file)
    # dkm chooses its kernels by the size of the job, so only the real rows compile them all.
    job(contestant, *((rows, k) if name == "dkm" else (rows[:40_000], min(k, 256))))
    measure.touch_memory()
    return timed(lambda: job(contestant, rows, k), repeats)


def exact_labels(rows: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """By dkm, whose labels the tests hold to a float64 program's. That would take minutes here."""
    from dkm import KMeans

    return KMeans.from_centers(centers).predict(rows)


def size_spread(counts: np.ndarray) -> list[str]:
    """faiss's imbalance is the mean size of a row's cluster, over the mean size of a cluster."""
    imbalance = len(counts) * np.square(counts / counts.sum()).sum()
    sizes = " / ".join(f"{size:,.0f}" for size in np.quantile(counts, (0, 0.5, 1)))
    return [sizes, f"{imbalance:.2f}", f"{np.count_nonzero(counts == 0):,}"]


SPREAD = "Least / median / most rows", "Imbalance", "Empty"


def title(name: str, rows: Any, k: int) -> str:
    return f"{name}: {rows.shape[0]:,} x {rows.shape[1]}, k={k:,}"


def default_job(contestant: Any, rows: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    return contestant.default(rows, k)


def defaults(options: Options) -> None:
    qualities = "WCSS of its labels", "Of exact labels", "Above dkm"
    print_header("Workload", "Library", "Seconds", "Over dkm", *qualities, *SPREAD)
    for workload in options.workloads:
        (rows, k), ours = scaled(REAL[workload], options.scale), None
        with saved(rows) as file:
            for name, checkout in contestants(options, lambda peer: peer.default):
                job = name, checkout, default_job, file, k, options.repeats
                seconds, (centers, labels) = in_new_process(race, *job)
                own, best = (
                    wcss_of(rows, centers, by) for by in (labels, exact_labels(rows, centers))
                )
                ours = ours or (seconds, best)
                times = f"{seconds:.2f}", f"{seconds / ours[0]:.2f}x"
                figures = f"{own:.6g}", f"{best:.6g}", f"{best / ours[1] - 1:+.2%}"
                spread = size_spread(np.bincount(labels, minlength=k))
                print_row(title(workload, rows, k), name, *times, *figures, *spread)


def iterations_job(count: int, contestant: Any, rows: np.ndarray, k: int) -> tuple[np.ndarray, int]:
    return contestant.lloyd(rows, forgy_start(rows, k), count)


def race_iterations(label: str, rows: np.ndarray, k: int, options: Options) -> None:
    seconds_of: dict[str, float] = {}
    with saved(rows) as file:
        for name, checkout in contestants(options):
            count = options.peer_iterations if name in PEERS else ITERATIONS
            job = name, checkout, partial(iterations_job, count), file, k, options.repeats
            seconds, (centers, done) = in_new_process(race, *job)
            cut_short = done == count < ITERATIONS
            seconds = seconds_of[name] = seconds * (ITERATIONS / done if cut_short else 1)
            quality = f"{wcss_of(rows, centers, exact_labels(rows, centers)):.6g}" * (not cut_short)
            note = f"scaled from {done} iterations" if cut_short else PEERS.get(name, DKM).caveat
            lead = f"{seconds / seconds_of['dkm']:.2f}x"
            print_row(title(label, rows, k), name, f"{seconds:.2f}", lead, quality, note)


def flat(options: Options) -> None:
    print_header("Workload", "Library", "Seconds", "Over dkm", "WCSS", "Note")
    for workload in options.workloads:
        race_iterations(workload, *scaled(REAL[workload], options.scale), options)


def low_d(options: Options) -> None:
    print_header("Workload", "Library", "Seconds", "Over dkm", "WCSS", "Note")
    for d, k in product(options.features, options.clusters):
        rows = Mixture(d, 100, seed=d, separation=3.0)(max(2 * k, int(LOW_D_ROWS * options.scale)))
        race_iterations("mixture", rows, k, options)


def predicting(name: str, checkout: Path | None, file: Path, centers: Any, repeats: int) -> Any:
    import_from(checkout)
    rows, label = np.load(file), partial(faiss_labels, centers=centers)
    if name != "faiss":
        from dkm import KMeans

        # A fit to the centres themselves leaves them as they are, in any version.
        label = KMeans(len(centers), init=centers, max_iter=1).fit(centers).predict
    label(rows if name == "dkm" else rows[:10_000])
    return timed(lambda: label(rows), repeats)


def predict(options: Options) -> None:
    print_header("Workload", "Library", "Seconds", "Over dkm", "Labels unlike dkm's")
    for workload in options.workloads:
        (rows, k), ours = scaled(REAL[workload], options.scale), None
        centers, _ = DKM.default(rows, k)
        with saved(rows) as file:
            for name, checkout in contestants(options, lambda peer: peer.module == "faiss"):
                job = name, checkout, file, centers, options.repeats
                seconds, labels = in_new_process(predicting, *job)
                ours = ours or (seconds, labels)
                times = f"{seconds:.2f}", f"{seconds / ours[0]:.2f}x"
                print_row(title(workload, rows, k), name, *times, (labels != ours[1]).sum())


def huge(options: Options) -> None:
    costs = "Seconds", "Peak RSS (MB)", "Over the budget (MB)", "Iterations", "store_reads"
    print_header("Workload", "Run", *costs, "Inertia", *SPREAD)
    for name in options.huge:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            rows, k = scaled(HUGE[name], options.scale)
            store = Store(Path(folder, f"{name}.zarr"), k)
            measure.write_store(store.path, [rows], len(rows))
            del rows

            def show(what: str, found: dict[str, Any], store: Store = store) -> None:
                memory = (f"{(found['peak'] - less) / 1e6:.0f}" for less in (0, options.memory))
                work = found["n_iter"], f"{found['store_reads']:.1f}", f"{found['inertia']:.8g}"
                spread = size_spread(np.array(found["counts"]))
                workload = title(store.path.stem, store.array, store.k)
                print_row(workload, what, f"{found['wall']:.0f}", *memory, *work, *spread)

            show("whole", whole := run(store, f"--memory={options.memory}"))
            if options.kill_at:
                delay = options.kill_at * whole["wall"]
                again = run(store, f"--memory={options.memory}", killed_after=delay)
                assert (again["inertia"], again["counts"]) == (whole["inertia"], whole["counts"])
                resumed = f"resumed from iteration {again['resumed_from']}, same result"
                show("NOT resumed" if again["resumed_from"] is None else resumed, again)


def recall(options: Options) -> None:
    import faiss

    rows, k = scaled(Workload(real_rows.sift, 1_000_000, LISTS), options.scale)
    rows, queries, d = rows[:-QUERIES], rows[-QUERIES:], rows.shape[1]
    farthest = faiss.knn(queries, rows, NEIGHBOURS)[0][:, -1:]  # by distance, as rows may tie

    def by_dkm(index: Any) -> None:
        index.quantizer.add(DKM.default(rows, k)[0].astype(np.float32))

    probes = [f"nprobe={count}: recall@{NEIGHBOURS}; rows compared" for count in PROBES]
    print_header("Workload", "Centres by", "Seconds", *probes)
    DKM.default(rows, k)
    for name, train in {"dkm": by_dkm, "faiss": lambda index: index.train(rows)}.items():
        index = faiss.index_factory(d, f"IVF{k},Flat")
        seconds, _ = timed(partial(train, index))
        index.is_trained, cells = True, []
        index.add(rows)
        for index.nprobe in PROBES:
            faiss.cvar.indexIVF_stats.reset()
            found = (index.search(queries, NEIGHBOURS)[0] <= farthest).mean()
            cells.append(f"{found:.3f}; {faiss.cvar.indexIVF_stats.ndis / QUERIES:,.0f}")
        print_row(title("sift", rows, k), name, f"{seconds:.1f}", *cells)


def main() -> None:
    parser = measure.section_parser("large_k", __doc__)
    add, peers = parser.add_argument, [name for name in PEERS if name != "dask-ml"]
    add("--workloads", nargs="+", choices=list(REAL), default=list(REAL))
    add("--peers", nargs="*", choices=peers, default=peers)
    add("--checkouts", nargs="*", type=lambda name: Path(name).resolve(), default=[], metavar="DIR")
    add("--scale", type=float, default=1.0, help="the share of the rows, and of the clusters")
    add("--repeats", type=int, default=1, help="report the best of this many runs")
    add("--peer-iterations", type=int, default=ITERATIONS, help="if fewer, their time is scaled")
    add("--features", nargs="+", type=int, default=LOW_D_FEATURES, help="for low-d")
    add("--clusters", nargs="+", type=int, default=LOW_D_CLUSTERS, help="for low-d")
    add("--huge", nargs="+", choices=list(HUGE), default=list(HUGE))
    add("--memory", type=parse_bytes, default="1GB", help="for huge")
    add("--kill-at", type=float, default=0.5, help="for huge: a share of its time, or 0 for never")
    add("--folder", type=Path, help="for huge: where its stores and results go")
    sections = defaults, flat, predict, low_d, huge, recall
    by_name = {section.__name__.replace("_", "-"): section for section in sections}
    measure.run_sections(by_name, parser.parse_args())


if __name__ == "__main__":
    main()
