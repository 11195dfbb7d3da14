"""Store a model that was fitted in Python, as the same kind of result that `dkm fit` writes."""

import dataclasses
import os

import dask.array
import zarr

from dkm.errors import InputError
from dkm.jobs.output import RESULT_KINDS, check_written
from dkm.selection.plot_data import with_plot_data
from dkm.source import InputDescription
from dkm.storage.location import overlaps
from dkm.storage.place import Place
from dkm.storage.result import Result
from dkm.storage.result_writer import OWN_NAMES, create_sink, stored_ids, write_result
from dkm.storage.workspace import Workspace

_CHUNK_BYTES = "4MiB"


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
        draft = workspace.temporary("draft")
        group = draft.open_group("w-")
        if result.labels is not None and description is None:
            _copy_labels(result, draft, group)
        elif result.labels is not None and description is not None:
            _write_labels(result, description, draft, group)
            ids = stored_ids(group, result.clusters.exemplars)
            result = dataclasses.replace(result, exemplar_ids=ids)
        (result,) = with_plot_data(result)
        write_result(group, result, {"kind": "fit", "job": {"command": "KMeans.save"}})
        workspace.publish(draft, "fit")
        workspace.forget()


def _write_labels(
    result: Result, description: InputDescription, draft: Place, group: zarr.Group
) -> None:
    labels = result.labels
    lazy = isinstance(labels, dask.array.Array)
    if lazy:  # one writer for each stored chunk
        labels = labels.rechunk(labels.chunksize)
    else:
        labels = dask.array.from_array(labels, chunks=_CHUNK_BYTES, name=False)
    sink = create_sink(group, description, labels.shape, labels.chunksize, distances=False)
    labels.store(sink.arrays[0], lock=False, **({} if lazy else {"scheduler": "threads"}))
    check_written(draft, group)


def _copy_labels(result: Result, draft: Place, group: zarr.Group) -> None:
    assert result.group is not None and result.place is not None
    for name in result.group.array_keys():
        if name in ("labels", "distances") or name not in OWN_NAMES:
            (result.place / name).copy(draft / name)
    if not (draft / "labels").exists():
        raise InputError(f"The labels of this model were in {result.place}, which is gone.")
    group.attrs["row_keys"] = result.group.attrs["row_keys"]
