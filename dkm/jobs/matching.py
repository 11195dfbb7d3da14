"""Match features between data and centres: given ones to start from, or a fitted model's."""

import dataclasses
import os
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from dkm.boxes import whole
from dkm.errors import InputError, suggestion
from dkm.jobs import names_a_file
from dkm.jobs.centers import Names, checked_centers, read_centers
from dkm.readers import open_source
from dkm.readers.cf import as_names
from dkm.readers.objects import is_instance
from dkm.readers.options import FeatureError, ReadOptions, listing, with_variable_first
from dkm.settings import SEEDINGS, Settings
from dkm.source import Source
from dkm.storage.location import reaching
from dkm.storage.paths import UNFINISHED, StoragePath
from dkm.storage.result import Result
from dkm.storage.result_reading import read_model


def open_for_model(data: Any, settings: Settings, trained: Result, **options: Any) -> Source:
    """The fit's nodata value holds, unless `settings` has one.

    Its stacking, feature dimension, ID column and variables hold too, where the new data has them.
    """
    earlier = trained.settings
    if settings.nodata is None and earlier["nodata"] is not None:
        settings = dataclasses.replace(settings, nodata=earlier["nodata"])
    names = ["feature_dim", "id_column"]
    columns, features = earlier["columns"], trained.fit.model.feature_names
    if columns and len(columns) == 1 and earlier["feature_dim"] is not None and features:
        names += [] if columns[0] in features else ["columns"]  # one variable held the features
    names = [n for n in names if getattr(settings, n) is None and earlier[n] is not None]
    # The model's names pick its features, unless they are steps of what --exclude left.
    by_exclusion = earlier["feature_dim"] is not None or settings.match != "name"
    later = ["stack", "exclude"] if by_exclusion else ["stack"]
    names += [n for n in later if earlier.get(n) and not getattr(settings, n)]
    subsets = [some for size in range(len(names), -1, -1) for some in combinations(names, size)]
    by_number = np.asarray(earlier["feature_dim"]).dtype.kind == "i"
    mismatch: InputError | None = None
    for some in subsets:
        if mismatch and "feature_dim" in set(names) - set(some) and not by_number:
            continue  # the data has that dimension, and no other may stand in for it
        inherited = {name: earlier[name] for name in some}
        try:
            source = _open(data, dataclasses.replace(settings, **inherited), trained, options)
        except FeatureError as error:
            mismatch = mismatch or error
        except InputError as error:
            failure = error  # the last attempt is what the user asked for
        else:
            if not (by_number and "feature_dim" in some) or len(source.shape) == len(trained.dims):
                return source
            source.close()
    raise mismatch or failure


def _open(data: Any, settings: Settings, trained: Result, options: dict[str, Any]) -> Source:
    model = trained.fit.model
    # Bands are numbered from 1, and must not be taken for an array's positions.
    numbered = model.feature_names == tuple(str(n + 1) for n in range(model.n_features))
    chosen = settings.columns or trained.settings["columns"] or trained.settings.get("exclude")
    picked = bool(chosen) or not numbered
    features = model.feature_names if settings.match == "name" else None
    try:
        source = open_source(data, settings, features=features, picked=picked, **options)
    except FeatureError as error:
        advice = " To take features in their order, use --match position." if features else ""
        raise FeatureError(f"{error}{advice}") from None
    expected = model.n_features
    if source.n_features == expected:
        has_gaps = model.preparation.fills or model.preparation.used is not None
        return source.with_gaps() if has_gaps else source
    source.close()
    has = f"has {source.n_features} features"
    if location := source.description.location:
        raise FeatureError(f"{location} {has}, but the model has {expected}.")
    # scikit-learn's checks look for these very words.
    raise FeatureError(f"X {has}, but KMeans is expecting {expected} features as input.")


def load_start(settings: Settings, source: Source, ks: Sequence[int]) -> Settings:
    """The settings with any file of centres read, and the centres checked against the job."""
    if isinstance(settings.init, str) and not names_a_file(settings.init):
        return settings
    if len(ks) > 1:
        raise InputError("Given centres fix k, so a sweep needs a seeding's name as its init.")
    if names_a_file(settings.init):
        settings = dataclasses.replace(settings, init=_read_centers(settings, source, ks[0]))
    elif labelled := settings.init.dtype.metadata:
        named = _named_centers(labelled["labelled"], settings, source.feature_names)
        settings = dataclasses.replace(settings, init=_in_order(*named, settings, source, "init"))
    rows, columns = settings.init.shape
    if (rows, columns) != (ks[0], source.n_features):
        what, count = (
            ("clusters", ks[0]) if rows != ks[0] else ("features of the data", source.n_features)
        )
        raise InputError(  # in scikit-learn's words
            f"The shape of the initial centers {rows, columns} does not match the number of "
            f"{what} {count}: init must be {ks[0]} x {source.n_features}."
        )
    if np.isnan(settings.init).any() and not (
        source.description.field or settings.missing == "mean"
    ):
        raise InputError("init must not hold NaN or infinity.")
    return settings


def given_centers(given: Any, settings: Settings) -> tuple[np.ndarray, Names]:
    """Centres from a file, an array or a labelled array, and their features' names."""
    if isinstance(given, str | os.PathLike):
        with reaching(f"Cannot read {given}"):
            return read_centers(os.fspath(given))
    centers = checked_centers(given, "centers")
    if not (labelled := centers.dtype.metadata):
        return centers, None
    settings = dataclasses.replace(settings, init=centers)
    centers, names = _named_centers(labelled["labelled"], settings, None)
    return np.array(centers, float), tuple(names) if names else None


def _read_centers(settings: Settings, source: Source, k: int) -> np.ndarray:
    stored = StoragePath.at(settings.init)
    if not stored.exists() and not stored.suffixed(UNFINISHED).exists():
        raise InputError(
            f"init must be one of {', '.join(SEEDINGS)}, a file of centres or a result, but there "
            f"is no file {stored}.{suggestion(stored.name, SEEDINGS)}"
        )
    if stored.is_file():
        return _in_order(*read_centers(settings.init), settings, source, str(stored))
    model = read_model(settings.init, k)
    normalize, log1p = model.preparation.normalize, model.preparation.log1p
    if (normalize or log1p) and (normalize, log1p) != (settings.normalize, settings.log1p):
        steps = " ".join([f"--normalize {normalize}"] * bool(normalize) + ["--log1p"] * log1p)
        raise InputError(
            f"The centres of {stored} are in the units of {steps}. Give just the same options or, "
            "for rows that are in those units already, a file of its centres."
        )
    return _in_order(model.cluster_centers, model.feature_names, settings, source, str(stored))


def _named_centers(init: Any, settings: Settings, features: Names) -> tuple[np.ndarray, Any]:
    """The values and feature names of a frame or a DataArray. `features` are the data's."""
    names: Any
    if hasattr(init, "columns"):
        columns = init.column_names if is_instance(init, "pyarrow", "Table") else init.columns
        centers, names = np.array(settings.init.tolist()), as_names(np.asarray(columns), {})
    else:
        along = settings.feature_dim if settings.feature_dim in init.dims else None
        along = along or (0 if init.dims[1] == "cluster" else None)
        along = init.dims[1:] if init.ndim > 2 else along
        # Centres are in the data's units, so only the attribute that names bands counts.
        bare = init.drop_attrs(deep=False).assign_attrs(long_name=init.attrs.get("long_name"))
        named = open_source(bare, Settings(feature_dim=along))
        centers, names = named.read(whole(named.shape)).rows, named.feature_names
        names = names and list(map(with_variable_first, names))
    are_positions = list(names or ()) == [str(n) for n in range(centers.shape[1])]
    unnamed = are_positions and set(names) != set(features or ())
    return centers, None if unnamed else names


def _in_order(
    centers: np.ndarray, names: Any, settings: Settings, source: Source, called: str
) -> np.ndarray:
    """The centres' columns in the order of the data's features, matched as `predict` does."""
    if settings.match == "position":
        return centers
    advice = "It must have the same features as the data: choose them with --columns."
    try:
        order = ReadOptions(Settings(), source.feature_names, name=called).match(names)
    except InputError as error:
        raise InputError(f"{error} {advice}") from None
    if order is None:
        return centers
    if extra := sorted(set(names) - {names[j] for j in order}):
        raise InputError(f"{called} has {listing(extra)}, which the data lacks. {advice}")
    return centers[:, order]
