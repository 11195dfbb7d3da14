"""`dkm demo`: make a Zarr store, cluster it, and show the result."""

import shlex
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import zarr

from dkm.cli.fit import fit
from dkm.cli.progress import Display
from dkm.cli.request import Request
from dkm.errors import InputError
from dkm.jobs.job import Job
from dkm.settings import RunOptions

CHUNKS = 8
CHUNK_ROWS = 250_000
FEATURES = 4
GROUPS = 6


def run(request: Request) -> None:
    kept = request.values.get("output")
    with ExitStack() as stack:
        folder = Path(kept or stack.enter_context(tempfile.TemporaryDirectory(prefix="dkm-demo-")))
        data, result = folder / "data.zarr", folder / "result.zarr"
        if data.exists() or result.exists() or folder.is_file():
            raise InputError(f"The demo needs {data} and {result} to be free. Name a new folder.")
        display = Display()
        display.say(f"Making {CHUNKS * CHUNK_ROWS:,} rows around {GROUPS} centres in {data}.")
        _make_store(data)
        command = ["dkm", "fit", str(data), "-k", str(GROUPS), "-o", str(result)]
        display.say(f"$ {shlex.join(command)}")
        options = RunOptions(json=request.values.get("json", False))
        fit(Job(str(data), str(result), (GROUPS,), options=options))
    if kept is None:
        display.say("The files were temporary. To keep them, run: dkm demo -o FOLDER")


def _make_store(path: Path) -> None:
    random = np.random.default_rng(0)
    centers = random.integers(0, 5, (GROUPS, FEATURES)) * 10
    shares = random.dirichlet(np.full(GROUPS, 4.0))
    array = zarr.create_array(
        path, shape=(CHUNKS * CHUNK_ROWS, FEATURES), chunks=(CHUNK_ROWS, FEATURES), dtype="float32"
    )
    for chunk in range(CHUNKS):
        groups = random.choice(GROUPS, CHUNK_ROWS, p=shares)
        array.blocks[chunk] = random.normal(centers[groups], 3.0)
