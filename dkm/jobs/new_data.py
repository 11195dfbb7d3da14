"""Open data for a fitted model the way its training data was opened."""

import dataclasses
from contextlib import suppress
from typing import Any

from dkm.errors import InputError
from dkm.jobs.identity import restored
from dkm.model import Model
from dkm.settings import Settings
from dkm.storage.result import Result
from dkm.storage.source import Source
from dkm.storage.sources import open_source


def open_for_model(data: Any, settings: Settings, trained: Result, **options: Any) -> Source:
    """The fit's nodata value holds, unless `settings` has one.

    Its feature dimension and ID column hold too, where the new data is laid out as the old was.
    """
    model, earlier = trained.fit.model, restored(trained.settings)
    if settings.nodata is None and earlier["nodata"] is not None:
        settings = dataclasses.replace(settings, nodata=earlier["nodata"])
    inherited = {
        name: earlier[name]
        for name in ("feature_dim", "id_column")
        if getattr(settings, name) is None and earlier[name] is not None
    }
    if inherited:
        # On a failure, the plain attempt gives the message that fits what the user asked for.
        with suppress(InputError):
            source = _open(data, dataclasses.replace(settings, **inherited), model, options)
            by_number = isinstance(inherited.get("feature_dim"), int)
            if not by_number or len(source.shape) == len(trained.dims):
                return source
            source.close()
    return _open(data, settings, model, options)


def _open(data: Any, settings: Settings, model: Model, options: dict[str, Any]) -> Source:
    source = open_source(data, settings, features=model.feature_names, **options)
    expected = model.centers.shape[1]
    if source.n_features == expected:
        return source
    source.close()
    has = f"has {source.n_features} features"
    if location := source.description.location:
        raise InputError(f"{location} {has}, but the model has {expected}.")
    # scikit-learn's checks look for these very words.
    raise InputError(f"X {has}, but KMeans is expecting {expected} features as input.")
