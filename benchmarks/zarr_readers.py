"""Read 256 MB of float32 rows from Zarr, 32 MB at a time on two threads, with each reader.

Prints GB/s and, in brackets, CPU seconds per GB and how far peak memory rose. Needs Linux. zarrs
and tensorstore take part if they are installed.
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.codecs import BloscCodec

from benchmarks.measure import hardware, in_new_process, print_header, print_row, timed
from benchmarks.measured_command import own_counter

SHAPE, STEP = (2**21, 32), 2**18
LAYOUTS: dict[str, Any] = {
    "zstd, 16 MB chunks": {"chunks": (2**17, 32)},
    "zstd, 512 kB chunks": {"chunks": (2**12, 32)},
    "zstd, 64 kB chunks": {"chunks": (2**9, 32)},
    "zstd, 512 kB in shards": {"chunks": (2**12, 32), "shards": (2**17, 32)},
    "lz4, 16 MB chunks": {"chunks": (2**17, 32), "compressors": BloscCodec(cname="lz4")},
    "raw, 16 MB chunks": {"chunks": (2**17, 32), "compressors": None},
}


def open_reader(reader: str, path: Path) -> Any:
    if reader == "dkm":
        from dkm.readers import open_source

        source = open_source(path)
        return lambda rows: source.read((rows,))
    if reader == "tensorstore":
        import tensorstore

        store = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{path}/"}).result()
        return lambda rows: store[rows].read().result()
    if reader == "zarrs":
        zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    return zarr.open_array(path, mode="r").__getitem__


def measure(reader: str, path: Path) -> str:
    read = open_reader(reader, path)
    before = own_counter("status", "VmRSS")

    def read_block(first: int) -> None:
        read(slice(first, first + STEP))

    def read_all() -> None:
        began = time.process_time()
        list(pool.map(read_block, range(0, SHAPE[0], STEP)))
        cpu_seconds.append(time.process_time() - began)

    cpu_seconds: list[float] = []
    with ThreadPoolExecutor(2) as pool:
        seconds, _ = timed(read_all, 3)
    risen = (own_counter("status", "VmHWM") - before) * 1024 / 1e6
    gigabytes = 4 * np.prod(SHAPE) / 1e9
    return f"{gigabytes / seconds:.1f} ({min(cpu_seconds) / gigabytes:.2f} s, {risen:.0f} MB)"


def main() -> None:
    readers = [name for name in ("dkm", "zarr", "zarrs", "tensorstore") if find_spec(name)]
    rows = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    print(hardware())
    print_header("Store", *readers)
    for name, layout in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as folder:
            zarr.create_array(folder, data=rows, **layout)
            print_row(name, *(in_new_process(measure, reader, Path(folder)) for reader in readers))


if __name__ == "__main__":
    main()
