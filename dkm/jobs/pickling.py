"""What a pickle keeps of the labelled rows.

Lazy labels and coordinates refer to the input, and so to its rows, IDs and credentials. A pickle
gets their values instead.
"""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from dkm.boxes import whole
from dkm.source import Coordinate, InputDescription
from dkm.storage.attributes import decode_fill
from dkm.storage.location import redact
from dkm.storage.result import Result
from dkm.storage.result_writer import OWN_NAMES

MOST_VALUES = 100_000_000  # that a pickle reads from the input for its labels


def label_values(find: Callable[[], Any], result: Result) -> Any:
    """The labels that `find` gives, held in memory. None, with a warning, if they cannot be had."""
    import dask.array

    k, n_features = result.fit.model.centers.shape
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
        description = description or _stored_description(result)
        coordinates = {
            name: Coordinate(one.dims, np.array(one.values[whole(one.values.shape)]), one.attrs)
            for name, one in description.coordinates.items()
            if len(one.dims) < len(description.dims)
        }
    except Exception as error:  # as for the labels
        logging.getLogger("dkm").warning("The pickle has no coordinates. %s", redact(str(error)))
        return InputDescription(dims=result.dims)
    return InputDescription(None, description.dims, coordinates, description.grid_mapping)


def _stored_description(result: Result) -> InputDescription:
    assert result.group is not None
    coordinates, grid_mapping = {}, None
    for name, array in result.group.arrays():
        attrs: dict[str, Any] = array.attrs.asdict()
        if name == "labels":
            grid_mapping = attrs.get("grid_mapping")
        elif name not in OWN_NAMES:
            attrs["_FillValue"] = decode_fill(attrs.get("_FillValue"))
            dims = getattr(array.metadata, "dimension_names", None) or ()
            coordinates[name] = Coordinate(dims, array, attrs)
    return InputDescription(None, result.dims, coordinates, grid_mapping)
