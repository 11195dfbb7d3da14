"""Shorthand for the engine's tests."""

import json

import dask
import numpy as np
import pandas as pd

from dkm import KMeans


def fit(rows, k=None, weights=None, block_rows=None, partitions=None, **settings):
    """A fitted model, with the rows cut as asked. It runs to the end unless `tol` is given."""
    cut = {"dkm.block-rows": block_rows, "dkm.partitions": partitions}
    model = KMeans(k or len(settings["init"]), **({"tol": 0, "random_state": 0} | settings))
    with dask.config.set({key: value for key, value in cut.items() if value}):
        return model.fit(rows, sample_weight=weights)


def bits(model):
    return (
        model.cluster_centers_.tobytes(),
        np.asarray(model.labels_).tolist(),
        model.inertia_,
        model.n_iter_,
    )


def blobs(n, d, groups, seed=0, spread=3.0):
    random = np.random.default_rng(seed)
    centers = random.normal(scale=spread, size=(groups, d))
    return centers[random.integers(groups, size=n)] + random.normal(size=(n, d))


def table(shared, name):
    """The features of a public table, and its true labels if it has any."""
    columns = json.loads((shared / "data" / "datasets.json").read_text())[name]["features"]
    frame = pd.read_csv(shared / "data" / f"{name}.csv.gz", float_precision="round_trip")
    return np.ascontiguousarray(frame[columns], dtype=float), frame.get("label")
