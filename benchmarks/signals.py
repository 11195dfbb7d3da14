"""Stop many commands at random moments, and print the longest that each took to end.

A command is run again and again on one output, so it resumes, and later stages are hit too. For a
call in Python, the time runs until it has raised KeyboardInterrupt and its threads are idle.
"""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.measure import hardware, print_header, print_row

FIT = "fit wide.npy -o out.zarr"
COMMANDS = {
    "compile": f"{FIT} -k 100",
    "search": f"{FIT} -k 1500",
    "levels": f"{FIT} -k 50000",
    "million": "fit tall.npy -o out.zarr -k 1000000",
    "plusplus": f"{FIT} -k 20000 --init k-means++",
    "manhattan": f"{FIT} -k 50000 --init forgy --metric manhattan",
    "macqueen": f"{FIT} -k 5000 --init forgy --algorithm macqueen",
    "bounded": f"{FIT} -k 2000 --init forgy --size-max 1.01x",
    "scratch": f"{FIT} -k 1000 --init forgy --memory 40MB --tol 0",
    "pca": "fit long.npy -o out.zarr -k 50 --pca 100",
    "sweep": "sweep wide.npy -o out.zarr -k 2:40 --max-iter 3 --report out.html",
    "outputs": "fit tall.npy -o out.zarr -k 9 --grouped out --table out.csv --report out.html",
    "predict": "predict centres.npy wide.npy -o out.zarr",
    "convert": "convert rows.csv -o out.zarr",
    "workers": f"{FIT} -k 100000 --init forgy --config workers.toml",
}
CALLS = {
    "compile": "KMeans(100).fit(load('wide.npy'))",
    "search": "KMeans(1500).fit(load('wide.npy'))",
    "million": "KMeans(1_000_000).fit(load('tall.npy'))",
    "hartigan": "KMeans(5000, init='forgy', algorithm='hartigan-wong').fit(load('wide.npy'))",
    "pca": "KMeans(50, pca=100).fit(load('long.npy'))",
    "sweep": "sweep(load('wide.npy')[:20_000], '2:12', index_rows=10_000)",
    "predict": "KMeans.from_centers('centres.npy').predict(load('wide.npy'))",
}
SCRIPT = """
import time
from numpy import load
from dkm import KMeans, sweep
try:
    print(flush=True)
    while True:
        {call}
except KeyboardInterrupt:
    used = -1
    while (now := time.process_time()) - used > 0.002:
        used = now
        time.sleep(0.05)
    print(flush=True)
"""
SHAPES = {"wide": (400_000, 64), "tall": (4_000_000, 8), "long": (10_000, 4000)}


def write_inputs(folder: Path) -> None:
    generator = np.random.default_rng(0)
    for name, shape in (SHAPES | {"centres": (200_000, 64)}).items():
        np.save(folder / name, generator.standard_normal(shape, np.float32))
    columns = dict(zip("abcdefgh", np.load(folder / "tall.npy").T, strict=True))
    pyarrow.csv.write_csv(pa.table(columns), folder / "rows.csv")
    (folder / "workers.toml").write_text('[cluster]\ntype = "local"\nworkers = 2\n')


def clear(folder: Path) -> None:
    for path in [*folder.glob("out*"), *folder.glob("cache")]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def stop(words: list[str], in_python: bool, after: float, **options) -> tuple[float, str] | None:
    """The delay and the stage that was hit, or None if the command had ended."""
    number = signal.SIGINT if in_python else random.choice([signal.SIGINT, signal.SIGTERM])
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(words, stdout=subprocess.PIPE, stderr=log, **options) as process,
    ):
        if in_python:
            process.stdout.readline()
        try:
            process.wait(after)
            delay = None
        except subprocess.TimeoutExpired:
            sent = time.monotonic()
            process.send_signal(number)
            (patience := threading.Timer(30, process.kill)).start()
            process.stdout.readline() if in_python else process.wait()
            patience.cancel()
            delay = time.monotonic() - sent
        code = process.wait()
        log.seek(0)
        lines = log.read().splitlines()
    if code not in (0, 75, -number):  # the last is for a signal while Python starts
        raise SystemExit("\n".join([f"{words} ended with {code}:", *lines]))
    stages = [line.partition(" ")[2] for line in lines if "stopped by" not in line]
    return None if delay is None else (delay, "" if in_python else ["start-up", *stages][-1][:40])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.signals", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(COMMANDS | CALLS)}; default: all")
    parser.add_argument("--signals", type=int, default=4, help="for each case")
    parser.add_argument("--within", type=float, default=8, help="seconds of the start")
    parser.add_argument("--seed", type=int, default=0)
    asked = parser.parse_args()
    random.seed(asked.seed)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    cases = [(name, False, ["-m", "dkm", *words.split()]) for name, words in COMMANDS.items()]
    cases += [(name, True, ["-c", SCRIPT.format(call=call)]) for name, call in CALLS.items()]
    print(hardware())
    print_header("Case", "Through", "Signals", "Median (s)", "Worst (s)", "Last line then")
    with tempfile.TemporaryDirectory() as made:
        write_inputs(folder := Path(made))
        for name, in_python, words in cases:
            if asked.cases and name not in asked.cases:
                continue
            cache = {"NUMBA_CACHE_DIR": str(folder / "cache")} if name == "compile" else {}
            options, found, within = {"cwd": folder, "env": os.environ | cache}, [], asked.within
            clear(folder)
            while len(found) < asked.signals:
                after = random.uniform(0, within)
                if outcome := stop([sys.executable, *words], in_python, after, **options):
                    found.append(outcome)
                else:
                    within = after
                    clear(folder)
            (worst, stage), median = max(found), np.median([delay for delay, _ in found])
            through = "Python" if in_python else "command line"
            print_row(name, through, len(found), f"{median:.2f}", f"{worst:.2f}", stage)


if __name__ == "__main__":
    main()
