"""Seeded draws of the benchmark matrix: what to run, on which data, through which front."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks import embeddings
from benchmarks.workloads import Mixture

ROWS, FEATURES, CLUSTERS = (150, 50_000_000), (1, 1536), (2, 16_384)
DTYPES = ("float16", "float32", "float64", "uint8")
LAYOUTS = ("clustered", "uniform", "sorted", "duplicates")
FRONTS = ("python", "cli", "python+cluster", "cli+cluster")
FRONT_SHARES = (0.7, 0.15, 0.1, 0.05)
MOST_BYTES = 1e9  # of the rows as float32, or of the distances from `transform`
MOST_DRAWS = 100_000

# The settings of each kind of fit. Where `init` is absent, all contestants share one start.
FITS = {
    "lloyd": {"max_iter": 50, "tol": 0},
    "macqueen": {"algorithm": "macqueen", "max_iter": 10, "tol": 0},
    "hartigan-wong": {"algorithm": "hartigan-wong", "max_iter": 10, "tol": 0},
    "cosine": {"metric": "cosine", "max_iter": 20, "tol": 0},
    "correlation": {"metric": "correlation", "max_iter": 20, "tol": 0},
    "manhattan": {"metric": "manhattan", "max_iter": 10, "tol": 0},
    "forgy": {"init": "forgy", "max_iter": 10, "tol": 0},
    "random-partition": {"init": "random-partition", "max_iter": 10, "tol": 0},
    "k-means++": {"init": "k-means++", "max_iter": 10, "tol": 0},
    "k-means||": {"init": "k-means||", "max_iter": 10, "tol": 0},
    "default": {"init": "auto"},
    "pca": {"init": "forgy", "pca": 8, "max_iter": 50, "tol": 0},
    "gaps": {"missing": "mean", "max_iter": 50, "tol": 0},
}
# Lloyd from another kind of input, by its name in the case's folder, or with a further output.
INPUTS = {"parquet": "rows.parquet", "hdf5": "rows.h5", "files": "parts"}
OUTPUTS = {"table": "labels.parquet", "grouped": "grouped.parquet", "labels": "labels.npy"}
FITS |= dict.fromkeys((*INPUTS, *OUTPUTS), FITS["lloyd"])
N_NEAREST = 2
APPLYING = ("predict", "transform", "nearest")
OPERATIONS = (*FITS, *APPLYING, "label", "sweep", "choose-k", "convert", "report")
SWEEPS = ("sweep", "choose-k")  # the fits alone, and with the choice among them
ONLY_FRONT = {
    **dict.fromkeys((*APPLYING, "sweep"), "python"),
    **dict.fromkeys(("convert", "report", *OUTPUTS), "cli"),
}
# About how many Lloyd iterations each costs its slowest contestant, where max_iter does not say.
EFFORT = {
    "default": 150,
    **dict.fromkeys(SWEEPS, 500),
    "k-means++": 60,
    "k-means||": 60,
    "manhattan": 50,
    "hartigan-wong": 100,
}


@dataclass(frozen=True)
class Case:
    operation: str
    front: str
    n_rows: int
    n_features: int
    k: int  # a sweep runs from 2 to k
    dtype: str
    layout: str
    seed: int

    def __str__(self) -> str:
        return f"{self.n_rows:,} x {self.n_features}, k={self.k}, {self.dtype}, {self.layout}"

    @property
    def stored(self) -> bool:
        """Whether the rows start in a store, so that every contestant must read them."""
        return self.front != "python" or self.operation in ("label", *INPUTS)

    @property
    def work(self) -> float:
        """Roughly the multiply-adds that a peer needs, with its overheads per row and centre."""
        passes = EFFORT.get(self.operation) or FITS.get(self.operation, {}).get("max_iter", 5)
        return float(self.n_rows) * (self.n_features + 8) * (self.k + 16) * passes

    @property
    def possible(self) -> bool:
        widest = max(self.n_features, 2 * self.k if self.operation == "transform" else 0)
        levels = {"uint8": 32, "float16": 256}.get(self.dtype, 1e6)
        return (
            4 * self.k <= min(self.n_rows, levels ** min(self.n_features, 8))
            and 4 * self.n_rows * widest <= MOST_BYTES
            and (self.n_features >= 4 or self.operation not in ("cosine", "correlation"))
            and self.n_features >= {"pca": 32, "gaps": 2}.get(self.operation, 1)
            and (self.dtype in ("float32", "float64") or self.operation not in ("gaps", "parquet"))
        )

    def rows(self) -> np.ndarray:
        random = np.random.default_rng(self.seed)
        if self.layout == "minilm":
            return _cast(embeddings.docstring_embeddings(self.n_rows), self.dtype)
        if self.layout == "uniform":
            return _cast(random.random((self.n_rows, self.n_features), np.float32), self.dtype)
        groups = max(2, round(self.k * random.uniform(0.5, 3)))
        mixture = Mixture(
            self.n_features, groups, self.seed, random.uniform(0.7, 3), random.choice([0, 0.5])
        )
        if self.layout == "duplicates":
            pool = mixture(max(4 * self.k, self.n_rows // 100))
            return _cast(pool, self.dtype)[random.integers(len(pool), size=self.n_rows)]
        rows = _cast(mixture(self.n_rows), self.dtype)
        return rows[np.argsort(rows[:, 0], kind="stable")] if self.layout == "sorted" else rows


def draw_cases(
    seed: int,
    operations: Sequence[str],
    fronts: Sequence[str],
    work: tuple[float, float],
    embedding_rows: int = 0,
) -> Iterator[Case]:
    """An endless sequence that takes the operations in turn, with a Lloyd fit before every two."""
    random = np.random.default_rng(seed)
    turns = [name for name in operations if name != "lloyd"]
    if "lloyd" in operations:
        pairs = [turns[first : first + 2] for first in range(0, len(turns), 2)] or [[]]
        turns = [name for pair in pairs for name in ("lloyd", *pair)]
    for operation in itertools.cycle(turns):
        shares = np.array([FRONT_SHARES[FRONTS.index(front)] for front in fronts])
        front = ONLY_FRONT.get(operation, str(random.choice(fronts, p=shares / shares.sum())))
        real = embedding_rows if random.random() < 1 / 5 else 0
        tries = (_draw(random, operation, front, real) for _ in range(MOST_DRAWS))
        case = next((c for c in tries if c.possible and work[0] <= c.work <= work[1]), None)
        if case is None:
            raise SystemExit(f"found no case of {operation} within the limits on work")
        yield case


def _draw(random: np.random.Generator, operation: str, front: str, embedding_rows: int) -> Case:
    def log_uniform(low: int, high: int) -> int:
        return round(math.exp(random.uniform(math.log(low), math.log(high))))

    shape, layout = (log_uniform(*ROWS), log_uniform(*FEATURES)), str(random.choice(LAYOUTS))
    if embedding_rows:
        shape, layout = (embedding_rows, embeddings.DIMENSIONS), "minilm"
    k = int(random.integers(4, 13)) if operation in SWEEPS else log_uniform(*CLUSTERS)
    k = 64 if operation == "label" else k
    dtype = str(random.choice(DTYPES))
    return Case(operation, front, *shape, k, dtype, layout, int(random.integers(2**31)))


def _cast(rows: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "uint8":
        rows = np.rint((rows - rows.min()) * (255 / np.ptp(rows)))
    return rows.astype(dtype, copy=False)
