"""Measure what a job is sized from. Needs Linux, for the sockets' byte counts.

tasks    the cost of a pass and of each task in it, planned for up to 1,000 workers of 10 threads
traffic  the bytes that pass through the driver (client and scheduler) and through the workers
bytes    the rate at which one core reads and clusters a store
"""

import argparse
import socket
import struct
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dask
import numpy as np
import psutil

from benchmarks import measure
from benchmarks.measure import print_header, print_row, timed
from benchmarks.workloads import WORKLOADS, forgy_start
from dkm import engine
from dkm.readers import open_source
from dkm.settings import Settings

THREADS = 10  # planned for each worker, with a partition each
TCP_BYTES = "120x QQ"  # tcpi_bytes_acked and tcpi_bytes_received of tcp_info


def per_iteration(
    rows: np.ndarray, k: int, workers: int, iterations: int, gauge: Callable[[], Any]
) -> np.ndarray:
    """How much the gauge's readings grow in each iteration of a fit."""
    settings = Settings(init=forgy_start(rows, k), max_iter=iterations, tol=0)
    partitions = workers * THREADS
    cut = {
        "dkm.workers": workers,
        "dkm.partitions": partitions,
        "dkm.block-rows": len(rows) // partitions,
    }
    readings = []
    with dask.config.set(cut), engine.open_dataset(open_source(rows), settings, [k]) as data:
        assert data.runner.plan.n_partitions == partitions
        engine.fit(data, settings, [k], observe=lambda _: readings.append(gauge()))
    return np.diff(readings, axis=0)


def noise(n_rows: int, n_features: int) -> np.ndarray:
    return np.random.default_rng(0).random((n_rows, n_features), dtype=np.float32)


def tasks(options: argparse.Namespace) -> None:
    def clocks() -> tuple[float, float]:
        return time.perf_counter(), time.process_time()

    print("\nTwo workers, k=16, 50 rows of 4 features in each partition. Medians over the passes.")
    print_header(
        "Workers planned for",
        "Pass (ms)",
        "Per worker (ms)",
        "Driver's CPU per worker (ms)",
        "Driver's RSS (MB)",
    )
    with measure.worker_processes(2):
        for workers in (count for count in (2, 10, 100, 1000) if count <= options.most):
            rows = noise(50 * THREADS * workers, 4)
            iterations = 5 if workers > 100 else 12
            wall, cpu = 1e3 * np.median(per_iteration(rows, 16, workers, iterations, clocks), 0)
            print_row(
                f"{workers:,}",
                f"{wall:,.0f}",
                f"{wall / workers:.2f}",
                f"{cpu / workers:.2f}",
                f"{psutil.Process().memory_info().rss / 1e6:.0f}",
            )


def socket_bytes() -> np.ndarray:
    """Sent and received by this process's open TCP connections, as the kernel counts them."""
    total = np.zeros(2, np.int64)
    for connection in psutil.Process().net_connections("tcp4"):
        with socket.fromfd(connection.fd, socket.AF_INET, socket.SOCK_STREAM) as copy:
            info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, struct.calcsize(TCP_BYTES))
            total += struct.unpack(TCP_BYTES, info)
    return total


def traffic(options: argparse.Namespace) -> None:
    k, d = 128, 128
    print(f"\nk={k}, d={d}: the centres take {8 * k * d / 1e6:.2f} MB. MB in one pass, as medians.")
    print_header(
        "Workers",
        "Tasks",
        "Tasks x centres",
        "Driver sent",
        "Driver received",
        "Workers received",
        "The busiest of them",
    )
    with measure.worker_processes(1) as client:

        def gauge() -> list[np.ndarray]:
            return [socket_bytes(), *(b for _, b in sorted(client.run(socket_bytes).items()))]

        for workers, tasks in ((2, 64), (8, 64)):
            if tasks <= options.most:
                client.cluster.scale(workers)
                client.wait_for_workers(workers)
                growth = per_iteration(noise(128 * THREADS * tasks, d), k, tasks, 3, gauge)
                driver, *others = np.median(growth, axis=0)
                received = np.array(others)[:, 1]
                figures = (8 * k * d * tasks, *driver, received.sum(), received.max())
                print_row(workers, tasks, *(f"{figure / 1e6:.1f}" for figure in figures))
    print("\nThe driver's figures count what its client and scheduler say to each other as both.")


def rates(path: Path, k: int, nbytes: int, start: np.ndarray) -> list[float]:
    """Seconds for the statistics pass, for an iteration with no cache, and for labelling."""
    settings = Settings(init=start, max_iter=1, memory=nbytes // 8, scratch="none")
    began = time.perf_counter()
    with engine.open_dataset(open_source(path), settings, [k]) as data:
        marks = [began, time.perf_counter()]
        (fit,) = engine.fit(data, settings, [k])
        marks.append(time.perf_counter())
        return [*np.diff(marks), timed(lambda: engine.describe(data, [fit.model]))[0]]


def per_byte(options: argparse.Namespace) -> None:
    print("\nMB of float32 rows a second on one thread, from zstd Zarr at 8 times the budget.")
    print_header("Workload", "d", "k", "Statistics", "An iteration that reads", "Final labelling")
    for name, workload in WORKLOADS.items():
        rows = workload.rows(options.scale)
        with tempfile.TemporaryDirectory() as folder, dask.config.set(num_workers=1):
            path = Path(folder) / "rows.zarr"
            measure.write_store(path, [rows], len(rows), chunk_bytes=rows.nbytes // 64)
            arguments = (path, workload.k, rows.nbytes, forgy_start(rows, workload.k))
            seconds = np.minimum(rates(*arguments), rates(*arguments))  # the first may compile
        speeds = (f"{rows.nbytes / 1e6 / each:,.0f}" for each in seconds)
        print_row(name, rows.shape[1], workload.k, *speeds)


SECTIONS = {"tasks": tasks, "traffic": traffic, "bytes": per_byte}


def main() -> None:
    parser = measure.section_parser("scheduler", __doc__)
    parser.add_argument("--most", type=int, default=1000, help="planned workers to go up to")
    parser.add_argument("--scale", type=float, default=1.0, help="the share of rows, for `bytes`")
    options = parser.parse_args()
    measure.run_sections(SECTIONS, options)


if __name__ == "__main__":
    main()
