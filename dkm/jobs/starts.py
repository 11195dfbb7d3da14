"""Start from given centres, and measure how far a fit moved from an earlier model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from dkm.boxes import whole
from dkm.errors import InputError, suggestion
from dkm.model import Model
from dkm.readers import open_source
from dkm.readers.cf import as_names
from dkm.readers.objects import is_instance
from dkm.readers.options import ReadOptions, listing
from dkm.settings import SEEDINGS, Settings
from dkm.source import Source
from dkm.storage.place import UNFINISHED, Place
from dkm.storage.result import read_model


def names_a_file(init: Any) -> bool:
    return isinstance(init, str) and init not in SEEDINGS


def starts_from_result(init: Any) -> bool:
    return names_a_file(init) and not init.lower().endswith(".npy")


def load_start(settings: Settings, source: Source, ks: Sequence[int]) -> Settings:
    """The settings with any file of centres read, and the centres checked against the job."""
    if isinstance(settings.init, str) and not names_a_file(settings.init):
        return settings
    if len(ks) > 1:
        raise InputError("Given centres fix k, so a sweep needs a seeding's name as its init.")
    if names_a_file(settings.init):
        settings = dataclasses.replace(settings, init=_read_centers(settings, source, ks[0]))
    elif labelled := settings.init.dtype.metadata:
        centers, names = _named_centers(labelled["labelled"], settings, source)
        settings = dataclasses.replace(settings, init=_in_order(centers, names, source, "init"))
    rows, columns = settings.init.shape
    if (rows, columns) != (ks[0], source.n_features):
        raise InputError(
            f"init has {rows} centres of {columns} features, but k is {ks[0]} and the data has "
            f"{source.n_features} features."
        )
    return settings


def drift(start: np.ndarray, model: Model) -> dict[str, Any]:
    """Each centre's Euclidean distance from its start, in scaled units where the fit has them."""
    moves = model.cluster_centers - start
    if model.space.scale is not None and not model.space.spherical:
        moves = moves / model.space.scale
    lengths = np.linalg.norm(moves, axis=1)
    return {
        "max": float(lengths.max()),
        "mean": float(lengths.mean()),
        "clusters": lengths.tolist(),
    }


def _read_centers(settings: Settings, source: Source, k: int) -> np.ndarray:
    place = Place.at(settings.init)
    if not place.exists() and not place.suffixed(UNFINISHED).exists():
        raise InputError(
            f"init must be one of {', '.join(SEEDINGS)}, a .npy file or a result, but there is no "
            f"file {place}.{suggestion(place.name, SEEDINGS)}"
        )
    if place.is_file():
        return _read_npy(place)
    model = read_model(settings.init, k)
    return _in_order(model.cluster_centers, model.feature_names, source, str(place))


def _named_centers(init: Any, settings: Settings, source: Source) -> tuple[np.ndarray, Any]:
    """The values and feature names of a frame or a DataArray."""
    names: Any
    if hasattr(init, "columns"):
        columns = init.column_names if is_instance(init, "pyarrow", "Table") else init.columns
        centers, names = np.array(settings.init.tolist()), as_names(np.asarray(columns), {})
    else:
        along = settings.feature_dim if settings.feature_dim in init.dims else None
        along = along or (0 if init.dims[1] == "cluster" else None)
        # Centres are in the data's units, so only the attribute that names bands counts.
        bare = init.drop_attrs(deep=False).assign_attrs(long_name=init.attrs.get("long_name"))
        named = open_source(bare, Settings(feature_dim=along))
        centers, names = named.read(whole(named.shape)).rows, named.feature_names
    are_positions = list(names or ()) == [str(n) for n in range(centers.shape[1])]
    unnamed = are_positions and set(names) != set(source.feature_names or ())
    return centers, None if unnamed else names


def _in_order(centers: np.ndarray, names: Any, source: Source, called: str) -> np.ndarray:
    """The centres' columns in the order of the data's features, matched as `predict` does."""
    advice = "It must have the same features as the data: choose them with --columns."
    try:
        order = ReadOptions(Settings(), source.feature_names, name=called).match(names)
    except InputError as error:
        raise InputError(f"{error} {advice}") from None
    if order is None:
        return centers
    if extra := sorted(set(names) - set(source.feature_names or ())):
        raise InputError(f"{called} has {listing(extra)}, which the data lacks. {advice}")
    return centers[:, order]


def _read_npy(place: Place) -> np.ndarray:
    try:
        with place.open() as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(f"{place} is not a .npy file of centres: {error}") from error
