"""Keep a model that was fitted in Python: as the result that `dkm fit` writes, or in a pickle.

Lazy labels and coordinates refer to the input, and so to its rows, IDs and credentials. A pickle
gets their values instead.
"""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import numpy as np
import zarr

from dkm.boxes import whole
from dkm.errors import InputError
from dkm.jobs.outputs import RESULT_KINDS, check_written
from dkm.selection.plot_data import with_plot_data
from dkm.source import Coordinate, InputDescription
from dkm.storage.arrays import ROW_ARRAYS
from dkm.storage.file_list import FILES
from dkm.storage.location import overlaps, redact
from dkm.storage.paths import StoragePath
from dkm.storage.result import OWN_NAMES, Result
from dkm.storage.result_reading import stored_description, stored_ids
from dkm.storage.result_writing import create_sink, write_result
from dkm.storage.workspace import Workspace

_CHUNK_BYTES = "4MiB"
MOST_VALUES = 100_000_000  # that a pickle reads from the input for its labels


def save_result(
    result: Result,
    description: InputDescription | None,
    path: str | os.PathLike[str],
    overwrite: bool,
) -> None:
    """`description` is that of the labelled rows, or None for a result read from a store."""
    workspace = Workspace(path, RESULT_KINDS)
    if result.summary["input"] and overlaps(path, result.summary["input"]):
        raise InputError(f"Saving to {workspace.output} would change the model's own input.")
    with workspace.claimed():
        if (workspace.finished() or workspace.unfinished()) and not overwrite:
            raise InputError(
                f"{workspace.output} holds a result, or is the output of an unfinished job. "
                "Pass overwrite=True to replace it."
            )
        draft = workspace.new_path("draft")
        group = draft.open_group("w-")
        if result.labels is not None and description is None:
            _copy_labels(result, draft, group)
        elif result.labels is not None and description is not None:
            _write_labels(result, description, draft, group)
            ids = stored_ids(group, result.clusters.exemplars)
            result = replace(result, exemplar_ids=ids)
        (result,) = with_plot_data(result)
        write_result(group, result, {"kind": "fit", "job": {"command": "KMeans.save"}})
        workspace.publish(draft, "fit")
        workspace.forget()


def _write_labels(
    result: Result, description: InputDescription, draft: StoragePath, group: zarr.Group
) -> None:
    import dask.array

    labels = result.labels
    lazy = isinstance(labels, dask.array.Array)
    if lazy:  # one writer for each stored chunk
        labels = labels.rechunk(labels.chunksize)
    else:
        labels = dask.array.from_array(labels, chunks=_CHUNK_BYTES, name=False)
    sink = create_sink(group, description, labels.shape, labels.chunksize, distances=False)
    labels.store(sink.arrays[0], lock=False, **({} if lazy else {"scheduler": "threads"}))
    check_written(draft, group)


def _copy_labels(result: Result, draft: StoragePath, group: zarr.Group) -> None:
    assert result.group is not None and result.path is not None
    for name in result.group.array_keys():
        if name in ROW_ARRAYS or name not in OWN_NAMES:
            (result.path / name).copy(draft / name)
    (result.path / FILES).copy(draft / FILES)
    if not (draft / "labels").exists():
        raise InputError(f"The labels of this model were in {result.path}, which is gone.")
    group.attrs["row_keys"] = result.group.attrs["row_keys"]


def label_values(find: Callable[[], Any], result: Result) -> Any:
    """The labels that `find` gives, held in memory. None, with a warning, if they cannot be had."""
    import dask.array

    k, n_features = len(result.clusters.counts), result.fit.model.n_features
    try:
        labels = find()
        if not isinstance(labels, dask.array.Array):
            return labels
        if labels.size * n_features <= MOST_VALUES:
            # In this thread: Dask pickles under a lock that its other threads may wait for.
            values = labels.astype(np.min_scalar_type(-k)).compute(scheduler="synchronous")
            return dask.array.from_array(values, labels.chunks).astype(labels.dtype)
        reason = f"The input has over {MOST_VALUES:,} values. save() stores any number."
    except Exception as error:  # the model is worth keeping, whatever became of its input
        reason = f"This process cannot compute them: {redact(str(error))}"
    logging.getLogger("dkm").warning("The fit's labels are left out of the pickle. %s", reason)
    return None


def axes_of(result: Result, description: InputDescription | None) -> InputDescription:
    """The labels' dimensions, with the coordinates along them and the CRS, but none per row."""
    try:
        description = description or stored_description(cast(zarr.Group, result.group))
        coordinates = {
            name: Coordinate(one.dims, np.array(one.values[whole(one.values.shape)]), one.attrs)
            for name, one in description.coordinates.items()
            if len(one.dims) < len(description.dims)
        }
    except Exception as error:  # as for the labels
        logging.getLogger("dkm").warning("The pickle has no coordinates. %s", redact(str(error)))
        return InputDescription(dims=result.dims)
    return InputDescription(None, description.dims, coordinates, description.grid_mapping)
