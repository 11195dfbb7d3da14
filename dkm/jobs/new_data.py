"""Open data for a fitted model the way its training data was opened."""

import dataclasses
from typing import Any

from dkm.errors import InputError
from dkm.model import Model
from dkm.settings import Settings
from dkm.storage.source import Source
from dkm.storage.sources import open_source


def open_for_model(
    data: Any, settings: Settings, model: Model, trained: dict[str, Any], **options: Any
) -> Source:
    """`trained`: the fit's options. Its nodata value holds unless `settings` has one.

    Its feature dimension and ID column hold too, where the new data has them.
    """
    if settings.nodata is None and trained["nodata"] is not None:
        nodata = trained["nodata"]
        nodata = float(nodata) if isinstance(nodata, str) else nodata  # JSON has no NaN
        settings = dataclasses.replace(settings, nodata=nodata)
    inherited = {
        name: trained[name]
        for name in ("feature_dim", "id_column")
        if getattr(settings, name) is None and trained[name] is not None
    }
    if inherited:
        try:
            return _open(data, dataclasses.replace(settings, **inherited), model, options)
        except InputError:
            pass  # the plain attempt gives the message that fits what the user asked for
    return _open(data, settings, model, options)


def _open(data: Any, settings: Settings, model: Model, options: dict[str, Any]) -> Source:
    source = open_source(data, settings, features=model.feature_names, **options)
    expected = model.centers.shape[1]
    if source.n_features != expected:
        source.close()
        # scikit-learn's checks look for these very words.
        raise InputError(
            f"X has {source.n_features} features, but KMeans is expecting {expected} features "
            "as input."
            if source.description.location is None
            else f"{source.description.location} has {source.n_features} features, but the model "
            f"has {expected}."
        )
    return source
