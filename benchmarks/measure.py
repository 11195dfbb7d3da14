"""What the benchmarks share: clocks, a clean process, a neutral judge and Markdown tables."""

import argparse
import multiprocessing
import platform
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from dask.system import CPU_COUNT

T = TypeVar("T")
CHUNK_BYTES = 12_800_000
JUDGED_DISTANCES = 4_000_000  # held at once by `wcss`


def timed(action: Callable[[], T], repeats: int = 1) -> tuple[float, T]:
    """The shortest of `repeats` runs, in seconds, and the last run's result."""
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = action()
        seconds.append(time.perf_counter() - began)
    return min(seconds), result


def touch_memory(size: int = 1 << 30) -> None:
    """On a virtual machine, memory that has lain idle can take 2 s a gigabyte to get back."""
    np.ones(size, np.uint8)


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """Keep one library's thread pools and peak memory out of the next one's figures."""
    with new_process() as pool:
        return pool.submit(function, *arguments).result()


@contextmanager
def worker_processes(workers: int) -> Iterator[Any]:
    """An active client on single-threaded local workers."""
    from distributed import Client

    from dkm.runtime.clusters import local_cluster

    with local_cluster(workers) as cluster, Client(cluster) as client:
        yield client


def wcss(rows: np.ndarray, centers: np.ndarray) -> float:
    """The within-cluster sum of squares in float64, whatever a library reports as its own."""
    origin = centers.mean(axis=0, dtype=np.float64)
    centers = centers - origin
    half_norms = np.square(centers).sum(axis=1) / 2
    step = max(1, JUDGED_DISTANCES // max(centers.shape))
    total = 0.0
    for first in range(0, len(rows), step):
        block = rows[first : first + step] - origin
        nearest = (half_norms - block @ centers.T).argmin(axis=1)
        total += np.square(block - centers[nearest]).sum()
    return float(total)


def wcss_of(rows: np.ndarray, centers: np.ndarray, labels: np.ndarray) -> float:
    """The same for given labels, which takes no search."""
    centers, step = np.asarray(centers, np.float64), max(1, JUDGED_DISTANCES // rows.shape[1])
    parts = (slice(first, first + step) for first in range(0, len(rows), step))
    return float(sum(np.square(rows[part] - centers[labels[part]]).sum() for part in parts))


def write_store(
    path: Path, batches: Iterable[np.ndarray], n_rows: int, chunk_bytes: int = CHUNK_BYTES
) -> None:
    """Save rows with zarr-python's default codec, in chunks of whole rows."""
    import zarr

    batches = iter(batches)
    held, written = next(batches), 0
    step = min(n_rows, chunk_bytes // held[0].nbytes)
    shape = (n_rows, held.shape[1])
    store = zarr.create_array(path, shape=shape, dtype=held.dtype, chunks=(step, shape[1]))
    for batch in batches:
        whole = len(held) // step * step
        store[written : written + whole] = held[:whole]
        held, written = np.concatenate([held[whole:], batch]), written + whole
    store[written:] = held


def read_once(array: Any) -> None:
    """Bring every value of a NumPy or Zarr array through the cores once, and keep nothing."""
    step = array.chunks[0] if hasattr(array, "chunks") else -(-len(array) // CPU_COUNT)

    def read(first: int) -> None:
        block = array[first : first + step]
        if isinstance(array, np.ndarray):
            block.view(np.uint8).max()

    with ThreadPoolExecutor(CPU_COUNT) as pool:
        list(pool.map(read, range(0, array.shape[0], step)))


def machine_rates() -> tuple[float, float]:
    """On all cores: sgemm's multiply-adds a second, and the bytes a second read from memory."""
    square, long = np.ones((3072, 3072), np.float32), np.ones((1 << 27, 2), np.float32)
    sgemm_seconds, _ = timed(lambda: square @ square, 3)
    read_seconds, _ = timed(lambda: read_once(long), 3)
    return len(square) ** 3 / sgemm_seconds, long.nbytes / read_seconds


def hardware() -> str:
    from threadpoolctl import threadpool_info

    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    kernels = {pool.get("architecture") for pool in threadpool_info()} - {None}
    return (
        f"{names[0] if names else platform.machine()}, {CPU_COUNT} cores, "
        f"BLAS kernels: {', '.join(sorted(kernels)) or 'unknown'}"
    )


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def section_parser(module: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m benchmarks.{module}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="default: all")
    return parser


def run_sections(sections: dict[str, Callable[[Any], None]], options: argparse.Namespace) -> None:
    if unknown := set(options.sections) - set(sections):
        raise SystemExit(f"unknown section {min(unknown)}: choose from {', '.join(sections)}")
    print(hardware())
    for name in options.sections or sections:
        sections[name](options)
