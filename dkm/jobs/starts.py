"""Start from given centres, and measure how far a fit moved from an earlier model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from dkm.errors import InputError, suggestion
from dkm.model import Model
from dkm.settings import SEEDINGS, Settings
from dkm.storage.place import UNFINISHED, Place
from dkm.storage.result import read_model
from dkm.storage.source import Source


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
    return model.cluster_centers[:, _order(model, source, place)]


def _order(model: Model, source: Source, place: Place) -> Any:
    """The model's columns in the data's order."""
    known, wanted = model.feature_names, source.feature_names
    if known is None or wanted is None or known == wanted:
        return slice(None)
    if unshared := sorted(set(known) ^ set(wanted)):
        raise InputError(
            f"{place} and the data must have the same features, but only one of them has "
            f"{', '.join(unshared[:10])}. Choose features with --columns."
        )
    position = {name: column for column, name in enumerate(known)}
    return [position[name] for name in wanted]


def _read_npy(place: Place) -> np.ndarray:
    try:
        with place.open() as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(f"{place} is not a .npy file of centres: {error}") from error
