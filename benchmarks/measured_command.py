"""Run a `dkm` command, then print this process's peak memory and reads. Needs Linux."""

import json
import os
import queue
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from dkm.cli import main

INTERPRETER_BYTES = 400e6  # allowed on top of the budget


def own_counter(file: str, name: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self", file).read_text().splitlines())
    return int(fields[name].split()[0])


def evict_scratch_pages() -> None:
    """Keep the page cache from holding scratch space: drop what is read, and what is written."""
    from dkm.passes.scratch import Scratch, Spilled

    written: queue.SimpleQueue = queue.SimpleQueue()

    def drop(descriptor: int, extent: tuple[int, int]) -> None:
        os.posix_fadvise(descriptor, extent[0], extent[1] - extent[0], os.POSIX_FADV_DONTNEED)

    def drop_written() -> None:
        while True:
            batch = [written.get(), *(written.get() for _ in range(written.qsize()))]
            with suppress(OSError):
                for descriptor in {descriptor for descriptor, _ in batch}:
                    os.fdatasync(descriptor)
                for each in batch:
                    drop(*each)

    def write(scratch: Scratch, array: Any, write: Any = Scratch.write) -> Spilled:
        spilled = write(scratch, array)
        written.put((scratch.descriptor, spilled.extent))
        return spilled

    def read(spilled: Spilled, *runs: Any, read: Any = Spilled.read) -> Any:
        array = read(spilled, *runs)
        drop(spilled._scratch.descriptor, spilled.extent)
        return array

    Scratch.write, Spilled.read = write, read
    threading.Thread(target=drop_written, daemon=True).start()


if __name__ == "__main__":
    if sys.argv[1] == "cold":
        evict_scratch_pages()
    status = main(sys.argv[2:])
    reads = {"bytes_read": own_counter("io", "rchar"), "from_disk": own_counter("io", "read_bytes")}
    print(json.dumps(reads | {"peak": 1024 * own_counter("status", "VmHWM")}))
    sys.exit(status)
