"""What a result holds of the kept columns, for its report."""

import json
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import zarr

from dkm.storage.arrays import create_array, read_array

# JSON in an array of bytes: attributes would be copied into the root's metadata.
PATH = "details/cluster_kept"


class Categories(NamedTuple):
    values: list[str]  # the most common first
    counts: list[list[int]]  # of each value, in each listed cluster


class KeptSummary(NamedTuple):
    clusters: list[int]  # those that a report lists
    texts: dict[str, list[list[str]]]  # by column: of each listed cluster's most typical rows
    categories: dict[str, Categories]  # by column


def write_kept(group: zarr.Group, summary: KeptSummary) -> None:
    text = np.frombuffer(json.dumps(summary).encode(), np.uint8)
    create_array(group, PATH, text.shape, text.dtype, dimension_names=("byte",))[...] = text


def read_kept(group: zarr.Group | None) -> KeptSummary | None:
    with suppress(KeyError, ValueError):  # a kill may have come while it was being replaced
        if group is not None and PATH in group:
            clusters, texts, categories = json.loads(read_array(group, PATH).tobytes())
            return KeptSummary(clusters, texts, {n: Categories(*c) for n, c in categories.items()})
    return None
