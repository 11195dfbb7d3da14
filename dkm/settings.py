"""The settings of a job, declared once for Python, the command line and config files."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Settings:
    algorithm: str = "lloyd"
    init: Any = "auto"  # a seeding's name, or k x d centres in the data's units
    metric: str = "euclidean"
    scale: str | None = None
    n_init: int = 1
    max_iter: int = 300
    tol: float = 1e-5
    seed: int = 0
    weights: str | None = None
    sample: int | float | None = None  # a count of rows, or a share of them
    columns: tuple[str, ...] | None = None
    id_column: str | None = None
    feature_dim: str | int | None = None
    nodata: float | None = None
    missing: str = "skip"
    memory: int | None = None  # bytes per process
