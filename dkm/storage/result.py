"""A result, and the names in its stored form: a Zarr group that xarray opens too."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import zarr

from dkm.model import Clusters, Fit, PlotData, Sample
from dkm.storage.arrays import (
    NEAREST_DIM,
    ROW_ARRAYS,
)
from dkm.storage.file_list import FILES
from dkm.storage.paths import StoragePath

FORMAT_VERSION = 2  # a result with no preparation, field or prices has 1, which older versions read
DETAILS = "details"  # the subgroup that holds the model's own units, which only dkm needs
OWN_NAMES = {
    *(*ROW_ARRAYS, "centers", "counts", "wcss", "spread", "exemplars", "exemplar_ids"),
    *("cluster", "feature", "rank", NEAREST_DIM, DETAILS, FILES),
}


@dataclass(frozen=True)
class Result:
    fit: Fit
    clusters: Clusters
    summary: dict[str, Any]  # what `--json` prints
    settings: dict[str, Any]  # the Method and Data options, as JSON
    sample: Sample | None = None  # never stored or pickled: `with_plot_data` replaces it
    exemplar_ids: np.ndarray | None = None  # (k, m) text, empty where `exemplars` is -1
    labels: Any = None  # a NumPy or Dask array
    dims: tuple[str, ...] = ("row",)  # of `labels`
    group: zarr.Group | None = None  # holds the coordinates
    sweep: dict[str, Any] | None = None  # a sweep's summary, if no single k was asked for
    seen: np.ndarray | None = None  # (k,) the weight of all batches so far, after `partial_fit`
    path: StoragePath | None = None  # where `group` is
    plot_data: PlotData | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Without all that holds rows, IDs or credentials, or leads to them."""
        return vars(self) | dict.fromkeys(("sample", "exemplar_ids", "labels", "group", "path"))


def subgroup_name(k: int) -> str:
    """Where a sweep keeps the result for one k."""
    return f"k{k}"


def array_fields(record: Any) -> list[str]:
    return [field.name for field in fields(record) if field.type is np.ndarray]
