"""Exact, repeatable k-means for data larger than memory."""

import importlib
from typing import TYPE_CHECKING, Any

from dkm.errors import InputError

if TYPE_CHECKING:
    from dkm.estimator import KMeans, load_model
    from dkm.functions import k_means, kmeans_plusplus

__version__ = "0.1.0"
__all__ = ["InputError", "KMeans", "k_means", "kmeans_plusplus", "load_model", "sweep"]

# Loaded on first use, so that the command line does not pay for scikit-learn.
_HOMES = {
    "KMeans": "dkm.estimator",
    "k_means": "dkm.functions",
    "kmeans_plusplus": "dkm.functions",
    "load_model": "dkm.estimator",
    "sweep": "dkm.sweeping",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dkm' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
