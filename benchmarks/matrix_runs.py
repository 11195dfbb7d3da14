"""How dkm and each yardstick run one case of the matrix.

A case's folder holds rows.npy, start.npy, and rows.zarr if the case is `stored`. Each function
here prepares a run and returns the part that is timed.
"""

import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from dask.system import CPU_COUNT

from benchmarks.matrix_cases import APPLYING, FITS, INPUTS, N_NEAREST, OUTPUTS, SWEEPS, Case
from benchmarks.matrix_files import input_of, read_input, write_output
from benchmarks.measure import read_once, timed, touch_memory, worker_processes
from benchmarks.peers import PEERS, faiss_lloyd

ONE_READ = "one read"
REPEAT_BELOW_SECONDS = 1.0
SILHOUETTE_ROWS = 2000  # as many as dkm takes
SKLEARN_INIT = {"forgy": "random", "k-means++": "k-means++", "k-means||": "k-means++"}
R_ALGORITHMS = {"macqueen": "MacQueen", "hartigan-wong": "Hartigan-Wong"}
R_SCRIPT = """
a <- commandArgs(TRUE); d <- as.integer(a[3])
load <- function(f) matrix(readBin(f, "double", file.size(f) / 8), ncol = d, byrow = TRUE)
x <- load(a[1]); start <- unique(load(a[2]))
cat(system.time(kmeans(x, start, iter.max = as.integer(a[4]), algorithm = a[5]))[["elapsed"]])
"""

Action = Callable[[], Any]


def yardsticks(case: Case, peers: list[str]) -> list[str]:
    """The peers that can do the case's job, or else the time to read its data."""
    able = {
        "lloyd": list(PEERS),
        **dict.fromkeys(("cosine", "correlation"), ("scikit-learn", "faiss")),
        **dict.fromkeys((*SKLEARN_INIT, "default", *SWEEPS), ("scikit-learn", "intelex")),
        **dict.fromkeys(APPLYING, ("scikit-learn",)),
        **dict.fromkeys(INPUTS, PEERS),
        **dict.fromkeys(("pca", "gaps", *OUTPUTS), ("scikit-learn", "intelex")),
    }.get(case.operation, ())
    if case.operation in R_ALGORITHMS and shutil.which("Rscript"):
        return ["R"]
    return [name for name in able if name in peers] or [ONE_READ]


def best_time(action: Action) -> float:
    touch_memory()
    seconds, _ = timed(action)
    return min(seconds, timed(action, 2)[0]) if seconds < REPEAT_BELOW_SECONDS else seconds


def time_dkm(case: Case, folder: Path) -> float:
    with ExitStack() as stack:
        address = None
        if case.front.endswith("cluster"):
            address = stack.enter_context(worker_processes(CPU_COUNT)).scheduler.address
        on_command_line = case.front.startswith("cli")
        action = _command(case, folder, address) if on_command_line else _call(case, folder)
        action()  # compiles whatever this case needs
        return best_time(action)


def _call(case: Case, folder: Path) -> Action:
    import dkm

    data = str(input_of(case, folder)) if case.stored else np.load(folder / "rows.npy")
    start = np.load(folder / "start.npy")
    if case.operation == "sweep":
        return lambda: dkm.sweep(data, range(2, case.k + 1))
    if case.operation == "choose-k":
        return lambda: dkm.sweep(data, range(2, case.k + 1)).best_k
    if case.operation in FITS:
        settings = {"init": start, "random_state": 0, "missing": "skip", **FITS[case.operation]}
        return lambda: dkm.KMeans(case.k, **settings).fit(data)
    model = dkm.KMeans(case.k, init=start, max_iter=1).fit(data)
    if case.operation == "nearest":
        return lambda: model.nearest(data, N_NEAREST)
    method = model.transform if case.operation == "transform" else model.predict
    return lambda: np.asarray(method(data))


def _command(case: Case, folder: Path, address: str | None) -> Action:
    rows, model, output = input_of(case, folder), folder / "model.zarr", folder / "output.zarr"
    fit = ["fit", rows, "-k", case.k, "--init", folder / "start.npy"]
    if case.operation in ("label", "report"):
        run_dkm(*fit, "--max-iter", 1, "-o", model)
    flags = [f"--{key.replace('_', '-')}={v}" for key, v in FITS.get(case.operation, {}).items()]
    if case.operation in OUTPUTS:
        flags += [f"--{case.operation}={folder / OUTPUTS[case.operation]}", "--overwrite"]
    words = {
        "label": ["predict", model, rows, "-o", output],
        "choose-k": ["sweep", rows, "-k", f"2:{case.k}", "-o", output],
        "convert": ["convert", folder / "rows.npy", "-o", output],
        "report": ["report", model, "-o", folder / "report.html"],
    }.get(case.operation, [*fit, *flags, "-o", output])

    def action() -> None:
        shutil.rmtree(output, ignore_errors=True)  # a finished job would not run again
        (folder / "report.html").unlink(missing_ok=True)
        run_dkm(*words, *(["--scheduler", address] if address else []))

    return action


def run_dkm(*words: object) -> str:
    command = [str(Path(sys.executable).with_name("dkm")), *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr.strip().splitlines()[-1])
    return done.stdout


def time_yardstick(name: str, case: Case, folder: Path) -> float:
    """Against the command line a peer pays for its imports too, as it would in a script."""
    import zarr

    if name == "R":
        return _time_r(case, folder)
    store, start = folder / "rows.zarr", np.load(folder / "start.npy")
    rows = np.load(folder / "rows.npy")
    if name == ONE_READ:
        return best_time(partial(read_once, zarr.open_array(store) if case.stored else rows))
    loading, job = timed(lambda: _warm_peer(name, case, rows, start))

    def action() -> None:
        read = read_input(case, folder) if case.stored else rows
        write_output(case, read, job(read), folder)

    seconds = best_time(action)
    return seconds + (loading if case.front.startswith("cli") else 0)


def _warm_peer(name: str, case: Case, rows: np.ndarray, start: np.ndarray) -> Callable:
    PEERS[name].lloyd(np.nan_to_num(rows[:64].astype(np.float32)), start[:2], 1)
    settings = FITS.get(case.operation, {})
    if case.operation in ("lloyd", *INPUTS):
        return lambda rows: PEERS[name].lloyd(rows, start, settings["max_iter"])
    if "metric" in settings:
        lloyd = partial(faiss_lloyd, spherical=True) if name == "faiss" else PEERS[name].lloyd
        unit = partial(_directions, centered=settings["metric"] == "correlation")
        return lambda rows: lloyd(unit(rows), unit(start), settings["max_iter"])
    if name == "intelex":
        from sklearnex.cluster import KMeans
    else:
        from sklearn.cluster import KMeans
    if case.operation == "sweep":
        return lambda rows: [KMeans(k, random_state=0).fit(rows) for k in range(2, case.k + 1)]
    if case.operation == "choose-k":
        return partial(_best_silhouette, KMeans, range(2, case.k + 1))
    if case.operation in ("predict", "transform"):
        return getattr(KMeans(case.k, init=start, n_init=1, max_iter=1).fit(rows), case.operation)
    if case.operation == "nearest":
        from sklearn.neighbors import NearestNeighbors

        return NearestNeighbors(n_neighbors=N_NEAREST).fit(start.astype(rows.dtype)).kneighbors
    if case.operation in ("pca", "gaps", *OUTPUTS):
        return _pipeline(case, KMeans, start).fit
    seeded = {**settings, "init": SKLEARN_INIT[case.operation]} if "tol" in settings else {}
    return KMeans(case.k, n_init=1, random_state=0, **seeded).fit


def _pipeline(case: Case, estimator: Any, start: np.ndarray) -> Any:
    from sklearn.decomposition import PCA
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline

    settings = FITS[case.operation]
    init = "random" if "pca" in settings else start
    model = estimator(case.k, init=init, n_init=1, max_iter=settings["max_iter"], tol=0)
    first = {"pca": PCA(settings.get("pca")), "gaps": SimpleImputer()}.get(case.operation)
    return model if first is None else make_pipeline(first, model)


def _best_silhouette(estimator: Any, ks: range, rows: np.ndarray) -> int:
    from sklearn.metrics import silhouette_score

    def score(k: int) -> float:
        labels = estimator(k, random_state=0).fit(rows).labels_
        return silhouette_score(rows, labels, sample_size=SILHOUETTE_ROWS, random_state=0)

    return max(ks, key=score)


def _directions(rows: np.ndarray, centered: bool) -> np.ndarray:
    rows = rows.astype(np.float32)
    if centered:
        rows -= rows.mean(axis=1, keepdims=True)
    rows /= np.sqrt(np.einsum("ij,ij->i", rows, rows)).clip(1e-30)[:, None]
    return rows


def _time_r(case: Case, folder: Path) -> float:
    files = [folder / "rows.f64", folder / "start.f64"]
    for file in files:
        np.load(file.with_suffix(".npy")).astype(np.float64).tofile(file)
    (folder / "kmeans.R").write_text(R_SCRIPT)
    settings = (case.n_features, FITS[case.operation]["max_iter"], R_ALGORITHMS[case.operation])
    command = ["Rscript", folder / "kmeans.R", *files, *map(str, settings)]
    return max(1e-3, float(subprocess.run(command, capture_output=True, check=True).stdout))
