"""Run a command, and print its summary."""

import atexit
import gc
import importlib
import json
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dkm.cli import display
from dkm.cli.arguments import Invocation
from dkm.errors import InputError
from dkm.jobs import Job
from dkm.progress import Display
from dkm.storage.location import redact

DEMO_CHUNKS, DEMO_CHUNK_ROWS, DEMO_FEATURES, DEMO_K = 8, 250_000, 4, 6


def run(asked: Invocation) -> None:
    function, module = _COMMANDS[asked.command]
    if module not in sys.modules:
        if asked.values.get("grouped"):  # Arrow's own allocator keeps 30 MB or more for each thread
            os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        gc.disable()  # looking for garbage among the libraries would be a fifth of a small job
        try:
            importlib.import_module(module)
        finally:
            gc.freeze()
            gc.enable()
        atexit.register(gc.freeze)  # for those that load later
        from dkm.runtime.memory import use_one_heap

        use_one_heap()
    function(asked)


def _show(job: Job, summary: dict[str, Any], describe: Callable[[], str]) -> None:
    print(json.dumps(summary) if job.options.json else describe())


def _fit(asked: Invocation) -> None:
    from dkm.jobs.fit import plan_fit, run_fit
    from dkm.storage.result_reading import read_model

    job = asked.job()
    if asked.values.get("dry_run"):
        plan = plan_fit(job, asked.command)
        return _show(job, plan, lambda: display.describe_plan(plan))
    with Display() as monitor:
        summary = run_fit(job, monitor, asked.command)
    if asked.command == "sweep":
        return _show(job, summary, lambda: display.describe_sweep(job, summary))
    return _show(job, summary, lambda: display.describe_fit(job, summary, read_model(job.output)))


def _predict(asked: Invocation) -> None:
    from dkm.jobs.predict import run_predict

    job, given = asked.job(), asked.values
    with Display() as monitor:
        summary = run_predict(job, given["result"], given.get("k"), monitor, given.get("metric"))
    _show(job, summary, lambda: display.describe_labels(job, summary))


def _convert(asked: Invocation) -> None:
    from dkm.jobs.convert import run_convert

    job = asked.job()
    with Display() as monitor:
        summary = run_convert(job, monitor)
    facts = [*display.input_facts(summary), ("Output", redact(job.output))]
    _show(job, summary, lambda: display.format_facts(facts))


def _report(asked: Invocation) -> None:
    from dkm.jobs.extras import Report
    from dkm.report import write_report

    given, output = asked.values, asked.values["output"]
    Report(output).path.check_destination()
    with Display() as monitor:
        monitor.say("Drawing the report.")
        overwrite = given.get("overwrite", False)
        write_report(given["result"], output, k=given.get("k"), overwrite=overwrite)
    print(f"Wrote {redact(output)}")


def _demo(asked: Invocation) -> None:
    import shlex
    import tempfile

    kept, say = asked.values.get("output"), Display().say
    with ExitStack() as stack:
        folder = Path(kept or stack.enter_context(tempfile.TemporaryDirectory(prefix="dkm-demo-")))
        data, result = folder / "data.zarr", folder / "result.zarr"
        if data.exists() or result.exists() or folder.is_file():
            raise InputError(f"The demo needs {data} and {result} to be free. Name a new folder.")
        say(f"Making {DEMO_CHUNKS * DEMO_CHUNK_ROWS:,} rows around {DEMO_K} centres in {data}.")
        _make_demo_store(data)
        say(f"$ {shlex.join(['dkm', 'fit', str(data), '-k', str(DEMO_K), '-o', str(result)])}")
        job = {"input": str(data), "output": str(result), "k": DEMO_K}
        _fit(Invocation("fit", asked.values | job))
    if kept is None:
        say("The files were temporary. To keep them, run: dkm demo -o FOLDER")


def _make_demo_store(path: Path) -> None:
    import numpy as np
    import zarr

    random = np.random.default_rng(0)
    centers = random.integers(0, 5, (DEMO_K, DEMO_FEATURES)) * 10
    shares = random.dirichlet(np.full(DEMO_K, 4.0))
    shape, chunks = (DEMO_CHUNKS * DEMO_CHUNK_ROWS, DEMO_FEATURES), (DEMO_CHUNK_ROWS, DEMO_FEATURES)
    array = zarr.create_array(path, shape=shape, chunks=chunks, dtype="float32")
    for chunk in range(DEMO_CHUNKS):
        labels = random.choice(DEMO_K, DEMO_CHUNK_ROWS, p=shares)
        array.blocks[chunk] = random.normal(centers[labels], 3.0)


# Each command's function, and the module that loads its libraries.
_COMMANDS = {
    "demo": (_demo, "dkm.jobs.fit"),
    "fit": (_fit, "dkm.jobs.fit"),
    "sweep": (_fit, "dkm.jobs.fit"),
    "predict": (_predict, "dkm.jobs.predict"),
    "convert": (_convert, "dkm.jobs.convert"),
    "report": (_report, "dkm.report"),
}
