"""Dask graphs with a shuffle, as after `merge`, `sort_values` or a cluster's `rechunk`.

A shuffle passes rows outside the graph, so no chunk can be computed by itself, and each run may put
the rows in another order.
"""

import re
from collections.abc import Mapping
from typing import Any

import dask.threaded
from dask.task_spec import DataNode

from dkm.runtime.machines import active_client

# The store on disk, and the tasks that wait until all rows are in it or on their workers.
_OF_SHUFFLE = re.compile(r"(zpartd|barrier|shuffle-barrier)-[0-9a-f]{32}")


def shuffle_keys(graph: Mapping[Any, Any]) -> list[Any]:
    names = ((key, key[0] if isinstance(key, tuple) else key) for key in graph)
    return [key for key, name in names if isinstance(name, str) and _OF_SHUFFLE.fullmatch(name)]


def after_shuffles(graph: dict[Any, Any], keys: list[Any]) -> dict[Any, Any]:
    """A graph of the same `keys`, whose shuffles have been run: to disk, or on the cluster."""
    if not (shuffles := shuffle_keys(graph)):
        return graph
    if client := active_client():
        return dict(zip(keys, client.get(graph, keys, sync=False), strict=True))
    results = dask.threaded.get(graph, shuffles)
    return graph | {key: DataNode(key, x) for key, x in zip(shuffles, results, strict=True)}
